"""One or several intervals for each cell: bands and unions."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.protocol import Region, larger_score
from pymc_confreg.regions.support import Support

# Covers the rounding in a score, so that the edges hold every value that scored within the
# threshold.
ROUNDING = 1 + 16 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Intervals(Region):
    """Intervals that grow from their centres in proportion to the threshold.

    ``center``, the scales ``below`` and ``above`` and the edges are (cell, interval); an infinite
    scale leaves that side open. Values that pile up at a limit, such as a count's 0 or a known
    start, set ``floor`` or ``ceiling``. Passing one adds ``toll`` to the score, so the edge stops
    there, yet scores stay finite.
    """

    center: Array
    below: Array
    above: Array
    lower: Array
    upper: Array
    floor: Array
    ceiling: Array
    integer: Array
    toll: float = 0.0
    least: float = 0.0

    @classmethod
    def between(cls, lower: Array, upper: Array, integer: Array) -> Intervals:
        """Make a band with the given edges, which is its member at threshold 1."""
        has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
        low, high = np.where(has_lower, lower, 0), np.where(has_upper, upper, 0)
        half = np.where(has_lower & has_upper, (high - low) / 2, 1.0)
        center = np.where(has_lower, low + half, high - half)
        half = np.maximum(half, 1e-9 * (half.max() or 1))
        scales = (np.where(has, half, np.inf) for has in (has_lower, has_upper))
        no_limit = np.full(len(lower), np.inf)
        columns = [
            np.ascontiguousarray(array[:, None]) for array in (center, *scales, lower, upper)
        ]
        return cls(*columns, -no_limit, no_limit, integer)  # type: ignore[call-arg, arg-type]

    @classmethod
    def around(cls, design: Design, center: Array, below: Array, above: Array) -> Intervals:
        """Make the family with these scales, and with the limits and sides of a design."""
        center, below, above = (
            np.array(a.reshape(len(a), -1), order="C") for a in (center, below, above)
        )
        # A side along which nothing was seen borrows a scale from its series, or else its variable.
        typical = np.maximum(below, above).max(axis=1)
        for label in (design.layout.track, design.layout.variable):
            typical = np.where(
                typical > 0, typical, (np.bincount(label, typical) / np.bincount(label))[label]
            )
        typical = np.where(typical > 0, typical, 1.0)[:, None]
        below, above = (np.where(scale > 0, scale, typical) for scale in (below, above))
        floor, ceiling = _limits(design)
        if design.side == "upper":
            below[:], floor[:] = np.inf, -np.inf
        if design.side == "lower":
            above[:], ceiling[:] = np.inf, np.inf
        center = center.clip(floor[:, None], ceiling[:, None])
        region = cls(center, below, above, center, center, floor, ceiling, design.layout.integer)
        if np.isinf([floor, ceiling]).all():
            return region
        return replace(region, toll=4 * max(1.0, design.threshold(region).max()))

    def of_cells(self, cells: slice) -> Intervals:
        """Keep some cells."""
        arrays = {name: x[cells] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def scores(self, values: Array) -> Array:
        """Measure the distance to the nearest centre, in that side's scale."""
        return self.largest_scores(values, np.arange(len(values)), len(values))

    def largest_scores(self, values: Array, label: Array, count: int) -> Array:
        """Score and reduce in one pass."""
        largest = np.full((count, values.shape[1]), -np.inf)
        _score(
            values,
            self.center,
            self.below,
            self.above,
            self.floor,
            self.ceiling,
            self.toll,
            label,
            largest,
        )
        return largest

    def at(self, threshold: Array) -> Intervals:
        """Grow the intervals to a threshold."""
        reach = np.maximum(threshold, self.least)[:, None] * ROUNDING

        def edge(center: Array, scale: Array, limit: Array) -> Array:
            with np.errstate(invalid="ignore", over="ignore"):
                free, past_limit = center + reach * scale, center + (reach - self.toll) * scale
            upper = np.where(
                np.isinf(scale), np.inf, np.minimum(free, np.maximum(limit[:, None], past_limit))
            )
            return np.where(self.integer[:, None], np.floor(upper), upper)

        lower = 0.0 - edge(-self.center, self.below, -self.floor)
        return replace(self, lower=lower, upper=edge(self.center, self.above, self.ceiling))

    def outside(self, values: Array) -> Array:
        """Compare with the edges themselves."""
        if (limits := self.as_limits()) and not values.flags.c_contiguous:
            return _compare_by_trajectory(values.T, *limits).T
        outside = np.empty(values.shape, dtype=bool)
        _compare(values, self.lower, self.upper, outside)
        return outside

    def as_limits(self) -> tuple[Array, Array] | None:
        """Return the edges of a band."""
        return (self.lower[:, 0], self.upper[:, 0]) if self.lower.shape[1] == 1 else None

    def pieces(self) -> tuple[Array, Array]:
        """Merge the intervals that overlap."""
        order = np.argsort(self.lower, axis=1)
        lower, upper = (
            np.take_along_axis(edge, order, axis=1) for edge in (self.lower, self.upper)
        )
        for i in range(1, lower.shape[1]):
            joins = lower[:, i] <= upper[:, i - 1]
            lower[joins, i] = lower[joins, i - 1]
            upper[joins, i] = np.maximum(upper[:, i], upper[:, i - 1])[joins]
            lower[joins, i - 1] = upper[joins, i - 1] = np.nan
        return lower, upper

    def reported_widths(self, support: Support) -> Array:
        """Return each cell's length within the support, or its number of whole values."""
        lower, upper = support.clip(*self.pieces())
        return np.nansum(upper - lower + self.integer[:, None], axis=1)


