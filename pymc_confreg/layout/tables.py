"""Which way the paths in a DataFrame run."""

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.labels import as_index, is_time_like

_ROWS, _COLUMNS = 0, 1
# These never name time, whatever their labels. A name that is not known is refused, not guessed at.
_COUNTING_NAMES = {"sample", "draw", "path", "trajectory", "run", "replicate", "simulation", "sim"}
_COUNTING_NAMES |= {"member", "scenario", "series", "subject", "patient", "unit", "id"}
_PLAIN_LEVELS = (None, "chain", "draw")
# Labels of these kinds measure something, perhaps time.
_MEASURED_KINDS = ("floating", "time", "interval")


def from_wide_form(table: pd.DataFrame, time_dim: str | None) -> xr.DataArray:
    """Label a table with one axis of time, and one that counts paths."""
    values = table.to_numpy(dtype=float, na_value=np.nan)
    labels = [as_index(axis) for axis in table.axes]
    names = [axis.name for axis in table.axes]
    if set(names) == {"chain", "draw"}:
        return xr.DataArray(values, labels, names)
    along = _time_axis(table, time_dim)
    dims = ["sample", "sample"]
    dims[along] = _time_name(table, along, time_dim)
    return xr.DataArray(values, labels, dims)


def _time_axis(table: pd.DataFrame, time_dim: str | None) -> int:
    """Go by ``time_dim``, then by names and labels. With none of those, each row is a path."""
    names = [axis.name for axis in table.axes]
    if time_dim is not None and names.count(time_dim) == 1:
        return names.index(time_dim)
    counting = [_counts_paths(name) for name in names]
    if sum(counting) == 1:
        return counting.index(False)
    timely = [is_time_like(str(axis.name), as_index(axis)) for axis in table.axes]
    if sum(timely) == 1:
        return timely.index(True)
    is_named = any(name not in _PLAIN_LEVELS for axis in table.axes for name in axis.names)
    if any(timely) or is_named or table.index.inferred_type in _MEASURED_KINDS:
        raise ConfregError(
            f"Cannot tell whether time runs down the rows ({names[_ROWS]!r}) or along the columns "
            f"({names[_COLUMNS]!r}) of this table. Pass the name of the axis of time as time_dim; "
            "if it has no single name, give it one with rename_axis or set_axis."
        )
    return _COLUMNS


def _counts_paths(name: object) -> bool:
    word = str(name).lower().removesuffix("_id")
    return word in _COUNTING_NAMES or word.removesuffix("s") in _COUNTING_NAMES


def _time_name(table: pd.DataFrame, along: int, time_dim: str | None) -> str:
    name = table.axes[along].name
    if along == _COLUMNS:
        return name or ("step" if table.index.name else "time")
    is_calendar = isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex)
    return "time" if not name or (is_calendar and name != time_dim) else name
