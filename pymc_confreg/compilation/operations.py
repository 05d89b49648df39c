"""The operations of a lowered graph, each on arrays whose last axis is the lanes.

Whole numbers that vary are held as floats, so that a broken trajectory can carry NaN to the end.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array

type Shape = tuple[int, ...]
# For each input, its axis that goes with one of the result's; None where it has none.
type Axes = list[int | None]


class Operation:
    """Computes one array from others.

    Attributes
    ----------
    noise_of : str
        The model's variable that a random operation helps to draw, if it is known.
    watched_results : sequence of int
        Of several results, the numbers of those that are watched.
    """

    random = False
    noise_of = ""
    watched_results: Sequence[int] = ()

    @property
    def is_watched(self) -> bool:
        """Whether NaN in the result means an invalid draw, which nothing later may hide."""
        return False

    def __call__(self, *inputs: Any) -> Any:
        """Apply to arrays with lanes. A random operation first gets a generator and the number of lanes."""
        raise NotImplementedError

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes | None:
        """Say which axes of the inputs make ``axis`` row by row; None if its rows mix."""
        return None

    def resized(self, axis: int, length: int) -> Operation:
        """Return the operation that makes ``length`` rows along such an axis."""
        return self

    def split(self, arguments: tuple[Any, ...]) -> tuple[Any, int, tuple[Array, ...]]:
        """Return the generator, the number of lanes and the arrays, whether or not the operation is random."""
        return (
            (arguments[0], arguments[1], arguments[2:])
            if self.random
            else (None, widest(arguments), arguments)
        )


def broadcasting(axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes:
    """Find an axis in inputs that broadcast against ``shape`` from the right."""
    from_end = len(shape) - axis
    return [
        len(own) - from_end if len(own) >= from_end and own[-from_end] == shape[axis] else None
        for own in inputs
    ]


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    """Change one length of a shape."""
    return (*shape[:axis], length, *shape[axis + 1 :])


def widest(arrays: Sequence[Array]) -> int:
    """Count the lanes that some arrays have together."""
    return max((array.shape[-1] for array in arrays), default=1)


def spread(array: Array, lanes: int) -> Array:
    """View an array as having ``lanes`` lanes."""
    return array if array.shape[-1] == lanes else np.broadcast_to(array, (*array.shape[:-1], lanes))


@dataclass
class Map(Operation):
    """An elementwise function. ``name`` is NumPy's or SciPy's for it."""

    name: str
    function: Callable[..., Array]

    def __call__(self, *inputs: Array) -> Array:
        """Apply it."""
        return self.function(*inputs)

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes:
        """Every axis goes row by row."""
        return broadcasting(axis, shape, inputs)


class Required(Map):
    """Passes on a value that has to be a number."""

    def __init__(self) -> None:
        super().__init__("required", np.asarray)

    @property
    def is_watched(self) -> bool:
        """Always."""
        return True


@dataclass
class Shuffle(Operation):
    """Reorder axes, add them ("x") and drop those of length 1."""

    order: tuple[Any, ...]

    def __call__(self, x: Array) -> Array:
        """Apply it."""
        kept = [axis for axis in self.order if axis != "x"]
        dropped = [axis for axis in range(x.ndim - 1) if axis not in kept]
        shape = [1 if axis == "x" else x.shape[axis] for axis in self.order]
        return x.transpose(*kept, *dropped, -1).reshape(*shape, x.shape[-1])

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes | None:
        """Follow an axis that is not new."""
        return None if self.order[axis] == "x" else [self.order[axis]]


@dataclass
class Reshape(Operation):
    """Give another shape."""

    shape: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        """Apply it."""
        return x.reshape(*self.shape, x.shape[-1])

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes | None:
        """Follow an axis that is neither merged nor split."""
        (source,) = inputs
        for own, length in enumerate(source):
            if length == shape[axis] and math.prod(source[:own]) == math.prod(shape[:axis]):
                return [own]
        return None

    def resized(self, axis: int, length: int) -> Operation:
        """Change the shape."""
        return replace(self, shape=with_length(self.shape, axis, length))


@dataclass
class Broadcast(Operation):
    """Repeat up to a shape."""

    shape: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        """Apply it."""
        return np.broadcast_to(x, (*self.shape, x.shape[-1]))

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes:
        """Every axis goes row by row."""
        return broadcasting(axis, shape, inputs)

    def resized(self, axis: int, length: int) -> Operation:
        """Change the shape."""
        return replace(self, shape=with_length(self.shape, axis, length))


@dataclass
class Join(Operation):
    """Concatenate."""

    axis: int

    def __call__(self, *parts: Array) -> Array:
        """Apply it."""
        return np.concatenate([spread(part, widest(parts)) for part in parts], self.axis)

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes | None:
        """Follow the other axes."""
        return None if axis == self.axis else [axis for _ in inputs]


@dataclass
class Index(Operation):
    """NumPy's indexing. ``pattern`` has slices, and None where the next input is the index."""

    pattern: tuple[slice | None, ...]

    def key(self, indices: Sequence[Any]) -> tuple[Any, ...]:
        """Fill the pattern."""
        remaining = iter(indices)
        return tuple(next(remaining) if entry is None else entry for entry in self.pattern)

    @property
    def position(self) -> int:
        """The axis of the result at which the axes of the indices begin."""
        places = [i for i, entry in enumerate(self.pattern) if entry is None]
        return places[0] if places and places[-1] - places[0] == len(places) - 1 else 0

    def __call__(self, x: Array, *indices: Array) -> Array:
        """Apply it."""
        if widest(indices) == 1 and not any(np.isnan(index).any() for index in indices):
            return x[self.key([index[..., 0].astype(int)[()] for index in indices])]
        # An index that is NaN or out of range breaks its own trajectory alone.
        lengths = [n for n, entry in zip(x.shape, self.pattern, strict=False) if entry is None]
        sound = [(index >= -n) & (index < n) for index, n in zip(indices, lengths, strict=True)]
        broken = ~functools.reduce(np.logical_and, sound)
        whole = [np.where(*pair, 0).astype(int) for pair in zip(sound, indices, strict=True)]
        picked = np.moveaxis(x, -1, 0)[(np.arange(x.shape[-1]), *self.key(whole))]
        depth = broken.ndim - 1
        if broken.any():
            picked = np.where(
                broken.reshape(broken.shape + (1,) * (picked.ndim - broken.ndim)), np.nan, picked
            )
        return np.moveaxis(
            picked, range(depth + 1), [*range(self.position, self.position + depth), -1]
        )


