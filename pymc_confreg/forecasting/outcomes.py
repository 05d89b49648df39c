"""What really happened in the new rows, in the model's own variables and on their scale."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.data import same
from pymc_confreg.compilation.graph import Varies
from pymc_confreg.errors import ModelError
from pymc_confreg.forecasting.pairing import Pairing
from pymc_confreg.trace import Trace


def real_outcomes(trace: Trace, model: pm.Model, real: pm.Model, outputs: xr.Dataset) -> xr.Dataset:
    """Read the values of ``outputs`` from the model that was built on the real rows."""
    names = [str(name) for name in outputs if name in model]
    fitted = BoundModel.as_fitted(model, trace.posterior)
    longer = BoundModel.as_fitted(real, trace.posterior)
    targets = Pairing(fitted, real, names, seeks_leaks=False).targets
    outcomes = {}
    for name in names:
        before, after = (_observed(bound, name) for bound in (fitted, longer))
        rows = targets[name].rows
        if not same(after.take(rows.old, rows.axis), before):
            raise ModelError(
                f"The fitted rows of {name!r} change when later rows are added, as when they are "
                "standardised in build. Scale them by fixed numbers."
            )
        outcomes[name] = outputs[name].copy(data=after.take(rows.new, rows.axis))
    return xr.Dataset(outcomes)


def _observed(bound: BoundModel, name: str) -> np.ndarray:
    graph = bound.graph
    root = graph.root(name)
    if root in graph.observed:
        return bound.observations(root)
    is_observed = graph.sources([root]).isdisjoint(graph.free)
    if not is_observed or bound.lower(root).varies != Varies.NEVER:
        raise ModelError(
            f"{name!r} is never observed, so its forecast cannot be checked. Name an observed "
            "variable, or a Deterministic of observed ones alone."
        )
    return bound.lower(root).data
