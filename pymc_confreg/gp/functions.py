"""Algorithm 2 of Lederer et al. (2020): one function per trajectory, revealed where the trajectory goes.

Each function is first drawn at the basis points. Every later value is drawn given all earlier ones,
by adding a row to that trajectory's own Cholesky factor. A point that the earlier ones explain to
within ``TOLERANCE`` of the prior variance takes its conditional mean and adds no row, so a
trajectory that settles costs nothing more. One that the basis alone explains does not even read the
trajectory's factor.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise, starmap

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.compilation.variates import standard_normal
from pymc_confreg.errors import LimitError
from pymc_confreg.gp.basis import ROUNDING_GUARD, Basis
from pymc_confreg.gp.kernels import IN_ORDER, VECTORISED, correlate, gram
from pymc_confreg.gp.process import GaussianProcess
from pymc_confreg.gp.triangular import solve_lower

TOLERANCE = 1e-10
MAX_FACTOR_VALUES = 20_000_000
_FIRST_ROWS = 8
# A variance below this is no mere rounding error.
_BROKEN = -1e-6

type Arrays = tuple[Array, ...]


class Functions(ABC):
    """One draw of one output's function for each lane.

    ``index`` is each lane's draw of the hyperparameters. Neighbours that have the same one form a
    group, which shares its matrix products.
    """

    def __init__(
        self, gp: GaussianProcess, output: int, index: Array, rng: np.random.Generator
    ) -> None:
        self.gp, self.output = gp, output
        index = index % gp.n_draws
        self.lengthscale = gp.tables["lengthscale"][index, output].T
        self.amplitude = gp.tables["amplitude"][index, output]
        self.edges = np.flatnonzero(np.diff(index, prepend=-1, append=-1))
        self.bases = [gp.basis(output, draw) for draw in index[self.edges[:-1]]]
        self.sizes = np.array([len(basis.factor) for basis in self.bases])
        n_trend = (gp.n_inputs + 1) * (gp.mean == "linear")
        normals = standard_normal(rng, (n_trend + self.sizes.max(), len(index)))
        self.slopes = np.empty((n_trend, len(index)))
        self.weights = np.zeros((self.sizes.max(), len(index)))
        for basis, lanes in self.groups():
            drawn = basis.mean[:, None] + basis.root @ normals[: len(basis.mean), lanes]
            self.slopes[:, lanes] = drawn[:n_trend]
            self.weights[: len(basis.factor), lanes] = drawn[n_trend:]

    def groups(self) -> Iterator[tuple[Basis, slice]]:
        """Give each group's basis and lanes."""
        return zip(self.bases, starmap(slice, pairwise(self.edges)), strict=True)

    @property
    @abstractmethod
    def cost(self) -> float:
        """The multiplications of a lane's average step so far."""

    @property
    @abstractmethod
    def n_values(self) -> int:
        """The numbers that a lane holds."""

    @abstractmethod
    def _at(self, scaled: Array, normals: Array) -> Array:
        """Return the part that is not the mean, at unit amplitude and length scales."""

    def __call__(self, x: Array, normals: Array) -> Array:
        """Reveal each lane's function at its column of ``x``, (input, lane)."""
        gp = self.gp
        values = self._at(gp.scaled(x, self.lengthscale), normals)
        if gp.mean == "linear":
            values += (self.slopes * gp.trend(x)).sum(axis=0)
        return self.amplitude * values + gp.offset(x)[self.output]


