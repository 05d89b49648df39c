"""Users' tables as plain rows, lined up by the names of their columns and the labels of their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.layout.calendar import next_labels
from pymc_confreg.layout.labels import as_index, as_times

type Names = Sequence[Any]


def as_rows(values: Any, name: str) -> Array:
    """Read data as (point, column)."""
    if isinstance(values, pd.DataFrame) and (
        others := [
            column
            for column, kind in values.infer_objects().dtypes.items()
            if kind.kind not in "biuf"
        ]
    ):
        raise ConfregError(
            f"{name} must hold only numbers, unlike {listing(others)}. Move dates to the index."
        )
    rows = as_floats(values)
    if rows.ndim not in (1, 2) or np.isinf(rows).any():
        raise ConfregError(
            f"{name} must be finite numbers, shaped (points,) or (points, columns); got "
            f"{rows.shape}."
        )
    return np.array(rows if rows.ndim == 2 else rows[:, None])


def column_names(table: Any) -> list[Any]:
    """Return the names of a DataFrame's columns, or of the first in a list of them; none for other data."""
    first = table[0] if isinstance(table, list | tuple) and len(table) else table
    return list(first.columns) if isinstance(first, pd.DataFrame) else []


def name_order(given: Names, known: Sequence[Names], what: str) -> list[int] | slice:
    """Find where in ``given`` the names of one of the ``known`` lists are. Without names, order goes by position."""
    for names in known:
        if len(names) and len(given) == len({*given}) and {*given} == {*names}:
            return [list(given).index(name) for name in names]
    is_named = lambda names: len(names) > 1 and all(isinstance(name, str) for name in names)
    if is_named(given) and (expected := next(filter(is_named, known), None)):
        raise ConfregError(
            f"{what} has {listing(given)}, but the GP has {listing(expected)}. Rename them, or "
            "use plain arrays to match by position."
        )
    return slice(None)


def in_order(table: Any, known: Sequence[Names], what: str) -> Any:
    """Order the columns of a DataFrame, or of each in a list, by name."""
    if isinstance(table, list | tuple):
        return [in_order(item, known, what) for item in table]
    return (
        table.iloc[:, name_order(column_names(table), known, what)]
        if isinstance(table, pd.DataFrame)
        else table
    )


def state_in_order(state: Any, known: Sequence[Names]) -> Any:
    """Order the entries of a start by name."""
    if isinstance(state, list | tuple):
        return [state_in_order(item, known) for item in state]
    if not isinstance(state, Mapping | pd.Series):
        return in_order(state, known, "x0")
    labels, values = zip(*state.items(), strict=True)
    order = name_order(labels, known, "x0")
    return list(values) if isinstance(order, slice) else [values[i] for i in order]


def with_inputs(x: Any, u: Any, spare: int = 0, name: str = "x") -> tuple[Array, Array]:
    """Read states, and the input that goes with each. The last ``spare`` states need none."""
    states = as_rows(x, name)
    if u is None:
        return states, states[:, :0]
    needed = len(states) - spare
    if hasattr(x, "iloc") and hasattr(u, "iloc") and x.index.dtype.kind == u.index.dtype.kind:
        labels = x.index[:needed]
        if not labels.equals(u.index[:needed]):
            if not (u.index.is_unique and labels.isin(u.index).all()):
                raise ConfregError(
                    f"The rows of u and {name} have different labels. Align them, or pass "
                    "u.to_numpy()."
                )
            u = u.loc[labels]
    inputs = as_rows(u, "u")
    if not needed <= len(inputs) <= len(states):
        raise ConfregError(
            f"u needs one row for each of the {len(states)} rows of {name}; it has {len(inputs)}."
        )
    return states, inputs


def split_runs(x: Any, u: Any, name: str = "x") -> list[tuple[Any, Any]]:
    """Pair each of one or several evenly spaced trajectories with its inputs."""
    if not _is_several(x):
        x, u = [x], [u]
    elif u is None:
        u = [None] * len(x)
    elif isinstance(u, pd.DataFrame | pd.Series) or len(u) != len(x):
        raise ConfregError(
            f"{name} has {len(x)} trajectories, so u must be a list of {len(x)} tables of inputs."
        )
    for run in x:
        _check_even_steps(run, name)
    return list(zip(x, u, strict=True))


def pairs_of_runs(x: Any, u: Any, lags: int, input_lags: int) -> tuple[Array, Array]:
    """Pair each state with the states and inputs before it, newest first."""
    before, after = [], []
    for run, own in split_runs(x, u):
        states, inputs = with_inputs(run, own, spare=1)
        now = np.arange(max(lags, input_lags) - 1, len(states) - 1)
        lagged = [states[now - lag] for lag in range(lags)] + [
            inputs[now - lag] for lag in range(input_lags)
        ]
        before.append(np.hstack(lagged))
        after.append(states[now + 1])
    return np.vstack(before), np.vstack(after)


def _is_several(x: Any) -> bool:
    """Tell trajectories from the rows of one. A list of lists of numbers is rows."""
    if not isinstance(x, list | tuple) or not len(x):
        return np.ndim(x) == 3
    return np.ndim(x[0]) == 2 or (np.ndim(x[0]) == 1 and not isinstance(x[0], list | tuple))


def row_labels(run: Any) -> pd.Index:
    """Return the labels of a table's rows; none for a plain array."""
    if isinstance(run, xr.DataArray):
        index = run.get_index(run.dims[0])
    else:
        index = run.index if hasattr(run, "iloc") else pd.Index([])
    return as_times(as_index(index))


def _check_even_steps(run: Any, name: str) -> None:
    """Refuse rows that are missing or out of order: the jump would be learned as one transition."""
    index = row_labels(run)
    times = getattr(index, "asi8", index.to_numpy())
    if len(times) < 3 or times.dtype.kind not in "iuf":
        return
    steps = np.diff(times.astype(float))
    # Business days are uneven, but lack nothing.
    is_regular = steps.max() <= 1.5 * np.median(steps) or next_labels(index, 1) is not None
    if steps.min() <= 0 or not is_regular:
        raise ConfregError(
            f"The rows of {name} are not evenly spaced in rising time. Sort them and mark gaps by "
            f"rows of NaN, pass a list of unbroken runs, or pass {name}.to_numpy() to take the "
            "rows as consecutive."
        )
