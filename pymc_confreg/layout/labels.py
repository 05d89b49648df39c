"""Coordinate labels: matching them, and telling which are times."""

import datetime
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, listing

_TIME_NAMES = {"t", "time", "times", "step", "steps", "horizon", "date", "dates", "period"}
_UNIT_NAMES = ("hour", "day", "week", "month", "quarter", "year")
_ISO_DATE = r"\d{4}-\d{2}(-\d{2}([ T]\d{2}:\d{2}(:\d{2}(\.\d+)?)?)?)?"


def as_index(labels: Any) -> pd.Index:
    """Read labels as a pandas index, with dates as timestamps."""
    labels = getattr(labels, "data", labels) if hasattr(labels, "dims") else labels
    index = pd.Index(labels, tupleize_cols=False)
    if index.dtype == object and len(index):
        if isinstance(index[0], datetime.date):
            return pd.DatetimeIndex(index)
        return pd.Index(list(index), tupleize_cols=False)
    return index.rename(None)


def positions(wanted: pd.Index, available: pd.Index, dim: str) -> Array:
    """Find each wanted label among those available; −1 where it is absent."""
    if wanted.equals(available):
        return np.arange(len(wanted))
    if not available.is_unique:
        repeated = available[available.duplicated()]
        raise ConfregError(f"The labels of {dim!r} repeat ({listing(repeated)}). Give each once.")
    if is_dated(wanted) and wanted.dtype.kind != "m" and available.inferred_type == "string":
        available = pd.DatetimeIndex(pd.to_datetime(available, errors="coerce", format="mixed"))
        if available.isna().all():
            return np.full(len(wanted), -1)
    if all(isinstance(index, pd.DatetimeIndex) for index in (wanted, available)) and (
        wanted.tz is None
    ) != (available.tz is None):
        raise ConfregError(
            f"Only one side's dates of {dim!r} have a time zone. Use tz_localize to make them "
            "alike."
        )
    if isinstance(wanted, pd.PeriodIndex) and isinstance(available, pd.DatetimeIndex):
        return positions(wanted, available.to_period(wanted.freq), dim)
    if isinstance(wanted, pd.DatetimeIndex) and isinstance(available, pd.PeriodIndex):
        wanted = wanted.to_period(available.freq)
    if "f" in (wanted.dtype.kind, available.dtype.kind) and {
        wanted.dtype.kind,
        available.dtype.kind,
    } <= {*"iuf"}:
        # 0.1 * 3 and 0.3 are one label, as are a float32 and its float64.
        order = np.argsort(available.to_numpy())
        ordered = pd.Index(available.to_numpy(dtype=float)[order])
        slack = 1e-4 * np.diff(ordered).min() if len(ordered) > 1 else 1e-9
        found = ordered.get_indexer(wanted.astype(float), method="nearest", tolerance=slack)
        return np.where(found < 0, -1, order[found])
    return available.get_indexer(wanted)


def as_times(labels: pd.Index) -> pd.Index:
    """Read ISO dates that are written as text. Other labels stay as they are."""
    if labels.inferred_type != "string" or not labels.str.fullmatch(_ISO_DATE).all():
        return labels
    dates = pd.to_datetime(labels, format="ISO8601", errors="coerce")
    return labels if dates.hasnans else dates


def is_ordered_kind(labels: pd.Index) -> bool:
    """Tell whether labels are numbers, dates or periods, which have an order of their own."""
    return labels.dtype.kind in "iuf" or is_dated(labels)


def guess_time_dim(labels: Mapping[str, pd.Index]) -> str | None:
    """Pick the dimension along which a trajectory runs: dates, then a name such as "year", then the longest."""

    def likelihood(dim: str) -> tuple[bool, bool, bool, int]:
        index = labels[dim]
        return is_dated(index), is_time_like(dim, index), index.dtype.kind in "iuf", len(index)

    return max(labels, key=likelihood, default=None)


def is_time_like(dim: str, labels: pd.Index) -> bool:
    """Tell whether a dimension has dates for labels, or a name such as "year"."""
    return timeliness(dim, labels) > Timeliness.NONE


class Timeliness(IntEnum):
    """How surely a dimension's name and labels make it time."""

    NONE = 0
    UNIT = 1
    NAMED = 2
    DATED = 3


def timeliness(dim: str, labels: pd.Index) -> Timeliness:
    """Judge a dimension. A unit, such as "month", may also name the seasons of a cycle."""
    if is_dated(as_times(labels)):
        return Timeliness.DATED
    if dim.lower() in _TIME_NAMES:
        return Timeliness.NAMED
    return Timeliness.UNIT if dim.lower() in _UNIT_NAMES else Timeliness.NONE


def coarseness(dim: str) -> int:
    """Rank a dimension that is named as a unit of time, from 1 for hours; 0 for any other."""
    return 1 + _UNIT_NAMES.index(dim.lower()) if dim.lower() in _UNIT_NAMES else 0


def is_dated(labels: pd.Index) -> bool:
    """Tell whether labels are dates, periods or durations."""
    return labels.dtype.kind in "mM" or isinstance(labels, pd.PeriodIndex)


def from_long_form(series: pd.Series) -> xr.DataArray:
    """Make a dimension of each level of a MultiIndex. Text labels keep their order; an unnamed level counts paths."""
    if not series.index.is_unique:
        repeated = series.index[series.index.duplicated()]
        raise ConfregError(
            f"The labels of the Series repeat ({listing(repeated)}). Give each once."
        )
    spare = ("sample" if i == 0 else f"sample_{i}" for i in range(series.index.nlevels))
    series = series.rename_axis([name or next(spare) for name in series.index.names])
    levels = {name: series.index.unique(name) for name in series.index.names}
    return series.to_xarray().reindex(
        {name: seen for name, seen in levels.items() if seen.inferred_type == "string"}
    )
