"""Tying the variables of a PyMC model to a trace, to observations and to new data, without changing the model."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.graph import Value, Varies, ancestors, apply, constant, substitute
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.operations import Shuffle
from pymc_confreg.draws import SAMPLE_DIMS, flat_draws
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.layout.labels import as_index, positions
from pymc_confreg.simulators.compiled import Parameter
from pymc_confreg.simulators.data import ModelData


class BoundModel(ModelData):
    """A model whose free variables read the trace. Deterministics are always recomputed.

    Parameters
    ----------
    model, posterior
        The model and its draws.
    redrawn : collection of str
        Free variables to draw afresh even if the trace has them.
    keep_observed : bool
        Whether observed variables stand for their observations, as the past of a forecast does.
    """

    def __init__(
        self,
        model: pm.Model,
        posterior: xr.Dataset | None,
        redrawn: Collection[str],
        keep_observed: bool,
    ) -> None:
        super().__init__(model)
        self.posterior = xr.Dataset() if posterior is None else posterior
        self.redrawn, self.keep_observed = redrawn, keep_observed
        self.lower = Lowering(bind=self._bind)
        self.variables: dict[Value, Variable] = {}
        self.faults: dict[Value, ModelError] = {}
        self.free = set(model.free_RVs)
        self.targets: Collection[str] = ()
        self.gappy = {
            variable: _without_gaps(variable, model[f"{variable.name}_observed"])
            for variable in model.deterministics
            if {f"{variable.name}_observed", f"{variable.name}_unobserved"}
            <= model.named_vars.keys()
        }
        self.observed = {*model.observed_RVs, *self.gappy}

    def distribution(self, variable: Variable) -> Variable:
        """Return a random variable as it was written, before PyMC split it at its gaps."""
        return self.gappy.get(variable, variable)

    def _bind(self, variable: Variable) -> Value | None:
        if variable in self.new_lengths:
            return constant(self.new_lengths[variable])
        if variable in self.data:
            value = constant(self.new_data.get(variable.name, variable.get_value()))
            if variable.name in self.stale:
                self.faults[value] = self.stale[variable.name]
        elif (
            variable in self.free
            and variable.name in self.posterior
            and variable.name not in self.redrawn
        ):
            value = self._from_trace(variable)
        elif variable in self.observed and self.keep_observed:
            observations = self.model.rvs_to_values.get(variable)
            value = _alias(
                self.lower.definition(variable)
                if observations is None
                else self.lower(observations)
            )
        elif variable in self.gappy and variable.name not in self.targets:
            # A covariate with gaps keeps its imputed values.
            return None
        elif variable in self.free or variable in self.observed:
            value = _alias(self.lower.definition(self.distribution(variable)))
        else:
            return None
        value.name = variable.name
        self.variables[value] = variable
        return value

    def _from_trace(self, variable: Variable) -> Value:
        name, dims = variable.name, self.dims(variable.name)
        draws = self.posterior[name].transpose(*SAMPLE_DIMS, ...)
        if set(draws.dims[2:]) == set(dims):
            draws = draws.transpose(*SAMPLE_DIMS, *dims)
        expected = list(variable.type.shape)
        if isinstance(variable.owner.op, RandomVariable) and hasattr(
            variable.owner.inputs[1].type, "dtype"
        ):
            size = self.lower(variable.owner.inputs[1]).data.astype(int).tolist()
            expected[: len(size)] = size
        fault = None
        for axis, (dim, own) in enumerate(zip(dims, draws.dims[2:], strict=False)):
            if dim not in self.labels:
                continue
            wanted, stored = self.labels[dim], as_index(draws.get_index(own))
            expected[axis] = len(wanted)
            found = positions(wanted, stored, dim)
            unlabelled = stored.equals(pd.RangeIndex(len(wanted))) and (
                own != dim
                or own not in draws.indexes
                or ((found < 0).all() and wanted.dtype.kind not in "iuf")
            )
            if not unlabelled and (found < 0).any():
                fault = (
                    f"The trace has no draws of {name!r} at {dim} = {listing(wanted[found < 0])}. "
                    "To continue a time series pass steps=; to draw new groups from their prior, "
                    f"sample_vars=[{name!r}]."
                )
            if not unlabelled and not np.array_equal(found, np.arange(len(stored))):
                draws = draws.isel({own: found})
        shape = draws.shape[2:]
        if len(shape) != len(expected) or any(
            want not in (None, have) for want, have in zip(expected, shape, strict=True)
        ):
            raise ModelError(
                f"The trace does not fit the model: {name!r} has shape {shape} in the trace and "
                f"{tuple(expected)} in the model. Pass the model that was fitted; if new data "
                "resized it, pass steps= or sample_vars."
            )
        value = Parameter(name, flat_draws(draws))
        if fault:
            self.faults[value] = ModelError(fault)
        return value

    def used(self, values: Sequence[Value]) -> dict[Value, Variable]:
        """List the model's variables that some values depend on, and raise any fault among them."""
        needed = ancestors(values)
        for value in needed:
            if value in self.faults:
                raise self.faults[value]
        return {value: self.variables[value] for value in needed if value in self.variables}

    def drawn(self, values: Sequence[Value]) -> list[Variable]:
        """List the random variables that some values draw afresh."""
        return [
            variable
            for value, variable in self.used(values).items()
            if value.varies == Varies.BY_TRAJECTORY
        ]

    def observations(self, variable: Variable) -> Array:
        """Return the data of an observed variable, with NaN in its gaps."""
        value = self.lower(variable)
        gaps = {
            v: constant(np.full(v.shape, np.nan))
            for v in self.used([value])
            if v.name == f"{variable.name}_unobserved"
        }
        return substitute([value], gaps)[0].data.astype(float)

    def prior_parents(self, variable: Variable) -> set[str]:
        """Name the variables whose values, not just shapes, enter a variable's distribution."""
        sources = [self.lower(source) for source in variable.owner.inputs]
        return {
            self.variables[v].name
            for v in ancestors(sources, self.variables.__contains__)
            if v in self.variables
        }


def _alias(value: Value) -> Value:
    """Make a node of its own for a named variable, so that its use can be seen."""
    return apply(Shuffle(tuple(range(len(value.shape)))), value)


def _without_gaps(joined: Variable, observed: Variable) -> Variable:
    """Recover the distribution that PyMC split into its observed and missing entries."""
    if isinstance(observed.owner.op, PartialObservedRV):
        return observed.owner.inputs[0]
    update = joined
    while not isinstance(update.owner.op, AdvancedIncSubtensor):
        update = update.owner.inputs[0]
    template = update.owner.inputs[0].owner.inputs[0]
    op, parameters = observed.owner.op, []
    for parameter, core in zip(observed.owner.inputs[2:], op.ndims_params, strict=True):
        is_masked = parameter.owner and isinstance(parameter.owner.op, AdvancedSubtensor)
        shared = parameter.ndim > core and parameter.broadcastable[0]
        parameters.append(
            parameter.owner.inputs[0]
            if is_masked and not (shared and parameter.owner.inputs[1].dtype != "bool")
            else parameter
        )
    size = tuple(template.shape)[: template.ndim - op.ndim_supp]
    return op(*parameters, size=size, rng=pt.random.shared_rng(seed=None), return_next_rng=True)[1]
