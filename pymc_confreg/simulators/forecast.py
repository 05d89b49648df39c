"""``steps=``: the future of a bound model's variables, on the model's own time dimension."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors as graph_ancestors

from pymc_confreg.compilation.graph import Value, Varies, ancestors, constant, substitute
from pymc_confreg.compilation.noise import Draw
from pymc_confreg.errors import ConfregError, ModelError, listing
from pymc_confreg.layout.labels import continue_labels, guess_time_dim, is_time_like
from pymc_confreg.simulators.binding import BoundModel
from pymc_confreg.simulators.continuation import Continuation
from pymc_confreg.simulators.data import own_labels
from pymc_confreg.simulators.series import Series, continue_series, time_axis


class Forecast:
    """The next ``steps`` values of a model's variables."""

    def __init__(
        self,
        bound: BoundModel,
        steps: int,
        data: Mapping[str, Any],
        coords: Mapping[str, pd.Index],
        time_dim: str | None,
    ) -> None:
        self.bound = bound
        self.steps = steps
        self.data = data
        self.coords = coords
        self.stated_dim = time_dim
        self.ahead = Continuation(steps, self._named_future)
        self.continued: list[str] = []
        self.covariates: set[str] = set()
        self.dtypes: dict[str, str | None] = {}
        self.states: dict[str, dict[str, tuple[Value, int]]] = {}

    def axis(self, name: str) -> int:
        """Find a variable's time axis."""
        variable, dims = self.bound.model[name], self.bound.dims(name)
        if self.stated_dim in dims and self.stated_dim:
            return dims.index(self.stated_dim)
        if (own := self._series_axis(variable)) is not None:
            return own
        dated = [
            dim
            for dim in dims
            if dim in self.bound.labels and is_time_like(dim, self.bound.labels[dim])
        ]
        if len(dated) == 1:
            return dims.index(dated[0])
        named = [
            (v.name, self._series_axis(v))
            for v in graph_ancestors([variable])
            if v.name in self.bound.model.named_vars
        ]
        series = [(other, axis) for other, axis in named if axis is not None]
        for other, axis in series:
            if self.bound.dims(other)[axis] in filter(None, dims):
                return dims.index(self.bound.dims(other)[axis])
        shape = self.bound.lower(variable).shape
        labels = {
            d: self.bound.labels.get(d, pd.RangeIndex(n))
            for d, n in zip(dims, shape, strict=True)
            if d
        }
        timely = {dim: index for dim, index in labels.items() if is_time_like(dim, index)}
        if len(shape) == 1 or timely:
            return dims.index(guess_time_dim(timely) or "") if timely else 0
        lengths = {self.bound.lower(self.bound.model[other]).shape[axis] for other, axis in series}
        fitting = [axis for axis, length in enumerate(shape) if length in lengths]
        if len(fitting) != 1:
            raise ModelError(
                f"steps= cannot tell which axis of {name!r}, of shape {shape}, is time. Give it "
                "dims and pass time_dim=, or leave it out of var_names."
            )
        return fitting[0]

    def _series_axis(self, variable: Variable) -> int | None:
        variable = self.bound.distribution(variable)
        return time_axis(variable.owner.op, variable) if variable.owner else None

    def labels(self, dim: str, length: int) -> pd.Index:
        """Return the future labels of a time dimension that has ``length`` points so far."""
        given = self.coords.get(dim or "time")
        if given is None:
            return continue_labels(
                self.bound.labels.get(dim, pd.RangeIndex(length)), self.steps, dim or "time"
            )
        if len(given) not in (self.steps, length + self.steps):
            raise ConfregError(
                f"With steps={self.steps}, coords[{dim!r}] needs {self.steps} labels; got "
                f"{len(given)}."
            )
        return given[-self.steps :]

    def futures(self, names: Sequence[str]) -> dict[str, Value]:
        """Continue some variables jointly. Their hidden states are then in ``states``."""
        values = {}
        for name in names:
            self.ahead.owners.append(name)
            values[name] = self.ahead(self.bound.lower(self.bound.model[name]), self.axis(name))
        values |= {
            name + end: state
            for name in names
            for end, (state, _) in self.states.get(name, {}).items()
        }
        self._refuse_unseen_past()
        scenario = {}
        for name in self.data.keys() - self.covariates:
            old = self.bound.lower(self.bound.model[name])
            if self.bound.model[name] in graph_ancestors(
                map(self.bound.model.rvs_to_values.get, self.bound.model.observed_RVs)
            ):
                raise ConfregError(
                    f"{name!r} holds the observations, which steps= continues. Leave it out of "
                    "data."
                )
            if old in ancestors(values.values(), self.ahead.past.__contains__):
                scenario[old] = constant(
                    self.bound.read_data(name, self.data[name], self.bound.labels)
                )
                if scenario[old].shape != old.shape:
                    raise ConfregError(
                        f"{name!r} does not run along time here, so data[{name!r}] needs shape "
                        f"{old.shape}."
                    )
        return dict(
            zip(
                values,
                substitute(list(values.values()), scenario, set(self.ahead.past)),
                strict=True,
            )
        )

    def _refuse_unseen_past(self) -> None:
        for past in self.ahead.past:
            unnamed = ancestors([past], self.bound.variables.__contains__)
            if past.varies == Varies.BY_TRAJECTORY and any(
                isinstance(v.operation, Draw) for v in unnamed
            ):
                raise self.ahead.refuse(
                    past,
                    "its future depends on past noise that is in neither the trace nor the data. "
                    "Make that noise a variable of the model, or use cr.from_dynamics.",
                )

    def _named_future(self, value: Value, axis: int) -> Value | None:
        variable = self.bound.variables.get(value)
        if variable is None:
            return None
        if variable in self.bound.data:
            return self._future_data(variable.name, value, axis)
        distribution = self.bound.distribution(variable)
        own, dim = self._series_axis(variable), self.bound.dims(variable.name)[axis]
        if own not in (None, axis):
            raise ModelError(
                f"{variable.name!r} is a time series along axis {own}, but time is its axis "
                f"{axis} here. Transpose it."
            )
        if dim in self.bound.labels:
            self.labels(dim, value.shape[axis])
        self.ahead.owners.append(variable.name)
        series = Series(distribution, value, axis, self.bound.lower, self.ahead)
        future = continue_series(distribution.owner.op, series)
        self.ahead.owners.pop()
        self.continued.append(variable.name)
        self.states[variable.name], self.dtypes[variable.name] = series.states, series.dtype
        return future

    def _future_data(self, name: str, past: Value, axis: int) -> Value:
        if name not in self.data:
            raise ModelError(
                f"{self.ahead.owners[-1]!r} depends on {name!r}, which has no future values. "
                f"Pass data={{{name!r}: <its next {self.steps} values>}}."
            )
        self.covariates.add(name)
        dims, given = self.bound.dims(name), self.data[name]
        given = (
            np.full(self.ahead.resized(past.shape, axis), given) if np.isscalar(given) else given
        )
        labels, dim = dict(self.bound.labels), dims[axis]
        if dim in labels and dim in own_labels(given, dims):
            labels[dim] = self.labels(dim, past.shape[axis])
        future = constant(self.bound.read_data(name, given, labels))
        wanted = self.ahead.resized(past.shape, axis)
        if future.shape[axis] == past.shape[axis] + self.steps:
            future = future.take(slice(past.shape[axis], None), axis)
        if future.shape != wanted:
            raise ConfregError(
                f"data[{name!r}] has shape {future.shape}, but {self.steps} steps need {wanted} "
                f"along {listing(dims)}. Pass its future values alone, or the past ones followed "
                "by them."
            )
        return future
