"""Whether a trace holds draws of this model's posterior, and for which data."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from pymc.data import MinibatchOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar.basic import Identity

from pymc_confreg.arrays import Array, is_placeholder
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.data import ModelData, own_data, same
from pymc_confreg.binding.density import densities_agree
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.compilation.comparing import disagreement
from pymc_confreg.compilation.inlining import downstream
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.layout.labels import as_index, is_ordered_kind
from pymc_confreg.trace import SAMPLE_DIMS, Trace

UNCHECKED_REMEDY = "To use these draws all the same, pass idata.posterior alone."
_OVERWRITTEN = (
    " Predictions with extend_inferencedata=True overwrite the trace's record of the data; after "
    "those, pass idata.posterior alone."
)


class Provenance:
    """Compares a model with what its trace records of the fit.

    Attributes
    ----------
    own, fitted : ModelData
        The model's data as it stands, and as the trace has it where the trace says.
    """

    def __init__(self, graph: ModelGraph, trace: Trace) -> None:
        self.graph = graph
        self.trace = trace
        self.own = own_data(graph)
        self.recorded = self._recorded_data()
        self.fitted = self._fitted_data()

    def _recorded_data(self) -> dict[str, xr.DataArray]:
        records = {name: self.trace.constant.get(name) for name in self.own.values}
        # PyMC leaves out the data that its record of the observations holds.
        for variable in self.graph.model.observed_RVs:
            values = self.graph.model.rvs_to_values[variable]
            if values in self.graph.data and records[values.name] is None:
                records[values.name] = self.trace.observed.get(variable.name)
        return {
            name: record
            for name, record in records.items()
            if record is not None and record.dtype.kind in "biuf"
        }

    def _fitted_data(self) -> ModelData:
        values, labels = {}, {}
        for name, record in self.recorded.items():
            array = self._aligned(record, name)
            own = self.own.values[name]
            values[name] = array.values.reshape(()) if array.size == 1 > own.ndim else array.values
            if values[name].ndim != own.ndim:
                del values[name]
                continue
            for dim in set(self.graph.dims(name)) & set(array.dims):
                labels[dim] = as_index(array.get_index(dim))
        moved = {dim: index for dim, index in labels.items() if self._has_moved(dim, index)}
        return self.own.relabelled(moved).with_values(values)

    @cached_property
    def _as_it_stands(self) -> BoundModel:
        return BoundModel(self.graph, None, self.own)

    def _has_moved(self, dim: str, stored: pd.Index) -> bool:
        """Tell whether the model's labels are not the fit's. A trace may merely number them."""
        own, lengths = self.own.labels.get(dim), self.graph.model.dim_lengths
        if own is None:
            return len(stored) != self._as_it_stands.values(self.graph.flat(lengths[dim]))
        if len(own) != len(stored):
            return True
        is_comparable = own.inferred_type == stored.inferred_type
        is_same_zone = getattr(own, "tz", None) == getattr(stored, "tz", None)
        return is_comparable and is_same_zone and not own.equals(stored)

    def _aligned(self, record: xr.DataArray, name: str) -> xr.DataArray:
        """Order a record as the model's variable, which may have fewer groups or another order."""
        dims = self.graph.dims(name)
        record = record.transpose(*dims) if set(dims) == set(record.dims) else record
        for dim in self.own.labels.keys() & record.indexes.keys():
            own, stored = self.own.labels[dim], as_index(record.indexes[dim])
            if not is_ordered_kind(stored) and stored.is_unique and own.isin(stored).all():
                record = record.isel({dim: stored.get_indexer(own)})
        return record

    def other_observations(self, data: ModelData) -> list[str]:
        """Name the observed variables whose values, at some data, are not those of the fit."""
        if self.trace.is_prior:
            return []
        at_data = BoundModel(self.graph, None, data)
        names = []
        for variable in self.graph.model.observed_RVs:
            record = self.trace.observed.get(variable.name)
            if record is None or _is_minibatched(self.graph, variable):
                continue
            values = at_data.lower(variable).data
            if not same(np.atleast_1d(values), np.atleast_1d(self._aligned(record, variable.name))):
                names.append(variable.name)
        return names

    def require_observations(self, data: ModelData) -> None:
        """Refuse a model whose observations are not those of the fit."""
        if names := self.other_observations(data):
            raise ModelError(
                f"The trace was fitted to other observations of {listing(names)} than the model "
                "holds. Fit the model again, or put the fitted data back. " + UNCHECKED_REMEDY
            )
        if self._record_is_true is False:
            raise ModelError(
                "The trace was fitted to other observations, data or priors than the model holds: "
                "the log-density that it stores is not the model's. Fit the model again, or put "
                "the fitted data back." + _OVERWRITTEN
            )

    @cached_property
    def _record_is_true(self) -> bool | None:
        """Whether the data in the trace is that of the fit; None if nothing tells."""
        trace = self.trace.source or self.trace
        if not trace.is_extended or trace.is_prior:
            return True
        if not self.is_the_fitted_model or self.interventions:
            return None
        bound = BoundModel(self.graph, trace.posterior, self.fitted)
        observed = self.graph.model.observed_RVs
        sizes = {one.name: np.size(bound.values(one)) for one in observed}
        if sizes != {name: record.size for name, record in trace.observed.items()}:
            return None
        return densities_agree(bound, trace)

    def doubts_of_the_past(self) -> list[str]:
        """Say so if the record of the observations may have been overwritten unseen."""
        if self._record_is_true is not None:
            return []
        return [
            "Predictions may have overwritten the trace's record of its data, so it was not "
            "checked that the draws were made for the observations that the model holds."
        ]

    @cached_property
    def holds_placeholders(self) -> bool:
        """Whether ``pm.set_data`` has put one value in the place of all observations."""
        names = self.other_observations(self.own)
        tables = [self._as_it_stands.lower(self.graph.model[name]).data for name in names]
        return bool(tables) and all(map(is_placeholder, tables))

    @cached_property
    def resized_unrecorded(self) -> set[Variable]:
        """The data that has no record, and has not the length of the recorded observations."""
        graph, values = self.graph, self._as_it_stands.values
        resized = set()
        for variable in graph.model.observed_RVs:
            record = self.trace.observed.get(variable.name)
            data = {v for v in ancestors([variable]) if v in graph.data}
            data = {v for v in data if v.name not in self.recorded} - self.interventions
            if record is None or not data or _is_minibatched(graph, variable):
                continue
            try:
                shape = values.shape(graph.definition(variable))
            except ModelError:
                continue
            lengths = set(shape) - {*record.shape, 1}
            resized |= {one for one in data if lengths & set(self.own.values[one.name].shape)}
        return resized

    def is_overwritten(self, variable: Variable) -> bool:
        """Tell whether predictions at other rows have replaced the record of a Deterministic's data.

        ``pm.sample_posterior_predictive`` does so when it extends a trace.
        """
        posterior = self.trace.posterior
        if posterior is None or not self.trace.is_extended:
            return False
        stored = posterior[variable.name]
        shape = BoundModel(self.graph, posterior, self.fitted).values.shape(
            self.graph.flat(variable)
        )
        indexes = self.trace.constant.indexes
        is_relabelled = any(
            not index.equals(indexes[dim])
            for dim, index in stored.indexes.items()
            if dim in indexes
        )
        return is_relabelled or math.prod(shape) * self.trace.n_draws != stored.size

    @cached_property
    def is_the_fitted_model(self) -> bool:
        """Whether the model, at the trace's data, has exactly the recorded observations."""
        names = {variable.name for variable in self.graph.model.observed_RVs}
        if not names or not names <= set(self.trace.observed):
            return False
        return not self.other_observations(self.fitted)

    @cached_property
    def interventions(self) -> set[Variable]:
        """What ``pm.do`` has put in place of the variables of the fit."""
        model = self.graph.model
        stored = {*(self.trace.posterior or ()), *self.trace.observed}
        set_to_data = {v for v in model.data_vars if v.name in stored or v.owner}
        set_to_data -= self.graph.outcome_data()
        copies = {
            variable
            for variable in model.deterministics
            if isinstance(getattr(variable.owner.op, "scalar_op", None), Identity)
        }
        return set_to_data | copies

    def contradicted(self, roots: Sequence[Variable], data: ModelData) -> list[Variable]:
        """Find the stored Deterministics behind ``roots`` that the model does not reproduce."""
        graph, posterior = self.graph, self.trace.posterior
        if posterior is None:
            return []
        behind = set(ancestors(roots))
        exempt = downstream(self.interventions, list(roots))
        stored = [
            variable
            for variable in graph.model.deterministics
            if variable.name in posterior
            and variable in behind
            and variable not in exempt
            and variable not in graph.gappy
        ]
        bound = BoundModel(graph, posterior, data)
        return [variable for variable in stored if not self._reproduces(bound, variable)]

    def _reproduces(self, bound: BoundModel, variable: Variable) -> bool:
        flat = self.graph.flat(variable)
        parents = self.graph.sources([flat]) & self.graph.free
        if flat in self.graph.noisy([flat]) or not all(map(bound.reads_trace, parents)):
            return True
        draws = bound.posterior[variable.name]
        for corner in (0, -1):
            stored: Array = self._aligned(
                draws.isel(dict.fromkeys(SAMPLE_DIMS, corner)), variable.name
            ).values
            try:
                computed = bound.at_draw(corner % self.trace.n_draws)(flat)
            except ModelError:
                return False
            if disagreement(computed, stored, [flat], self.graph.leaves, is_stored=True):
                return False
        return True

    def require_same_model(self, contradicted: Collection[Variable]) -> None:
        """Refuse a model that does not give the values that its trace stores."""
        if names := [variable.name for variable in contradicted]:
            raise ModelError(
                f"At the trace's own draws and data, the model does not give the stored values of "
                f"{listing(names)}, so it is not the model that was fitted. Pass that model, or "
                f"fit this one. If the change is meant, drop {listing(names)} from the posterior."
                + _OVERWRITTEN
                * self.trace.is_extended
            )

    def unchecked(self, used: Collection[Variable]) -> list[str]:
        """Say what the trace has no record of, among the data behind some variables."""
        if self.trace.posterior is None or self.trace.is_prior:
            return []
        graph = self.graph
        behind = set(ancestors([*used, *graph.model.observed_RVs])) - self.interventions
        names = [v.name for v in graph.model.observed_RVs if v.name not in self.trace.observed]
        names += sorted(v.name for v in behind & graph.data if v.name not in self.recorded)
        if not names:
            return []
        return [
            f"The trace has no record of {listing(names)}, so it was not checked that the draws "
            "were made for the values that the model holds."
        ]


def _is_minibatched(graph: ModelGraph, variable: Variable) -> bool:
    written = ancestors([graph.model.rvs_to_values[variable]])
    return any(one.owner and isinstance(one.owner.op, MinibatchOp) for one in written)
