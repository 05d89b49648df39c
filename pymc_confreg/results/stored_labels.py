"""Coordinates as netCDF can hold them, and back.

Labels are stored as in format 1 wherever that gives them back, since every release and any netCDF
tool reads those. The others are spelt out as text, which takes format 2.
"""

import contextlib
import json
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError
from pymc_confreg.results.label_text import from_text, to_text

type Coded = tuple[pd.Index | Array, dict[str, Any]]

_SPELT_OUT = "label_type"
_CODING_ATTRS = ("period", "time_zone", "json", "resolution", _SPELT_OUT)
# xarray reads times as 64 bits of nanoseconds, from 1970 and from the first of them.
_LONGEST_SPAN = np.timedelta64(290 * 365, "D")
_FAILURES = (TypeError, ValueError, KeyError, OverflowError)


def to_stored(data: xr.Dataset) -> xr.Dataset:
    """Recode the labels that netCDF has no type for. Refuse those that would not come back."""
    coords = {}
    for name, coord in data.coords.items():
        if coord.ndim == 1:
            values, attrs = _code(name, coord.to_index().to_flat_index())
            coords[name] = (coord.dims, np.array(values), coord.attrs | attrs)
    return data.drop_vars(coords).assign_coords(coords).copy(deep=True).drop_encoding()


def from_stored(data: xr.Dataset) -> xr.Dataset:
    """Undo :func:`to_stored`."""
    coords = {}
    for name, coord in data.coords.items():
        if any(key in coord.attrs for key in _CODING_ATTRS):
            attrs = {key: value for key, value in coord.attrs.items() if key not in _CODING_ATTRS}
            coords[name] = (coord.dims, _decode(coord.to_index(), coord.attrs), attrs)
    return data.assign_coords(coords).drop_encoding()


def format_needed(stored: xr.Dataset) -> int:
    """Return the first format that has these labels."""
    return 2 if any(_SPELT_OUT in coord.attrs for coord in stored.coords.values()) else 1


def _code(name: Hashable, labels: pd.Index) -> Coded:
    with contextlib.suppress(*_FAILURES):
        return _checked(labels, *_as_in_format_1(labels))
    try:
        return _checked(labels, *_spelt_out(labels))
    except _FAILURES as error:
        raise ConfregError(
            f"The labels of {name!r} cannot be saved: {error}. Use numbers, text, dates in a named "
            "time zone, periods, intervals, or tuples of them."
        ) from error


def _checked(labels: pd.Index, values: pd.Index | Array, attrs: dict[str, Any]) -> Coded:
    if attrs and not _are_alike(labels, _decode(pd.Index(values), attrs)):
        raise ValueError("they would come back changed")
    return values, attrs


def _are_alike(labels: pd.Index, others: pd.Index) -> bool:
    if labels.dtype != others.dtype or not labels.equals(others):
        return False
    # pandas finds 1 equal to True, and a time zone to any other with its offset.
    count = len(labels) if labels.dtype == object else 1
    return list(map(to_text, labels[:count])) == list(map(to_text, others[:count]))


def _as_in_format_1(labels: pd.Index) -> Coded:
    if isinstance(labels, pd.PeriodIndex):
        return _within_reach(labels.to_timestamp()), {"period": labels.freqstr}
    if isinstance(labels, pd.DatetimeIndex) and labels.tz is not None:
        attrs = {"time_zone": str(labels.tz), "resolution": labels.unit}
        return _within_reach(labels.tz_convert(None)), attrs
    if isinstance(labels, pd.DatetimeIndex | pd.TimedeltaIndex):
        return _within_reach(labels), {"resolution": labels.unit}
    if isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "biuf":
        return labels, {}
    is_nullable = getattr(labels.dtype, "na_value", None) is pd.NA
    if labels.inferred_type == "string" and not is_nullable and all(map(_is_plain_text, labels)):
        return np.array(labels.tolist()), {}
    return np.array([json.dumps(label, default=_number) for label in labels]), {"json": 1}


def _within_reach(times: pd.DatetimeIndex | pd.TimedeltaIndex) -> pd.Index:
    days = times.as_unit("ns").to_numpy().astype(f"{times.dtype.kind}8[D]")
    if times.hasnans or days.max() - days.min() > _LONGEST_SPAN:
        raise OverflowError
    return times


def _is_plain_text(label: Any) -> bool:
    return isinstance(label, str) and label.isprintable()


def _number(label: Any) -> Any:
    if not isinstance(label, np.generic):
        raise TypeError
    return label.item()


def _spelt_out(labels: pd.Index) -> Coded:
    dtype: Any = str(labels.dtype)
    if isinstance(labels, pd.CategoricalIndex):
        dtype = labels.dtype
    elif isinstance(labels, pd.DatetimeIndex | pd.IntervalIndex):
        dtype = None  # The labels tell it, and its name may not tell their time zone.
    return np.array([to_text(label) for label in labels]), {_SPELT_OUT: to_text(dtype)}


def _decode(values: pd.Index, attrs: Mapping[Any, Any]) -> pd.Index:
    if _SPELT_OUT in attrs:
        labels = [from_text(text) for text in values]
        return pd.Index(labels, dtype=from_text(attrs[_SPELT_OUT]), tupleize_cols=False)
    if "json" in attrs:
        labels = [json.loads(text) for text in values]
        labels = [tuple(label) if isinstance(label, list) else label for label in labels]
        return pd.Index(labels, tupleize_cols=False)
    if "period" in attrs:
        return values.to_period(attrs["period"])
    if "resolution" in attrs:
        values = values.as_unit(attrs["resolution"])
    if "time_zone" in attrs:
        return values.tz_localize("UTC").tz_convert(attrs["time_zone"])
    return values
