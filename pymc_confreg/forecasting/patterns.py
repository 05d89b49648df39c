"""NumPy arrays whose future is plain: a straight line in time, or a repeat."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pymc_confreg.arrays import Array
from pymc_confreg.layout.labels import as_times

FEWEST_REPEATS = 3
_FEWEST_ON_A_LINE = 3
# Roundings that an entry may have gathered. A sine of a large angle has many.
_ROUNDINGS = {np.float32: 4, np.float64: 10_000}
_CALENDAR_FIELDS = (
    "day_of_year",
    "day",
    "day_of_week",
    "days_in_month",
    "month",
    "quarter",
    "year",
    "hour",
)
_SATURDAY = 5


@dataclass(frozen=True)
class Pattern:
    """The next values of an array, and in words how they were found."""

    future: Array
    words: str


class AmbiguousError(Exception):
    """An array fits a pattern, and also something else whose future differs."""


def find_pattern(values: Array, count: int, times: pd.Index | None) -> Pattern | None:
    """Continue a vector by ``count`` entries, if it is a line or a repeat to rounding.

    ``times`` are the labels of the fitted rows and then the new ones, where they are known.
    """
    is_coded = values.dtype.kind in "biu"
    values = values.astype(float)
    if not np.isfinite(values).all():
        return _repeat(values, count, 0.0)
    slack = _slack(values)
    dates = None if times is None else _dates(times)
    by_row = _line(values, np.arange(len(values) + count), slack) if np.ptp(values) else None
    by_time = _line_in(times, values, count, slack) if np.ptp(values) else None
    if by_row and by_time and not np.allclose(by_row.future, by_time.future, 1e-6, slack):
        raise AmbiguousError("a straight line both in the number of the row and in its time")
    pattern = by_row or by_time or _repeat(values, count, slack)
    if pattern and dates is not None:
        _refuse_calendar_fields(values, pattern, dates, slack, is_coded)
    return pattern


def _slack(values: Array) -> float:
    if (values == np.round(values)).all():
        return 0.0
    kind = np.float32 if (values == values.astype(np.float32)).all() else np.float64
    return float(_ROUNDINGS[kind] * np.finfo(kind).eps * np.abs(values).max())


def _line(values: Array, positions: Array, slack: float) -> Pattern | None:
    """Fit a line through the first and last values. ``positions`` go on into the future."""
    n = len(values)
    if n < _FEWEST_ON_A_LINE or positions[n - 1] == positions[0]:
        return None
    slope = (values[-1] - values[0]) / (positions[n - 1] - positions[0])
    line = values[0] + slope * (positions - positions[0])
    allowed = slack or 1e-9
    if np.abs(line[:n] - values).max() > allowed:
        return None
    return Pattern(line[n:], "a straight line")


def _line_in(times: pd.Index | None, values: Array, count: int, slack: float) -> Pattern | None:
    if times is None or len(times) < len(values) + count:
        return None
    times = as_times(times)[-len(values) - count :]
    numbers = times.to_numpy() if times.dtype.kind in "iuf" else getattr(times, "asi8", None)
    return None if numbers is None else _line(values, (numbers - numbers[0]).astype(float), slack)


def _repeat(values: Array, count: int, slack: float) -> Pattern | None:
    def equal(first: Array, second: Array) -> Array:
        return np.isclose(first, second, rtol=0, atol=slack, equal_nan=True)

    if equal(values, values[:1]).all():
        return Pattern(np.full(count, values[-1]), "a constant")
    longest = len(values) // FEWEST_REPEATS
    for period in 1 + np.flatnonzero(equal(values[1 : longest + 1], values[:1])):
        if equal(values, np.resize(values[:period], len(values))).all():
            return Pattern(np.resize(values[-period:], count), f"a repeat of {period}")
    return None


def _dates(times: pd.Index) -> pd.DatetimeIndex | None:
    times = as_times(times)
    if isinstance(times, pd.PeriodIndex):
        return times.to_timestamp()
    return times if isinstance(times, pd.DatetimeIndex) else None


def _refuse_calendar_fields(
    values: Array, pattern: Pattern, dates: pd.DatetimeIndex, slack: float, is_coded: bool
) -> None:
    count = len(pattern.future)
    n = min(len(values), len(dates) - count)
    fields = {name: getattr(dates, name) for name in _CALENDAR_FIELDS}
    fields |= {"week": dates.isocalendar()["week"], "weekend": dates.day_of_week >= _SATURDAY}
    for name, whole in fields.items():
        field = np.asarray(whole, dtype=float)[-n - count :]
        # An index or a flag that has never changed may do so when the calendar does.
        if is_coded and not np.ptp(values) and not np.ptp(field[:n]) and np.ptp(field):
            raise AmbiguousError(f"{pattern.words}, but so far so is the dates' {name!r}")
        future = _as_function_of(field, values[-n:], slack)
        if future is None:
            continue
        is_known = ~np.isnan(future)
        if not np.allclose(future[is_known], pattern.future[is_known], 1e-6, slack):
            raise AmbiguousError(f"{pattern.words}, and also follows the dates' {name!r}")


def _as_function_of(field: Array, values: Array, slack: float) -> Array | None:
    """Return the future of values that follow a calendar field; NaN where it is unknown."""
    past, future = np.split(field, [len(values)])
    if not np.ptp(values):
        # Zeros and ones are intercepts. Any other constant may be the year.
        return future if values[0] > 1 and (past == values).all() else None
    is_counter = values[0] in (0, 1) and (np.diff(values) == 1).all()
    if is_counter and abs(past[0] - values[0]) > 1:
        return None
    order = np.argsort(past, kind="stable")
    if line := _line(values[order], np.concatenate([past[order], future]), slack):
        return line.future
    by_level = pd.Series(values).groupby(past)
    if by_level.size().min() < 2 or (by_level.max() - by_level.min()).max() > slack:
        return None
    return by_level.first().reindex(future).to_numpy()