def _limits(design: Design) -> tuple[Array, Array]:
    """Find where values pile up at their extreme."""
    layout, ties = design.layout, min(max(5, design.n // 200), design.n) - 1
    piled_low = design.at_rank(ties) == design.quantile(0)
    piled_high = design.at_rank(design.n - 1 - ties) == design.quantile(1)
    # Many rare events look like limits too. Half of the batch shows how often the other half's are
    # passed.
    for variable in np.unique(layout.variable[piled_low | piled_high]):
        cells = (layout.variable == variable) & (piled_low | piled_high)
        first, second = design.values[cells, ::2], design.values[cells, 1::2]
        low = np.sort(first, axis=1)[:, : ties // 2 + 1]
        high = -np.sort(-first, axis=1)[:, : ties // 2 + 1]
        for piled, extreme, passes in ((piled_low, low, np.less), (piled_high, high, np.greater)):
            passed = passes(second, extreme[:, :1])[extreme[:, 0] == extreme[:, -1]]
            if passed.any(axis=0).mean() > design.delta / 10 * layout.n_groups:
                piled[cells] = False
    return np.where(piled_low, design.quantile(0), -np.inf), np.where(
        piled_high, design.quantile(1), np.inf
    )


@kernel
def _score(
    values: Array,
    center: Array,
    below: Array,
    above: Array,
    floor: Array,
    ceiling: Array,
    toll: float,
    label: Array,
    largest: Array,
) -> None:
    """Raise each row of ``largest`` to the scores of the cells that have its label."""
    lanes, last = values.shape[1], center.shape[1] - 1
    nearest = np.empty(lanes)
    for cell in range(len(values)):
        target, low, high = label[cell], floor[cell], ceiling[cell]
        for i in range(last + 1):
            middle, down, up = center[cell, i], -1 / below[cell, i], 1 / above[cell, i]
            if not last:
                for j in range(lanes):
                    score = _distance(values[cell, j], middle, down, up, low, high, toll)
                    largest[target, j] = larger_score(largest[target, j], score)
                continue
            for j in range(lanes):
                score = _distance(values[cell, j], middle, down, up, low, high, toll)
                nearest[j] = nearest[j] if (i > 0) & (nearest[j] < score) else score
        for j in range(lanes if last else 0):
            largest[target, j] = larger_score(largest[target, j], nearest[j])


@subroutine(inline=True)
def _distance(
    value: float, middle: float, down: float, up: float, low: float, high: float, toll: float
) -> float:
    """Score a value for one interval."""
    distance = value - middle
    is_past_limit = (value < low) | (value > high)
    return distance * (up if distance > 0 else down) + (toll if is_past_limit else 0.0)


@kernel
def _compare(values: Array, lower: Array, upper: Array, outside: Array) -> None:
    for cell in range(len(values)):
        row, target = values[cell], outside[cell]
        for i in range(lower.shape[1]):
            low, high = lower[cell, i], upper[cell, i]
            for j in range(len(row)):
                target[j] = ((i == 0) | target[j]) & ~((row[j] >= low) & (row[j] <= high))


@kernel
def _compare_by_trajectory(paths: Array, lower: Array, upper: Array) -> Array:
    outside = np.empty(paths.shape, np.bool_)
    for j in range(len(paths)):
        for cell in range(paths.shape[1]):
            outside[j, cell] = ~((paths[j, cell] >= lower[cell]) & (paths[j, cell] <= upper[cell]))
    return outside
