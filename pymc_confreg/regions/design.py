"""The design batch, on which every choice of shape is made."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.protocol import Region, largest_by

_RUNAWAY = 20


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
        ordered = np.sort(values, axis=1)
        counts = np.maximum((~np.isnan(ordered)).sum(axis=1), 1)
        low, median, high = (
            np.nan_to_num(ordered[np.arange(len(values)), (share * (counts - 1)).astype(int)])[
                :, None
            ]
            for share in (0.1, 0.5, 0.9)
        )
        distance = np.abs(np.subtract(values, median, out=ordered), out=ordered)
        distance *= np.divide(1, high - low, out=np.zeros_like(low), where=high > low)
        scores = largest_by(distance, layout.group, layout.n_groups)
        typical = np.quantile(scores, 1 - min(delta, 0.5), axis=1, keepdims=True, method="higher")
        lost = np.isinf(scores) | (scores > _RUNAWAY * np.maximum(typical, 1))
        if lost.any():
            values = np.where(lost[layout.group], median, values)
        return cls(values, layout, max(delta - float(lost.mean()), delta / 4), side)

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

    def quantile(self, share: float) -> Array:
        """Return a value that was seen, for each cell."""
        return self.ordered[:, round(share * (self.n - 1))]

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
