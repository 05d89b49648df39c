"""Features in ``future=`` that may mix its placeholders with other data, as ``(y / pop)[:-1]`` does.

The other data is unknown, so no formula can be found. But such a feature moves when the
observations have surprised, and breaks where it begins to read the placeholders.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy

from pymc_confreg.arrays import Array
from pymc_confreg.forecasting.features import turns
from pymc_confreg.forecasting.futures import near_series, searched
from pymc_confreg.forecasting.longer import Rows
from pymc_confreg.forecasting.patterns import find_pattern

# The chance, at most, that an unrelated feature follows the observations as closely.
_FALSE_ALARM = 1e-4
# A series' own past explains it up to this lag, if there are so many rows for each.
_LONGEST_MEMORY, _ROWS_PER_LAG = 12, 8
_FEWEST_ROWS = 12
_FEWEST_DISTINCT = 10
_ROWS_COMPARED = 1000
# A weaker link is more likely a cause that both series share.
_WEAKEST_CORRELATION = 0.4
# A link to later observations that is this unlikely by chance must be beaten by this factor.
_SHARED_BY_CHANCE, _MARGIN = 0.01, 1.5
# A series that its own past explains to this share of its spread is a curve in time.
_SMOOTH = 1e-6
# No ordinary step of a feature is so many times its usual one.
_BREAK = 3
_FEWEST_TURNS = 3


@dataclass(frozen=True, eq=False)
class Column:
    """A vector of the longer model, and which of its entries are new."""

    values: Array
    is_new: Array

    @classmethod
    def all_of(cls, table: Array, rows: Rows) -> list[Column]:
        """Split a (row, column) table."""
        is_new = np.isin(np.arange(len(table)), rows.new)
        return [cls(values, is_new) for values in table.astype(float).T]

    @cached_property
    def fitted(self) -> Array:
        """The fitted entries."""
        return self.values[~self.is_new]

    @property
    def new(self) -> Array:
        """The new entries."""
        return self.values[self.is_new]

    @cached_property
    def surprises(self) -> Array:
        """What the latest fitted entries have that the ones before each do not explain."""
        past = self.fitted[-_ROWS_COMPARED:]
        past = past[np.isfinite(past)]
        if len(past) < _FEWEST_ROWS:
            return np.zeros(0)
        order = min(_LONGEST_MEMORY, len(past) // _ROWS_PER_LAG)
        windows = np.lib.stride_tricks.sliding_window_view(past, order + 1)
        windows = windows - windows.mean(axis=0)
        before, now = windows[:, :-1], windows[:, -1]
        return now - before @ np.linalg.lstsq(before, now)[0]

    @cached_property
    def is_noisy(self) -> bool:
        """Whether the fitted entries are more than a function of time."""
        if not len(self.surprises) or self.surprises.std() <= _SMOOTH * np.nanstd(self.fitted):
            return False
        return find_pattern(self.fitted, 1, None) is None


def find_leak(features: dict[int, Column], outcome: list[Column]) -> int | None:
    """Find a column of a table whose new rows may be made from the placeholders of an outcome."""
    for column in searched(list(features)):
        if any(
            may_read_placeholders(features[column], outcome[i])
            for i in near_series(len(outcome), column)
        ):
            return column
    return None


def may_read_placeholders(feature: Column, outcome: Column) -> bool:
    """Tell whether a feature's new rows may be made from an outcome's. The two end together."""
    is_measured = len(np.unique(feature.fitted)) >= _FEWEST_DISTINCT
    if not (is_measured and feature.is_noisy and outcome.is_noisy):
        return False
    follows = _follows(feature, outcome, n_lags=min(len(feature.new), len(outcome.new)) - 1)
    if np.isnan(outcome.new).all():
        # NaN would have come through, unless it was filled in.
        return follows and _is_filled_in(feature)
    return follows or _breaks_with(feature, outcome)


def _follows(feature: Column, outcome: Column, n_lags: int) -> bool:
    """Tell whether the outcome's surprises come back in the feature (Haugh's test)."""
    n = min(len(feature.surprises), len(outcome.surprises))
    n_lags = min(n_lags, n // 2)
    if n_lags < 1:
        return False
    # By ranks, so that one shared outlier is no link.
    own, theirs = (_standard_ranks(one.surprises[-n:]) for one in (feature, outcome))
    pairs = n - np.abs(np.arange(1 - n, n))
    correlations = np.abs(np.correlate(own, theirs, "full")) / pairs
    lags, leads = correlations[n : n + n_lags], correlations[n - 1 - n // 2 : n - 1]
    best = int(np.argmax(lags))
    by_chance = _chance_correlation(n - 1 - best, _FALSE_ALARM / n_lags)
    # A season or a group that both series share links the feature to later observations as well.
    is_shared = leads.max() > _chance_correlation(n, _SHARED_BY_CHANCE / len(leads))
    by_sharing = leads.max() * (_MARGIN if is_shared else 1)
    return bool(lags[best] > max(by_chance, by_sharing, _WEAKEST_CORRELATION))


def _standard_ranks(values: Array) -> Array:
    ranks = pd.Series(values).rank().to_numpy()
    return (ranks - ranks.mean()) / ranks.std()


def _chance_correlation(n_pairs: int, chance: float) -> float:
    """Return the size of correlation that independent series exceed so rarely."""
    t = scipy.special.stdtrit(n_pairs - 2, chance / 2)
    return float(abs(t) / np.sqrt(n_pairs - 2 + t**2))


def _is_filled_in(feature: Column) -> bool:
    """Tell whether the last row holds 0, the first row's value, or that of the row before."""
    new = feature.new
    return bool(new[-1] in (0, feature.values[0], new[-2]))


def _breaks_with(feature: Column, outcome: Column) -> bool:
    """Tell whether a feature leaves its range after some new rows, as the placeholders would make it."""
    new, past = feature.new, feature.fitted
    placeholder = outcome.new[0]
    observed = outcome.fitted[np.isfinite(outcome.fitted)]
    # The first entries of a lagged feature are often filled in with 0.
    recent = past[len(past) // 2 :]
    if turns(recent) < _FEWEST_TURNS:
        return False  # A spline, too, may run down to 0.
    is_never_zero = np.all(recent) and new[0] != 0
    if placeholder == 0 and is_never_zero and new[-1] == 0:
        return True
    if observed.min() <= placeholder <= observed.max():
        return False
    spread = np.sqrt(np.nanmean(np.diff(recent) ** 2))

    def are_ordinary(values: Array) -> Array:
        return (np.nanmin(past) - spread <= values) & (values <= np.nanmax(past) + spread)

    jumps = 1 + np.flatnonzero(np.abs(np.diff(new)) > _BREAK * spread)
    if not len(jumps) or are_ordinary(new[jumps[0] :]).any():
        return False
    # With the last observation in the placeholder's place, the feature would be ordinary again.
    broken, shift = new[jumps[0]], observed[-1] - placeholder
    with np.errstate(all="ignore"):
        ratio = observed[-1] / placeholder
        undone = np.array([broken * ratio, broken / ratio, broken + shift, broken - shift])
    return bool(are_ordinary(undone).any())
