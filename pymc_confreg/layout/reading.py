"""Users' trajectories and limits, in whatever form they come, lined up with a layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.layout.cells import Layout
from pymc_confreg.layout.labels import as_index, from_long_form, positions
from pymc_confreg.layout.states import with_states


def read_paths(
    layout: Layout, paths: Any, partial: bool = False, any_order: bool = False
) -> tuple[Array, xr.DataArray]:
    """Return trajectories as a (cell, trajectory) matrix, and an array with the labels that count them.

    With ``partial``, cells that were not given are NaN. With ``any_order``, the matrix may be a view of the paths.
    """
    given = _by_variable(layout, paths)
    if _is_one_plain_path(layout, given) and not partial:
        return as_floats(given[layout.names[0]]).reshape(-1, 1).copy(), xr.DataArray(0.0)
    absent = [name for name in layout.names if name not in given]
    if absent and (not partial or len(absent) == len(layout.names)):
        raise ConfregError(
            f"The paths lack {listing(absent)}. Pass a Dataset or mapping with "
            f"{listing(layout.names)}."
        )
    names = [name for name in layout.names if name in given]
    arrays = [
        _align(layout, name, _label(layout, name, given[name], partial), partial) for name in names
    ]
    corners = [
        a.isel(dict.fromkeys(layout.dims(n), 0), drop=True)
        for n, a in zip(names, arrays, strict=True)
    ]
    counter = corners[0] if len(names) == 1 else xr.broadcast(*xr.align(*corners, join="exact"))[0]
    tables = {}
    for name, array in zip(names, arrays, strict=True):
        full = array if len(names) == 1 else array.broadcast_like(counter)
        ordered = full.variable.transpose(*layout.dims(name), *counter.dims)
        tables[name] = ordered.values.reshape(-1, counter.size)
    is_viewed = any_order and len(layout.names) == 1 and tables[names[0]].flags.f_contiguous
    values = tables[names[0]] if is_viewed else _stacked(layout, tables, counter.size)
    if partial and np.isnan(values).all(axis=0).any():
        raise ConfregError(
            "A path shares no point with the region, so there is nothing to check. "
            f"Its labels must be among the region's: {_spans(layout)}."
        )
    return values, counter


def _stacked(layout: Layout, tables: Mapping[str, Array], n: int) -> Array:
    """Copy each variable's (cell, trajectory) table into one matrix; NaN for those that lack."""
    values = np.empty((layout.size, n))
    for name, rows in layout.rows.items():
        if name not in tables:
            values[rows] = np.nan
            continue
        # This is usually a transposition, which is several times faster in pieces that fit the
        # cache.
        for start in range(0, n, 512):
            values[rows, start : start + 512] = tables[name][:, start : start + 512]
    return values


def _is_one_plain_path(layout: Layout, given: Mapping[Any, Any]) -> bool:
    """Tell an array with nothing to match by label, which xarray would take far longer over."""
    (name, *others) = layout.names
    path = given.get(name)
    return not others and isinstance(path, np.ndarray) and path.shape == layout.shapes[name]


def read_limits(layout: Layout, limits: Any, default: float, what: str) -> Array:
    """Spread numbers, arrays or a mapping by variable over the cells; ``default`` where none is given."""
    cells = np.full(layout.size, default)
    if limits is None:
        return cells
    is_named = isinstance(limits, Mapping | pd.DataFrame) and any(
        name in layout.names for name in limits
    )
    if not (isinstance(limits, Mapping) or is_named):
        limits = dict.fromkeys(layout.names, limits)
    numbers = layout.numbers(list(limits))
    if unknown := [name for name in limits if name not in numbers.data_vars]:
        raise ConfregError(
            f"{what} names {listing(unknown)}, but the variables are {listing(layout.choices)}."
        )
    # A state's own limit comes last, and so replaces that of its variable.
    for name in sorted(limits, key=lambda name: name not in layout.names):
        if limits[name] is not None:
            own = layout if name in layout.names else layout.select([name], by=())
            cells[numbers[name].values.ravel()] = _limit(own, name, limits[name], what).ravel()
    if np.isnan(cells).any():
        raise ConfregError(f"{what} has NaN. Use -inf or inf where there is no limit.")
    return cells


