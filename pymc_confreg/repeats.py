"""Draws that are copies of one another, as resampling makes them, and what they are then worth."""

import math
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
# Of each variable, so many columns are searched for copies of their own.
_COLUMNS_SEARCHED = 8
# A continuous quantity may rest on a few values, as a clipped one does on its limits.
_FEW_ATOMS = 4
# If a smaller share of the values come back, rounding may be the cause, and little is lost.
_MATERIAL_SHARE = 0.05
# A number of so few digits was typed or rounded, not drawn.
_TYPED_DIGITS = 4
_SINGLE_PRECISION = 2e-7
# Levels lie on a grid if neighbouring gaps agree to a factor more often than a share. Among random
# numbers those shares are 0.00005 and 0.2. The first finds rounding, the second a curved grid.
_GRID_SIGNS = ((1.0001, 0.02), (1.5, 0.7))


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
        """Compare draws, given as variables shaped (chains × draws, ...), the smallest first."""
        tables = [values.reshape(grid.size, -1) for values in variables]
        whole = cls._of_whole_draws(tables, grid, are_paths)
        if are_paths:
            return whole
        # A variable that was drawn after resampling makes all draws differ, but adds no evidence.
        partial = _copies_by_column(tables)
        if not partial:
            return whole
        candidates = [whole.origins] if _comes_back(_run_counts(whole.origins)) else []
        origins = max(_finest([*candidates, *partial]), key=_sum_of_squares)
        return cls(origins, whole.is_stuck)

    @classmethod
    def _of_whole_draws(cls, tables: list[Array], grid: Array, are_paths: bool) -> Repeats:
        """Find the draws that agree in all variables."""
        kinds = np.zeros(grid.size, dtype=int)
        for table in tables:
            kinds = _refined(kinds, table)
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


def _copies_by_column(tables: list[Array]) -> list[Array]:
    """Label the draws by each continuous column whose values come back, as only copies do."""
    searched = [table[:, :: 1 + table.shape[1] // (_COLUMNS_SEARCHED + 1)] for table in tables]
    columns = [column for table in searched if table.dtype.kind == "f" for column in table.T]
    found = [_numbered(column) for column in columns if _is_resampled(column)]
    if not found:
        return []
    states = [state for state in map(_discrete_states, searched) if state is not None]
    return [kinds for kinds in found if not any(_decides(state, kinds) for state in states)]


def _numbered(column: Array) -> Array:
    return pd.factorize(column, use_na_sentinel=False)[0]


def _runs(values: Array) -> Array:
    """Take each run of equal values once. The ESS has seen those, as a sampler's rejections."""
    return values[np.append(True, values[1:] != values[:-1])]


def _run_counts(values: Array) -> Array:
    return np.unique(_runs(values), return_counts=True)[1]


def _comes_back(counts: Array) -> bool:
    """Tell from each value's number of runs whether many are met again, besides a few atoms."""
    others = np.sort(counts)[:-_FEW_ATOMS]
    return bool(len(others) < (1 - _MATERIAL_SHARE) * others.sum())


def _is_resampled(column: Array) -> bool:
    """Tell whether values come back that chance would not give twice."""
    runs = _runs(column)
    levels, counts = np.unique(runs[np.isfinite(runs)], return_counts=True)
    if not _comes_back(counts):
        return False
    return _comes_back(counts[~_are_typed(levels)]) and not _is_a_grid(levels)


def _are_typed(levels: Array) -> Array:
    """Mark the whole numbers and the short decimals."""
    sizes = np.maximum(np.abs(levels), np.finfo(np.float32).tiny)
    digits = sizes / 10 ** (np.floor(np.log10(sizes)) + 1 - _TYPED_DIGITS)
    is_short = np.isclose(digits, np.round(digits), _SINGLE_PRECISION, 0)
    return is_short | (levels == np.round(levels))


def _is_a_grid(levels: Array) -> bool:
    """Tell whether sorted values are more evenly spaced than random numbers are."""
    changes = np.abs(np.diff(np.log(np.diff(levels))))
    return any(np.mean(changes < math.log(factor)) > share for factor, share in _GRID_SIGNS)


def _discrete_states(table: Array) -> Array | None:
    """Label the rows of whole numbers, if so few are possible that they tie by chance."""
    if (table != np.round(table)).any():
        return None
    n_possible = math.prod(len(np.unique(column)) for column in table.T)
    if 2 * n_possible > len(table):
        return None
    return np.unique(table, axis=0, return_inverse=True)[1]


def _decides(first: Array, second: Array) -> bool:
    """Tell whether draws that share their first number share their second."""
    seen = np.empty(first.max() + 1, dtype=second.dtype)
    seen[first] = second
    return bool((seen[first] == second).all())


def _finest(numberings: list[Array]) -> list[Array]:
    """Leave out each numbering that only merges another's, as a clipped variable's does."""
    kept: list[Array] = []
    for kinds in sorted(numberings, key=_sum_of_squares):
        if not any(_decides(finer, kinds) for finer in kept):
            kept.append(kinds)
    return kept
