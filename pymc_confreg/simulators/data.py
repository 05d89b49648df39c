"""A PyMC model's data and labels, and new ones that stand in for them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.errors import ConfregError, ModelError, listing
from pymc_confreg.layout.labels import as_index, positions


class ModelData:
    """Holds what ``pm.set_data`` would change, so that the model itself stays as it is.

    ``stale`` has the data that new labels have left without values; it is an error only if
    something uses it.
    """

    def __init__(self, model: pm.Model) -> None:
        self.model, self.data = model, set(model.data_vars)
        self.labels = {
            dim: as_index(labels) for dim, labels in model.coords.items() if labels is not None
        }
        self.new_data: dict[str, Array] = {}
        self.new_lengths: dict[Variable, int] = {}
        self.stale: dict[str, ModelError] = {}
        self.replaced: Collection[str] = ()

    def dims(self, name: str) -> tuple[str, ...]:
        """Return a variable's dimensions, "" for each that has no name."""
        return tuple(
            dim or ""
            for dim in self.model.named_vars_to_dims.get(name) or [None] * self.model[name].ndim
        )

    def set_data(self, data: Mapping[str, Any], coords: Mapping[str, pd.Index]) -> None:
        """Stand in for ``pm.set_data``."""
        new_labels, self.replaced = dict(coords), data.keys()
        for name, values in data.items():
            own = {
                dim: index
                for dim, index in own_labels(values, self.dims(name)).items()
                if dim not in new_labels
            }
            new_labels |= {
                dim: index for dim, index in own.items() if not self._is_permuted(dim, index)
            }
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
        self.new_lengths = {
            self.model.dim_lengths[dim]: len(index) for dim, index in new_labels.items()
        }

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
        values, dims = variable.get_value(), self.dims(variable.name)
        for axis, dim in enumerate(dims):
            if dim in new_labels and dim in self.labels and self.labels[dim].is_unique:
                found = positions(new_labels[dim], self.labels[dim], dim)
                if isinstance(new_labels[dim], pd.RangeIndex) or (found < 0).any():
                    shape = [
                        len(new_labels.get(d, range(n)))
                        for d, n in zip(dims, values.shape, strict=True)
                    ]
                    values = np.resize(values, shape)
                    self.stale[variable.name] = ModelError(
                        f"{variable.name!r} has no values at the new labels of {dim!r}. "
                        f"Pass data={{{variable.name!r}: ...}} too."
                    )
                    break
                values = values.take(found, axis)
        self.new_data[variable.name] = values

    def read_data(self, name: str, values: Any, labels: Mapping[str, pd.Index]) -> Array:
        """Read new values of a data variable, ordered by ``labels`` where they have labels of their own."""
        dims, variable = self.dims(name), self.model[name]
        if isinstance(values, xr.DataArray) and set(values.dims) == set(dims):
            values = values.transpose(*dims)
        elif isinstance(values, pd.DataFrame) and [axis.name for axis in values.axes] == list(
            dims[::-1]
        ) != list(dims):
            values = values.T
        array = np.array(as_floats(values))
        if array.ndim != variable.ndim:
            raise ConfregError(
                f"data[{name!r}] needs {variable.ndim} axes; it has shape {array.shape}."
            )
        for dim, own in own_labels(values, dims).items():
            found = positions(labels[dim], own, dim) if dim in labels else np.arange(len(own))
            if (found < 0).any():
                raise ConfregError(
                    f"data[{name!r}] lacks the labels {listing(labels[dim][found < 0])} of "
                    f"{dim!r}. Give it those, or pass plain arrays to match by position."
                )
            array = array.take(found, dims.index(dim))
        if np.isnan(array).any():
            raise ConfregError(f"data[{name!r}] has NaN. Fill its gaps.")
        if variable.dtype.startswith("f"):
            return array
        if (array != np.round(array)).any():
            raise ConfregError(
                f"{name!r} holds integers in the model, but data[{name!r}] does not. Make both "
                "floats."
            )
        return array.astype(variable.dtype)

    def changed_data(self, fitted: xr.Dataset | None) -> set[str]:
        """Name the data that differs from the fit's, by ``data=`` or by an earlier ``pm.set_data``."""
        changed = set()
        for variable in self.data:
            name, before = variable.name, variable.get_value()
            if fitted is not None and name in fitted and not self._is_relabelled(fitted[name]):
                before = (
                    fitted[name]
                    .transpose(*(d for d in self.dims(name) if d in fitted[name].dims), ...)
                    .values
                )
            now = self.new_data[name] if name in self.replaced else variable.get_value()
            if now.size != before.size or not np.allclose(
                now.ravel(), before.ravel(), 1e-6, 0, equal_nan=True
            ):
                changed.add(name)
        return changed

    def _is_relabelled(self, fitted: xr.DataArray) -> bool:
        """Tell whether the model has the fit's groups, but fewer or in another order."""
        labels = {
            str(dim): as_index(index) for dim, index in fitted.indexes.items() if dim in self.labels
        }
        moved = {dim: index for dim, index in labels.items() if not index.equals(self.labels[dim])}
        return any(
            index.dtype.kind not in "iu" and self.labels[dim].isin(index).all()
            for dim, index in moved.items()
        )


def own_labels(values: Any, dims: Sequence[str]) -> dict[str, pd.Index]:
    """Return the labels that pandas or xarray data carries, by the model's dimension."""
    if isinstance(values, xr.DataArray):
        return {str(dim): as_index(index) for dim, index in values.indexes.items() if dim in dims}
    if not isinstance(values, pd.Series | pd.DataFrame):
        return {}
    is_named = {axis.name for axis in values.axes} == set(dims)
    pairs = zip(
        [axis.name for axis in values.axes] if is_named else dims, values.axes, strict=False
    )
    return {
        str(dim): as_index(axis)
        for dim, axis in pairs
        if dim and (axis.name == dim or not isinstance(axis, pd.RangeIndex))
    }
