"""Indexing along time: which axes it ties, and what it becomes in the longer model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_confreg.compilation.settings import READS, WRITES, first_index
from pymc_confreg.forecasting.growth import Axis, Growth, Suspect, Ties, connect
from pymc_confreg.forecasting.lengths import Slice
from pymc_confreg.forecasting.ties import axes_of


@dataclass
class Indexing:
    """The axes of ``x[key]``, for a node that reads or writes it.

    Attributes
    ----------
    slices : dict of int to Slice
        By axis of ``x[key]``.
    whole : dict of int to Axis
        The axes of ``x`` that the key leaves out.
    gathered : range
        The axes that arrays of indices make.
    arrays : list of (Axis, int)
        Each axis of ``x`` that is indexed by integers, and the number of that input.
    """

    slices: dict[int, Slice] = field(default_factory=dict)
    whole: dict[int, Axis] = field(default_factory=dict)
    gathered: range = range(0)
    arrays: list[tuple[Axis, int]] = field(default_factory=list)
    has_mask: bool = False

    @classmethod
    def of(cls, node: Apply, ties: Ties) -> Indexing:
        """Lay out a node's key as NumPy does."""
        indexing, slices, places, depth = cls(), [], [], 0
        axes = axes_of(node.inputs[0])
        for place, entry in enumerate(node.op.idx_list):
            if isinstance(entry, slice):
                slices.append(Slice(ties, node, entry, axes.pop(0)))
                continue
            places.append(place)
            index = node.inputs[first_index(node) + entry]
            if index.dtype == "bool":
                indexing.has_mask = True
                del axes[: index.ndim]
                depth = max(depth, 1)
            else:
                indexing.arrays.append((axes.pop(0), first_index(node) + entry))
                depth = max(depth, getattr(index.type, "ndim", 0))
        first = places[0] if places and places[-1] - places[0] == len(places) - 1 else 0
        indexing.gathered = range(first, first + depth)
        numbers = [n for n in range(len(slices) + len(axes) + depth) if n not in indexing.gathered]
        indexing.slices = dict(zip(numbers, slices, strict=False))
        indexing.whole = dict(zip(numbers[len(slices) :], axes, strict=True))
        return indexing

    @property
    def ndim(self) -> int:
        """The number of axes of ``x[key]``."""
        return len(self.slices) + len(self.whole) + len(self.gathered)


def _read(op: Op, node: Apply, ties: Ties) -> None:
    indexing, results = Indexing.of(node, ties), axes_of(node.outputs[0])
    for number, axis in indexing.whole.items():
        ties.tie(results[number], axis)
    for number, cut in indexing.slices.items():
        _connect_slice(cut, results[number], ties)
    for number in indexing.gathered:
        result = results[number]
        if indexing.has_mask:
            ties.unknown_axes.add(result)
        indices = [node.inputs[i] for _, i in indexing.arrays]
        ties.broadcast(result, indexing.gathered.stop - number, indices)
        for axis, i in indexing.arrays:
            ties.gathered.add(axis)
            is_fixed = ties.graph.is_computed_from_data(node.inputs[i])
            ties.suspects.append(Suspect(axis, result, is_fixed))


def _connect_slice(cut: Slice, result: Axis, ties: Ties) -> None:
    taken, length = cut.fitted, ties.length(cut.axis)
    if taken != range(length):
        ties.shifted.add(result)
    if cut.follows:
        ties.tie(result, cut.axis)
    elif taken.step > 0 and not cut.reads_own_length:
        # Its ends are numbers, which a longer model would have written larger.
        ties.link(result, cut.axis, Fraction(taken.step))
        cut.tie_to_its_stop(result)
        if taken.stop < length:
            ties.cut_short.add(cut.axis)
    else:
        ties.unknown_axes.add(result)


