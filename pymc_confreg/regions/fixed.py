"""Cells at which every trajectory has one value, such as a known start."""

from dataclasses import dataclass

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.regions.design import Design

# Simulated values that differ by no more than this share of their size are one value.
_ARITHMETIC_ERROR = 8 * float(np.finfo(np.float64).eps)
# A real value may have been stored in single precision.
_STORAGE_ERROR = float(np.finfo(np.float32).eps)
# Far from 0, even that error can be large beside a series' range. It is then no mere rounding.
_NEGLIGIBLE_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class FixedCells:
    """At each of ``cells``, a real value within ``margin`` of ``value`` stands for it.

    Simulated trajectories get no such allowance, so a certificate holds for the exact edges.
    """

    cells: Array
    value: Array
    margin: Array

    @classmethod
    def find(cls, design: Design) -> FixedCells | None:
        """Find the cells that never vary, if there are any. Whole numbers have no rounding."""
        layout = design.layout
        value = design.quantile(0.5)
        extent = design.quantile(1) - design.quantile(0)
        varies = extent > _ARITHMETIC_ERROR * np.abs(value)
        cells = np.flatnonzero(~varies & ~layout.integer & (layout.n_states == 0))
        if not cells.size:
            return None
        # The narrowest step sets the scale, since a series may grow by many orders of magnitude.
        narrowest = np.full(layout.track.max() + 1, np.inf)
        np.minimum.at(narrowest, layout.track[varies], extent[varies])
        scale = narrowest[layout.track[cells]]
        # 0.1 + 0.2 − 0.3 is meant as 0, which has no size of its own.
        size = np.maximum(np.abs(value[cells]), np.nan_to_num(scale, posinf=0))
        margin = np.minimum(_STORAGE_ERROR * size, _NEGLIGIBLE_SHARE * scale)
        return cls(cells, value[cells], margin)

    def unrounded(self, values: Array) -> Array:
        """Put the fixed values in place of their roundings."""
        given = values[self.cells]
        is_near = np.abs(given - self.value[:, None]) <= self.margin[:, None]
        exact = values.copy(order="K")
        exact[self.cells] = np.where(is_near, self.value[:, None], given)
        return exact
