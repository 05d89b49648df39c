"""Estimating a GP's hyperparameters ``theta``: the logs of its length scales, amplitude and noise sd."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError
from pymc_confreg.gp import likelihood
from pymc_confreg.threads import one_blas_thread

_SEARCH_POINTS = 250
_RESAMPLED_UP_TO = 200
_PROPOSALS = 250
_FAILED = 1e10
# A few draws miss the posterior's tails. Tempering the likelihood spreads them enough to hold the
# level (docs/gp.md).
_POWER = 2 / 3


class Data(NamedTuple):
    """One output's pairs, in units of their own scale, as :func:`likelihood.log_marginal` takes them."""

    kind: int
    x: Array
    y: Array
    trend: Array

    def first(self, count: int | None = None) -> Data:
        """Take the first pairs, or all, as contiguous arrays."""
        return Data(self.kind, *(np.ascontiguousarray(array[..., :count]) for array in self[1:]))

    def threads(self) -> AbstractContextManager[Any]:
        """Use one BLAS thread, unless the matrices are large enough to gain from more."""
        return one_blas_thread() if len(self.y) <= 1000 else nullcontext()

    def prior(self) -> tuple[Array, Array]:
        """Return the means and sds of wide normal priors."""
        d = len(self.x)
        # A large offset makes the targets' variation tiny beside their size, and the noise with it.
        return np.log([2 * d**0.5] * d + [1, max(0.1 * self.y.std(), 1e-6)]), np.array(
            [1.5] * (d + 1) + [2.0]
        )


def _descend(
    loss: Callable[[Array], tuple[float, Array]], start: Array, limits: Any, scale: int
) -> Any:
    """Minimise a sum of ``scale`` terms. L-BFGS can stall on a curved ridge, so it starts again while that helps."""

    def mean_loss(theta: Array) -> tuple[float, Array]:
        value, gradient = loss(theta)
        return min(value / scale, _FAILED), gradient / scale

    before = np.inf
    while True:
        found = optimize.minimize(
            mean_loss,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=limits,
            options={"ftol": 1e-9, "gtol": 1e-6},
        )
        if abs(found.jac).max() * scale < 0.05 or (before - found.fun) * scale < 0.01:
            return found
        start, before = found.x, found.fun


def maximise(data: Data, restarts: int, rng: np.random.Generator) -> Array:
    """Search from several starts on a subset, then refine on all pairs."""
    d = len(data.x)
    limits = np.log([(1e-3, 1e4)] * d + [(1e-5, 1e4), (1e-7, 10)])

    def climb(start: Array, count: int | None) -> Any:
        some = data.first(count)

        def loss(theta: Array) -> tuple[float, Array]:
            value, gradient = likelihood.log_marginal(theta, *some)
            return -value, -gradient

        with some.threads():
            return _descend(loss, start, limits, len(some.y))

    first = data.prior()[0] - np.log([2] * d + [1, 1])
    starts = [first, *(first + rng.normal(0, 1.2, (restarts - 1, d + 2)))]
    best = min((climb(start, _SEARCH_POINTS) for start in starts), key=lambda found: found.fun)
    best = best if len(data.y) <= _SEARCH_POINTS else climb(best.x, None)
    if best.fun >= _FAILED:
        raise ConfregError(
            "The GP's likelihood cannot be evaluated on these pairs. Try another kernel or mean."
        )
    return best.x


def representative(data: Data, best: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw ``count`` values that stand for the posterior, spread a fifth wider.

    They come from its Laplace approximation. With few pairs, where that is poor and the likelihood
    is cheap, importance resampling corrects it. With many, draws are only pulled back from where it
    is wrong.
    """
    center, spread = data.prior()

    def loss(theta: Array) -> tuple[float, Array]:
        value, gradient = likelihood.log_marginal(theta, *data)
        z = (theta - center) / spread
        return min(z @ z / 2 - _POWER * value, 1e15), z / spread - _POWER * gradient

    mode = _descend(loss, best, None, len(data.y)).x
    lowest, slope = loss(mode)
    curvature = np.array([loss(mode + step)[1] - slope for step in 0.01 * np.eye(len(mode))]) / 0.01
    values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    root = axes / np.sqrt(values.clip(min=spread.max() ** -2))
    if len(data.y) > _RESAMPLED_UP_TO:
        half = rng.normal(size=(count // 2, len(mode)))
        half /= np.sqrt((half**2).mean(axis=0))
        rise = lambda step: loss(mode + step)[0] - lowest
        return mode + rng.permutation(
            [_shortened(rise, root @ z, z @ z / 2) for z in (*half, *-half)]
        )
    for _ in range(2):
        z = rng.standard_t(4, (_PROPOSALS, len(mode)))
        proposals = mode + z @ root.T
        weights = special.softmax(
            2.5 * np.log1p(z**2 / 4).sum(axis=1) - np.array([loss(theta)[0] for theta in proposals])
        )
        mode = weights @ proposals
        root = np.linalg.cholesky(
            0.8 * ((proposals - mode).T * weights) @ (proposals - mode) + 0.2 * root @ root.T
        )
    chosen = np.searchsorted(np.cumsum(weights), (np.arange(count) + rng.random()) / count)
    return rng.permutation(proposals[chosen.clip(max=_PROPOSALS - 1)])


def _shortened(rise: Callable[[Array], float], step: Array, expected: float) -> Array:
    """Shorten a step from the mode until the loss rises about as little as the Gaussian says.

    Where the posterior is a curved ridge, a straight step along it ends at hyperparameters that the
    data rule out.
    """
    while (actual := rise(step)) > 1.25 * expected + 0.5:
        step = step * np.clip((expected / actual) ** 0.4, 0.3, 0.9)
    return step
