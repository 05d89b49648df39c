"""An ODE's times, names of states and doses, as users give them."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.ode.schedule import AMOUNT, DURATION, STATE, SUBJECT, TIME
from pymc_confreg.simulators.compiled import as_tensor

DOSE_COLUMNS = ("time", "amount", "duration", "state", "subject")


def check_positive(**numbers: Any) -> None:
    """Refuse a step, tolerance or diffusion that is given but is no positive number."""
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, Real) and 0 < float(number) < math.inf):
            raise ConfregError(f"{name} must be a positive number; got {number!r}.")


def as_times(name: str, times: Any) -> Array:
    """Read times as floats."""
    if np.asarray(times).dtype.kind not in "iuf":
        raise ConfregError(
            f"{name} must be numbers in the ODE's unit of time. Convert dates, as with (dates - "
            "dates[0]).days."
        )
    return np.array(as_floats(times))


def check_times(times: Array, t0: float = -math.inf, in_any_order: bool = False) -> None:
    """Refuse output times that cannot be solved for."""
    is_vector = times.ndim == 1 and len(times) > 0 and np.isfinite(times).all()
    if not is_vector or not (in_any_order or (np.diff(times) >= 0).all()):
        raise ConfregError(
            "times must be a rising sequence of finite numbers. Sort them, and drop any NaN."
        )
    if times.min() < t0:
        raise ConfregError(
            f"times start at {times.min()}, before t0 = {t0}, where y0 holds. Pass later times, "
            "or an earlier t0."
        )


def find_start(t0: Any, times: Array, dose_times: Array | None) -> float:
    """Return ``t0``, or else the first of all times. Dose times are None if they are uncertain."""
    if t0 is not None:
        if not (isinstance(t0, Real) and math.isfinite(t0)):
            raise ConfregError(f"t0 must be a finite number; got {t0!r}.")
        return float(t0)
    if dose_times is None:
        raise ConfregError("The times of the doses are uncertain, so pass t0, where y0 holds.")
    return float(np.nanmin([*times, *dose_times]))


def read_states(states: Any) -> list[str] | None:
    """Read the names of the states."""
    if states is None:
        return None
    names = [states] if isinstance(states, str) else list(states)
    if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
        raise ConfregError(f"states must be distinct names; got {names}.")
    return [str(name) for name in names]


def by_state(source: str, values: Mapping[str, Any], states: Sequence[str] | None) -> list[Any]:
    """Put values that are given by name in the order of the states."""
    if set(values) != set(states or ()):
        raise ConfregError(
            f"{source} names {listing(values)}, but states has {listing(states or ())}. Give each "
            "state a value, and list them all in states."
        )
    return [values[name] for name in states or ()]


def read_doses(
    doses: Any, states: Sequence[str] | None, resolve: Callable[[Any], Any] = lambda column: column
) -> list[Variable]:
    """Return the columns of a table of doses, in the order of ``DOSE_COLUMNS``."""
    if doses is None:
        doses = {"time": np.zeros(0), "amount": np.zeros(0)}
    if isinstance(doses, list | tuple) and all(isinstance(row, Mapping) for row in doses):
        doses = pd.DataFrame(doses) if doses else {"time": [], "amount": []}
    if not isinstance(doses, Mapping | pd.DataFrame):
        raise ConfregError(
            f"doses must be a DataFrame or a mapping of columns; got {type(doses).__name__}."
        )
    if not {"time", "amount"} <= set(doses) <= set(DOSE_COLUMNS):
        raise ConfregError(
            f"doses has {listing(doses)}. It needs 'time' and 'amount', and may have 'state', "
            "'duration' and 'subject'. Rename or drop the others."
        )
    given = {name: resolve(doses[name]) if name in doses else None for name in DOSE_COLUMNS}
    columns = [_column(name, values, states) for name, values in given.items()]
    lengths = {column.type.shape[0] for column in columns if column.ndim} - {None, 1}
    if any(column.ndim > 1 for column in columns) or len(lengths) > 1:
        raise ConfregError("Each column of doses must be one value, or one for each dose.")
    return columns


def _column(name: str, values: Any, states: Sequence[str] | None) -> Variable:
    is_listed = isinstance(values, list | tuple)
    if isinstance(values, Variable) or (is_listed and any(isinstance(v, Variable) for v in values)):
        return as_tensor(values).astype("float64")
    entries = pd.Series(np.ravel(np.array(values, dtype=object)), dtype=object)
    if name == "state":
        positions = {state: position for position, state in enumerate(states or ())}
        if unknown := [v for v in entries if isinstance(v, str) and v not in positions]:
            raise ConfregError(
                f"doses go into {listing(dict.fromkeys(unknown))}, but states has "
                f"{listing(positions)}. Name all states in states=."
            )
        entries = entries.map(lambda state: positions.get(state, state))
    if name in ("state", "duration") or values is None:
        entries = entries.where(entries.notna(), 0)
    entries = entries.infer_objects()
    if len(entries) and entries.dtype.kind not in "iuf":
        remedy = {"subject": "positions, as from pd.factorize", "amount": "numbers"}
        raise ConfregError(
            f"The {name} of doses must be {remedy.get(name, 'numbers in the unit of time')}."
        )
    numbers = entries.to_numpy(dtype=float).reshape(np.shape(values))
    # One state for all doses then also serves a new regimen with more of them.
    is_common = name == "state" and len(np.unique(numbers)) == 1
    return pt.as_tensor(numbers.ravel()[0] if is_common else numbers)


def dose_table(columns: Sequence[Variable]) -> Variable:
    """Join the columns into a table with a row for each dose."""
    return pt.stack(pt.broadcast_arrays(*map(pt.atleast_1d, columns)), axis=1)


def check_doses(table: Array, is_known: Sequence[bool], t0: float, d: int) -> None:
    """Refuse doses that cannot be given. Only the columns that are known are judged."""
    known = np.where(is_known, table, [t0, 0, 0, 0, 0])
    if not np.isfinite(known[:, [TIME, AMOUNT, DURATION]]).all():
        raise ConfregError("doses has a time or an amount that is missing. Drop that row.")
    if (known[:, DURATION] < 0).any():
        raise ConfregError("doses has a negative duration. Use 0 for a bolus.")
    if (known[:, TIME] < t0).any():
        raise ConfregError(
            f"A dose at {known[:, TIME].min()} comes before t0 = {t0}, where y0 holds. Pass an "
            "earlier t0."
        )
    if not np.isin(known[:, STATE], np.arange(d)).all():
        raise ConfregError(f"The state of each dose must be a name, or a number from 0 to {d - 1}.")
    check_subjects(known[:, SUBJECT])


def check_subjects(subjects: Array, count: float = math.inf) -> None:
    """Refuse subjects that are no positions among ``count``."""
    is_numeric = subjects.dtype.kind in "iuf"
    if not (is_numeric and ((subjects >= 0) & (subjects < count) & (subjects % 1 == 0)).all()):
        among = f" among the {count} subjects of the parameters" if count < math.inf else ""
        raise ConfregError(
            f"Subjects must be positions{among}, counted from 0. Turn labels into positions with "
            "pd.factorize, in the same way for times and doses."
        )
