"""Computing only some rows of a value.

A forecast is the last few rows of a long model. The request for them is passed back through the
graph as far as operations allow; where one does not, its whole result is computed and indexed. So
the rules here change the cost of an answer, and never the answer.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.fallback import LaneByLane
from pymc_confreg.compilation.graph import Value, Varies, ancestors, apply, constant
from pymc_confreg.compilation.noise import Draw
from pymc_confreg.compilation.patchwork import Patchwork, assemble, take_rows
from pymc_confreg.compilation.recurrence import Loop
from pymc_confreg.compilation.running import Run


class Deferred(Value):
    """Rows along ``axis`` that are made only if something reads them, by ``supply(rows)``."""

    def __init__(self, example: Array, axis: int, supply: Callable[[Array], Value]) -> None:
        super().__init__(constant(example).probe, Varies.BY_TRAJECTORY)
        self.axis = axis
        self.supply = supply


class RedrawnNoiseError(Exception):
    """Noise was drawn from inputs that turned out to be provisional."""


class Selection:
    """Rewrites values into ones that compute what is asked for, and hold nothing deferred.

    Each entry of noise is drawn once, however often it is asked for. Named values are taken as
    they are. Results must not be passed in again.
    """

    def __init__(self, supplies: bool = True) -> None:
        self.supplies = supplies
        self.wholes: dict[Value, Value] = {}
        self.parts: dict[tuple[Value, int, bytes], Value] = {}
        self.patchworks: dict[Value, Patchwork] = {}
        self.stand_ins: list[Value] = []

    def whole(self, value: Value) -> Value:
        """Return all of a value."""

        def is_settled(one: Value) -> bool:
            return one in self.wholes or one.varies != Varies.BY_TRAJECTORY or bool(one.name)

        def chooses_its_inputs(one: Value) -> bool:
            return isinstance(one.operation, ops.Index) or _maker(one) in self.patchworks

        for one in ancestors([value], lambda one: is_settled(one) or chooses_its_inputs(one)):
            if not is_settled(one):
                self.wholes[one] = self._whole(one)
        return self.wholes.get(value, value)

    def rows(self, value: Value, axis: int, rows: Array) -> Value:
        """Return some rows of a value along an axis."""
        key = (value, axis, rows.tobytes())
        if key not in self.parts:
            self.parts[key] = self._rows(value, axis, rows)
        return self.parts[key]

    def resume(self, recurrence: Value, start: int, states: Sequence[Value]) -> None:
        """Take a loop or a running sum as having reached ``states`` after ``start`` steps."""
        self.patchworks[recurrence] = Run(recurrence, start, states)

    def shares_noise(self, other: Selection) -> bool:
        """Tell whether any entry of noise was drawn both here and there."""
        for value in self._noise() & other._noise():
            mine, theirs = self.patchworks.get(value), other.patchworks.get(value)
            if not mine or not theirs or value in self.wholes or value in other.wholes:
                return True
            if mine.axis != theirs.axis or (mine.made & theirs.made).any():
                return True
        return False

    def stand_in(self, rows: Value) -> Value:
        """Mark rows as standing in for ones that do not exist yet."""
        self.stand_ins.append(rows)
        return rows

    @contextlib.contextmanager
    def provisionally(self) -> Iterator[None]:
        """On leaving, forget what was worked out from stand-ins, so that it is done again."""
        first = constant(0).serial
        counts = len(self.wholes), len(self.parts), len(self.stand_ins)
        yield
        stand_ins = set(self.stand_ins[counts[2] :])
        if not stand_ins:
            return

        def is_provisional(*values: Value) -> bool:
            return not stand_ins.isdisjoint(ancestors(values, lambda one: one.serial < first))

        for value in list(itertools.islice(reversed(self.wholes), len(self.wholes) - counts[0])):
            if is_provisional(self.wholes[value]):
                _refuse_to_redraw(value)
                del self.wholes[value]
        for key in list(itertools.islice(reversed(self.parts), len(self.parts) - counts[1])):
            if is_provisional(self.parts[key]):
                del self.parts[key]
        for run in self.patchworks.values():
            while (
                isinstance(run, Run)
                and run.patches
                and is_provisional(*run.states[-1] or (), *run.patches[-1])
            ):
                _refuse_to_redraw(run.value)
                run.drop_last()

    def _noise(self) -> set[Value]:
        touched = [*self.wholes, *self.patchworks]
        return {value for value in touched if value.operation and value.operation.random}

    def _whole(self, value: Value) -> Value:
        if isinstance(value, Deferred) and self.supplies:
            return value.supply(np.arange(value.shape[value.axis]))
        patchwork = self.patchworks.get(_maker(value))
        if patchwork and not isinstance(value.operation, Loop):
            every_row = np.arange(value.shape[patchwork.axis])
            return self._patched(value, patchwork, every_row)
        if isinstance(value.operation, ops.Index):
            return self._indexed(value)
        return self._rebuilt(value)

    def _rebuilt(self, value: Value) -> Value:
        inputs = tuple(self.whole(source) for source in value.inputs)
        if value.operation is None or inputs == value.inputs:
            return value
        return apply(value.operation, *inputs)

    def _rows(self, value: Value, axis: int, rows: Array) -> Value:
        if isinstance(value, Deferred) and self.supplies and axis == value.axis:
            return value.supply(rows)
        is_open = value.operation and value.varies != Varies.NEVER and not value.name
        is_all = np.array_equal(rows, np.arange(value.shape[axis]))
        narrowed = self._narrowed(value, axis, rows) if is_open and not is_all else None
        return narrowed or take_rows(self.whole(value), axis, rows)

    def _narrowed(self, value: Value, axis: int, rows: Array) -> Value | None:
        operation, maker = value.operation, _maker(value)
        if isinstance(operation, ops.Index):
            return self._indexed(value, axis, rows)
        if isinstance(operation, ops.Update):
            return self._updated(value, operation, axis, rows)
        if isinstance(operation, ops.Join) and axis == operation.axis:
            return self._joined(value, axis, rows)
        if patchwork := self._patchwork(maker, axis):
            return self._patched(value, patchwork, rows)
        if isinstance(operation, ops.MatMul) and (product := self._split(value, axis, rows)):
            return product
        if maker.operation and maker.operation.random:
            return None
        return self._row_by_row(value, axis, rows)

    def _row_by_row(self, value: Value, axis: int, rows: Array) -> Value | None:
        axes = _input_axes(value, axis)
        if axes is None:
            return None
        maker = _maker(value)
        inputs = [
            self.whole(source) if own is None else self.rows(source, own, rows)
            for source, own in zip(maker.inputs, axes, strict=True)
        ]
        assert maker.operation and value.operation
        made = apply(maker.operation.resized(axis, len(rows)), *inputs)
        return made if maker is value else apply(value.operation, made)

    def _patchwork(self, maker: Value, axis: int) -> Patchwork | None:
        """Return the record of noise or of a recurrence that can be made in pieces on an axis."""
        operation = maker.operation
        if maker not in self.patchworks and not (
            operation and operation.random and maker in self.wholes
        ):
            if isinstance(operation, Draw) and _input_axes(maker, axis) is not None:
                self.patchworks[maker] = Patchwork(axis, maker.shape[axis])
            is_loop = isinstance(operation, Loop) and axis == 0
            if is_loop or (isinstance(operation, ops.Accumulate) and axis == operation.axis):
                self.patchworks[maker] = Run(maker)
        patchwork = self.patchworks.get(maker)
        return patchwork if patchwork and patchwork.axis == axis else None

    def _patched(self, value: Value, patchwork: Patchwork, rows: Array) -> Value:
        if not isinstance(patchwork, Run):
            lacking = np.unique(rows[~patchwork.made[rows]])
            if len(lacking):
                drawn = self._row_by_row(value, patchwork.axis, lacking)
                assert drawn
                patchwork.add(lacking, [drawn])
            return patchwork.get(rows)
        which = value.operation.which if isinstance(value.operation, ops.Pick) else 0
        if rows.min() < patchwork.start:
            # The steps before a given state are drawn anew, which `shares_noise` reports.
            maker = self.wholes.setdefault(patchwork.value, self._rebuilt(patchwork.value))
            whole = apply(ops.Pick(which), maker) if isinstance(maker.operation, Loop) else maker
            return take_rows(whole, patchwork.axis, rows)
        patchwork.advance(rows.min(), self.rows, self.whole)
        patchwork.advance(rows.max() + 1, self.rows, self.whole)
        return patchwork.get(rows, which)

    def _joined(self, value: Value, axis: int, rows: Array) -> Value:
        starts = np.cumsum([0, *(part.shape[axis] for part in value.inputs)])

        def from_part(part: int, own: Array) -> Value:
            return self.rows(value.inputs[part], axis, own - starts[part])

        return assemble(rows, np.searchsorted(starts, rows, "right") - 1, axis, from_part)

    def _indexed(self, value: Value, axis: int | None = None, rows: Array | None = None) -> Value:
        """Narrow the source of an indexing along one axis: that of ``rows``, or any that helps."""
        operation = value.operation
        assert isinstance(operation, ops.Index)
        source, *indices = value.inputs
        pattern = [*operation.pattern]
        pattern += [slice(None)] * (len(source.shape) - len(pattern))
        sliced = [own for own, entry in enumerate(pattern) if entry is not None]
        depth = len(value.shape) - len(sliced)
        # The source's axis behind each of the result's; None for those of the indices.
        origins = [*sliced[: operation.position], *[None] * depth, *sliced[operation.position :]]
        if axis is None:
            cut = (
                i
                for i, own in enumerate(origins)
                if own is not None and value.shape[i] < source.shape[own]
            )
            axis = next(cut, None)
        if axis is not None and (own := origins[axis]) is not None:
            positions = np.arange(source.shape[own])[pattern[own]]
            if not len(positions):
                return constant(np.zeros(value.shape))
            narrowed = self.rows(source, own, positions if rows is None else positions[rows])
            pattern[own] = slice(None)
            if all(entry == slice(None) for entry in pattern):
                return narrowed
            return apply(ops.Index(tuple(pattern)), narrowed, *map(self.whole, indices))
        if axis is None or rows is None:
            return self._gathered(operation, source, [self.whole(index) for index in indices])
        together = value.shape[operation.position : operation.position + depth]
        axes = ops.broadcasting(axis - operation.position, together, [i.shape for i in indices])
        indices = [
            self.whole(index) if own is None else self.rows(index, own, rows)
            for index, own in zip(indices, axes, strict=True)
        ]
        return self._gathered(operation, source, indices)

    def _gathered(self, operation: ops.Index, source: Value, indices: list[Value]) -> Value:
        axes = [own for own, entry in enumerate(operation.pattern) if entry is None]
        longest_first = sorted(range(len(axes)), key=lambda i: -source.shape[axes[i]])
        for i in longest_first:
            index, length = indices[i], source.shape[axes[i]]
            if index.varies != Varies.NEVER or not index.size or np.isnan(index.data).any():
                continue
            used, places = np.unique(index.data.astype(int) % length, return_inverse=True)
            if len(used) < length:
                indices[i] = constant(places.reshape(index.shape))
                return apply(operation, self.rows(source, axes[i], used), *indices)
        return apply(operation, self.whole(source), *indices)

    def _updated(self, value: Value, operation: ops.Update, axis: int, rows: Array) -> Value | None:
        base, new = value.inputs
        key = [*operation.key]
        key += [slice(None)] * (len(base.shape) - len(key))
        if any(np.ndim(entry) for entry in key):
            return None
        written = np.atleast_1d(np.arange(base.shape[axis])[key[axis]])
        place = np.full(base.shape[axis], -1)
        place[written] = np.arange(len(written))

        def from_group(is_written: int, own: Array) -> Value:
            kept = self.rows(base, axis, own)
            if not is_written:
                return kept
            from_end = sum(isinstance(entry, slice) for entry in key[axis:])
            if not isinstance(key[axis], slice):
                entry, part = np.zeros(1, int)[0], self.whole(new)
                single = self.rows(base, axis, own[:1])
                update = ops.Update((*key[:axis], entry, *key[axis + 1 :]), operation.add)
                return take_rows(apply(update, single, part), axis, np.zeros_like(own))
            runs_along = len(new.shape) >= from_end and new.shape[-from_end] == len(written)
            part = (
                self.rows(new, len(new.shape) - from_end, place[own])
                if runs_along
                else self.whole(new)
            )
            update = ops.Update((*key[:axis], slice(None), *key[axis + 1 :]), operation.add)
            return apply(update, kept, part)

        return assemble(rows, place[rows] >= 0, axis, from_group)

    def _split(self, product: Value, axis: int, rows: Array) -> Value | None:
        """Sum apart the first terms of a product, if they depend on the draw alone."""
        left, right = product.inputs
        if axis != len(product.shape) - 2 or left.varies == Varies.BY_TRAJECTORY:
            return None
        inner = len(right.shape) - 2
        settled = _settled_rows(right, inner)
        if not 0 < settled < right.shape[inner]:
            return None
        factor = self.rows(left, len(left.shape) - 2, rows)
        early, late = (
            apply(ops.MatMul(), take_rows(factor, -1, terms), self.rows(right, inner, terms))
            for terms in np.split(np.arange(right.shape[inner]), [settled])
        )
        return early + late


def _maker(value: Value) -> Value:
    """Return the node that computes a value, which may be one with several results."""
    return value.inputs[0] if isinstance(value.operation, ops.Pick) else value


def _input_axes(value: Value, axis: int) -> ops.Axes | None:
    maker = _maker(value)
    if maker.operation is None or (
        maker is not value and not isinstance(maker.operation, LaneByLane)
    ):
        return None
    return maker.operation.along(axis, value.shape, [source.shape for source in maker.inputs])


def _settled_rows(value: Value, axis: int) -> int:
    """Count the leading rows that are sure to depend on the draw alone."""
    if value.varies != Varies.BY_TRAJECTORY:
        return value.shape[axis]
    if isinstance(value.operation, ops.Join) and value.operation.axis == axis:
        return _settled_rows(value.inputs[0], axis)
    axes = (
        None
        if value.name or isinstance(value.operation, Draw | ops.Pick)
        else _input_axes(value, axis)
    )
    if axes is None:
        return 0
    varying = [
        pair
        for pair in zip(value.inputs, axes, strict=True)
        if pair[0].varies == Varies.BY_TRAJECTORY
    ]
    return min(0 if own is None else _settled_rows(source, own) for source, own in varying)


def _refuse_to_redraw(value: Value) -> None:
    if value.operation and value.operation.random:
        raise RedrawnNoiseError
