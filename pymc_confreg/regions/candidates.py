"""The few values of a design batch that can set a high score, while scales are being tuned."""

from collections.abc import Callable

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.regions.design import Design
from pymc_confreg.threads import on_threads

# Values are kept down to this share of the lowest score that matters, so that weights can move.
_MARGIN = 0.6


class Candidates:
    """Finds each group's ``count`` worst trajectories under any weights, exactly.

    ``reach(cells)`` scores some cells' values, negative below their centre. ``scores`` has the
    largest size of those, (group, trajectory).
    """

    def __init__(
        self, design: Design, reach: Callable[[slice], Array], scores: Array, count: int
    ) -> None:
        self.design = design
        self.reach = reach
        self.count = count
        self._keep(np.partition(scores, -count, axis=1)[:, -count])

    def _keep(self, lowest: Array) -> None:
        """List the values that come near each group's ``lowest`` score."""
        self.cutoff = _MARGIN * lowest
        group, n = self.design.layout.group, self.design.n

        def listed(cells: slice) -> tuple[Array, Array, Array]:
            reach = self.reach(cells)
            places = np.flatnonzero(np.abs(reach) > self.cutoff[group[cells], None])
            kept = reach.take(places)
            rows, paths = np.divmod(places, n)
            rows += cells.start
            edges = 2 * rows + (kept > 0)
            owners = group[rows] * n + paths
            return np.abs(kept).astype(np.float32), edges.astype(np.int32), owners.astype(np.int32)

        self.lists = list(on_threads(listed, self.design.pieces()))

    def worst(self, weights: Array) -> tuple[Array, Array]:
        """Return falling scores, (group, count), and the numbers of the (cell, side) that set them."""
        shrink = (1 / weights).ravel()
        falling, edges = self._among_kept(shrink)
        # No value that was left out scores more than the cutoff does under the narrowest weight.
        lowest = falling[:, -1] / shrink.max()
        if (lowest < self.cutoff).any():
            self._keep(lowest)
            falling, edges = self._among_kept(shrink)
        return falling, edges

    def _among_kept(self, shrink: Array) -> tuple[Array, Array]:
        shape = self.design.layout.n_groups, self.design.n
        scores, edges = np.zeros(shape), np.zeros(shape, np.int32)
        for listed in self.lists:
            _raise_scores(*listed, shrink, scores.reshape(-1), edges.reshape(-1))
        worst = np.argpartition(-scores, self.count - 1, axis=1)[:, : self.count]
        order = np.argsort(-np.take_along_axis(scores, worst, axis=1), axis=1)
        worst = np.take_along_axis(worst, order, axis=1)
        return np.take_along_axis(scores, worst, axis=1), np.take_along_axis(edges, worst, axis=1)


@kernel
def _raise_scores(
    sizes: Array, edges: Array, owners: Array, shrink: Array, scores: Array, setting: Array
) -> None:
    for i in range(len(sizes)):
        owner, score = np.uint32(owners[i]), sizes[i] * shrink[np.uint32(edges[i])]
        # Cells come in rising order. A maximum, unlike a choice, compiles to no branch.
        setting[owner] = max(setting[owner], edges[i] * (score > scores[owner]))
        scores[owner] = max(scores[owner], score)
