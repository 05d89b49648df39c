"""Arrays that hold earlier observations. Their future is what the forecast itself draws."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from pymc_confreg.arrays import Array

# The chance, at most, that an unrelated array equals some shift of the observations.
_ACCIDENT = 1e-6
# The chance, at most, that an unrelated number equals one that is not whole.
_SAME_FRACTION = 1e-4
# An array may have been through float32.
_ROUNDING = 2e-7
# The search for functions of recent observations: how far back, and on how many rows.
_LONGEST_WINDOW = 60
_ROWS_COMPARED = 400
_FEWEST_DISTINCT = 10


@dataclass(frozen=True)
class Outcome:
    """The observations of a variable as a (time, column) table, with ``axis`` taken as time.

    Where they are ``is_scrambled``, that is replaced by random numbers, no match is an accident.
    """

    variable: Variable
    axis: int
    table: Array
    is_scrambled: bool = False

    @cached_property
    def levels(self) -> Array:
        """The distinct observations, in order."""
        return np.unique(self.table)

    def holds(self, value: float) -> bool:
        """Tell whether any observation equals a value."""
        above = np.searchsorted(self.levels, value)
        return bool(
            _equal(self.levels[max(above - 1, 0) : above + 1], np.array(value, float)).any()
        )


@dataclass(frozen=True, eq=False)
class Lag:
    """A vector is a column of an outcome, and ends ``steps`` rows before that does."""

    outcome: Outcome
    column: int
    steps: int
    is_sure: bool


def as_table(array: Array, axis: int) -> Array:
    """Shape an array as (time, column)."""
    moved = np.moveaxis(np.asarray(array), axis, 0)
    return moved.reshape(len(moved), -1)


def _equal(first: Array, second: Array) -> Array:
    is_whole = (first == np.round(first)) & (second == np.round(second))
    return np.where(is_whole, first == second, np.isclose(first, second, _ROUNDING, 0))


def find_lag(values: Array, outcomes: list[Outcome], column: int) -> Lag | None:
    """Find the one shift of an outcome that a vector equals wherever the two overlap.

    Of several outcomes' columns that are alike, the one numbered ``column`` is taken.
    """
    possible = [outcome for outcome in outcomes if outcome.holds(values[-1])]
    lags = [lag for outcome in possible for lag in _shifts(values.astype(float), outcome)]
    sure = [lag for lag in lags if lag.is_sure]
    found = sure or lags
    if len({lag.steps for lag in found}) != 1:
        return None
    return next((lag for lag in found if lag.column == column), found[0])


def _shifts(values: Array, outcome: Outcome) -> list[Lag]:
    table = outcome.table
    ends, columns = np.nonzero(_equal(table, values[-1]))
    n_shifts = table.size
    for back in range(1, min(len(values), len(table))):
        if not len(ends):
            break
        fits = (ends < back) | _equal(table[ends - back, columns], values[-1 - back])
        ends, columns = ends[fits], columns[fits]
    lags = []
    for end, column in zip(ends.tolist(), columns.tolist(), strict=True):
        overlap = values[-end - 1 :]
        log_chance = np.log(n_shifts) + _log_chance(overlap, table[:, column])
        is_sure = outcome.is_scrambled or log_chance < np.log(_ACCIDENT)
        if is_sure or (2 * len(overlap) > len(values) and np.ptp(table[:, column])):
            lags.append(Lag(outcome, column, len(table) - 1 - end, bool(is_sure)))
    return lags


def _log_chance(values: Array, observations: Array) -> float:
    """Judge how likely a series like the observations is to hold just these values."""
    fractions = np.unique(values[values != np.round(values)])
    levels, counts = np.unique(observations, return_counts=True)
    shares = counts[np.searchsorted(levels, values).clip(max=len(levels) - 1)] / len(observations)
    # A value that only repeats the one before is no new evidence.
    is_change = np.diff(values, prepend=np.nan) != 0
    return min(np.log(shares[is_change]).sum(), len(fractions) * np.log(_SAME_FRACTION))


def is_made_from(values: Array, outcome: Outcome, from_lag: int) -> bool:
    """Tell whether a vector is computed from an outcome's values ``from_lag`` or more rows back.

    This finds rearrangements, rising or falling functions of one lag, and sums of recent ones.
    """
    values = values[-_ROWS_COMPARED:].astype(float)
    distinct = np.unique(values[np.isfinite(values)])
    if len(distinct) < _FEWEST_DISTINCT:
        return False
    return any(_follows(values, distinct, series, from_lag) for series in outcome.table.T)


def _follows(values: Array, distinct: Array, series: Array, from_lag: int) -> bool:
    n = min(len(values), len(series))
    window = min(_LONGEST_WINDOW, (n - 1) // 3)
    # The first entries of a lagged feature are often filled in.
    rows = np.arange(-(n - window), 0)
    lagged = series[rows[:, None] - np.arange(window + 1)]
    if not (np.isfinite(lagged).all() and np.isfinite(values[rows]).all()):
        return False
    lagged = lagged - lagged.mean(axis=0)
    if np.linalg.matrix_rank(lagged, rtol=1e-5) <= window:
        # Observations without noise are themselves a function of time, as covariates are.
        return False
    fractions = distinct[distinct != np.round(distinct)].astype(np.float32)
    is_rearranged = np.isin(fractions, series.astype(np.float32)).sum() > len(distinct) / 2
    if is_rearranged and not _equal(values[rows], series[rows]).all():
        return True
    target = values[rows] - values[rows].mean()
    if not target.any():
        return False
    weights = np.linalg.lstsq(lagged, target)[0]
    if np.abs(lagged @ weights - target).max() < 1e-5 * np.abs(target).max():
        return bool(np.abs(weights[from_lag:]).max(initial=0) > 1e-4 * np.abs(weights).max())
    ranks = pd.Series(target).rank().to_numpy()
    turns = np.count_nonzero(np.diff(np.sign(np.diff(target))))
    lagged_ranks = pd.DataFrame(lagged[:, from_lag:]).rank().to_numpy().T
    is_monotone = any(
        (own == ranks).all() or (own + ranks == len(ranks) + 1).all() for own in lagged_ranks
    )
    return bool(is_monotone and turns >= _FEWEST_DISTINCT // 2)