def _limit(layout: Layout, name: str, limit: Any, what: str) -> Array:
    dims, shape = layout.dims(name), layout.shapes[name]
    if isinstance(limit, Mapping):
        limit = pd.Series(limit)
    if isinstance(limit, pd.Series | pd.DataFrame):
        limit = _from_pandas(layout, name, limit)
    if not isinstance(limit, xr.DataArray):
        limit = as_floats(limit)
        fitting = [dim for dim, size in zip(dims, shape, strict=True) if limit.shape == (size,)]
        if len(fitting) > 1:
            raise ConfregError(
                f"{what} for {name!r} could run along any of {listing(fitting)}. Pass a DataArray "
                "with dims."
            )
        whole = limit.ndim == len(shape) and all(
            a in (1, b) for a, b in zip(limit.shape, shape, strict=True)
        )
        if limit.ndim == 0 or (whole and limit.shape != (1,)) or limit.shape == shape:
            return np.broadcast_to(limit, shape)
        if not fitting:
            raise ConfregError(
                f"{what} for {name!r} has shape {limit.shape}, but a trajectory has "
                f"{dict(zip(dims, shape, strict=True))}. Pass a number, or one value per label."
            )
        limit = xr.DataArray(limit, dims=fitting)
    if not set(limit.dims) <= set(dims):
        raise ConfregError(
            f"{what} has dims {listing(limit.dims)}, but {name!r} has {listing(dims)}. Rename them."
        )
    return (
        _align(layout, name, limit, False)
        .broadcast_like(layout.outputs[name])
        .transpose(*dims)
        .values
    )


def _by_variable(layout: Layout, paths: Any) -> Mapping[Any, Any]:
    if isinstance(paths, xr.DataTree):
        paths = paths.to_dataset()
    if isinstance(paths, xr.Dataset):
        return with_states(paths, layout.names)
    if isinstance(paths, Mapping):
        return paths
    if isinstance(paths, pd.DataFrame) and any(name in paths for name in layout.names):
        return dict(paths.items())
    own_name = getattr(paths, "name", None)
    if own_name in layout.names or len(layout.names) == 1:
        return {own_name if own_name in layout.names else layout.names[0]: paths}
    return {}


def _label(layout: Layout, name: str, path: Any, partial: bool) -> xr.DataArray:
    dims, shape = layout.dims(name), layout.shapes[name]
    if isinstance(path, pd.Series | pd.DataFrame):
        given, path = path.size, _from_pandas(layout, name, path)
        if path.size > given and not partial:
            raise ConfregError(
                f"{name!r} lacks {path.size - given:,} rows. Give every label, or pass "
                "partial=True."
            )
    if isinstance(path, xr.DataArray):
        path = path.expand_dims(
            [dim for dim in dims if dim in path.coords and dim not in path.dims]
        )
        if not set(dims) <= set(path.dims):
            raise ConfregError(
                f"{name!r} needs dims {listing(dims)}; it has {listing(path.dims)}. Rename them."
            )
        return path
    values = as_floats(path)
    extra = values.ndim - len(dims)
    if extra < 0 or (not partial and values.shape[extra:] != shape):
        raise ConfregError(
            f"A trajectory of {name!r} has shape {shape}, along {listing(dims)}; got "
            f"{values.shape}. Put any axes that count trajectories first, or pass partial=True "
            "for the first steps alone."
        )
    counting = ["sample"] if extra == 1 else [f"sample_{i}" for i in range(extra)]
    return xr.DataArray(values, dims=[*counting, *dims])


