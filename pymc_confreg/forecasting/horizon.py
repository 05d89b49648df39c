"""Reading a call's ``steps``, ``data`` and ``coords`` as the next rows of a model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.data import given_labels, own_labels, read_data, same
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.forecasting.answer import TIME
from pymc_confreg.forecasting.axes import time_axis_of, which_axis
from pymc_confreg.forecasting.growth import Axis, Ties
from pymc_confreg.forecasting.stretching import Horizon
from pymc_confreg.layout.calendar import check_following, check_rising, continue_labels, next_labels
from pymc_confreg.layout.labels import as_times


class NextRows:
    """The labels and the data of the rows that a forecast adds.

    With ``in_time=False`` they are new points in any order, as for a Gaussian process.
    """

    def __init__(
        self,
        bound: BoundModel,
        steps: int,
        data: Mapping[str, Any],
        coords: Mapping[str, pd.Index],
        in_time: bool = True,
    ) -> None:
        self.bound = bound
        self.graph = bound.graph
        self.steps = steps
        self.data = data
        self.coords = coords
        self.in_time = in_time

    def horizon(self, ties: Ties, names: Sequence[str], time_dim: str | None) -> Horizon:
        """Find the time axis of each variable that is forecast."""
        axes = {}
        for name in names:
            root = self.graph.root(name)
            axis = time_axis_of(root, ties, self.bound.data.labels, time_dim, self._resized())
            if axis is None:
                raise which_axis(name, ties.values.shape(root))
            axes[name] = axis
        given = {name: functools.partial(self.values, name) for name in self.data}
        return Horizon(axes, self.steps, given, self._resized(), self._times(axes))

    def _resized(self) -> list[Axis]:
        resized = []
        for name, values in self.data.items():
            lengths = zip(np.shape(values), self.bound.data.values[name].shape, strict=False)
            changed = [i for i, (new, old) in enumerate(lengths) if new != old]
            resized += [Axis(self.graph.model[name], i) for i in changed]
        return resized

    def _times(self, axes: Mapping[str, Axis]) -> pd.Index | None:
        for name, axis in axes.items():
            dim = self.graph.dims(name)[axis.number]
            if dim in self.bound.data.labels and self.in_time:
                past = self.bound.data.labels[dim]
                return as_times(past).append(as_times(self.labels(dim, len(past), self.steps)))
        return None

    def labels(self, dim: str, length: int, count: int) -> pd.Index:
        """Return ``count`` new labels of a dimension that has ``length`` so far."""
        dim = dim or TIME
        past = self.bound.data.labels.get(dim, pd.RangeIndex(length))
        given = self.coords.get(dim)
        if given is None and (not self.in_time or next_labels(past, count) is None):
            given = given_labels(self.graph, self.data, {}).get(dim)
        if given is None:
            return continue_labels(past, count, dim) if self.in_time else pd.RangeIndex(count)
        if len(given) not in (count, length + count):
            raise ConfregError(
                f"With steps={self.steps}, coords[{dim!r}] needs {count} labels; got {len(given)}."
            )
        if self.in_time:
            check_rising(past, dim)
            check_following(past, given[-count:], dim)
        return given[-count:]

    def values(self, name: str, axis: int, count: int) -> Array:
        """Read the ``count`` new rows of some data."""
        past, dims = self.bound.data.values[name], self.graph.dims(name)
        length, given = past.shape[axis], self.data[name]
        wanted = (*past.shape[:axis], count, *past.shape[axis + 1 :])
        if np.ndim(given) == 0:
            given = np.full(wanted, given)
        labels, dim = dict(self.bound.data.labels), dims[axis]
        if dim in labels and dim in own_labels(given, dims):
            labels[dim] = self.labels(dim, length, count)
        future = read_data(self.graph, name, given, labels)
        if future.shape[axis] == length + count:
            earlier, future = np.split(future, [length], axis)
            if not same(earlier, past):
                raise ConfregError(
                    f"data[{name!r}] has other values in the fitted rows than the model. Pass its "
                    f"{count} future values alone."
                )
        if future.shape != wanted:
            raise ConfregError(
                f"data[{name!r}] has shape {future.shape}, but {self.steps} steps need {wanted} "
                f"along {listing(dims)}. Pass its future values alone, or the past ones followed "
                "by them."
            )
        return future
