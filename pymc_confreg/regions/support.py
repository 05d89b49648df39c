"""What happens to simulated values before they are scored."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.layout.reading import read_limits


@dataclass(frozen=True, eq=False)
class Support:
    """Each cell's limits. A finite value past one stands for that limit."""

    low: Array
    high: Array

    @classmethod
    def read(cls, layout: Layout, support: Any) -> Support:
        """Read ``(low, high)``, a mapping of such pairs by variable, or None."""
        pairs = (
            support
            if isinstance(support, Mapping)
            else {None: (None, None) if support is None else support}
        )
        if not all(
            isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2
            for pair in pairs.values()
        ):
            raise ConfregError(
                f"support must be a pair (low, high), with None for no limit; got {support!r}."
            )
        sides = [
            pairs[None][i] if None in pairs else {name: pair[i] for name, pair in pairs.items()}
            for i in (0, 1)
        ]
        low = read_limits(layout, sides[0], -np.inf, "support")
        high = read_limits(layout, sides[1], np.inf, "support")
        if (low >= high).any():
            raise ConfregError(f"support must be (low, high) with low below high; got {support!r}.")
        if any((layout.integer & (limit != np.floor(limit))).any() for limit in (low, high)):
            raise ConfregError("The support of an integer variable must be whole numbers.")
        return cls(
            np.where(layout.n_states > 0, -np.inf, low), np.where(layout.n_states > 0, np.inf, high)
        )

    @cached_property
    def is_limited(self) -> bool:
        """Whether any cell has a limit."""
        return bool(self.low.max() > -np.inf or self.high.min() < np.inf)

    def clip(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Cut intervals, whose ends are (cell, piece), off at the limits."""
        return np.maximum(lower, self.low[:, None]), np.minimum(upper, self.high[:, None])

    def screen(self, values: Array) -> tuple[Array, int, int]:
        """Turn infinities into NaN, then clip. Also count the trajectories that were not finite, and clipped."""
        broken = clipped = 0
        with np.errstate(all="ignore"):
            if not np.isfinite(np.vdot(flat := values.ravel("K"), flat)):
                finite = np.isfinite(values)
                values, broken = np.where(finite, values, np.nan), int((~finite.all(axis=0)).sum())
        if self.is_limited:
            low, high = self.low[:, None], self.high[:, None]
            clipped = int(((values < low) | (values > high)).any(axis=0).sum())
            values = np.minimum(np.maximum(values, low), high)
        return values, broken, clipped
