"""Running the scalar code of a step through time, for a tile of lanes at once.

A tile's states and noise never leave the fastest cache. Only the outputs are written to memory,
and not even they if all that is wanted is when they leave some limits.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, kernel, read_only, subroutine
from pymc_confreg.compilation import machine, variates
from pymc_confreg.compilation.operations import Shape
from pymc_confreg.compilation.scalar import compile_step
from pymc_confreg.layout.limits import Limits

WIDTH = variates.ROW
_VALUES_IN_CACHE_LINE = 8
_NO_STREAMS = np.zeros(0, dtype=np.uint64)
# In place of the row of an item that the kernel draws.
_DRAWN = -1


class Undrawn(NamedTuple):
    """Standard normals, (time, ..., lanes), that a loop is to draw from ``streams`` as it goes."""

    streams: Array
    shape: Shape


class Output(NamedTuple):
    """One result of a step.

    Attributes
    ----------
    gathers_nan : bool
        Whether it has one row for all steps, NaN if it was so at any step that is watched.
    is_read : bool
        If not, it is never written.
    is_time_last : bool
        Whether each series is to lie in one piece in memory, as its reader wants it.
    """

    shape: Shape
    gathers_nan: bool = False
    is_read: bool = True
    is_time_last: bool = False


class Judge(NamedTuple):
    """Limits on the outputs with these numbers, shaped (step, entry of each output in turn)."""

    outputs: tuple[int, ...]
    limits: Limits


_NO_CELLS = np.zeros((0, 0), dtype=np.int64)
_NO_JUDGE = Judge((), Limits((), 1.0 * _NO_CELLS, 1.0 * _NO_CELLS, _NO_CELLS, _NO_CELLS, 0, 0))


@dataclass(frozen=True)
class Roller:
    """The compiled form of a loop. Each of its separate ``series``, if any, is more columns."""

    source: str
    series: Shape | None
    steps: int
    watched_steps: int
    outputs: tuple[Output, ...]
    judge: Judge | None = None

    def can_draw(self, shape: Shape) -> bool:
        """Tell whether an item of this shape has values of its own in every column."""
        return self.series is None or math.prod(shape) == math.prod(self.series)

    def __call__(
        self, held: Sequence[Array], sequences: Sequence[Array | Undrawn], lanes: int
    ) -> tuple[Array, ...]:
        """Run all steps, given the first states and then the fixed values.

        With a judge, a last result has the first exits. It is NaN where a value was not finite.
        """
        stored = [one[: self.steps] for one in sequences if not isinstance(one, Undrawn)]
        undrawn = [one for one in sequences if isinstance(one, Undrawn)]
        memory, places, results = self._laid_out(lanes)
        limits = (self.judge or _NO_JUDGE).limits
        exits = np.full((limits.n_rows, lanes), float(limits.n_steps))
        _roll(
            compile_step(self.source).address,
            self._packed([value[None] for value in held], 1, lanes)[0],
            self._packed(stored, self.steps, lanes),
            self._item_rows(sequences),
            undrawn[0].streams if undrawn else _NO_STREAMS,
            memory,
            places,
            self._first_rows[-1],
            self.watched_steps,
            self._judged,
            (limits.lower, limits.upper, limits.step, limits.row),
            exits,
        )
        return (*results, exits) if self.judge else results

    @cached_property
    def _first_rows(self) -> list[int]:
        """For each output its first scalar result, and then the number of those."""
        return [0, *itertools.accumulate(self._n_rows(output.shape) for output in self.outputs)]

    @cached_property
    def _judged(self) -> Array:
        """For each scalar result that is judged, its number and its first entry of the limits."""
        judged = []
        entry = 0
        for which in (self.judge or _NO_JUDGE).outputs:
            shape = self.outputs[which].shape
            judged += [(self._first_rows[which] + i, entry + i) for i in range(self._n_rows(shape))]
            entry += math.prod(shape)
        return np.array(judged, dtype=np.int64).reshape(-1, 2)

    def _n_rows(self, shape: Shape) -> int:
        return math.prod(shape) if self.series is None else 1

    def _packed(self, arrays: Sequence[Array], times: int, lanes: int) -> Array:
        """Join arrays shaped (time, ..., lanes) as (time, rows, columns)."""
        columns = lanes * math.prod(self.series or ())
        counts = [self._n_rows(array.shape[1:-1]) for array in arrays]
        if len(arrays) == 1 and arrays[0].size == times * counts[0] * columns:
            return read_only(arrays[0]).reshape(times, counts[0], columns)
        packed = np.empty((times, sum(counts), columns))
        row = 0
        for array, count in zip(arrays, counts, strict=True):
            shape = array.shape[1:-1] if self.series is None else self.series
            padding = (1,) * (len(shape) + 2 - array.ndim)
            target = packed[:, row : row + count].reshape(times, *shape, lanes, copy=False)
            target[...] = array.reshape(len(array), *padding, *array.shape[1:])
            row += count
        return read_only(packed)

    def _item_rows(self, sequences: Sequence[Array | Undrawn]) -> Array:
        """Say which packed row each scalar item of the step is."""
        rows: list[int] = []
        n_stored = 0
        for sequence in sequences:
            count = self._n_rows(sequence.shape[1:-1])
            if isinstance(sequence, Undrawn):
                rows += [_DRAWN] * count
            else:
                rows += range(n_stored, n_stored + count)
                n_stored += count
        return np.array(rows, dtype=np.int64)

    def _laid_out(self, lanes: int) -> tuple[Array, Array, tuple[Array, ...]]:
        """Make room for the outputs. Return it, the places of :func:`_roll`, and views of it."""
        columns = lanes * math.prod(self.series or ())
        lengths = [1 if one.gathers_nan else self.steps * one.is_read for one in self.outputs]
        counts = [self._n_rows(one.shape) for one in self.outputs]
        memory = machine.aligned(math.sumprod(lengths, counts) * columns)
        places = []
        views = []
        start = row = 0
        for output, length, count in zip(self.outputs, lengths, counts, strict=True):
            part = memory[start : start + length * count * columns]
            if output.is_time_last:
                views.append(np.moveaxis(part.reshape(*output.shape, length, lanes), -2, 0))
                spacing, stride, run = length * lanes, lanes, lanes
            else:
                views.append(part.reshape(length, *output.shape, lanes))
                spacing, stride, run = columns, count * columns, columns
            if output.gathers_nan:
                part[:] = 0.0
                stride = 0
            if length:
                places += [(row + i, start + i * spacing, stride, run) for i in range(count)]
            start += part.size
            row += count
        table = np.array(places, dtype=np.int64).reshape(-1, 4)
        return memory, table, tuple(views)


@kernel
def _roll(
    step: int,
    held: Array,
    items: Array,
    item_rows: Array,
    streams: Array,
    memory: Array,
    places: Array,
    n_results: int,
    watched_steps: int,
    judged: Array,
    limits: tuple[Array, Array, Array, Array],
    exits: Array,
) -> None:
    """Take one tile of columns at a time through all steps.

    Each of ``places`` is (result, start, stride, run). That result lies in ``memory`` from
    ``start``, in runs of so many columns, each with all its steps, ``stride`` apart. With a stride
    of 0 it only gathers NaN, in the first ``watched_steps``.
    """
    n_held, columns = held.shape
    steps, n_stored, _ = items.shape
    results = n_held + len(item_rows)
    work = machine.aligned((results + n_results) * WIDTH)
    for i in range(len(work)):
        work[i] = 1.0
    words = np.empty(WIDTH, np.uint64)
    for first in range(0, columns, WIDTH):
        count = min(WIDTH, columns - first)
        for i in range(n_held):
            machine.copy(held, i * columns + first, work, i * WIDTH, count)
        for t in range(steps):
            for i in range(len(item_rows)):
                item = (n_held + i) * WIDTH
                if item_rows[i] == _DRAWN:
                    variates.fill_normal_row(streams, words, work[item:])
                else:
                    stored = (t * n_stored + item_rows[i]) * columns + first
                    machine.copy(items, stored, work, item, count)
            machine.call_step(step, work)
            for i in range(len(judged)):
                result = (results + judged[i, 0]) * WIDTH
                _judge(work[result:], limits, t, judged[i, 1], exits, first, count)
            for i in range(len(places)):
                result = (results + places[i, 0]) * WIDTH
                start, stride, run = places[i, 1], places[i, 2], places[i, 3]
                if stride:
                    _write(
                        work, result, memory, start + t * stride, stride, run, steps, first, count
                    )
                elif t < watched_steps:
                    _gather_nan(work[result:], memory[start + first :], count)


@subroutine(inline=True)
def _write(
    work: Array,
    result: int,
    memory: Array,
    start: int,
    stride: int,
    run: int,
    steps: int,
    first: int,
    count: int,
) -> None:
    """Write a step of the columns from ``first`` on, a run at a time."""
    n_runs, offset = divmod(first, run)
    start += n_runs * steps * run
    while count:
        length = min(count, run - offset)
        machine.copy(work, result, memory, start + offset, length)
        # The next step lies too far off for the processor to foresee.
        for ahead in range(0, length, _VALUES_IN_CACHE_LINE):
            machine.prefetch(memory, start + offset + stride + ahead)
        start += steps * run
        result += length
        count -= length
        offset = 0


@subroutine(inline=True)
def _judge(
    values: Array,
    limits: tuple[Array, Array, Array, Array],
    t: int,
    entry: int,
    exits: Array,
    first: int,
    count: int,
) -> None:
    """Lower the first exits by a step of the columns from ``first`` on, a series at a time."""
    lower, upper, steps, rows = limits
    lanes = exits.shape[1]
    series, lane = divmod(first, lanes)
    entry += series
    while count:
        length = min(count, lanes - lane)
        low, high, step = lower[t, entry], upper[t, entry], float(steps[t, entry])
        earliest = exits[rows[t, entry], lane:]
        for i in range(length):
            value, before = values[i], earliest[i]
            now = math.inf if (value >= low) & (value <= high) else step
            # The product is NaN unless the value is finite, and no comparison then replaces it.
            earliest[i] = (now if now < before else before) + 0.0 * value
        values = values[length:]
        count -= length
        entry += 1
        lane = 0


@subroutine(inline=True)
def _gather_nan(source: Array, target: Array, count: int) -> None:
    for i in range(count):
        target[i] += np.nan if np.isnan(source[i]) else 0.0
