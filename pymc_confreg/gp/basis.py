"""A GP's posterior in terms of its values at a few of the training inputs.

Pivoted Cholesky picks inputs Z until they explain all others to within ``BASIS_TOLERANCE`` of the
prior variance. With L Lᵀ = k(Z, Z) and φ(x) = L⁻¹ k(Z, x), the function is φ(x)ᵀw plus a remainder
that the data says nothing about, and the weights w have a Gaussian posterior. Stopping early, at a
given size, gives the inducing-point posterior of Titsias (2009).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.gp.kernels import gram
from pymc_confreg.gp.triangular import row_blocks

BASIS_TOLERANCE = 1e-12
# Keeps factors positive definite in floating point. It is far below the tolerances, and is never
# drawn as noise.
ROUNDING_GUARD = 2e-14
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Basis:
    """Z as (input, point); L; and the mean and lower root of the posterior of (trend coefficients, w)."""

    points: Array
    factor: Array
    mean: Array
    root: Array

    @cached_property
    def packed_factor(self) -> Array:
        """L, as :func:`solve_lower` reads it."""
        return row_blocks(self.factor)

    @classmethod
    def of(
        cls, kind: int, x: Array, y: Array, noise_sd: float, trend: Array, most: int | None
    ) -> Basis:
        """Condition a unit-amplitude GP on ``y`` at ``x`` (input, point). ``trend``'s rows have a flat prior."""
        n, n_trend = len(y), len(trend)
        candidates = x[:, :: 1 if most is None else max(1, n // 20_000)].copy()
        points = candidates[
            :, _pivots(kind, candidates, min(most or n, candidates.shape[1]))
        ].copy()
        size = points.shape[1]
        factor = np.linalg.cholesky(
            gram(kind, points, points) + ROUNDING_GUARD * max(1, size / 10) * np.eye(size)
        )
        # Least squares by QR, which also holds with no noise. Columns are reversed to make the root
        # lower.
        stacked = np.hstack(
            [noise_sd * np.eye(n_trend + size)[n_trend:, ::-1], np.zeros((size, 1))]
        )
        for start in range(0, n, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            features = linalg.solve_triangular(
                factor, gram(kind, points, x[:, rows].copy()), lower=True, check_finite=False
            )
            stacked = np.linalg.qr(
                np.vstack([stacked, np.vstack([y[rows], trend[:, rows], features])[::-1].T]),
                mode="r",
            )
        count = n_trend + size
        inverse = linalg.solve_triangular(
            stacked[:count, :count], np.eye(count), check_finite=False
        )
        root = noise_sd * (inverse * np.sign(np.diag(inverse)))[::-1, ::-1]
        return cls(
            points, factor, (inverse @ stacked[:count, count])[::-1], np.ascontiguousarray(root)
        )


@kernel
def _pivots(kind: int, x: Array, most: int) -> Array:
    """Pick, each time, the point that those so far explain least."""
    unexplained, chosen = np.ones(x.shape[1]), np.empty(most, np.int64)
    rows = np.empty((most, x.shape[1]))
    for k in range(most):
        best = np.argmax(unexplained)
        if unexplained[best] <= BASIS_TOLERANCE:
            return chosen[:k]
        row = gram(kind, x[:, best : best + 1].copy(), x)[0]
        if k:
            row -= np.dot(rows[:k, best].copy(), rows[:k])
        scale = 1 / np.sqrt(unexplained[best])
        for j in range(len(row)):
            rows[k, j] = row[j] * scale
            unexplained[j] -= rows[k, j] * rows[k, j]
        chosen[k], unexplained[best] = best, 0.0
    return chosen
