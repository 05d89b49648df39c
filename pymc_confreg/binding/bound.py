"""Tying the variables of a PyMC model to a trace, to observations and to data."""

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_confreg.arrays import Array
from pymc_confreg.binding.data import ModelData, own_data
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.compilation.graph import (
    Value,
    Varies,
    ancestors,
    apply,
    constant,
    noise_named,
    substitute,
)
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.operations import Shuffle
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.draws import flat_draws
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.layout.labels import as_index, positions
from pymc_confreg.simulators.compiled import Parameter, at_draws
from pymc_confreg.trace import SAMPLE_DIMS


class BoundModel:
    """A model whose free variables read the trace. Deterministics are always recomputed.

    Parameters
    ----------
    graph, posterior, data
        The model, its draws and its data.
    redrawn : collection of str
        Free variables to draw afresh even if the trace has them.
    targets : collection of str, optional
        The variables that are asked for, if observed variables are to be drawn. By default these
        stand for their observations, as in the past of a forecast.
    fixed : mapping of Variable to ndarray, optional
        Values for flat variables, in place of their definitions.
    """

    def __init__(
        self,
        graph: ModelGraph,
        posterior: xr.Dataset | None,
        data: ModelData,
        redrawn: Collection[str] = (),
        targets: Collection[str] | None = None,
        fixed: Mapping[Variable, Array] | None = None,
    ) -> None:
        self.graph = graph
        self.model = graph.model
        self.posterior = xr.Dataset() if posterior is None else posterior
        self.data = data
        self.redrawn = redrawn
        self.targets = targets
        self.fixed = {self.model.dim_lengths[dim]: np.array(n) for dim, n in data.lengths.items()}
        self.fixed |= fixed or {}
        self.lower = Lowering(bind=self._bind)
        self.variables: dict[Value, Variable] = {}
        self.faults: dict[Value, ModelError] = {}

    @classmethod
    def as_fitted(cls, model: pm.Model, posterior: xr.Dataset | None) -> BoundModel:
        """Bind a model as it stands, with its observations."""
        graph = ModelGraph(model)
        return cls(graph, posterior, own_data(graph))

    def reads_trace(self, variable: Variable) -> bool:
        """Tell whether a variable takes its values from the trace."""
        is_stored = variable in self.graph.free and variable.name in self.posterior
        return is_stored and variable.name not in self.redrawn

    @functools.cached_property
    def values(self) -> Reference:
        """PyTensor's own evaluation of the model at the first draw."""
        return self.at_draw()

    def at_draw(self, draw: int = 0) -> Reference:
        """Return PyTensor's own evaluation of the model at one draw."""

        def point(variable: Variable) -> Array | None:
            if variable not in self.graph.leaves:
                return self.fixed.get(variable)
            value = self.lower(variable)
            if value.varies != Varies.BY_DRAW:
                return value.data
            return at_draws([value], np.array([draw]), np.random.default_rng(0))[0][0]

        return Reference(point)

    def _bind(self, variable: Variable) -> Value | None:
        graph = self.graph
        if variable in self.fixed:
            return constant(self.fixed[variable])
        if variable not in graph.leaves:
            return None
        if variable in graph.data:
            value = constant(self.data.values[variable.name])
            if variable.name in self.data.stale:
                self.faults[value] = self.data.stale[variable.name]
        elif self.reads_trace(variable):
            value = self._from_trace(variable)
        elif variable in graph.observed and self.targets is None:
            value = _alias(self.lower(graph.observations(variable)))
        elif variable in graph.gappy and variable.name not in (self.targets or ()):
            # A covariate with gaps keeps its imputed values.
            return self.lower(graph.observations(variable))
        else:
            value = _alias(
                noise_named(variable.name, lambda: self.lower(graph.definition(variable)))
            )
        value.name = variable.name
        self.variables[value] = variable
        return value

    def _from_trace(self, variable: Variable) -> Value:
        name, dims = variable.name, self.graph.dims(variable.name)
        draws = self.posterior[name].transpose(*SAMPLE_DIMS, ...)
        if set(draws.dims[2:]) == set(dims):
            draws = draws.transpose(*SAMPLE_DIMS, *dims)
        expected = self._expected_shape(variable)
        fault = None
        for axis, (dim, own) in enumerate(zip(dims, draws.dims[2:], strict=False)):
            if dim not in self.data.labels:
                continue
            wanted, stored = self.data.labels[dim], as_index(draws.get_index(own))
            expected[axis] = len(wanted)
            found = positions(wanted, stored, dim)
            is_numbered = (found < 0).all() and wanted.dtype.kind not in "iuf"
            is_unlabelled = own != dim or own not in draws.indexes or is_numbered
            if is_unlabelled and stored.equals(pd.RangeIndex(len(wanted))):
                continue
            if (found < 0).any():
                fault = ModelError(
                    f"The trace has no draws of {name!r} at {dim} = {listing(wanted[found < 0])}. "
                    "To continue a time series pass steps=; to draw new groups from their prior, "
                    f"sample_vars=[{name!r}]."
                )
            if not np.array_equal(found, np.arange(len(stored))):
                draws = draws.isel({own: found})
        _check_shape(name, draws.shape[2:], expected)
        value = Parameter(name, flat_draws(draws))
        if fault:
            self.faults[value] = fault
        return value

    def _expected_shape(self, variable: Variable) -> list[int | None]:
        expected = list(variable.type.shape)
        node = variable.owner
        if isinstance(node.op, RandomVariable) and hasattr(node.inputs[1].type, "dtype"):
            size = self.lower(node.inputs[1]).data.astype(int).tolist()
            expected[: len(size)] = size
        return expected

    def used(self, values: Sequence[Value]) -> dict[Value, Variable]:
        """List the model's variables that some values depend on, and raise any fault among them."""
        needed = ancestors(values)
        for value in needed:
            if value in self.faults:
                raise self.faults[value]
        return {value: self.variables[value] for value in needed if value in self.variables}

    def drawn(self, values: Sequence[Value]) -> list[Variable]:
        """List the random variables that some values draw afresh."""
        used = self.used(values)
        return [used[value] for value in used if value.varies == Varies.BY_TRAJECTORY]

    def observations(self, variable: Variable) -> Array:
        """Return the data of an observed variable, with NaN in its gaps."""
        value = self.lower(variable)
        imputed = [v for v in self.used([value]) if v.name == f"{variable.name}_unobserved"]
        gaps = {v: constant(np.full(v.shape, np.nan)) for v in imputed}
        return substitute([value], gaps)[0].data.astype(float)


def _check_shape(name: str, shape: tuple[int, ...], expected: list[int | None]) -> None:
    lengths = zip(expected, shape, strict=False)
    if len(shape) != len(expected) or any(want not in (None, have) for want, have in lengths):
        raise ModelError(
            f"The trace does not fit the model: {name!r} has shape {shape} in the trace and "
            f"{tuple(expected)} in the model. Pass the model that was fitted; if new data "
            "resized it, pass steps= or sample_vars."
        )


def _alias(value: Value) -> Value:
    """Make a node of its own for a named variable, so that its use can be seen."""
    return apply(Shuffle(tuple(range(len(value.shape)))), value)
