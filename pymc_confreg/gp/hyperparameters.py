"""Estimating a GP's hyperparameters ``theta``: the logs of its length scales, amplitude and noise sd."""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from pymc_confreg.arrays import Array, one_blas_thread
from pymc_confreg.gp import likelihood

_SEARCH_POINTS = 250
_RESAMPLED_UP_TO = 200
_PROPOSALS = 250


class Data(NamedTuple):
    """One output's pairs, in units of their own scale, as :func:`likelihood.log_marginal` takes them."""

    kind: int
    x: Array
    y: Array
    trend: Array

    def first(self, count: int | None = None) -> "Data":
        """Take the first pairs, or all, as contiguous arrays."""
        return Data(self.kind, *(np.ascontiguousarray(array[..., :count]) for array in self[1:]))

    def prior(self) -> tuple[Array, Array]:
        """Return the means and sds of wide normal priors."""
        d = len(self.x)
        # A large offset makes the targets' variation tiny beside their size, and the noise with it.
        return np.log([2 * d**0.5] * d + [1, max(0.1 * self.y.std(), 1e-6)]), np.array([1.5] * (d + 1) + [2.0])


def maximise(data: Data, restarts: int, rng: np.random.Generator) -> Array:
    """Search from several starts on a subset, then refine on all pairs."""
    d = len(data.x)
    limits = np.log([(1e-3, 1e4)] * d + [(1e-5, 1e4), (1e-7, 10)])

    def climb(start: Array, count: int | None) -> Any:
        some = data.first(count)

        def loss(theta: Array) -> tuple[float, Array]:
            value, gradient = likelihood.log_marginal(theta, *some)
            return min(-value / len(some.y), 1e10), -gradient / len(some.y)

        return optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", bounds=limits, options={"ftol": 1e-9, "gtol": 1e-6}
        )

    first = data.prior()[0] - np.log([2] * d + [1, 1])
    starts = [first, *(first + rng.normal(0, 1.2, (restarts - 1, d + 2)))]
    with one_blas_thread():
        best = min((climb(start, _SEARCH_POINTS) for start in starts), key=lambda found: found.fun)
    return best.x if len(data.y) <= _SEARCH_POINTS else climb(best.x, None).x


def representative(data: Data, best: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw ``count`` values that stand for the posterior.

    They come from its Laplace approximation. With few pairs, where that is poor and the likelihood is cheap,
    importance resampling corrects it.
    """
    center, spread = data.prior()

    def loss(theta: Array) -> tuple[float, Array]:
        value, gradient = likelihood.log_marginal(theta, *data)
        z = (theta - center) / spread
        return min(z @ z / 2 - value, 1e15), z / spread - gradient

    mode = optimize.minimize(loss, best, jac=True, method="L-BFGS-B", options={"maxiter": 30, "ftol": 1e-7}).x
    slope = loss(mode)[1]
    curvature = np.array([loss(mode + step)[1] - slope for step in 0.01 * np.eye(len(mode))]) / 0.01
    values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    root = axes / np.sqrt(values.clip(min=spread.max() ** -2))
    if len(data.y) > _RESAMPLED_UP_TO:
        half = rng.normal(size=(count // 2, len(mode)))
        half /= np.sqrt((half**2).mean(axis=0))
        return rng.permutation(mode + np.vstack([half, -half]) @ root.T)
    for _ in range(2):
        z = rng.standard_t(4, (_PROPOSALS, len(mode)))
        proposals = mode + z @ root.T
        weights = special.softmax(
            2.5 * np.log1p(z**2 / 4).sum(axis=1) - np.array([loss(theta)[0] for theta in proposals])
        )
        mode = weights @ proposals
        root = np.linalg.cholesky(0.8 * ((proposals - mode).T * weights) @ (proposals - mode) + 0.2 * root @ root.T)
    chosen = np.searchsorted(np.cumsum(weights), (np.arange(count) + rng.random()) / count)
    return rng.permutation(proposals[chosen.clip(max=_PROPOSALS - 1)])
