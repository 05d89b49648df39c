"""Quadrature rules over an ODE's inputs, and the mixtures of Gaussians that they give."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_confreg.arrays import Array
from pymc_confreg.engine.batches import Batch
from pymc_confreg.engine.runner import Runner
from pymc_confreg.errors import ConfregError, LimitError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.ode.nodes import Nodes
from pymc_confreg.seeds import Purpose, read_seed

MAX_NODES = 1_000_000
MAX_COMPONENT_VALUES = 250_000_000
_AUTO_NODES = 1 << 17
_REPLICATES = 8


@dataclass
class Mixture:
    """The moments of a weighted set of components."""

    weight: float
    mean: Array
    numerical: Array
    model: Array
    count: int
    components: list[tuple[Array, Array, Array]]

    @classmethod
    def of(cls, weights: Array, means: Array, covariances: Array, keep: bool) -> Mixture:
        """Pool components, which lie along the last axis."""
        shares = weights / weights.sum()
        mean = means[..., 0] + (means - means[..., :1]) @ shares
        offsets = means - mean[..., None]
        model = (offsets * shares) @ offsets.swapaxes(1, 2)
        return cls(
            weights.sum(),
            mean,
            covariances @ shares,
            model,
            len(weights),
            [(weights, means, covariances)] * keep,
        )

    def __add__(self, other: Mixture) -> Mixture:
        share, gap = other.weight / (self.weight + other.weight), other.mean - self.mean
        model = self.model + share * (
            other.model - self.model + (1 - share) * gap[:, :, None] * gap[:, None]
        )
        numerical = self.numerical + share * (other.numerical - self.numerical)
        totals = self.count + other.count, self.components + other.components
        return Mixture(
            self.weight + other.weight, self.mean + share * gap, numerical, model, *totals
        )

    @property
    def sd(self) -> Array:
        """The sd, of both parts together."""
        return np.sqrt(np.diagonal(self.numerical + self.model, axis1=1, axis2=2).clip(min=0))

    def relative(self, other: Mixture) -> Array:
        """Give the differences of another mixture's mean and sd, in units of this one's sd."""
        unit = np.maximum(self.sd, 1e-12 * np.abs(self.mean) + 1e-300)
        return np.stack([other.mean - self.mean, other.sd - self.sd]) / unit


# A mixture, and an estimate of its largest relative error.
type Estimate = tuple[Mixture, float]


class Quadrature:
    """Runs rules on one problem's nodes."""

    def __init__(self, nodes: Nodes, runner: Runner, seed: int, keep: bool) -> None:
        self.nodes = nodes
        self.runner = runner
        self.seeds = np.random.default_rng(seed)
        self.keep = keep
        self.layout = Layout(nodes.outputs)

    def run(self, rule: str, n_nodes: int | None, tolerance: float) -> tuple[str, Estimate]:
        """Run a rule, or the one that suits these inputs, and say which it was."""
        nodes = self.nodes
        if not nodes.is_smooth and rule not in ("auto", "draws"):
            raise ConfregError(
                f"rule={rule!r} needs distributions that have a quantile function, and no "
                "posterior. Use rule='auto'."
            )
        if nodes.is_smooth and not nodes.dimension:
            return "single solve", (self.mixture(np.zeros((1, 0))), 0.0)
        if rule == "draws" or nodes.tables:
            return "draws", self.draws(n_nodes)
        if rule == "cubature":
            return rule, self.cubature()
        if rule == "gauss-hermite":
            return rule, (self.gauss_hermite(n_nodes or 7), np.nan)
        if rule == "sobol":
            return rule, self.sobol(
                [1 << (((n_nodes or 4096) - 1) // _REPLICATES).bit_length()], tolerance
            )
        if nodes.is_smooth and (found := self.refined_gauss_hermite(tolerance)):
            return "gauss-hermite", found
        sizes = [1 << power for power in range(7, (_AUTO_NODES // _REPLICATES).bit_length())]
        return "sobol" if nodes.is_smooth else "draws", self.sobol(sizes, tolerance)

    def mixture(self, points: Array, weights: Array | None = None, first: int = 0) -> Mixture:
        """Solve at the points from ``first`` on."""
        layout, keep, n = self.layout, self.keep, len(points) - first
        weight = np.ones(n) if weights is None else weights
        if keep and len(points) * layout.size > MAX_COMPONENT_VALUES:
            raise LimitError(
                "The components would take over 2 GB. Ask for fewer times or nodes, or "
                "components=False."
            )

        def reduce(values: Array, numbers: Array) -> Mixture:
            means, covariances = (
                values[layout.rows[name]].reshape(*layout.shapes[name], -1) for name in layout.names
            )
            return Mixture.of(weight[numbers], means, covariances, keep)

        self.nodes.points = points
        batch = Batch(
            self.nodes,
            layout,
            read_seed(self.seeds),
            Purpose.SIMULATE,
            n,
            np.arange(first, len(points)),
        )
        with self.runner.map(batch, reduce) as blocks:
            return sum(blocks, next(blocks))

    def cubature(self) -> Estimate:
        """Use the paper's spherical rule of 2d nodes."""
        axes = np.sqrt(self.nodes.dimension) * np.eye(self.nodes.dimension)
        return self.mixture(np.vstack([axes, -axes])), np.nan

    def gauss_hermite(self, per_axis: int) -> Mixture:
        """Use a product rule."""
        check_nodes(per_axis**self.nodes.dimension)
        points, weights = special.roots_hermitenorm(per_axis)
        grid = np.indices([per_axis] * self.nodes.dimension).reshape(self.nodes.dimension, -1).T
        weights = (weights / weights.sum())[grid].prod(axis=1)
        # The far corners weigh nothing, and are where solves blow up.
        return self.mixture(points[grid][weights > 1e-12], weights[weights > 1e-12])

    def refined_gauss_hermite(self, tolerance: float) -> Estimate | None:
        """Refine until two changes in a row are small; None if that does not happen soon."""
        previous, errors = None, [np.inf]
        for per_axis in itertools.takewhile(
            lambda n: n**self.nodes.dimension <= 4000, (3, 4, 6, 9, 14, 21, 32)
        ):
            current = self.gauss_hermite(per_axis)
            errors.append(np.abs(current.relative(previous)).max() if previous else np.inf)
            if errors[-1] < tolerance / 2 and errors[-2] < 5 * tolerance:
                return current, errors[-1]
            previous = current
        return None

    def sobol(self, sizes: list[int], tolerance: float) -> Estimate:
        """Extend independent scramblings until they agree."""
        from scipy.stats import qmc

        dimension = self.nodes.dimension
        parts: list[Mixture] = []
        engines = [qmc.Sobol(max(dimension, 1), rng=rng) for rng in self.seeds.spawn(_REPLICATES)]
        for size in sizes:
            more = [
                self.mixture(
                    special.ndtri(e.random(size - e.num_generated) + 2.0**-31)[:, :dimension]
                )
                for e in engines
            ]
            parts = [a + b for a, b in zip(parts, more, strict=True)] if parts else more
            total, error = _pooled(parts)
            if not error > tolerance:
                break
        return total, error

    def draws(self, n_nodes: int | None) -> Estimate:
        """Use stretches of the draws as replicates, which allows for their autocorrelation."""
        tables = self.nodes.tables
        total = len(tables[0]) if tables else 4096
        n = n_nodes or total
        if n < total:
            self.nodes.tables = [
                table[np.linspace(0, total - 1, n).astype(int)] for table in tables
            ]
        points = self.seeds.normal(size=(n, self.nodes.dimension))
        ends = np.unique(np.linspace(0, n, _REPLICATES + 1).astype(int))
        return _pooled(
            [self.mixture(points[:stop], first=start) for start, stop in itertools.pairwise(ends)]
        )


def _pooled(parts: list[Mixture]) -> Estimate:
    total = sum(parts[1:], parts[0])
    if len(parts) < 2:
        return total, np.nan
    return total, 2 * float(
        np.std([total.relative(part) for part in parts], axis=0, ddof=1).max()
    ) / len(parts) ** 0.5


def check_nodes(count: int) -> None:
    """Refuse a rule past the stated limit."""
    if count > MAX_NODES:
        raise LimitError(
            f"That rule has {count:,} nodes; the limit is {MAX_NODES:,}. Lower n_nodes, or use "
            "rule='sobol'."
        )
