"""Labels of any common kind as JSON, exactly."""

import datetime
import decimal
import fractions
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dateutil import tz


class _Kind(NamedTuple):
    """A type, the parts that a label of it is stored as, and the way back from those."""

    type: type
    parts: Callable[[Any], Any]
    build: Callable[..., Any]


def _timestamp_parts(label: pd.Timestamp) -> tuple[str, str, Any]:
    return str(label.to_datetime64()), label.unit, label.tz


def _timestamp(utc: str, unit: Any, zone: Any) -> pd.Timestamp:
    moment = pd.Timestamp(np.datetime64(utc, unit))
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _zone_parts(zone: Any) -> tuple[str]:
    """Name a zone as pandas reads it. ZoneInfo has a ``key``, and pytz a ``zone``."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if isinstance(zone, tz.tzfile):
        name = "dateutil/" + zone._filename.rpartition("zoneinfo/")[2]  # type: ignore[attr-defined]
    if name is None:
        raise TypeError(f"the time zone {zone!r} has no name")
    return (name,)


def _offset_parts(zone: datetime.tzinfo) -> tuple[Any, Any]:
    return zone.utcoffset(None), zone.tzname(None)


# The keys are part of the format. A subclass comes before its base.
_KINDS = {
    "tuple": _Kind(tuple, tuple, lambda *parts: parts),
    "NA": _Kind(type(pd.NA), lambda _: (), lambda: pd.NA),
    "NaT": _Kind(type(pd.NaT), lambda _: (), lambda: pd.NaT),
    "timestamp": _Kind(pd.Timestamp, _timestamp_parts, _timestamp),
    "datetime": _Kind(
        datetime.datetime, lambda x: (x.date(), x.timetz()), datetime.datetime.combine
    ),
    "date": _Kind(datetime.date, lambda x: (x.isoformat(),), datetime.date.fromisoformat),
    "time": _Kind(
        datetime.time,
        lambda x: (x.hour, x.minute, x.second, x.microsecond, x.tzinfo),
        datetime.time,
    ),
    "duration": _Kind(
        pd.Timedelta,
        lambda x: (x.to_timedelta64().astype(np.int64), x.unit),
        lambda count, unit: pd.Timedelta(np.timedelta64(count, unit)),
    ),
    "timedelta": _Kind(
        datetime.timedelta, lambda x: (x.days, x.seconds, x.microseconds), datetime.timedelta
    ),
    "period": _Kind(
        pd.Period,
        lambda x: (x.ordinal, x.freqstr),
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "interval": _Kind(pd.Interval, lambda x: (x.left, x.right, x.closed), pd.Interval),
    "decimal": _Kind(decimal.Decimal, lambda x: (str(x),), decimal.Decimal),
    "fraction": _Kind(fractions.Fraction, lambda x: x.as_integer_ratio(), fractions.Fraction),
    "complex": _Kind(complex, lambda x: (x.real, x.imag), complex),
    "bytes": _Kind(bytes, lambda x: (x.hex(),), bytes.fromhex),
    "offset": _Kind(datetime.timezone, _offset_parts, datetime.timezone),
    "dateutil_offset": _Kind(
        tz.tzoffset, _offset_parts, lambda offset, name: tz.tzoffset(name, offset)
    ),
    "dateutil_utc": _Kind(tz.tzutc, lambda _: (), tz.tzutc),
    "zone": _Kind(datetime.tzinfo, _zone_parts, lambda name: pd.DatetimeTZDtype(tz=name).tz),
    "categories": _Kind(
        pd.CategoricalDtype,
        lambda x: (x.ordered, *x.categories),
        lambda ordered, *categories: pd.CategoricalDtype(categories, ordered),
    ),
}


def to_text(label: Any) -> str:
    """Write a label. Raise ``TypeError`` if it is of no known kind."""
    return json.dumps(_tagged(label))


def from_text(text: str) -> Any:
    """Read a label."""
    return json.loads(text, object_hook=_untagged)


def _tagged(label: Any) -> Any:
    if isinstance(label, np.generic) and label.dtype.kind not in "mM":
        label = label.item()
    if label is None or type(label) in (str, int, float, bool):
        return label
    for name, kind in _KINDS.items():
        if isinstance(label, kind.type):
            return {name: [_tagged(part) for part in kind.parts(label)]}
    raise TypeError(f"{label!r} is of type {type(label).__name__}")


def _untagged(entry: dict[str, list[Any]]) -> Any:
    ((name, parts),) = entry.items()
    return _KINDS[name].build(*parts)
