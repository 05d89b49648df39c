"""Values for a model's ``pm.Data`` and labels for its dimensions: its own, a trace's or new."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Constant, Variable

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.errors import ConfregError, ModelError, listing
from pymc_confreg.layout.labels import as_index, positions

# Data that was computed twice, on other hardware, may differ in its last bits.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class ModelData:
    """What ``pm.set_data`` would change, held apart so that the model stays as it is.

    Attributes
    ----------
    values : mapping of str to ndarray
    labels : mapping of str to Index
    lengths : mapping of str to int
        Of the dimensions that are no longer as in the model.
    stale : mapping of str to ModelError
        Data that new labels have left without values. It is an error only if something uses it.
    """

    values: Mapping[str, Array]
    labels: Mapping[str, pd.Index]
    lengths: Mapping[str, int] = field(default_factory=dict)
    stale: Mapping[str, ModelError] = field(default_factory=dict)

    def relabelled(self, labels: Mapping[str, pd.Index]) -> ModelData:
        """Give some dimensions other labels, and their lengths."""
        lengths = {dim: len(index) for dim, index in labels.items()}
        return replace(self, labels={**self.labels, **labels}, lengths={**self.lengths, **lengths})

    def with_values(self, values: Mapping[str, Array]) -> ModelData:
        """Give some data other values."""
        return replace(self, values={**self.values, **values})

    def differences(self, other: ModelData) -> set[str]:
        """Name the data whose values are not those of ``other``."""
        return {
            name for name, values in self.values.items() if not same(values, other.values[name])
        }


def same(first: Array, second: Array) -> bool:
    """Tell whether two arrays of data are equal, or one is the other rounded to float32."""
    if np.shape(first) != np.shape(second):
        return False
    if first is second or np.array_equal(first, second):
        return True
    first, second = np.asarray(first), np.asarray(second)
    pairs = [(first, second)]
    if first.dtype.kind == second.dtype.kind == "f":
        pairs += [(first.astype("float32"), second), (first, second.astype("float32"))]
    return any(np.allclose(*pair, rtol=_ROUNDING, atol=0, equal_nan=True) for pair in pairs)


def stored_value(variable: Variable) -> Array:
    """Return the array that a constant or a shared variable holds."""
    return np.asarray(
        variable.data if isinstance(variable, Constant) else variable.get_value(borrow=True)
    )


def own_data(graph: ModelGraph) -> ModelData:
    """Return the data that a model holds."""
    values = {variable.name: stored_value(variable) for variable in graph.data}
    coords = graph.model.coords
    return ModelData(values, {dim: as_index(own) for dim, own in coords.items() if own is not None})


def given_labels(
    graph: ModelGraph, data: Mapping[str, Any], coords: Mapping[str, pd.Index]
) -> dict[str, pd.Index]:
    """Return the labels that a call gives, in ``coords`` or on its data."""
    labels = dict(coords)
    for name, values in data.items():
        labels = own_labels(values, graph.dims(name)) | labels
    return labels


def replaced_data(
    graph: ModelGraph, old: ModelData, data: Mapping[str, Any], coords: Mapping[str, pd.Index]
) -> ModelData:
    """Stand in for ``pm.set_data``."""
    labels = {
        dim: index
        for dim, index in given_labels(graph, data, coords).items()
        if dim in coords or not _is_permutation(index, old.labels.get(dim), dim)
    }
    all_labels = {**old.labels, **labels}
    _refuse_mixed_orders(graph, data, {d: all_labels[d] for d in all_labels.keys() - coords.keys()})
    values = {name: read_data(graph, name, data[name], all_labels) for name in data}
    for name, array in values.items():
        lengths = zip(graph.dims(name), array.shape, old.values[name].shape, strict=True)
        for dim, length, old_length in lengths:
            if dim and dim not in labels and length != old_length:
                labels[dim] = pd.RangeIndex(length)
    stale = {}
    for name in old.values.keys() - values.keys():
        values[name], lacking = _at_labels(old.values[name], graph.dims(name), old.labels, labels)
        if lacking:
            stale[name] = ModelError(
                f"{name!r} has no values at the new labels of {lacking!r}. Pass "
                f"data={{{name!r}: ...}} too."
            )
    return replace(old.relabelled(labels), values=values, stale=stale)


def _refuse_mixed_orders(
    graph: ModelGraph, data: Mapping[str, Any], labels: Mapping[str, pd.Index]
) -> None:
    """Refuse plain arrays beside labelled ones that get sorted: they may follow either order."""
    own = {name: own_labels(values, graph.dims(name)) for name, values in data.items()}
    for dim, index in labels.items():
        plain = [name for name in data if dim in graph.dims(name) and dim not in own[name]]
        moved = [name for name in data if not own[name].get(dim, index).equals(index)]
        if plain and moved:
            raise ConfregError(
                f"{listing(moved)} has the labels of {dim!r} in an order of its own, and "
                f"{listing(plain)} has none, so its order is unknown. Label all of the data, or "
                f"give the order of the plain arrays in coords[{dim!r}]."
            )


def _is_permutation(index: pd.Index, old: pd.Index | None, dim: str) -> bool:
    if old is None or len(old) != len(index) or not index.is_unique:
        return False
    return bool((positions(old, index, dim) >= 0).all())


def _at_labels(
    values: Array, dims: Sequence[str], old: Mapping[str, pd.Index], new: Mapping[str, pd.Index]
) -> tuple[Array, str | None]:
    """Follow new labels with data that was not replaced. Also name a dimension where it cannot."""
    for axis, dim in enumerate(dims):
        if dim not in new or dim not in old or new[dim].equals(old[dim]) or not old[dim].is_unique:
            continue
        found = positions(new[dim], old[dim], dim)
        if isinstance(new[dim], pd.RangeIndex) or (found < 0).any():
            lengths = zip(dims, values.shape, strict=True)
            return np.resize(values, [len(new[d]) if d in new else n for d, n in lengths]), dim
        values = values.take(found, axis)
    return values, None


def read_data(graph: ModelGraph, name: str, values: Any, labels: Mapping[str, pd.Index]) -> Array:
    """Read new values of a data variable, ordered by ``labels`` where they have their own."""
    dims, variable = graph.dims(name), graph.model[name]
    if isinstance(values, xr.DataArray) and set(values.dims) == set(dims):
        values = values.transpose(*dims)
    elif isinstance(values, pd.DataFrame):
        names = tuple(axis.name for axis in values.axes)
        values = values.T if names == dims[::-1] != dims else values
    array = np.array(as_floats(values))
    if array.ndim != variable.ndim:
        raise ConfregError(
            f"data[{name!r}] needs {variable.ndim} axes; it has shape {array.shape}."
        )
    if not array.size:
        raise ConfregError(f"data[{name!r}] is empty. Pass at least one row.")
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
        raise ConfregError(
            f"{name!r} holds integers in the model, but data[{name!r}] does not. Make both floats."
        )
    return array.astype(variable.dtype)


def own_labels(values: Any, dims: Sequence[str]) -> dict[str, pd.Index]:
    """Return the labels that pandas or xarray data carries, by the model's dimension."""
    if isinstance(values, xr.DataArray):
        return {str(dim): as_index(index) for dim, index in values.indexes.items() if dim in dims}
    if not isinstance(values, pd.Series | pd.DataFrame):
        return {}
    names = [axis.name for axis in values.axes]
    pairs = zip(names if set(names) == set(dims) else dims, values.axes, strict=False)
    return {
        str(dim): as_index(axis)
        for dim, axis in pairs
        if dim and (axis.name == dim or not _is_numbering(axis))
    }


def _is_numbering(axis: pd.Index) -> bool:
    """Tell pandas' own numbering of rows, which is no label."""
    return isinstance(axis, pd.RangeIndex)
