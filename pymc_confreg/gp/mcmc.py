"""Sampling a GP's hyperparameters in PyMC."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_confreg.arrays import Array
from pymc_confreg.caching import source_version
from pymc_confreg.compilation.backend import numba_njit, register_funcify_default_op_cache_key
from pymc_confreg.gp import likelihood
from pymc_confreg.gp.hyperparameters import Data
from pymc_confreg.threads import one_blas_thread


class _LogMarginal(Op):
    """The marginal likelihood and its gradient, for ``theta``, ``kind``, ``x``, ``y`` and ``trend``."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, [pt.as_tensor(x) for x in inputs], [pt.dscalar(), pt.dvector()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0], outputs[1][0] = _evaluate.py_func(*inputs)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        return [cotangents[0] * outputs[1], *(x.zeros_like(dtype="float64") for x in inputs[1:])]


@numba_njit
def _evaluate(theta: Array, kind: Array, x: Array, y: Array, trend: Array) -> tuple[Array, Array]:
    value, gradient = likelihood.log_marginal(
        theta.copy(), kind.item(), x.copy(), y.copy(), trend.copy()
    )
    return np.array(value), gradient


register_funcify_default_op_cache_key(_LogMarginal)(
    lambda op, **_: (_evaluate, source_version(__name__))
)


def sample(outputs: list[Data], best: Array, options: dict[str, Any]) -> xr.DataTree:
    """Sample the hyperparameters of all outputs in PyMC."""
    (kind, x, _, trend), y = outputs[0], np.array([data.y for data in outputs])
    center, spread = np.moveaxis(np.array([data.prior() for data in outputs]), 1, 0)
    with pm.Model(model=None) as model:
        theta = pm.Normal("theta", pm.Data("center", center), spread[0], shape=best.shape)
        data = [pm.Data(name, value) for name, value in (("x", x), ("y", y), ("trend", trend))]
        terms = [
            _LogMarginal()(theta[i], np.int64(kind), data[0], data[1][i], data[2])[0]
            for i in range(len(y))
        ]
        pm.Potential("likelihood", sum(terms))
    defaults = {
        "chains": 4,
        "draws": 500,
        "tune": 300,
        "nuts_sampler": "nutpie",
        "progressbar": False,
    }
    with one_blas_thread():
        return pm.sample(
            model=model,
            initvals={"theta": best.clip(center - 2 * spread, center + 2 * spread)},
            **defaults | options,
        )
