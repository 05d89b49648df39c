"""The cells of a trajectory: one per variable, time and further label."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array, lanes_last
from pymc_confreg.errors import ConfregError, LimitError, listing
from pymc_confreg.layout.labels import as_index, guess_time_dim, positions
from pymc_confreg.layout.states import State, find_states, state_names, with_states

MAX_CELLS = 1_000_000


def check_cells(count: int) -> None:
    """Refuse trajectories past the stated limit."""
    if count > MAX_CELLS:
        raise LimitError(
            f"One trajectory has {count:,} values; the limit is {MAX_CELLS:,}. "
            "Ask for fewer steps or variables, or certify groups in separate calls."
        )


def output(
    shape: Sequence[int],
    dims: Sequence[str],
    coords: Mapping[str, Any],
    dtype: Any = float,
    **attrs: Any,
) -> xr.DataArray:
    """Describe one output of a simulator. Dimensions without labels are numbered from 0."""
    check_cells(math.prod(shape))
    if len(dims) != len(shape) or len(set(dims)) < len(dims) or "sample" in dims:
        raise ConfregError(
            f"A trajectory of shape {tuple(shape)} needs {len(shape)} distinct dims, none of them "
            f"'sample'; got {tuple(dims)}."
        )
    labels = {
        dim: as_index(coords.get(dim, range(size))) for dim, size in zip(dims, shape, strict=True)
    }
    for dim, size in zip(dims, shape, strict=True):
        if len(labels[dim]) != size or not size:
            raise ConfregError(
                f"Dimension {dim!r} has {size} values but {len(labels[dim])} labels. "
                "Pass coords with one label for each value, and at least one."
            )
    return xr.DataArray(np.zeros(shape, dtype), dims=dims, coords=labels, attrs=attrs)


class Layout:
    """Numbers the cells of a trajectory, so that a block of them is one (cell, trajectory) matrix.

    Parameters
    ----------
    outputs : Dataset
        One trajectory, for its labels and types. A variable's attrs may give ``time_dim``, and
        ``n_states`` if its values are unordered states.
    by : sequence of str
        Dimensions whose groups each get a guarantee of their own.
    states : mapping of str to State
        The variables that are one state of a simulator's own.
    """

    def __init__(
        self,
        outputs: xr.Dataset,
        by: Sequence[str] = (),
        states: Mapping[str, State] | None = None,
    ) -> None:
        self.outputs = outputs
        self.by = tuple(by)
        self.states = states or {}
        self.names = [str(name) for name in outputs]
        self.shapes = {name: outputs[name].shape for name in self.names}
        ends = np.cumsum([0] + [outputs[name].size for name in self.names]).tolist()
        self.rows = {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.names)}
        self.size: int = ends[-1]
        check_cells(self.size)
        for name in self.names:
            if not set(by) <= set(self.dims(name)):
                raise ConfregError(
                    f"by={listing(by)} must name dimensions of every variable, but {name!r} has "
                    f"{listing(self.dims(name))}. Change by, or leave {name!r} out with var_names."
                )
        self.group_shape = tuple(outputs.sizes[dim] for dim in by)
        self.n_groups = math.prod(self.group_shape)
        self.n_parts = len(self.names) * self.n_groups

    def dims(self, name: str) -> tuple[str, ...]:
        """Return a variable's dimensions."""
        return tuple(map(str, self.outputs[name].dims))

    def labels(self, dim: str) -> pd.Index:
        """Return a dimension's labels."""
        return as_index(self.outputs.get_index(dim))

    def time_dim(self, name: str) -> str | None:
        """Return the dimension along which a variable runs; None for a scalar."""
        free = {dim: self.labels(dim) for dim in self.dims(name) if dim not in self.by}
        stated = self.outputs[name].attrs.get("time_dim")
        return stated if stated in free else guess_time_dim(free)

    def _number(self, name: str, dims: Sequence[str]) -> Array:
        """Index a variable's cells by their position along ``dims`` alone."""
        number = np.zeros(self.shapes[name], dtype=np.int64)
        grids = dict(zip(self.dims(name), np.indices(self.shapes[name], sparse=True), strict=True))
        for dim in dims:
            number = number * grids[dim].size + grids[dim]
        return number.ravel()

    def per_variable(self, values: Sequence[Any]) -> Array:
        """Repeat one value per variable over its cells."""
        return np.repeat(values, [math.prod(shape) for shape in self.shapes.values()])

    @cached_property
    def variable(self) -> Array:
        """Each cell's variable."""
        return self.per_variable(range(len(self.names)))

    @cached_property
    def group(self) -> Array:
        """Each cell's group."""
        return np.concatenate([self._number(name, self.by) for name in self.names])

    @cached_property
    def part(self) -> Array:
        """Each cell's (variable, group), as one number."""
        return self.variable * self.n_groups + self.group

    @cached_property
    def step(self) -> Array:
        """Each cell's position in time."""
        times = {name: self.time_dim(name) for name in self.names}
        return np.concatenate(
            [self._number(name, [dim] if dim else []) for name, dim in times.items()]
        )

    @cached_property
    def track(self) -> Array:
        """Each cell's scalar series: the cells of a track differ only in time."""
        tracks, count = [], 0
        for name in self.names:
            number = self._number(
                name, [dim for dim in self.dims(name) if dim != self.time_dim(name)]
            )
            tracks.append(number + count)
            count += number.max() + 1
        return np.concatenate(tracks)

    @cached_property
    def clock(self) -> Array:
        """Each cell's time dimension, numbered: steps on one clock happen together."""
        dims = [self.time_dim(name) for name in self.names]
        return self.per_variable([dims.index(dim) for dim in dims])

    @cached_property
    def integer(self) -> Array:
        """Whether each cell holds whole numbers."""
        return self.per_variable([self.outputs[name].dtype.kind in "biu" for name in self.names])

    @cached_property
    def n_states(self) -> Array:
        """Each cell's number of unordered states; 0 for a quantity."""
        return self.per_variable(
            [self.outputs[name].attrs.get("n_states", 0) for name in self.names]
        )

    def has_cells_of(self, other: Layout, name: str) -> bool:
        """Tell whether a variable has the same dims and labels, in the same order, in both."""
        if self.dims(name) != other.dims(name):
            return False
        pairs = ((self.labels(dim), other.labels(dim), dim) for dim in self.dims(name))
        return all(
            np.array_equal(positions(own, theirs, dim), np.arange(len(theirs)))
            for own, theirs, dim in pairs
        )

    def select(self, names: Sequence[str], by: Sequence[str] | None = None) -> Layout:
        """Keep some variables. The name of a state makes a variable of it."""
        states = find_states(self.outputs, names)
        unknown = [name for name in names if name not in self.names and name not in states]
        if unknown or not names:
            raise ConfregError(
                f"var_names has {listing(unknown)}, which is not simulated. Choose from "
                f"{listing(self.choices)}."
            )
        outputs = with_states(self.outputs, names)[list(names)]
        return Layout(outputs, self.by if by is None else by, states)

    @property
    def sources(self) -> list[str]:
        """The simulator's variables that these cells are read from."""
        return [self.states[name].variable if name in self.states else name for name in self.names]

    @property
    def choices(self) -> list[str]:
        """The names of the variables and of their states."""
        return [*self.names, *state_names(self.outputs)]

    def numbers(self, names: Sequence[str]) -> xr.Dataset:
        """Label the numbers of the cells, with a variable for each of ``names`` that is a state."""
        return with_states(self.dataset(np.arange(self.size)), names)

    def picked(self, block: Mapping[str, Array]) -> Mapping[str, Array]:
        """Add the states that are variables here to a simulator's trajectories."""
        picked = {
            name: block[state.variable].take(state.position, state.axis + 1)
            for name, state in self.states.items()
        }
        return {**block, **picked}

    def matrix(self, block: Mapping[str, Array], any_order: bool = False) -> Array:
        """Turn arrays shaped (trajectory, ...) into one matrix; no copy if trajectories are innermost.

        With ``any_order``, a single variable keeps its order in memory, whichever that is.
        """
        parts = [lanes_last(block[name]).reshape(-1, len(block[name])) for name in self.names]
        if any_order and len(parts) == 1 and parts[0].flags.f_contiguous:
            return parts[0].astype(float, copy=False)
        return np.ascontiguousarray(
            parts[0] if len(parts) == 1 else np.concatenate(parts), dtype=float
        )

    def dataset(self, values: Array, *leading: str) -> xr.Dataset:
        """Label an array shaped (cell, ...); its further axes become the ``leading`` dimensions."""
        variables = {}
        for name, rows in self.rows.items():
            shaped = np.moveaxis(values[rows], 0, -1).reshape(values.shape[1:] + self.shapes[name])
            variables[name] = ((*leading, *self.dims(name)), shaped)
        return xr.Dataset(variables, coords=self.outputs.coords)

    def by_group(self, values: Array) -> xr.DataArray:
        """Label one value per group."""
        labels = {dim: self.labels(dim) for dim in self.by}
        return xr.DataArray(np.reshape(values, self.group_shape), dims=self.by, coords=labels)

    def times(self) -> pd.Index:
        """Return the labels of the time dimension that all variables share."""
        dims = {self.time_dim(name) for name in self.names}
        if scalars := [name for name in self.names if self.time_dim(name) is None]:
            raise ConfregError(
                f"This question needs one time dimension, but {listing(scalars)} has no time. Leave "
                "it out with var_names, or ask only whether it is inside, with certify or contains."
            )
        if len(dims) > 1:
            raise ConfregError(
                f"Exit times need one time dimension, not {listing(dims)}. Choose variables with "
                "var_names."
            )
        return self.labels(str(dim := dims.pop())).rename(dim)

    def first_steps(self, marks: Array, label: Array, count: int) -> Array:
        """Find the first marked step among the cells that share a label; the number of steps if there is none."""
        first = np.full((count, marks.shape[1]), self.step.max() + 1)
        cells, paths = np.divmod(np.flatnonzero(marks), marks.shape[1])
        np.minimum.at(first, (label[cells], paths), self.step[cells])
        return first
