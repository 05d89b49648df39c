"""Arrays that were computed from earlier observations outside the model, and so have no future."""

import math

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.forecasting.lags import ACCIDENT, Outcome, are_equal
from pymc_confreg.forecasting.patterns import find_pattern

# The search for functions of recent observations: how far back, and on how many rows.
_LONGEST_WINDOW = 60
_ROWS_COMPARED = 400
_FEWEST_DISTINCT = 10
_SPARE_ROWS = 12
# As shares of a feature's largest step: an error that is rounding, and a term that is none.
_EXACT, _NEGLIGIBLE = 1e-5, 1e-3


def is_made_from(values: Array, outcome: Outcome, from_lag: int) -> bool:
    """Tell whether a vector is computed from an outcome's values ``from_lag`` or more rows back.

    This finds rearrangements, rising or falling functions of one lag, thresholds of one, and sums
    of earlier ones: rolling, running or fading.
    """
    values = values[-_ROWS_COMPARED:].astype(float)
    return any(_follows(values, series, from_lag) for series in outcome.table.T)


def _follows(values: Array, series: Array, from_lag: int) -> bool:
    n = min(len(values), len(series))
    # The first entries of a lagged feature are often filled in. A long window leaves few rows.
    windows = {min(_LONGEST_WINDOW, length) for length in ((n - 1) // 3, (n - _SPARE_ROWS) // 2)}
    for window in sorted(window for window in windows if window > 0):
        rows = np.arange(-(n - window), 0)
        lagged = series[rows[:, None] - np.arange(window + 1)]
        own = values[rows]
        if not (np.isfinite(lagged).all() and np.isfinite(own).all() and np.ptp(own)):
            continue
        if len(np.unique(values)) < _FEWEST_DISTINCT:
            is_found = _is_a_threshold(own, lagged, from_lag)
        else:
            is_found = _is_rearranged(values, series) or _is_a_function(own, lagged, from_lag)
            is_found = is_found or _is_a_sum(own, lagged, values[rows - 1], from_lag)
        if is_found and _is_noisy(lagged):
            return True
    return False


def _is_noisy(lagged: Array) -> bool:
    """Rule out observations without noise, which are a function of time, as covariates are."""
    return bool(np.linalg.matrix_rank(lagged - lagged.mean(axis=0), rtol=1e-5) == lagged.shape[1])


def _is_rearranged(values: Array, series: Array) -> bool:
    distinct = np.unique(values[np.isfinite(values)])
    fractions = distinct[distinct != np.round(distinct)].astype(np.float32)
    n = min(len(values), len(series))
    is_current = are_equal(values[-n:], series[-n:]).all()
    return bool(
        not is_current and np.isin(fractions, series.astype(np.float32)).sum() > len(distinct) / 2
    )


def _is_a_sum(own: Array, lagged: Array, before: Array, from_lag: int) -> bool:
    """Tell whether each value is a weighted sum of recent observations, and of the one ``before``."""
    target = own - own.mean()
    for terms in (lagged, np.column_stack([lagged, np.nan_to_num(before)])):
        centred = terms - terms.mean(axis=0)
        weights = np.linalg.lstsq(centred, target)[0]
        if np.abs(centred @ weights - target).max() < _EXACT * np.abs(np.diff(target)).max():
            shares = np.abs(weights) * np.abs(centred).max(axis=0) / np.abs(np.diff(target)).max()
            is_carried = terms is not lagged and shares[0] > _NEGLIGIBLE
            return bool(is_carried or (shares[from_lag : lagged.shape[1]] > _NEGLIGIBLE).any())
    return False


def turns(values: Array) -> int:
    """Count the times that a vector changes its direction."""
    steps = np.sign(np.diff(values))
    return int(np.count_nonzero(np.diff(steps[steps != 0])))


def _monotone_in(own: Array, lagged: Array) -> Array:
    """Mark the lags of which the values are a function that only rises, or only falls."""
    order = np.argsort(lagged, axis=0)
    steps = np.diff(own[order], axis=0)
    is_tied = np.diff(np.take_along_axis(lagged, order, axis=0), axis=0) == 0
    is_function = ~(is_tied & (steps != 0)).any(axis=0)
    return is_function & ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0))


def _is_a_function(own: Array, lagged: Array, from_lag: int) -> bool:
    return turns(own) >= _FEWEST_DISTINCT // 2 and bool(_monotone_in(own, lagged)[from_lag:].any())


def _is_a_threshold(own: Array, lagged: Array, from_lag: int) -> bool:
    """Tell a regime that an earlier observation sets from a dummy with a strong effect."""
    is_monotone = _monotone_in(own, lagged)
    arrangements = math.comb(len(own), turns(own) // 2)
    is_sure = arrangements > 2 * lagged.shape[1] / ACCIDENT
    if not (is_sure and is_monotone[from_lag:].any()) or is_monotone[0]:
        return False
    return find_pattern(own, 1, None) is None