def _from_pandas(layout: Layout, name: str, table: pd.Series | pd.DataFrame) -> xr.DataArray:
    """Give each axis the dimension that has its name or its labels."""
    free = sorted(layout.dims(name), key=lambda dim: dim != layout.time_dim(name))
    if (
        table.ndim == 1
        and table.index.nlevels > 1
        and not any(table.index[0] in {*layout.labels(d)} for d in free)
    ):
        return (
            from_long_form(table)
            if {*free} <= {*table.index.names}
            else _from_pandas(layout, name, table.unstack())
        )
    axes = [as_index(axis) for axis in table.axes]
    dims: list[Any] = [axis.name if axis.name in free else None for axis in table.axes]
    # pandas' own numbering, 0, 1, 2, ..., is no label.
    numbered = [
        isinstance(a, pd.RangeIndex) and dim is None and (a.start, a.step) == (0, 1)
        for a, dim in zip(axes, dims, strict=True)
    ]
    for i, axis in enumerate(axes):
        if dims[i] is None and not numbered[i]:
            matches = (
                d
                for d in free
                if d not in dims and (positions(layout.labels(d), axis, d) >= 0).any()
            )
            dims[i] = next(matches, None)
    if table.ndim > len(free) > 0 and dims == [None, None]:
        fitting = [i for i, axis in enumerate(axes) if len(axis) == len(layout.labels(free[0]))]
        if len(fitting) != 1:
            raise ConfregError(
                f"Cannot tell which axis of the table is {free[0]!r}. Give that axis its name."
            )
        dims[fitting[0]] = free[0]
    left = iter([dim for dim in free if dim not in dims] + ["sample", "sample_1"])
    dims = [dim or next(left) for dim in dims]
    labels = {dim: axis for dim, axis, bare in zip(dims, axes, numbered, strict=True) if not bare}
    return xr.DataArray(table.to_numpy(dtype=float, na_value=np.nan), dims=dims, coords=labels)


def _align(layout: Layout, name: str, array: xr.DataArray, partial: bool) -> xr.DataArray:
    """Order an array's labels as the layout's. Unlabelled dimensions go by position."""
    array = array if array.dtype == float else array.astype(float)
    for dim in (dim for dim in layout.dims(name) if dim in array.dims):
        wanted, size = layout.labels(dim), array.sizes[dim]
        if dim in array.indexes:
            found = positions(wanted, as_index(array.indexes[dim]), dim)
            if partial and (found < 0).any():
                _refuse_near_misses(
                    wanted, as_index(array.indexes[dim]), found, dim, dim == layout.time_dim(name)
                )
        elif size == len(wanted) or (
            partial and size < len(wanted) and dim == layout.time_dim(name)
        ):
            found = np.where(np.arange(len(wanted)) < size, np.arange(len(wanted)), -1)
        else:
            raise ConfregError(
                f"{name!r} needs {len(wanted)} values along {dim!r}; got {size}. Label or trim "
                "them."
            )
        if not size or (not partial and (found < 0).any()):
            raise ConfregError(
                f"{name!r} lacks the labels {listing(wanted[found < 0])} of {dim!r}. Give every "
                "label, or, to check a trajectory that is still arriving, pass partial=True."
            )
        is_in_order = np.array_equal(found, np.arange(size))
        array = (array if is_in_order else array.isel({dim: found})).drop_vars(dim, errors="ignore")
        array = array.where(xr.DataArray(found >= 0, dims=dim)) if (found < 0).any() else array
    return array


def _refuse_near_misses(
    wanted: pd.Index, given: pd.Index, found: Array, dim: str, is_time: bool
) -> None:
    """Refuse values that would go unchecked because their label is misspelt, or is between two times."""
    strays = given.delete(found[found >= 0])
    if is_time and wanted.dtype.kind == given.dtype.kind and wanted.dtype.kind in "iufmM":
        # Times outside the horizon are harmless, and so are extra ones while none is lacking so
        # far.
        lacking = wanted[(found < 0) & (wanted <= given.max())]
        strays = strays[(strays >= wanted.min()) & (strays <= wanted.max()) & bool(len(lacking))]
    elif is_time:
        return
    if len(strays):
        raise ConfregError(
            f"The region has no {dim} = {listing(strays)}, so those values would go unchecked. "
            f"Relabel them as one of {listing(wanted)}, or drop them."
        )


def _spans(layout: Layout) -> str:
    labels = {str(dim): layout.labels(str(dim)) for dim in layout.outputs.dims}
    return "; ".join(f"{dim} from {index[0]} to {index[-1]}" for dim, index in labels.items())
