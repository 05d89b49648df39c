"""Ways to find a GP's hyperparameters ``theta``: the logs of its length scales, amplitude and noise sd.

The data are in units of their own scale. ``x`` is (input, point).
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import threadpoolctl
import xarray as xr
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from scipy import optimize, special

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.scalar import source_version
from pymc_confreg.gp import kernels, likelihood, triangular

_SEARCH_POINTS = 250
_RESAMPLED_UP_TO = 200
_PROPOSALS = 250


def maximise(kind: int, x: Array, y: Array, trend: Array, restarts: int, rng: np.random.Generator) -> Array:
    """Search from several starts on a subset, then refine on all pairs."""
    d = len(x)
    limits = np.log([(1e-3, 1e4)] * d + [(1e-5, 1e4), (1e-7, 10)])

    def climb(start: Array, count: int | None) -> Any:
        data = [np.ascontiguousarray(array[..., :count]) for array in (x, y, trend)]

        def loss(theta: Array) -> tuple[float, Array]:
            value, gradient = likelihood.log_marginal(theta, kind, *data)
            return min(-value / len(data[1]), 1e10), -gradient / len(data[1])

        return optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", bounds=limits, options={"ftol": 1e-9, "gtol": 1e-6}
        )

    # A large offset makes the targets' variation tiny beside their size, and the noise with it.
    first = np.log([d**0.5] * d + [1, max(0.1 * y.std(), 1e-6)])
    starts = [first, *(first + rng.normal(0, 1.2, (restarts - 1, d + 2)))]
    with threadpoolctl.threadpool_limits(1):
        best = min((climb(start, _SEARCH_POINTS) for start in starts), key=lambda found: found.fun)
    return best.x if len(y) <= _SEARCH_POINTS else climb(best.x, None).x


def _prior(d: int, y: Array) -> tuple[Array, Array]:
    """Return the means and sds of wide normal priors."""
    return np.log([2 * d**0.5] * d + [1, max(0.1 * y.std(), 1e-6)]), np.array([1.5] * (d + 1) + [2.0])


def representative(
    kind: int, x: Array, y: Array, trend: Array, best: Array, count: int, rng: np.random.Generator
) -> Array:
    """Draw ``count`` values that stand for the posterior.

    They come from its Laplace approximation. With few pairs, where that is poor and the likelihood is cheap,
    importance resampling corrects it.
    """
    center, spread = _prior(len(x), y)

    def loss(theta: Array) -> tuple[float, Array]:
        value, gradient = likelihood.log_marginal(theta, kind, x, y, trend)
        z = (theta - center) / spread
        return min(z @ z / 2 - value, 1e15), z / spread - gradient

    mode = optimize.minimize(loss, best, jac=True, method="L-BFGS-B", options={"maxiter": 30, "ftol": 1e-7}).x
    slope = loss(mode)[1]
    curvature = np.array([loss(mode + step)[1] - slope for step in 0.01 * np.eye(len(mode))]) / 0.01
    values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    root = axes / np.sqrt(values.clip(min=spread.max() ** -2))
    if len(y) > _RESAMPLED_UP_TO:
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
    return rng.permutation(
        proposals[
            np.searchsorted(np.cumsum(weights), (np.arange(count) + rng.random()) / count).clip(max=_PROPOSALS - 1)
        ]
    )


class _LogMarginal(Op):
    """The marginal likelihood and its gradient, for ``theta``, ``kind``, ``x``, ``y`` and ``trend``."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, [pt.as_tensor(x) for x in inputs], [pt.dscalar(), pt.dvector()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0], outputs[1][0] = _evaluate.py_func(*inputs)

    def pullback(self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]) -> list[Variable]:
        return [cotangents[0] * outputs[1], *(x.zeros_like(dtype="float64") for x in inputs[1:])]


@numba_njit
def _evaluate(theta: Array, kind: Array, x: Array, y: Array, trend: Array) -> tuple[Array, Array]:
    value, gradient = likelihood.log_marginal(theta.copy(), kind.item(), x.copy(), y.copy(), trend.copy())
    return np.array(value), gradient


register_funcify_default_op_cache_key(_LogMarginal)(
    lambda op, **_: (_evaluate, source_version(kernels, likelihood, triangular))
)


def sample(kind: int, x: Array, y: Array, trend: Array, best: Array, options: dict[str, Any]) -> xr.DataTree:
    """Sample the hyperparameters of all outputs in PyMC."""
    center, spread = np.moveaxis(np.array([_prior(len(x), one) for one in y]), 1, 0)
    with pm.Model(model=None) as model:
        theta = pm.Normal("theta", pm.Data("center", center), spread[0], shape=best.shape)
        data = [pm.Data(name, value) for name, value in (("x", x), ("y", y), ("trend", trend))]
        terms = [_LogMarginal()(theta[i], np.int64(kind), data[0], data[1][i], data[2])[0] for i in range(len(y))]
        pm.Potential("likelihood", sum(terms))
    defaults = {"chains": 4, "draws": 500, "tune": 300, "nuts_sampler": "nutpie", "progressbar": False}
    with threadpoolctl.threadpool_limits(1):
        return pm.sample(
            model=model, initvals={"theta": best.clip(center - 2 * spread, center + 2 * spread)}, **defaults | options
        )
