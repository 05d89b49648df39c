"""One ellipsoid for each step, for states that are correlated."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.protocol import Region, largest_by
from pymc_confreg.regions.support import Support
from pymc_confreg.regions.tuning import tune

MAX_DIMENSIONS = 32
_OUTLINE_POINTS = 121


@dataclass(frozen=True, eq=False)
class Ellipsoids(Region):
    """Sets {center + root · z : |z| ≤ radius}. Row i of ``cells`` lists the cells of ellipsoid i."""

    cells: Array
    center: Array
    root: Array
    whitening: Array
    radius: Array

    def scores(self, values: Array) -> Array:
        """Give each cell the Mahalanobis distance of its step."""
        scores = np.empty(values.shape)
        _distances(values, self.cells, self.center, self.whitening, scores)
        return scores

    def at(self, threshold: Array) -> Ellipsoids:
        """Set the radius."""
        return replace(self, radius=threshold)

    def level(self) -> Array:
        """Return the radius."""
        return self.radius

    def outside(self, values: Array) -> Array:
        """Compare distances with the radius. A step of which only some cells are given is judged on those."""
        beyond_shadow = np.abs(values - self.center[:, None]) > self._half_widths()[:, None]
        return (self.scores(values) > self.radius[:, None]) | beyond_shadow

    def _half_widths(self) -> Array:
        sd = np.empty(len(self.center))
        sd[self.cells] = np.linalg.norm(self.root, axis=2)
        return self.radius * sd * (1 + 1e-9)

    def pieces(self) -> tuple[Array, Array]:
        """Return each ellipsoid's shadow on each axis."""
        return (self.center - self._half_widths())[:, None], (self.center + self._half_widths())[
            :, None
        ]

    def outlines(self, first: int, second: int, support: Support) -> list[Array]:
        """Trace an ellipse if the two cells are of one ellipsoid, and a box if not."""
        places = np.argsort(self.cells.ravel())[[first, second]]
        owners, rows = np.divmod(places, self.cells.shape[1])
        if owners[0] != owners[1]:
            return super().outlines(first, second, support)
        axes, lengths, _ = np.linalg.svd(self.root[owners[0], rows], full_matrices=False)
        angles = np.linspace(0, 2 * np.pi, _OUTLINE_POINTS)
        circle = self.radius[first] * np.array([np.cos(angles), np.sin(angles)])
        return [self.center[[first, second], None] + (axes * lengths) @ circle]

    def widths(self) -> Array:
        """Share each volume among its cells, in proportion to their shadows."""
        d = self.cells.shape[1]
        log_ball = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
        unit_rows = self.root / np.linalg.norm(self.root, axis=2, keepdims=True)
        widths = self._half_widths()
        widths[self.cells] *= np.exp((log_ball + np.linalg.slogdet(unit_rows)[1]) / d)[:, None]
        return widths


def dimensions(layout: Layout) -> int:
    """Count the values in one step of one group; 0 if the variables do not share their steps."""
    return (
        0 if layout.clock.any() else layout.size // (layout.n_groups * (int(layout.step.max()) + 1))
    )


def ellipsoids(design: Design) -> Ellipsoids:
    """Shape each step by its covariance, and tune the radii for the least mean volume."""
    layout, d = design.layout, dimensions(design.layout)
    if not 1 <= d <= MAX_DIMENSIONS:
        raise ConfregError(
            f"Ellipsoids need variables on one time dimension, with at most {MAX_DIMENSIONS} "
            "values a step. Narrow them with var_names or by, or use shape='band'."
        )
    cells = np.lexsort((layout.step, layout.group)).reshape(-1, d)
    deviations = (design.values - design.center[:, None])[cells]
    sd = np.sqrt((deviations**2).mean(axis=2))
    # A flat direction keeps a sliver of width, well above rounding, so that scores stay finite.
    typical = (np.bincount(layout.track[cells].ravel(), sd.ravel()) / np.bincount(layout.track))[
        layout.track[cells]
    ]
    sd = np.maximum(
        sd, np.maximum(1e-9 * np.maximum(typical, np.abs(design.center[cells])), 1e-100)
    )[..., None]
    deviations /= sd
    variances, axes = np.linalg.eigh(deviations @ deviations.swapaxes(1, 2) / design.n)
    lengths = np.sqrt(variances.clip(min=1e-8))[:, None]
    region = Ellipsoids(
        cells,
        design.center,
        sd * axes * lengths,
        np.ascontiguousarray((axes / lengths / sd).swapaxes(1, 2)),
        np.ones(layout.size),
    )
    log_volume = np.log(region.widths()[cells]).sum(axis=1).reshape(layout.n_groups, -1)

    def cost(weights: Array, _: Array) -> Array:
        grown = log_volume + d * np.log(weights[cells[:, 0], 1]).reshape(log_volume.shape)
        by_cell = np.zeros(weights.shape)
        by_cell[cells[:, 0], 1] = np.exp(
            grown - np.logaddexp.reduce(grown, axis=1, keepdims=True)
        ).ravel()
        return by_cell

    # The first cell of each step stands for the step.
    reach = region.scores(design.values) * np.isin(np.arange(layout.size), cells[:, 0])[:, None]
    scores = largest_by(reach, layout.group, layout.n_groups)
    weights = tune(design, reach.__getitem__, scores, cost)
    weights = weights[cells[:, 0], 1][:, None, None]
    return replace(region, root=region.root * weights, whitening=region.whitening / weights)


@kernel
def _distances(values: Array, cells: Array, center: Array, whitening: Array, scores: Array) -> None:
    n, d = values.shape[1], cells.shape[1]
    along = np.empty(n)
    for step in range(len(cells)):
        total = scores[cells[step, 0]]
        for i in range(d):
            for k in range(d):
                row = values[cells[step, k]]
                middle = center[cells[step, k]]
                weight = whitening[step, i, k]
                for j in range(n):
                    along[j] = (along[j] if k else 0.0) + weight * (row[j] - middle)
            for j in range(n):
                total[j] = (total[j] if i else 0.0) + along[j] * along[j]
        for j in range(n):
            total[j] = np.sqrt(total[j])
        for k in range(1, d):
            other = scores[cells[step, k]]
            for j in range(n):
                other[j] = total[j]
