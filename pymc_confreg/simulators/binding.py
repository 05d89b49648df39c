"""Tying the variables of a PyMC model to a trace, to observations and to new data, without changing the model."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.compilation.graph import Value, Varies, ancestors, apply, constant, substitute
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.operations import Shuffle
from pymc_confreg.draws import SAMPLE_DIMS, flat_draws
from pymc_confreg.errors import ConfregError, ModelError, listing
from pymc_confreg.layout.labels import as_index, positions
from pymc_confreg.simulators.compiled import Parameter


class BoundModel:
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
        self, model: pm.Model, posterior: xr.Dataset | None, redrawn: Collection[str], keep_observed: bool
    ) -> None:
        self.model, self.posterior = model, xr.Dataset() if posterior is None else posterior
        self.redrawn, self.keep_observed = redrawn, keep_observed
        self.labels = {dim: as_index(labels) for dim, labels in model.coords.items() if labels is not None}
        self.lower = Lowering(bind=self._bind)
        self.variables: dict[Value, Variable] = {}
        self.faults: dict[Value, ModelError] = {}
        self.free, self.data = set(model.free_RVs), set(model.data_vars)
        self.new_data: dict[str, Array] = {}
        self.replaced: Collection[str] = ()
        self.targets: Collection[str] = ()
        self.gappy = {
            variable: _without_gaps(variable, model[f"{variable.name}_observed"])
            for variable in model.deterministics
            if {f"{variable.name}_observed", f"{variable.name}_unobserved"} <= model.named_vars.keys()
        }
        self.observed = {*model.observed_RVs, *self.gappy}

    def dims(self, name: str) -> tuple[str, ...]:
        """Return a variable's dimensions, "" for each that has no name."""
        return tuple(dim or "" for dim in self.model.named_vars_to_dims.get(name) or [None] * self.model[name].ndim)

    def distribution(self, variable: Variable) -> Variable:
        """Return a random variable as it was written, before PyMC split it at its gaps."""
        return self.gappy.get(variable, variable)

    def set_data(self, data: Mapping[str, Any], coords: Mapping[str, pd.Index]) -> None:
        """Stand in for ``pm.set_data``."""
        new_labels, self.replaced = dict(coords), data.keys()
        for name, values in data.items():
            own = {dim: index for dim, index in own_labels(values, self.dims(name)).items() if dim not in new_labels}
            new_labels |= {dim: index for dim, index in own.items() if not self._is_permuted(dim, index)}
        for name, values in data.items():
            self.new_data[name] = self.read_data(name, values, self.labels | new_labels)
            shapes = self.new_data[name].shape, self.model[name].get_value().shape
            for dim, length, old in zip(self.dims(name), *shapes, strict=True):
                if dim and dim not in new_labels and length != old:
                    new_labels[dim] = pd.RangeIndex(length)
        for variable in self.data:
            if variable.name not in data and new_labels.keys() & set(self.dims(variable.name)):
                self._carry_over(variable, new_labels)
        self.labels |= new_labels
        for dim, index in new_labels.items():
            self.lower.known[self.model.dim_lengths[dim]] = constant(len(index))

    def _is_permuted(self, dim: str, index: pd.Index) -> bool:
        old = self.labels.get(dim)
        return (
            old is not None
            and len(old) == len(index)
            and index.is_unique
            and bool((positions(old, index, dim) >= 0).all())
        )

    def _carry_over(self, variable: Variable, new_labels: Mapping[str, pd.Index]) -> None:
        """Follow new labels with data that was not replaced, where it has them all."""
        values = variable.get_value()
        for axis, dim in enumerate(self.dims(variable.name)):
            if dim in new_labels and dim in self.labels and self.labels[dim].is_unique:
                found = positions(new_labels[dim], self.labels[dim], dim)
                if isinstance(new_labels[dim], pd.RangeIndex) or (found < 0).any():
                    stale = constant(
                        np.resize(
                            values,
                            [
                                len(new_labels[d]) if d in new_labels else n
                                for d, n in zip(self.dims(variable.name), values.shape, strict=True)
                            ],
                        )
                    )
                    self.lower.known[variable] = stale
                    self.faults[stale] = ModelError(
                        f"{variable.name!r} has no values at the new labels of {dim!r}. "
                        f"Pass data={{{variable.name!r}: ...}} too."
                    )
                    return
                values = values.take(found, axis)
        self.new_data[variable.name] = values

    def read_data(self, name: str, values: Any, labels: Mapping[str, pd.Index]) -> Array:
        """Read new values of a data variable, ordered by ``labels`` where they have labels of their own."""
        dims, variable = self.dims(name), self.model[name]
        if isinstance(values, xr.DataArray) and set(values.dims) == set(dims):
            values = values.transpose(*dims)
        elif isinstance(values, pd.DataFrame) and [axis.name for axis in values.axes] == list(dims[::-1]) != list(dims):
            values = values.T
        array = np.array(as_floats(values))
        if array.ndim != variable.ndim:
            raise ConfregError(f"data[{name!r}] needs {variable.ndim} axes; it has shape {array.shape}.")
        for dim, own in own_labels(values, dims).items():
            found = positions(labels[dim], own, dim) if dim in labels else np.arange(len(own))
            if (found < 0).any():
                raise ConfregError(
                    f"data[{name!r}] lacks the labels {listing(labels[dim][found < 0])} of {dim!r}. "
                    "Give it those, or pass plain arrays to match by position."
                )
            array = array.take(found, dims.index(dim))
        if np.isnan(array).any():
            raise ConfregError(f"data[{name!r}] has NaN. Fill its gaps.")
        if variable.dtype.startswith("f"):
            return array
        if (array != np.round(array)).any():
            raise ConfregError(f"{name!r} holds integers in the model, but data[{name!r}] does not. Make both floats.")
        return array.astype(variable.dtype)

    def _bind(self, variable: Variable) -> Value | None:
        if variable in self.data:
            value = constant(self.new_data.get(variable.name, variable.get_value()))
        elif variable in self.free and variable.name in self.posterior and variable.name not in self.redrawn:
            value = self._from_trace(variable)
        elif variable in self.observed and self.keep_observed:
            observations = self.model.rvs_to_values.get(variable)
            value = _alias(self.lower.definition(variable) if observations is None else self.lower(observations))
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
        if isinstance(variable.owner.op, RandomVariable) and hasattr(variable.owner.inputs[1].type, "dtype"):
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
                own != dim or own not in draws.indexes or ((found < 0).all() and wanted.dtype.kind not in "iuf")
            )
            if not unlabelled and (found < 0).any():
                fault = (
                    f"The trace has no draws of {name!r} at {dim} = {listing(wanted[found < 0])}. To continue a "
                    f"time series pass steps=; to draw new groups from their prior, sample_vars=[{name!r}]."
                )
            if not unlabelled and not np.array_equal(found, np.arange(len(stored))):
                draws = draws.isel({own: found})
        shape = draws.shape[2:]
        if len(shape) != len(expected) or any(
            want not in (None, have) for want, have in zip(expected, shape, strict=True)
        ):
            raise ModelError(
                f"The trace does not fit the model: {name!r} has shape {shape} in the trace and {tuple(expected)} "
                f"in the model. Pass the model that was fitted; if new data resized it, pass steps= or sample_vars."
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
        return [variable for value, variable in self.used(values).items() if value.varies == Varies.BY_TRAJECTORY]

    def observations(self, variable: Variable) -> Array:
        """Return the data of an observed variable, with NaN in its gaps."""
        value = self.lower(variable)
        gaps = {
            v: constant(np.full(v.shape, np.nan)) for v in self.used([value]) if v.name == f"{variable.name}_unobserved"
        }
        return substitute([value], gaps)[0].data.astype(float)

    def changed_data(self, fitted: xr.Dataset | None) -> set[str]:
        """Name the data that differs from the fit's, by ``data=`` or by an earlier ``pm.set_data``."""
        changed = set()
        for variable in self.data:
            name, before = variable.name, variable.get_value()
            if fitted is not None and name in fitted and not self._is_relabelled(fitted[name]):
                before = fitted[name].transpose(*(d for d in self.dims(name) if d in fitted[name].dims), ...).values
            now = self.new_data[name] if name in self.replaced else variable.get_value()
            if now.size != before.size or not np.allclose(now.ravel(), before.ravel(), 1e-6, 0, equal_nan=True):
                changed.add(name)
        return changed

    def _is_relabelled(self, fitted: xr.DataArray) -> bool:
        """Tell whether the model has the fit's groups, but fewer or in another order."""
        labels = {str(dim): as_index(index) for dim, index in fitted.indexes.items() if dim in self.labels}
        moved = {dim: index for dim, index in labels.items() if not index.equals(self.labels[dim])}
        return any(index.dtype.kind not in "iu" and self.labels[dim].isin(index).all() for dim, index in moved.items())

    def prior_parents(self, variable: Variable) -> set[str]:
        """Name the variables whose values, not just shapes, enter a variable's distribution."""
        sources = [self.lower(source) for source in variable.owner.inputs]
        return {self.variables[v].name for v in ancestors(sources, self.variables.__contains__) if v in self.variables}


def own_labels(values: Any, dims: Sequence[str]) -> dict[str, pd.Index]:
    """Return the labels that pandas or xarray data carries, by the model's dimension."""
    if isinstance(values, xr.DataArray):
        return {str(dim): as_index(index) for dim, index in values.indexes.items() if dim in dims}
    if not isinstance(values, pd.Series | pd.DataFrame):
        return {}
    is_named = {axis.name for axis in values.axes} == set(dims)
    pairs = zip([axis.name for axis in values.axes] if is_named else dims, values.axes, strict=False)
    return {
        str(dim): as_index(axis)
        for dim, axis in pairs
        if dim and (axis.name == dim or not isinstance(axis, pd.RangeIndex))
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
