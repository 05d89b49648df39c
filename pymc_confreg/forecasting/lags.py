"""Arrays that hold earlier observations. Their future is what the forecast itself draws."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable

from pymc_confreg.arrays import Array

# The chance, at most, that an unrelated array equals some shift of the observations.
ACCIDENT = 1e-6
# The chance, at most, that an unrelated number equals one that is not whole.
_SAME_FRACTION = 1e-4
# An array may have been through float32.
_ROUNDING = 2e-7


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
            are_equal(self.levels[max(above - 1, 0) : above + 1], np.array(value, float)).any()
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


def are_equal(first: Array, second: Array) -> Array:
    """Compare whole numbers exactly, and others to the precision of float32."""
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
    ends, columns = np.nonzero(are_equal(table, values[-1]))
    n_shifts = table.size
    for back in range(1, min(len(values), len(table))):
        if not len(ends):
            break
        fits = (ends < back) | are_equal(table[ends - back, columns], values[-1 - back])
        ends, columns = ends[fits], columns[fits]
    lags = []
    for end, column in zip(ends.tolist(), columns.tolist(), strict=True):
        overlap = values[-end - 1 :]
        log_chance = np.log(n_shifts) + _log_chance(overlap, table[:, column])
        is_sure = outcome.is_scrambled or log_chance < np.log(ACCIDENT)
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
