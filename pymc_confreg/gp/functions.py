"""Algorithm 2 of Lederer et al. (2020): one function per trajectory, revealed where the trajectory goes.

Each function is first drawn at the basis points. Every later value is drawn given all earlier ones,
by adding a row to that trajectory's own Cholesky factor. A point that the earlier ones explain to
within ``TOLERANCE`` of the prior variance takes its conditional mean and adds no row, so a
trajectory that settles costs nothing more. One that the basis alone explains does not even read the
trajectory's factor.
"""

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.compilation.variates import standard_normal
from pymc_confreg.errors import LimitError
from pymc_confreg.gp.basis import ROUNDING_GUARD
from pymc_confreg.gp.kernels import correlate, gram, vectorised
from pymc_confreg.gp.process import GaussianProcess
from pymc_confreg.gp.triangular import row_blocks, solve_lower

TOLERANCE = 1e-10
MAX_FACTOR_VALUES = 20_000_000


class Functions:
    """One draw of one output's function for each lane; ``index`` is each lane's hyperparameter draw."""

    def __init__(
        self, gp: GaussianProcess, output: int, index: Array, rng: np.random.Generator
    ) -> None:
        self.gp, self.output, lanes = gp, output, len(index)
        index = index % gp.n_draws
        self.lengthscale = gp.tables["lengthscale"][index, output].T
        self.amplitude = gp.tables["amplitude"][index, output]
        n_trend = (gp.n_inputs + 1) * (gp.mean == "linear")
        self.counts = np.zeros(lanes, dtype=np.int64)
        self.rows = np.empty((lanes, 0))
        self.points = np.empty((lanes, gp.n_inputs, 0))
        self.innovations = np.empty((lanes, 0))
        if not np.ptp(index):
            basis = gp.basis(output, index[0])
            weights = basis.mean[:, None] + basis.root @ standard_normal(
                rng, (len(basis.mean), lanes)
            )
            self.shared, self.shared_factor = basis.points, row_blocks(basis.factor)
            self.slopes, self.weights = weights[:n_trend], weights[n_trend:].T.copy()
            return
        # With hyperparameters of its own, a lane shares nothing: its basis points are just its
        # first rows.
        self.shared = np.empty((gp.n_inputs, 0))
        self.shared_factor = np.empty(0)
        self.weights = np.empty((lanes, 0))
        self.slopes = np.empty((n_trend, lanes))
        for lane, draw in enumerate(index):
            basis = gp.basis(output, draw)
            size = len(basis.factor)
            weights = basis.mean + basis.root @ rng.standard_normal(len(basis.mean))
            self._reserve(size)
            self.rows[lane, : size * (size + 1) // 2] = basis.factor[np.tri(size, dtype=bool)]
            self.points[lane, :, :size], self.counts[lane] = basis.points, size
            self.slopes[:, lane] = weights[:n_trend]
            self.innovations[lane, :size] = weights[n_trend:]

    @property
    def cost(self) -> float:
        """The multiplications of a lane's average step so far. Those that BLAS does for all lanes count for less."""
        n_shared, count = self.shared.shape[1], self.counts.mean()
        return n_shared**2 / 16 + count * (n_shared + count / 2) / 2

    def _reserve(self, count: int) -> None:
        """Make room for ``count`` rows in each lane."""
        if count <= self.innovations.shape[1]:
            return
        count = max(32, count + count // 2)
        size = count * self.shared.shape[1] + count * (count + 1) // 2
        if size > MAX_FACTOR_VALUES:
            raise LimitError(
                "A trajectory keeps visiting new parts of the GP, and its factor is past "
                f"{MAX_FACTOR_VALUES:,} values. Ask for fewer steps, or use a smoother kernel."
            )
        for name, length in (("rows", size), ("points", count), ("innovations", count)):
            old = getattr(self, name)
            new = np.empty((*old.shape[:-1], length))
            new[..., : old.shape[-1]] = old
            setattr(self, name, new)

    def __call__(self, x: Array, normals: Array) -> Array:
        """Reveal each lane's function at its column of ``x``, (input, lane)."""
        self._reserve(int(self.counts.max()) + 1)
        gp, own = self.gp, (self.rows, self.points, self.innovations, self.counts)
        values = _reveal(
            gp.kind,
            gp.scaled(x, self.lengthscale),
            normals,
            self.shared,
            self.shared_factor,
            self.weights,
            *own,
        )
        if gp.mean == "linear":
            values += (self.slopes * gp.trend(x)).sum(axis=0)
        return self.amplitude * values + gp.offset(x)[self.output]


@vectorised
def _dot(a: Array, b: Array, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += a[i] * b[i]
    return total


@kernel
def _reveal(
    kind: int,
    x: Array,
    normals: Array,
    shared: Array,
    shared_factor: Array,
    weights: Array,
    rows: Array,
    points: Array,
    innovations: Array,
    counts: Array,
) -> Array:
    n_shared, features = shared.shape[1], gram(kind, shared, x)
    solve_lower(shared_factor, features)
    values, row = np.empty(x.shape[1]), np.empty(n_shared + innovations.shape[1])
    own = row[n_shared:]
    for lane in range(len(values)):
        count, factor, visited = counts[lane], rows[lane], points[lane]
        for i in range(n_shared):
            row[i] = features[i, lane]
        values[lane] = _dot(weights[lane], row, n_shared)
        if abs(1 - _dot(row, row, n_shared)) <= TOLERANCE:
            continue
        for axis in range(len(x)):
            here, others = x[axis, lane], visited[axis]
            for j in range(count):
                own[j] = (own[j] if axis else 0.0) + (here - others[j]) * (here - others[j])
        correlate(kind, own[:count])
        at = 0
        for j in range(count):
            length = n_shared + j
            own[j] = (own[j] - _dot(factor[at:], row, length)) / factor[at + length]
            at += length + 1
        length = n_shared + count
        variance = 1 - _dot(row, row, length)
        values[lane] += _dot(innovations[lane], own, count)
        if variance > TOLERANCE:
            pivot = np.sqrt(variance + ROUNDING_GUARD * max(1, length / 10))
            for i in range(length):
                factor[at + i] = row[i]
            for axis in range(len(x)):
                visited[axis, count] = x[axis, lane]
            factor[at + length] = pivot
            innovations[lane, count] = normals[lane]
            counts[lane] = count + 1
            values[lane] += np.sqrt(variance) * normals[lane]
        elif variance < -1e-6:
            # Rounding has broken the factor. Counting the trajectory as outside is the safe answer.
            values[lane] = np.nan
    return values
