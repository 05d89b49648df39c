"""Algorithm 1 of Lederer et al. (2020): a transition and an observation model, written for one draw."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.compilation.graph import Value, constant, join
from pymc_confreg.compilation.recurrence import recur
from pymc_confreg.errors import ConfregError, ModelError, check_count, listing
from pymc_confreg.layout.cells import check_cells, output
from pymc_confreg.simulators.compiled import GraphSimulator, UserCode, as_tensor
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.simulators.tracing import traced
from pymc_confreg.trace import TraceLike, read_trace


def from_dynamics(
    idata: TraceLike,
    transition: Callable[..., Any],
    *,
    x0: Any,
    steps: int,
    observation: Callable[..., Any] | None = None,
    inputs: Any = None,
    n_states: int | Mapping[str, int] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Simulator:
    """Simulate x[k+1] = transition(x[k]) and y[k] = observation(x[k]), with one posterior draw per trajectory.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        The posterior; None for a known system.
    transition : callable
        ``transition(x, p)``, or ``transition(x, p, u)`` with inputs, written in PyTensor for one
        draw. ``p`` maps names to the posterior's variables. Noise is ``pm.Normal.dist(...)`` and
        the like, new at every step. Feedback is any function of ``x``.
    x0 : value, distribution, mapping of them, or function of ``p``
        The start. A mapping gives several named states; ``x`` is then a mapping too, and
        ``transition`` returns one. A state is discrete if it starts as an integer and the
        transition keeps it one.
    steps : int
        The number of transitions, K.
    observation : callable, optional
        ``observation(x, p)`` returns ``y``, or a mapping of named outputs.
    inputs : array_like, optional
        One row for each transition.
    n_states : int or mapping of int, optional
        Declares a state, or the named outputs, to be categories 0, 1, ... without order. Their
        region is then a set of states for each step.
    coords : mapping, optional
        Labels for ``time`` (K + 1 of them), ``state`` and ``output``.

    Returns
    -------
    Simulator
        Gives ``x`` and ``y``, or the named variables, at ``time`` 0 to K.

    Examples
    --------
    >>> decay = cr.from_dynamics(None, lambda x, p: 0.9 * x + pm.Normal.dist(0, 0.1), x0=1.0, steps=30)
    >>> cr.simulate(decay, 10)["x"].shape
    (10, 31)
    """
    steps = check_count("steps", steps)
    check_cells(steps)
    trace = read_trace(idata)
    code = UserCode(trace.posterior)
    is_named = isinstance(x0(code.p) if callable(x0) else x0, Mapping)
    start = traced("x0", lambda: _named(x0(code.p) if callable(x0) else x0, "x"))
    first = [code.lower(variable) for variable in start.values()]
    sequences = [] if inputs is None else [constant(read_inputs(inputs, steps))]
    dtypes = {
        name: "int64" if v.dtype.startswith(("int", "uint", "bool")) else "float64"
        for name, v in start.items()
    }

    def symbols(states: list[Value]) -> Any:
        code.forget_noise()
        named = {
            name: code.symbol(state, dtypes[name])
            for name, state in zip(start, states, strict=True)
        }
        return named if is_named else named["x"]

    def advance(states: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        controls = [code.symbol(item, item.probe.dtype) for item in items]
        arguments = symbols(states), code.p, *controls
        following = traced("transition", lambda: _named(transition(*arguments), "x"))
        if following.keys() != start.keys():
            raise ModelError(
                f"transition returns {listing(following)}, but x0 has {listing(start)}. Return "
                "those."
            )
        turned_real = [
            name
            for name in start
            if following[name].dtype.startswith("f") and dtypes[name] == "int64"
        ]
        if turned_real:
            dtypes.update(dict.fromkeys(turned_real, "float64"))
            return advance(states, items)
        return [code.lower(following[name]) for name in start], states

    def observe(_: list[Value], states: list[Value]) -> tuple[list[Value], list[Value]]:
        assert observation
        x = symbols(states)
        observed = traced("observation", lambda: _named(observation(x, code.p), "y"))
        if observed.keys() & start.keys():
            raise ModelError(
                f"{listing(observed.keys() & start.keys())} names a state and an output. Rename "
                "one."
            )
        dtypes.update({name: variable.dtype for name, variable in observed.items()})
        return [], [code.lower(variable) for variable in observed.values()]

    # Each step gives the state that it starts from, so one more is run; its result, and its input,
    # are unused.
    paths = recur(advance, first, [join([u, u.take(slice(1), 0)], 0) for u in sequences], steps + 1)
    paths += recur(observe, [], paths, steps + 1) if observation else []
    values = dict(zip(dtypes, paths, strict=True))
    categories = n_states if isinstance(n_states, Mapping) else {"x": n_states} if n_states else {}
    if unknown := [
        name for name in categories if name not in values or np.dtype(dtypes[name]).kind == "f"
    ]:
        raise ConfregError(
            f"n_states needs integer variables, which {listing(unknown)} is not. Start it as one."
        )
    variables = {}
    for name, value in values.items():
        own = [f"{name}_dim_{i}" for i in range(len(value.shape) - 1)]
        own[:1] = [{"x": "state", "y": "output"}.get(name, dim) for dim in own[:1]]
        attrs = {"n_states": categories[name]} if name in categories else {}
        variables[name] = output(
            value.shape, ["time", *own], coords or {}, dtypes[name], time_dim="time", **attrs
        )
    return GraphSimulator(values, combine_outputs(variables), trace)


def _named(result: Any, default: str) -> dict[str, Any]:
    if result is None:
        raise ModelError(f"The function that gives {default} returned None. Return its value.")
    named = result if isinstance(result, Mapping) else {default: result}
    return {name: as_tensor(item) for name, item in named.items()}


def read_inputs(inputs: Any, steps: int) -> Array:
    """Check that there is one row of inputs for each transition."""
    inputs = inputs.transpose("time", ...) if "time" in getattr(inputs, "dims", ()) else inputs
    rows = (
        inputs.to_numpy() if isinstance(inputs, pd.DataFrame | pd.Series) else np.asanyarray(inputs)
    )
    if not np.isfinite(as_floats(rows)).all():
        raise ConfregError(
            "inputs must be finite numbers, but some are NaN or infinite. Fill them in."
        )
    if rows.shape[:1] != (steps,):
        raise ConfregError(
            f"inputs needs {steps} rows of finite numbers, one per step; got shape {rows.shape}."
        )
    return np.array(rows, dtype=int if rows.dtype.kind in "biu" else float)
