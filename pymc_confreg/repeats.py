"""Draws that are copies of one another, as resampling makes them, and what they are then worth."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pymc_confreg.arrays import Array

# A trace with no more whole-number columns than this may hold nothing but functions of them.
_FEW_COLUMNS = 4
# Whole-number paths that change this often are not equal by chance.
_MANY_CHANGES = 8
# Hashing makes several copies of what it is given.
_HASHED_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Repeats:
    """How the draws of a trace repeat.

    Attributes
    ----------
    origins : ndarray
        A number for each draw, which its copies share. Ties of discrete values are no copies.
    is_stuck : bool
        Whether no chain ever moves.
    """

    origins: Array
    is_stuck: bool

    @classmethod
    def of(cls, variables: Iterable[Array], grid: Array, are_paths: bool = False) -> Repeats:
        """Compare draws in all variables, each shaped (chains × draws, ...), the smallest first."""
        tables, kinds = [], np.zeros(grid.size, dtype=int)
        for values in variables:
            tables.append(values.reshape(grid.size, -1))
            kinds = _refined(kinds, tables[-1])
            if kinds.max() + 1 == grid.size:
                return cls(kinds, is_stuck=grid.shape[1] == 1)
        is_stuck = bool((kinds[grid] == kinds[grid[:, :1]]).all())
        is_copy = _are_no_ties(tables, kinds, are_paths)[kinds]
        return cls(np.where(is_copy, kinds, kinds.max() + 1 + np.arange(grid.size)), is_stuck)

    def worth(self, draws: Array) -> float:
        """Return (Σm)² / Σm², for the multiplicities m among some draws."""
        return draws.size**2 / _sum_of_squares(self.origins[draws])

    def scatter(self, grid: Array) -> float:
        """Return the share of an ESS that is left by the copies which autocorrelation cannot see.

        Those in a row, as a sampler's rejections are, it has already seen.
        """
        origins = self.origins[grid]
        runs = np.cumsum(np.diff(origins, prepend=-1) != 0)
        return _sum_of_squares(runs) / _sum_of_squares(origins)


def _sum_of_squares(labels: Array) -> float:
    return max(float(np.square(np.bincount(labels.ravel()), dtype=float).sum()), 1.0)


def row_hashes(table: Array) -> Array:
    """Hash each row of a table."""
    odd_weights = 2 * np.arange(table.shape[1], dtype=np.uint64) + 1
    sums = []
    for rows in np.array_split(table, 1 + table.size // _HASHED_AT_ONCE):
        hashes = pd.util.hash_array((rows + 0.0).ravel(), categorize=False).reshape(rows.shape)
        sums.append((hashes * odd_weights).sum(axis=1))
    return np.concatenate(sums)


def _refined(kinds: Array, table: Array) -> Array:
    """Split the kinds of draws further, by the rows of a table."""
    tied = np.bincount(kinds)[kinds] > 1
    rows = np.zeros(len(kinds), dtype=int)
    rows[tied] = pd.factorize(row_hashes(table[tied]))[0]
    return pd.factorize(kinds * len(kinds) + rows)[0]


def _are_no_ties(tables: list[Array], kinds: Array, are_paths: bool) -> Array:
    """Tell for each kind of draw whether chance would not give it twice."""
    first = np.unique(kinds, return_index=True)[1]
    distinct = np.nan_to_num(np.hstack([np.zeros((len(first), 0)), *(t[first] for t in tables)]))
    varying = distinct[:, np.ptp(distinct, axis=0) > 0] if len(first) > 1 else distinct
    is_fraction = varying != np.round(varying)
    if are_paths:
        changes = np.count_nonzero(np.diff(distinct), axis=1)
        is_flat = (changes == 0) & (distinct.shape[1] > 1)
        return (is_fraction.any(axis=1) & ~is_flat) | (changes >= _MANY_CHANGES)
    whole = varying[:, ~is_fraction.any(axis=0)]
    if 0 < whole.shape[1] <= _FEW_COLUMNS and len(np.unique(whole, axis=0)) == len(first):
        return np.zeros(len(first), dtype=bool)
    return is_fraction.any(axis=1)
