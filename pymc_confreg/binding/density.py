"""The log-density that a sampler stored, held against the model's. Predictions never overwrite it."""

import warnings
from collections.abc import Iterator

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.utils import MethodNotDefined

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.errors import ModelError
from pymc_confreg.trace import SAMPLE_DIMS, Trace

_DRAWS_COMPARED = 4
# As PyMC and nutpie call the log-density.
_DENSITY_NAMES = ("lp", "logp")
# Statistics of Metropolis and slice steps. Beside one, NUTS's density is that of half a draw.
_OF_OTHER_STEPS = ("accept", "nstep_in", "p_jump")
# A sampler may have worked in single precision.
_ABSOLUTE_SLACK, _RELATIVE_SLACK = 0.01, 1e-5


def densities_agree(bound: BoundModel, trace: Trace) -> bool | None:
    """Tell whether the model has the stored densities, up to a constant; None if nothing tells."""
    if not _has_the_same_parameters(bound):
        return None
    draws = np.unique(np.linspace(0, trace.n_draws - 1, _DRAWS_COMPARED).astype(int))
    try:
        verdicts = [
            _agree(_at(stored, bound, draws), _computed(density, bound, draws))
            for stored, density in _stored(bound, trace)
        ]
    except ModelError, KeyError, NotImplementedError, MethodNotDefined:
        return None
    known = [verdict for verdict in verdicts if verdict is not None]
    return all(known) if known else None


def _has_the_same_parameters(bound: BoundModel) -> bool:
    """Rule out a model that has more variables than the fit, or fewer, or fewer groups."""
    model, posterior = bound.model, bound.posterior
    names = {*model.named_vars, *(value.name for value in model.value_vars)}
    if not (set(posterior) <= names and all(map(bound.reads_trace, model.free_RVs))):
        return False
    first = posterior.isel(dict.fromkeys(SAMPLE_DIMS, 0))
    return all(np.size(bound.values(one)) == first[one.name].size for one in model.free_RVs)


def _stored(bound: BoundModel, trace: Trace) -> Iterator[tuple[xr.DataArray, Variable]]:
    """Yield each density that the trace holds, with the model's formula for it."""
    model = bound.model
    statistics = trace.groups.get("sample_stats", xr.Dataset())
    is_one_step = not model.discrete_value_vars and set(statistics).isdisjoint(_OF_OTHER_STEPS)
    likelihoods = trace.groups.get("log_likelihood", xr.Dataset())
    terms: list[tuple[xr.DataArray, list[Variable] | None]] = [
        (likelihoods[one.name], [one]) for one in model.observed_RVs if one.name in likelihoods
    ]
    for name in _DENSITY_NAMES:
        if is_one_step and name in statistics and statistics[name].ndim == len(SAMPLE_DIMS):
            terms.append((statistics[name], None))
    for stored, variables in terms:
        with warnings.catch_warnings(action="ignore"):
            density = model.logp(variables)
        yield stored, density


def _at(stored: xr.DataArray, bound: BoundModel, draws: Array) -> Array:
    """Read a stored density at some draws. They go by label, since a posterior may be thinned."""
    chains, places = np.divmod(draws, bound.posterior.sizes["draw"])
    labels = zip(
        bound.posterior["chain"][chains].values, bound.posterior["draw"][places].values, strict=True
    )
    return np.array([stored.sel(chain=chain, draw=draw).values.sum() for chain, draw in labels])


def _computed(density: Variable, bound: BoundModel, draws: Array) -> Array:
    """Evaluate a density, which takes the parameters as the sampler saw them: transformed."""
    model, results = bound.model, []
    for draw in draws:
        values, transformed = bound.at_draw(draw), {}
        for variable in model.free_RVs:
            transform = model.rvs_to_transforms.get(variable)
            seen = transform.forward(variable, *variable.owner.inputs) if transform else variable
            transformed[model.rvs_to_values[variable]] = values(seen)
        results.append(Reference(values.point, transformed)(density))
    return np.array(results, dtype=float)


def _agree(stored: Array, computed: Array) -> bool | None:
    if not np.isfinite([stored, computed]).all():
        return None
    slack = _ABSOLUTE_SLACK + _RELATIVE_SLACK * np.abs(stored).max()
    # NumPyro stores the negative.
    return bool(min(np.ptp(computed - stored), np.ptp(computed + stored)) <= slack)
