"""The labels that follow those of a series."""

import numpy as np
import pandas as pd

from pymc_confreg.errors import ModelError, listing
from pymc_confreg.layout.labels import as_index, as_times, is_ordered_kind, positions

_LAST_DAY = 31
_WORKING_DAYS = 5
# Exchanges close on about 4% of weekdays. A series that lacks many more has some other rhythm.
_MOST_HOLIDAYS = 0.1
# Steps between labels that are stored as float32 differ by about this much.
_STEP_TOLERANCE = 1e-4


def check_rising(labels: pd.Index, dim: str) -> None:
    """Refuse times that are out of order: the end of such a series is not its newest point."""
    times = as_times(labels)
    if is_ordered_kind(times) and not times.is_monotonic_increasing:
        order = "run backwards" if times.is_monotonic_decreasing else "are not in rising order"
        raise ModelError(
            f"The labels of {dim!r} {order}, so the series does not end at its newest point. "
            "Sort the data by time and fit again."
        )


def are_later(past: pd.Index, new: pd.Index) -> bool:
    """Tell whether new labels rise, and all come after the past ones."""
    past, new = as_times(past), as_times(new)
    if not _are_comparable(past, new):
        return False
    return new.is_monotonic_increasing and bool(new[0] > past.max())


def _are_comparable(past: pd.Index, new: pd.Index) -> bool:
    if past.dtype.kind in "iuf":
        return new.dtype.kind in "iuf"
    is_same_zone = (getattr(past, "tz", None) is None) == (getattr(new, "tz", None) is None)
    return is_ordered_kind(past) and type(past) is type(new) and is_same_zone


def follows(past: pd.Index, new: pd.Index) -> bool:
    """Tell whether later labels go on from the past ones, and are spaced as those are."""
    past, new = as_times(past), as_times(new).unique()
    expected = next_labels(past, len(new))
    if expected is not None and (positions(new, expected, "time") == np.arange(len(new))).all():
        return True
    times = past.unique().sort_values().append(new)
    gaps = np.diff(times.to_numpy() if times.dtype.kind in "iuf" else times.asi8)
    seen, coming = gaps[: -len(new)], gaps[-len(new) :]
    return not len(seen) or bool(seen.min() <= coming.min() and coming.max() <= seen.max())


def check_following(past: pd.Index, new: pd.Index, dim: str) -> None:
    """Refuse future labels that are out of order, or not after the past ones."""
    check_rising(new, dim)
    if _are_comparable(as_times(past), as_times(new)) and not are_later(past, new):
        raise ModelError(
            f"The future labels of {dim!r} begin at {new[0]}, but the fitted ones go on to "
            f"{past[-1]}. Pass those that follow them."
        )


def continue_labels(past: pd.Index, steps: int, dim: str) -> pd.Index:
    """Return the next ``steps`` labels, or refuse if they are unknown."""
    check_rising(past, dim)
    following = next_labels(past, steps)
    if following is None:
        raise ModelError(
            f"The labels of {dim!r} are not evenly spaced numbers, dates or periods (they end "
            f"{listing(past[-3:])}), so the next ones are unknown. Pass coords={{{dim!r}: "
            f"<{steps} future labels>}}."
        )
    return following


def next_labels(past: pd.Index, steps: int) -> pd.Index | None:
    """Return the labels that follow regular, rising ones; None after any others."""
    past = as_times(past)
    if not (is_ordered_kind(past) and past.is_monotonic_increasing and past.is_unique):
        return None
    is_dates = isinstance(past, pd.DatetimeIndex)
    rules = (
        (_same_day_of_month, _by_frequency, _by_step, _working_days) if is_dates else (_by_step,)
    )
    found = (rule(past, steps) for rule in rules)
    return next((labels for labels in found if labels is not None), None)


def _same_day_of_month(past: pd.DatetimeIndex, steps: int) -> pd.Index | None:
    """Go by months. The 15th of July, August and September are also 31 days apart."""
    months = np.diff(12 * past.year + past.month)
    day = _LAST_DAY if past.is_month_end.all() else int(past.day.max())
    is_on_day = past.day == np.minimum(day, past.days_in_month)
    if len(set(months)) != 1 or not months[0] or not is_on_day.all() or len(set(past.time)) > 1:
        return None
    offsets = (pd.DateOffset(months=k * int(months[0]), day=day) for k in range(1, steps + 1))
    return pd.DatetimeIndex([past[-1] + offset for offset in offsets]).as_unit(past.unit)


def _by_frequency(past: pd.DatetimeIndex, steps: int) -> pd.Index | None:
    frequency = pd.DatetimeIndex(past, freq="infer").freq
    return pd.date_range(past[-1], periods=steps + 1, freq=frequency)[1:] if frequency else None


def _by_step(past: pd.Index, steps: int) -> pd.Index | None:
    if len(past) == 1 and past.dtype.kind in "mM":
        return None
    numbers = past.to_numpy() if past.dtype.kind in "iuf" else past.asi8
    gaps = np.diff(numbers)
    tolerance = _STEP_TOLERANCE if past.dtype.kind == "f" else 0
    if not np.allclose(gaps, gaps[:1], rtol=tolerance, atol=0):
        return None
    gap = past[-1] - past[-2] if len(past) > 1 else 1
    return as_index([past[-1] + k * gap for k in range(1, steps + 1)])


def _working_days(past: pd.DatetimeIndex, steps: int) -> pd.Index | None:
    """Go on by weekdays after a series that lacks only a few of them."""
    if len(set(past.time)) > 1 or (past.day_of_week >= _WORKING_DAYS).any():
        return None
    holidays = len(pd.date_range(past[0], past[-1], freq="B")) - len(past)
    if len(past) < _WORKING_DAYS or holidays > max(1, _MOST_HOLIDAYS * len(past)):
        return None
    return pd.date_range(past[-1], periods=steps + 1, freq="B")[1:]