@dataclass
class Update(Operation):
    """Set, or add to, the entries at fixed indices."""

    key: tuple[Any, ...]
    add: bool

    def __call__(self, x: Array, new: Array) -> Array:
        """Apply it."""
        updated = spread(x, widest([x, new])).astype(np.result_type(x, new))
        if self.add:
            np.add.at(updated, self.key, new)
        else:
            updated[self.key] = new
        return updated


@dataclass
class Reduce(Operation):
    """Fold some axes with a ufunc."""

    ufunc: np.ufunc
    axes: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        """Apply it."""
        return self.ufunc.reduce(x, axis=self.axes)

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes:
        """Follow the axes that are kept."""
        kept = [own for own in range(len(inputs[0])) if own not in self.axes]
        return [kept[axis]]


@dataclass
class Accumulate(Operation):
    """Running sum or product."""

    ufunc: np.ufunc
    axis: int

    def __call__(self, x: Array) -> Array:
        """Apply it."""
        x = np.moveaxis(x.astype(int) if x.dtype == bool else x, self.axis, 0)
        if x.size < 256 * len(x):
            return np.moveaxis(self.ufunc.accumulate(x), 0, self.axis)
        # NumPy's own loop runs along the slow axis; row by row is several times faster.
        running = x.copy()
        for i in range(1, len(x)):
            self.ufunc(running[i - 1], running[i], out=running[i])
        return np.moveaxis(running, 0, self.axis)

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes | None:
        """Follow the other axes."""
        return None if axis == self.axis else [axis]


class MatMul(Operation):
    """Product of (stacks of) matrices."""

    def __call__(self, a: Array, b: Array) -> Array:
        """Apply it."""
        if a.ndim == 3 and a.shape[-1] == 1 and b.ndim == 3:
            return (a[..., 0] @ b.reshape(len(b), -1)).reshape(len(a), *b.shape[1:])
        if b.ndim == 3 and b.shape[-1] == 1:
            return b[..., 0].T @ a
        return np.einsum("...ikl,...kjl->...ijl", a, b)

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes:
        """Rows come from the left factor, columns from the right one."""
        left, right = broadcasting(axis, shape, inputs)
        from_end = len(shape) - axis
        return [None if from_end == 1 else left, None if from_end == 2 else right]


@dataclass
class Stacked(Operation):
    """A NumPy function that takes stacks, given the lanes as its first axis.

    A function ``of_matrices`` takes one stack of them to another.
    """

    function: Callable[..., Array]
    of_matrices: bool = False

    def along(self, axis: int, shape: Shape, inputs: Sequence[Shape]) -> Axes | None:
        """Follow the axes that count matrices."""
        return [axis] if self.of_matrices and axis < len(shape) - 2 else None

    def __call__(self, *inputs: Array) -> Array:
        """Apply it."""
        return np.moveaxis(self.function(*(np.moveaxis(x, -1, 0) for x in inputs)), 0, -1)


@dataclass
class Pick(Operation):
    """One result of an operation that has several."""

    which: int

    def __call__(self, results: Sequence[Array]) -> Array:
        """Apply it."""
        return results[self.which]
