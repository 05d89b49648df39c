"""The design batch, on which every choice of shape is made."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.protocol import Region, largest_by
from pymc_confreg.threads import on_threads

_RUNAWAY = 20
# Work on a large batch goes in pieces of so many values, so that its temporaries stay small.
_PIECE_VALUES = 1 << 18
# Of a batch larger than this no sorted copy is kept, but only the ranks that bands usually read.
_MOST_SORTED_VALUES = 1 << 22
_USUAL_DEPTHS = (0, 4, 10)
_USUAL_SHARES = (0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 0.9, 0.95, 0.975, 0.99, 0.995)


@dataclass(frozen=True)
class Design:
    """Trajectories to shape a region on. Nothing done with them can make a certificate wrong.

    Attributes
    ----------
    values : ndarray
        Finite, shaped (cell, trajectory).
    layout : Layout
        Says each cell's ``variable``, ``step``, ``track`` and ``group``.
    delta : float
        The share of these trajectories that the region may miss.
    side : {"both", "lower", "upper"}
        The edges that are asked for.
    """

    values: Array
    layout: Layout
    delta: float
    side: str = "both"

    @classmethod
    def clean(cls, values: Array, layout: Layout, delta: float, side: str = "both") -> Design:
        """Put the median in place of trajectories that broke or ran away, and charge them to ``delta``."""
        design = cls(values, layout, delta, side)
        low, median, high = (ends[:, None] for ends in design._finite_deciles())
        unit = np.divide(1, high - low, out=np.zeros_like(low), where=high > low)
        scores = np.zeros((layout.n_groups, design.n))
        for cells in design.pieces():
            distance = np.abs(values[cells] - median[cells]) * unit[cells]
            groups, label = np.unique(layout.group[cells], return_inverse=True)
            scores[groups] = np.maximum(scores[groups], largest_by(distance, label, len(groups)))
        typical = np.quantile(scores, 1 - min(delta, 0.5), axis=1, keepdims=True, method="higher")
        lost = np.isinf(scores) | (scores > _RUNAWAY * np.maximum(typical, 1))
        if not lost.any():
            return design
        values = np.where(lost[layout.group], median, values)
        return cls(values, layout, max(delta - float(lost.mean()), delta / 4), side)

    def _finite_deciles(self) -> list[Array]:
        """Return the first, middle and last decile of each cell's values that are not NaN."""
        shares = (0.1, 0.5, 0.9)
        if np.isfinite([self.quantile(0), self.quantile(1)]).all():
            return [self.quantile(share) for share in shares]
        last = np.maximum((~np.isnan(self.ordered)).sum(axis=1), 1) - 1
        cells = np.arange(len(last))
        return [np.nan_to_num(self.ordered[cells, (share * last).astype(int)]) for share in shares]

    def pieces(self) -> list[slice]:
        """Split the cells, for work that would otherwise copy all of a large batch."""
        length = math.ceil(_PIECE_VALUES / self.n)
        return [slice(start, start + length) for start in range(0, len(self.values), length)]

    def by_cells(self, function: Callable[[slice], Array]) -> Array:
        """Compute rows for a few cells at a time, on several threads, and put them together."""
        first, *others = self.pieces()
        rows = function(first)
        if not others:
            return rows
        whole = np.empty((len(self.values), *rows.shape[1:]), rows.dtype)
        whole[first] = rows
        for cells, rows in zip(others, on_threads(function, others), strict=True):
            whole[cells] = rows
        return whole

    @property
    def n(self) -> int:
        """The number of trajectories."""
        return self.values.shape[1]

    @property
    def tail(self) -> float:
        """``delta``, or the least share of which this batch has enough trajectories to learn from."""
        return max(self.delta, min(50 / (self.n * self.layout.n_groups), 0.25))

    @cached_property
    def ordered(self) -> Array:
        """Each cell's values in rising order."""
        return np.sort(self.values, axis=1)

    @cached_property
    def _by_rank(self) -> dict[int, Array]:
        ranks = {round(share * (self.n - 1)) for share in _USUAL_SHARES}
        for depth in _USUAL_DEPTHS:
            ranks |= {depth % self.n, (-1 - depth) % self.n}
        return self._ranked(list(ranks))

    def _ranked(self, ranks: list[int]) -> dict[int, Array]:
        columns = self.by_cells(lambda cells: np.sort(self.values[cells], axis=1)[:, ranks])
        return dict(zip(ranks, columns.T, strict=True))

    def at_rank(self, rank: int) -> Array:
        """Return a column of ``ordered``."""
        if self.values.size <= _MOST_SORTED_VALUES:
            return self.ordered[:, rank]
        if rank not in self._by_rank:
            self._by_rank.update(self._ranked([rank]))
        return self._by_rank[rank]

    def quantile(self, share: float) -> Array:
        """Return a value that was seen, for each cell."""
        return self.at_rank(round(share * (self.n - 1)))

    @cached_property
    def center(self) -> Array:
        """The mean trajectory; the mode for states."""
        center = np.where(
            self.quantile(0) == self.quantile(1), self.quantile(0), self.values.mean(axis=1)
        )
        for cell in np.flatnonzero(self.layout.n_states):
            states, counts = np.unique(self.values[cell], return_counts=True)
            center[cell] = states[counts.argmax()]
        return center

    def halves(self) -> tuple[Design, Design]:
        """Split into one part to fit on and one to judge the fit."""
        first, second = (
            replace(self, values=np.ascontiguousarray(self.values[:, i::2])) for i in (0, 1)
        )
        return first, second

    def scores(self, region: Region) -> Array:
        """Score the trajectories, by group."""
        return region.largest_scores(self.values, self.layout.group, self.layout.n_groups)

    def threshold(self, region: Region, missed: float | None = None) -> Array:
        """Find each cell's threshold at which a region misses a share of these trajectories, by default ``tail``."""
        return np.quantile(self.scores(region), 1 - (missed or self.tail), axis=1, method="higher")[
            self.layout.group
        ]