class ExactFunctions(Functions):
    """Functions that are revealed point by point."""

    def __init__(
        self, gp: GaussianProcess, output: int, index: Array, rng: np.random.Generator
    ) -> None:
        super().__init__(gp, output, index, rng)
        lanes = len(index)
        self.counts = np.zeros(lanes, dtype=np.int64)
        self.rows = np.empty((lanes, 0))
        self.points = np.empty((lanes, gp.n_inputs, 0))
        self.innovations = np.empty((lanes, 0))
        if gp.posterior is None:
            self.shared = np.concatenate([basis.points.ravel() for basis in self.bases])
            self.shared_factors = np.concatenate([basis.packed_factor for basis in self.bases])
            return
        # With hyperparameters of its own, a lane shares nothing: its basis points are just its
        # first rows.
        groups, most = list(self.groups()), int(self.sizes.max())
        self.edges, self.sizes = np.array([0, lanes]), np.zeros(1, dtype=int)
        self.shared = self.shared_factors = np.empty(0)
        self._reserve(most)
        for basis, own in groups:
            size = self.counts[own] = len(basis.factor)
            self.rows[own, : size * (size + 1) // 2] = basis.factor[np.tri(size, dtype=bool)]
            self.points[own, :, :size] = basis.points
            self.innovations[own, :size] = self.weights[:size, own].T

    @property
    def cost(self) -> float:
        """The multiplications of a lane's average step so far. Those that BLAS does for all lanes count for less."""
        n_shared, count = self.sizes.mean(), self.counts.mean()
        return n_shared**2 / 16 + count * (n_shared + count / 2) / 2

    @property
    def n_values(self) -> int:
        """The size of a lane's own factor."""
        return self.rows.shape[1]

    def _reserve(self, count: int) -> None:
        """Make room for ``count`` rows in each lane."""
        if count <= self.innovations.shape[1]:
            return
        count = max(_FIRST_ROWS, count + count // 2)
        size = count * int(self.sizes.max()) + count * (count + 1) // 2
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

    def _at(self, scaled: Array, normals: Array) -> Array:
        self._reserve(int(self.counts.max()) + 1)
        shared = self.edges, self.sizes, self.shared, self.shared_factors, self.weights
        own = self.rows, self.points, self.innovations, self.counts
        return _reveal(self.gp.kind, scaled, normals, shared, own)


@subroutine(fastmath=VECTORISED, inline=True)
def _dot(a: Array, b: Array, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += a[i] * b[i]
    return total


@kernel(fastmath=IN_ORDER)
def _reveal(kind: int, x: Array, normals: Array, shared: Arrays, own: Arrays) -> Array:
    edges, sizes, points, factors, weights = shared
    values, explained = np.zeros(x.shape[1]), np.zeros(x.shape[1])
    row = np.empty(sizes.max() + own[2].shape[1])
    points_at = factor_at = 0
    for group in range(len(sizes)):
        size, first, stop = sizes[group], edges[group], edges[group + 1]
        basis = points[points_at : points_at + size * len(x)].reshape(len(x), size)
        features = gram(kind, basis, x[:, first:stop].copy())
        factor_at += solve_lower(factors[factor_at:], features)
        points_at += basis.size
        value, known = values[first:stop], explained[first:stop]
        for i in range(size):
            feature, weight = features[i], weights[i, first:stop]
            for j in range(len(feature)):
                value[j] += weight[j] * feature[j]
                known[j] += feature[j] * feature[j]
        for lane in range(first, stop):
            if not abs(1 - explained[lane]) <= TOLERANCE:
                for i in range(size):
                    row[i] = features[i, lane - first]
                values[lane] += _remainder(kind, x, lane, normals[lane], row, size, own)
    return values


@subroutine(inline=True)
def _remainder(
    kind: int, x: Array, lane: int, normal: float, row: Array, n_shared: int, own: Arrays
) -> float:
    """Draw what the basis leaves open at a lane's point, given its earlier points, and keep it.

    ``row`` begins with the point's features in the basis.
    """
    rows, points, innovations, counts = own
    count, factor, visited, rest = counts[lane], rows[lane], points[lane], row[n_shared:]
    for axis in range(len(x)):
        here, others = x[axis, lane], visited[axis]
        for j in range(count):
            rest[j] = (rest[j] if axis else 0.0) + (here - others[j]) * (here - others[j])
    correlate(kind, rest[:count])
    at = 0
    for j in range(count):
        length = n_shared + j
        rest[j] = (rest[j] - _dot(factor[at:], row, length)) / factor[at + length]
        at += length + 1
    length = n_shared + count
    variance = 1 - _dot(row, row, length)
    mean = _dot(innovations[lane], rest, count)
    if not variance > TOLERANCE:
        # If rounding has broken the factor, counting the trajectory as outside is the safe answer.
        return mean if variance >= _BROKEN else np.nan
    for i in range(length):
        factor[at + i] = row[i]
    for axis in range(len(x)):
        visited[axis, count] = x[axis, lane]
    factor[at + length] = np.sqrt(variance + ROUNDING_GUARD * max(1, length / 10))
    innovations[lane, count] = normal
    counts[lane] = count + 1
    return mean + np.sqrt(variance) * normal
