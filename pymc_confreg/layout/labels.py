"""Coordinate labels: matching them, continuing them, and telling which are times."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, ModelError, listing

_TIME_NAMES = {"t", "time", "times", "step", "steps", "horizon", "date", "dates", "period"}
_TIME_NAMES |= {"hour", "day", "week", "month", "quarter", "year"}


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
    if _is_dated(wanted) and wanted.dtype.kind != "m" and available.inferred_type == "string":
        available = pd.DatetimeIndex(pd.to_datetime(available, errors="coerce", format="mixed"))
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


def continue_labels(past: pd.Index, steps: int, dim: str) -> pd.Index:
    """Return the next ``steps`` labels of evenly spaced, rising numbers, dates or periods."""
    if past.is_monotonic_decreasing and len(past) > 1 and past.dtype.kind in "iufM":
        raise ModelError(
            f"The labels of {dim!r} run backwards, so the end of the series is its oldest point. "
            "Sort the data by time and fit again."
        )
    if isinstance(past, pd.DatetimeIndex) and (
        frequency := pd.DatetimeIndex(past, freq="infer").freq
    ):
        return pd.date_range(past[-1], periods=steps + 1, freq=frequency)[1:]
    if isinstance(past, pd.PeriodIndex) or past.dtype.kind in "iufmM":
        numbers = (
            past.asi8 if hasattr(past, "asi8") and past.dtype.kind not in "iuf" else past.to_numpy()
        )
        gaps = np.diff(numbers) if len(past) > 1 else np.ones(1, dtype=int)
        if gaps[0] > 0 and np.allclose(gaps, gaps[0], rtol=1e-4 * (past.dtype.kind == "f"), atol=0):
            gap = past[-1] - past[-2] if len(past) > 1 else 1
            return as_index([past[-1] + k * gap for k in range(1, steps + 1)])
    raise ModelError(
        f"The labels of {dim!r} are not evenly spaced numbers, dates or periods (they end "
        f"{listing(past[-3:])}), so the next ones are unknown. Pass coords={{{dim!r}: <{steps} "
        "future labels>}."
    )


def guess_time_dim(labels: Mapping[str, pd.Index]) -> str | None:
    """Pick the dimension along which a trajectory runs: dates, then a name such as "year", then the longest."""

    def likelihood(dim: str) -> tuple[bool, bool, bool, int]:
        index = labels[dim]
        return _is_dated(index), is_time_like(dim, index), index.dtype.kind in "iuf", len(index)

    return max(labels, key=likelihood, default=None)


def is_time_like(dim: str, labels: pd.Index) -> bool:
    """Tell whether a dimension has dates for labels, or a name such as "year"."""
    return _is_dated(labels) or dim.lower() in _TIME_NAMES


def _is_dated(labels: pd.Index) -> bool:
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
