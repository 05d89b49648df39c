"""What a kind of random variable may declare about itself."""

import functools
from collections.abc import Iterable

import pymc as pm
import xarray as xr
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op

from pymc_confreg.trace import Trace

PYMC_SERIES = (AutoRegressiveRV, GARCH11RV, EulerMaruyamaRV, RandomWalkRV)


@functools.singledispatch
def time_axis(op: Op, variable: Variable) -> int | None:
    """Return the axis along which a variable is a time series with a rule of its own, if it is."""
    return None


for _kind in PYMC_SERIES:
    time_axis.register(_kind, lambda op, variable: variable.ndim - op.ndim_supp)


@functools.singledispatch
def aligned_draws(op: Op, variable: Variable, model: pm.Model, posterior: xr.Dataset) -> xr.Dataset:
    """Return the draws with any arbitrary numbering, as of hidden states, made to agree."""
    return posterior


def with_aligned_draws(trace: Trace, variables: Iterable[Variable], model: pm.Model) -> Trace:
    """Let each of some random variables align the draws of a trace."""
    posterior = trace.posterior
    if posterior is None:
        return trace
    for variable in variables:
        posterior = aligned_draws(variable.owner.op, variable, model, posterior)
    return trace if posterior is trace.posterior else trace.with_posterior(posterior)
