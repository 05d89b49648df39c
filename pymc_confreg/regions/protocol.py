"""What the library needs from a shape of region."""

import itertools
from typing import ClassVar, Protocol

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.support import Support


class Region(Protocol):
    """One member of a nested family of closed regions. Subclass it to add a shape.

    Trajectories come as a (cell, trajectory) matrix; a cell is one variable at one time and label.
    Values that are not finite arrive as NaN, and the library counts them outside whatever a region
    answers.

    Attributes
    ----------
    judges_steps : bool
        Whether the steps seen so far can be judged without the rest. False for a constraint, which
        takes whole trajectories.

    Examples
    --------
    >>> from dataclasses import dataclass, replace
    >>> @dataclass
    ... class Tube(cr.Region):
    ...     center: np.ndarray
    ...     radius: np.ndarray
    ...
    ...     def scores(self, values):
    ...         return abs(values - self.center[:, None])
    ...
    ...     def at(self, threshold):
    ...         return replace(self, radius=threshold)
    ...
    ...     def outside(self, values):
    ...         return self.scores(values) > self.radius[:, None]
    ...
    ...     def pieces(self):
    ...         return (self.center - self.radius)[:, None], (self.center + self.radius)[:, None]
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 20)))
    >>> tube = lambda design: Tube(design.values.mean(axis=1), np.zeros(20))
    >>> round(cr.confidence_region(noise, shape=tube, random_seed=1).size)
    6
    """

    judges_steps: ClassVar[bool] = True

    def scores(self, values: Array) -> Array:
        """Score each cell of each trajectory. A trajectory's score is the largest of its cells'."""
        raise NotImplementedError

    def largest_scores(self, values: Array, label: Array, count: int) -> Array:
        """Take the largest score among the cells that share a label. A value of NaN scores infinity."""
        return largest_by(
            np.ascontiguousarray(np.where(np.isnan(values), np.inf, self.scores(values))),
            label,
            count,
        )

    def at(self, threshold: Array) -> Region:
        """Return the member that holds every value whose score is at most its cell's threshold."""
        raise NotImplementedError

    def outside(self, values: Array) -> Array:
        """Mark the cells at which each trajectory is outside this member."""
        raise NotImplementedError

    def pieces(self) -> tuple[Array, Array]:
        """Return the lower and upper ends, (cell, piece), of disjoint intervals; NaN for unused pieces."""
        raise NotImplementedError

    def as_limits(self) -> tuple[Array, Array] | None:
        """Return each cell's lower and upper end, if ``outside`` is exactly a comparison with them."""
        return None

    def level(self) -> Array:
        """Return, for each cell, this member's threshold or less: by default the score of its edges."""
        edges = np.hstack(self.pieces())
        is_edge = np.isfinite(edges)
        return np.where(is_edge, self.scores(np.where(is_edge, edges, 0)), 0).max(axis=1)

    def widths(self) -> Array:
        """Return each cell's extent, such that their product over one step is that step's volume."""
        lower, upper = self.pieces()
        return np.nansum(upper - lower, axis=1)

    def reported_widths(self, support: Support) -> Array:
        """Return the extents for summaries. A shape that can may leave out what is past the support."""
        return self.widths()

    def outlines(self, first: int, second: int, support: Support) -> list[Array]:
        """Trace the shadow on the plane of two cells, as closed curves shaped (2, point): by default, boxes."""
        ends = np.stack(support.clip(*self.pieces()), axis=2)
        return [
            np.array([[left, right, right, left, left], [bottom, bottom, top, top, bottom]])
            for (left, right), (bottom, top) in itertools.product(ends[first], ends[second])
            if np.isfinite([left, right, bottom, top]).all()
        ]


@subroutine(inline=True)
def larger_score(so_far: float, score: float) -> float:
    """Take the larger score. NaN counts as infinite."""
    score = score if score < np.inf else np.inf
    # Without the sum, compilers store only what has changed, which is several times slower.
    return (score if score > so_far else so_far) + 0.0


@kernel
def largest_by(scores: Array, label: Array, count: int) -> Array:
    """Take the maximum of the rows that share a label. NaN counts as infinite."""
    largest = np.full((count, scores.shape[1]), -np.inf)
    for i in range(len(scores)):
        row, target = scores[i], largest[label[i]]
        for j in range(len(row)):
            target[j] = larger_score(target[j], row[j])
    return largest


def any_by(marks: Array, label: Array, count: int) -> Array:
    """Tell whether any of the rows that share a label is marked."""
    # NumPy's own reduction is as fast, and needs no compiling, unless the rows are short.
    if count == 1 and (marks.shape[1] >= 256 or marks.size < 1 << 16):
        return marks.any(axis=0, keepdims=True)
    return _any_by(np.ascontiguousarray(marks), label, count)


@kernel
def _any_by(marks: Array, label: Array, count: int) -> Array:
    found = np.zeros((count, marks.shape[1]), np.bool_)
    for i in range(len(marks)):
        row, target = marks[i], found[label[i]]
        for j in range(len(row)):
            target[j] |= row[j]
    return found


def log_size(widths: Array, layout: Layout) -> Array:
    """Return, by group, the log of the volume averaged over time. Constant series are left out."""
    moving = np.bincount(layout.track, widths)[layout.track] != 0
    total = np.zeros(layout.n_groups)
    with np.errstate(divide="ignore", invalid="ignore"):
        for clock in np.unique(layout.clock[moving]):
            cells = moving & (layout.clock == clock)
            volumes = np.zeros((layout.n_groups, layout.step[cells].max() + 1))
            np.add.at(volumes, (layout.group[cells], layout.step[cells]), np.log(widths[cells]))
            total += np.logaddexp.reduce(volumes, axis=1) - np.log(volumes.shape[1])
    return np.where(np.bincount(layout.group, moving) > 0, total, -np.inf)
