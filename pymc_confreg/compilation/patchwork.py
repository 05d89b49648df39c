"""Values that are made a few rows at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.graph import Value, join


def take_rows(value: Value, axis: int, rows: Array) -> Value:
    """Index one axis, by a slice where that will do."""
    axis %= len(value.shape)
    if not np.array_equal(rows, rows[0] + np.arange(len(rows))):
        return value.take(rows, axis)
    if len(rows) == value.shape[axis]:
        return value
    return value.take(slice(int(rows[0]), int(rows[-1]) + 1), axis)


def assemble(rows: Array, groups: Array, axis: int, make: Callable[[int, Array], Value]) -> Value:
    """Put together rows that come from several places: ``make(group, its rows)`` gives each."""
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    chosen = np.split(rows[order], starts[1:])
    parts = [make(int(name), own) for name, own in zip(names, chosen, strict=True)]
    joined = parts[0] if len(parts) == 1 else join(parts, axis)
    return take_rows(joined, axis, np.argsort(order))


class Patchwork:
    """The rows made so far of some values that share an axis."""

    def __init__(self, axis: int, length: int) -> None:
        self.axis = axis
        self.patches: list[Sequence[Value]] = []
        self.patch_of_row = np.full(length, -1)
        self.place_of_row = np.zeros(length, dtype=int)

    @property
    def made(self) -> Array:
        """Whether each row exists."""
        return self.patch_of_row >= 0

    def add(self, rows: Array, values: Sequence[Value]) -> None:
        """Keep some new rows of each value."""
        self.patch_of_row[rows] = len(self.patches)
        self.place_of_row[rows] = np.arange(len(rows))
        self.patches.append(values)

    def drop_last(self) -> None:
        """Forget the newest rows."""
        self.patches.pop()
        self.patch_of_row[self.patch_of_row == len(self.patches)] = -1

    def get(self, rows: Array, which: int = 0) -> Value:
        """Return rows that exist."""

        def from_patch(patch: int, own: Array) -> Value:
            return take_rows(self.patches[patch][which], self.axis, self.place_of_row[own])

        return assemble(rows, self.patch_of_row[rows], self.axis, from_patch)