def _write(op: Op, node: Apply, ties: Ties) -> None:
    (result,), (base, new) = node.outputs, node.inputs[:2]
    for axis, source in zip(axes_of(result), axes_of(base), strict=True):
        ties.tie(axis, source)
    indexing = Indexing.of(node, ties)
    written = _written_axes(indexing, new, ties)
    for number, axis in indexing.whole.items():
        if number in written:
            ties.tie(axis, written[number])
    for number, cut in indexing.slices.items():
        if cut.fitted != range(ties.length(cut.axis)):
            ties.shifted.add(cut.axis)
        if number in written and (cut.follows or cut.stops_at_the_end):
            ties.tie(cut.axis, written[number])
        elif number in written:
            ties.link(written[number], cut.axis, Fraction(abs(cut.fitted.step)))
            ties.suspects.append(Suspect(written[number], cut.axis))
            cut.tie_to_its_stop(written[number])
    for axis, i in indexing.arrays:
        ties.shifted.add(axis)
        for own in axes_of(node.inputs[i]):
            ties.suspects.append(Suspect(own, axis))
            from_end = node.inputs[i].ndim - own.number
            ties.broadcast(own, from_end, [node.inputs[j] for _, j in indexing.arrays])
            if (number := indexing.gathered.stop - from_end) in written:
                ties.tie(own, written[number])
    if indexing.has_mask:
        _connect_mask(node, ties)


def _connect_mask(node: Apply, ties: Ties) -> None:
    """Tie a mask that covers the first axes of an array. Any other is not understood."""
    base, mask = node.inputs[0], node.inputs[2]
    if node.op.idx_list != (0,):
        ties.unknown.add(node)
        return
    for axis, own in zip(axes_of(base), axes_of(mask), strict=False):
        ties.tie(axis, own)


def _written_axes(indexing: Indexing, new: Variable, ties: Ties) -> dict[int, Axis]:
    """Give the axes of the new values that are not broadcast, by axis of ``x[key]``."""
    offset = indexing.ndim - new.ndim
    return {offset + axis.number: axis for axis in axes_of(new) if ties.length(axis) > 1}


for _kind in READS:
    connect.register(_kind, _read)
for _kind in WRITES:
    connect.register(_kind, _write)


def longer_indexing(node: Apply, inputs: list[Variable], growth: Growth) -> Variable:
    """Read or write with slices that end where the longer model's would."""
    ties, is_read = growth.ties, isinstance(node.op, READS)
    indexing = Indexing.of(node, ties)
    results = axes_of(node.outputs[0]) if is_read else []
    written = {} if is_read else _written_axes(indexing, node.inputs[1], ties)
    slices = []
    more: int | None
    for number, cut in indexing.slices.items():
        if is_read:
            more = growth.rows.get(results[number], 0)
        elif number in written:
            more = growth.rows.get(written[number], 0)
        else:
            more = growth.rows.get(cut.axis, 0) if cut.stops_at_the_end else None
        slices.append(_longer_slice(cut, more, growth))
    indices = inputs[first_index(node) :]
    key = tuple(slices.pop(0) if isinstance(e, slice) else indices[e] for e in node.op.idx_list)
    if is_read:
        return inputs[0][key]
    write = pt.set_subtensor if node.op.set_instead_of_inc else pt.inc_subtensor
    return write(inputs[0][key], inputs[1])


def _longer_slice(cut: Slice, more: int | None, growth: Growth) -> slice:
    """Return a slice of ``more`` more rows; with None, of as many as its own ends give."""
    fitted, moved = cut.fitted, cut.at(lambda axis: growth.rows.get(axis, 0))
    if more and len(moved) != len(fitted) + more:
        return slice(fitted.start, fitted.start + (len(fitted) + more) * fitted.step, fitted.step)
    if not growth.meets(cut.lengths.axes):
        return slice(*cut.ends)
    return slice(moved.start, None if moved.stop < 0 else moved.stop, moved.step)


def overreach(
    node: Apply, inputs: list[Variable], growth: Growth
) -> Mapping[Axis, tuple[Variable, int]]:
    """Find the axes that the longer model's indices run past: by which index, and how many rows."""
    values = growth.ties.values
    reached = {}
    for axis, i in Indexing.of(node, growth.ties).arrays:
        length = growth.ties.length(axis)
        more = int(np.max(values(inputs[i]), initial=0)) + 1 - length
        if more > growth.rows.get(axis, 0):
            # An axis as long as the index is time itself, even if a lag leaves its end unread.
            own = growth.of(node.inputs[i]).items()
            alike = [rows for number, rows in own if values.shape(node.inputs[i])[number] == length]
            reached[axis] = node.inputs[i], max([more, *alike])
    return reached


def wraps_around(node: Apply, inputs: list[Variable], ties: Ties) -> bool:
    """Tell whether indices that were never negative become so in the longer model."""
    lowest = (
        (np.min(ties.values(node.inputs[i]), initial=0), np.min(ties.values(inputs[i]), initial=0))
        for _, i in Indexing.of(node, ties).arrays
    )
    return any(before >= 0 > after for before, after in lowest)
