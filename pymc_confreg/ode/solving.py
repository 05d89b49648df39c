"""A differentiable ODE solve for use inside a PyMC model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.type import TensorType

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.errors import ConfregError, LimitError, check_count, listing
from pymc_confreg.ode import reading
from pymc_confreg.ode.code import flat, size_of
from pymc_confreg.ode.field import Field
from pymc_confreg.ode.operation import Solve
from pymc_confreg.ode.population import DOSE_INPUTS
from pymc_confreg.ode.problem import MAX_STEPS, Problem
from pymc_confreg.ode.schedule import SUBJECT, TIME
from pymc_confreg.ode.starting import try_start
from pymc_confreg.simulators.compiled import as_tensor


def solve(
    f: Callable[..., Any],
    *,
    y0: Any,
    times: Any,
    params: Mapping[str, Any] | None = None,
    doses: Any = None,
    states: Sequence[str] | None = None,
    subjects: Any = None,
    t0: float | None = None,
    rtol: float = 1e-6,
    atol: Any = None,
    max_steps: int = 10_000,
    max_step: float | None = None,
) -> Variable:
    """Solve y′ = f(y, t, p) inside a PyMC model, with error control and gradients.

    Steps are explicit (Dormand–Prince), and implicit (Radau) while the problem is stiff. Switches
    in ``f`` are located. A solve that fails is NaN, and the sampler rejects that proposal.

    Parameters
    ----------
    f : callable
        ``f(y, t, p)``, written in PyTensor. ``y`` is a vector, and ``p`` has the entries of
        ``params``.
    y0 : tensor_like, or a mapping by state
        The state at ``t0``.
    times : array_like or pm.Data
        Rising output times. Make them ``pm.Data`` to forecast at others.
    params : mapping of str to tensor_like, optional
        Every variable of the model that ``f`` uses.
    doses : DataFrame or mapping of columns, optional
        As for :func:`pymc_confreg.from_ode`. Columns may be ``pm.Data``, or be fitted. With
        ``subjects``, a column ``subject`` says whose each dose is; without it, all get every dose.
    states : sequence of str, optional
        Names, for ``doses`` and for mappings in ``y0`` and from ``f``.
    subjects : array_like or pm.Data, optional
        For a long table, the subject of each of ``times``, counted from 0; rows may then come in
        any order. The first axis of each parameter that has axes, and of a ``y0`` that has two,
        runs over the subjects, or has length 1 for all. ``f`` is written for one subject.
    t0 : float, optional
        By default the first of all times and doses, as they are now; new ones do not move it.
    rtol : float
        The relative tolerance of one step.
    atol : float or array_like, optional
        The absolute one, for all states or each. By default it follows each state's own size.
    max_steps : int
        Between two doses or switches, beyond those that ``max_step`` forces. Up to 100,000.
    max_step : float, optional
        As for :func:`pymc_confreg.from_ode`.

    Returns
    -------
    TensorVariable
        Shaped (time, state).

    Examples
    --------
    >>> decay = lambda y, t, p: -p["rate"] * y
    >>> doses = {"time": [0, 1], "amount": 100}
    >>> y = cr.ode.solve(decay, y0=0, times=[1, 2], params={"rate": 0.5}, doses=doses)
    >>> y.eval().round(2).ravel()
    array([60.65, 97.44])
    """
    if check_count("max_steps", max_steps) > MAX_STEPS:
        raise LimitError(f"max_steps may be up to {MAX_STEPS:,}; got {max_steps:,}.")
    names = reading.read_states(states)
    given = {name: as_tensor(value).astype("float64") for name, value in (params or {}).items()}
    start = _read_start(y0, names)
    columns = reading.read_doses(doses, names)
    is_population = subjects is not None
    has_own_doses = _names_subjects(doses)
    if has_own_doses and not is_population:
        raise ConfregError("doses has a subject column, so pass the subject of each time too.")

    if not isinstance(times, Variable):
        times = pt.as_tensor(reading.as_times("times", times))
    reading.check_times(now := _now(times), in_any_order=is_population)
    is_known = [not _is_fitted(column) for column in columns]
    dose_times = np.ravel(_now(columns[TIME])) if is_known[TIME] else None
    t0 = reading.find_start(t0, now, dose_times)
    reading.check_times(now, t0, is_population)

    def own_shape(variable: Variable) -> tuple[int, ...]:
        return _shape(variable)[1:] if is_population else _shape(variable)

    y_shape = own_shape(start) if start.ndim > 1 else _shape(start)
    fitted = [name for name, value in given.items() if _is_fitted(value)]
    field = Field(f, y_shape, names, list(given), lambda name: own_shape(given[name]), fitted)
    known = [column if own else pt.zeros(()) for column, own in zip(columns, is_known, strict=True)]
    reading.check_doses(_now(reading.dose_table(known)), is_known, t0, field.d)

    problem = Problem.of(field, (t0, now.max()), rtol, atol, max_step, max_steps, True)
    task = problem.task._replace(
        by_start=field.d * _is_fitted(start),
        by_parameters=size_of(field.fitted),
        by_doses=sum(1 << i for i in range(DOSE_INPUTS) if not is_known[i]),
        shares_doses=int(not has_own_doses),
    )
    problem = replace(problem, task=task)
    used = {name: given[name] for name in field.names}
    if is_population:
        subjects = _read_subjects(subjects, len(now))
        each = {"y0": pt.atleast_2d(start), **{f"params[{n!r}]": v for n, v in used.items()}}
        rows = _by_row(each, subjects, _now(columns[SUBJECT]))
        if has_own_doses:
            columns[SUBJECT] = _among(each, columns[SUBJECT])
    else:
        subjects, rows = pt.zeros(1), flat([start, *used.values()])[None]
    inputs = [rows, times, subjects, reading.dose_table(columns)]
    inputs = [variable.astype("float64") for variable in inputs]
    try_start(problem.without_gradient(), inputs, is_population)
    return Solve(problem, is_population)(*inputs)[0]


def _is_fitted(variable: Variable) -> bool:
    """Tell whether a gradient may be asked for: whether it is more than numbers and ``pm.Data``."""
    return not all(
        isinstance(source, Constant)
        or (
            (isinstance(source, SharedVariable) and isinstance(source.type, TensorType))
            and source.name is not None
        )
        for source in graph_inputs([variable])
    )


def _now(variable: Variable) -> Array:
    return np.asarray(Lowering()(variable).data, dtype=float)


def _shape(variable: Variable) -> tuple[int, ...]:
    if None not in variable.type.shape:
        return variable.type.shape
    if not all(isinstance(one, Constant | SharedVariable) for one in graph_inputs([variable])):
        raise ConfregError(
            "The shape of y0 or a parameter is unknown. Give it with pt.specify_shape."
        )
    return Reference().shape(variable)


def _names_subjects(doses: Any) -> bool:
    rows = doses if isinstance(doses, list | tuple) else [() if doses is None else doses]
    return any("subject" in row for row in rows)


def _read_start(y0: Any, states: Sequence[str] | None) -> Variable:
    """Read y0. States that are listed one by one may each have a value for each subject."""
    is_by_state = isinstance(y0, Mapping)
    y0 = reading.by_state("y0", y0, states) if is_by_state else y0
    if isinstance(y0, list | tuple):
        has_tensors = any(isinstance(entry, Variable) for entry in y0)
        is_by_state = is_by_state or has_tensors or len({np.ndim(entry) for entry in y0}) > 1
    if is_by_state:
        entries = [as_tensor(entry).astype("float64") for entry in y0]
        return pt.stack(pt.broadcast_arrays(*entries), axis=-1)
    return as_tensor(y0).astype("float64")


def _read_subjects(subjects: Any, n_rows: int) -> Variable:
    values = _now(subjects) if isinstance(subjects, Variable) else np.asarray(subjects)
    reading.check_subjects(values)
    if values.shape != (n_rows,):
        raise ConfregError(f"There are {n_rows} times, but subjects has shape {values.shape}.")
    return as_tensor(subjects).astype("int64")


def _among(values: Mapping[str, Variable], dosed: Variable) -> Variable:
    """Pass on the doses' subjects by a look-up, which fails if a forecast leaves one of them out."""
    several = [value for value in values.values() if value.ndim and _shape(value)[0] > 1]
    return pt.arange(several[0].shape[0])[dosed.astype("int64")] if several else dosed


def _by_row(values: Mapping[str, Variable], subjects: Variable, dosed: Array) -> Variable:
    """Look up each row's own values. In the graph, forecasts see that as they do any group's."""
    counts = {name: _shape(value)[0] for name, value in values.items() if value.ndim}
    several = {name: count for name, count in counts.items() if count > 1}
    if len(set(several.values())) > 1:
        raise ConfregError(
            f"The first axes of {listing(several)} have lengths {list(several.values())}, but each "
            "must run over the subjects. Give a vector that all share an axis of length 1: v[None]."
        )
    for count in set(several.values()):
        reading.check_subjects(np.append(_now(subjects), dosed), count)
    parts = []
    for name, value in values.items():
        size = int(np.prod(_shape(value)[1:]))
        if name in several:
            parts.append(value[subjects].reshape((subjects.shape[0], size)))
        else:
            parts.append(pt.broadcast_to(value.reshape((1, size)), (subjects.shape[0], size)))
    return pt.concatenate(parts, axis=1)
