"""Continuing a lowered graph in time.

``future(value, axis)`` is the next K entries of a value along an axis. The question is passed back
through the graph until it reaches a time series, noise or data. Whatever has no time axis keeps its
fitted value, so a covariate standardised by its own mean goes on using the old mean.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.fallback import LaneByLane
from pymc_confreg.compilation.graph import Value, Varies, ancestors, apply, constant, join
from pymc_confreg.compilation.noise import Draw
from pymc_confreg.compilation.recurrence import Loop
from pymc_confreg.errors import ModelError, listing


class Continuation:
    """Works out futures, each once, so that all users of a series share one continuation of it.

    ``named(value, axis)`` gives the future of a variable of the model, and None for any other
    value.
    """

    def __init__(self, steps: int, named: Callable[[Value, int], Value | None]) -> None:
        self.steps, self.named = steps, named
        self.futures: dict[tuple[Value, int], Value] = {}
        self.past: list[Value] = []
        self.owners: list[str] = []

    def __call__(self, value: Value, axis: int) -> Value:
        """Return the next entries of ``value`` along ``axis``."""
        if (value, axis) not in self.futures:
            future = self.named(value, axis) or future_of(value.operation, self, value, axis)
            self.futures[value, axis] = future
        return self.futures[value, axis]

    def operand(self, value: Value, axis: int) -> Value:
        """Return a future, or the value itself if it is broadcast along the axis."""
        return value if axis < 0 or value.shape[axis] == 1 else self(value, axis)

    def fitted(self, value: Value) -> Value:
        """Mark a value as history, which a scenario's new data does not change."""
        self.past.append(value)
        return value

    def resized(self, shape: Sequence[int], axis: int) -> tuple[int, ...]:
        """Give a shape the length of the future."""
        return (*shape[:axis], self.steps, *shape[axis + 1 :])

    def refuse(self, value: Value, reason: str) -> ModelError:
        """Say why a value has no future."""
        names = {v.name for v in ancestors([value], lambda v: bool(v.name)) if v.name}
        uses = f" (at a term with {listing(sorted(names))})" if names - {self.owners[-1]} else ""
        return ModelError(f"steps= cannot continue {self.owners[-1]!r}{uses}: {reason}")


_TILED = (
    "time is reshaped or tiled. Index with a pm.Data of positions, and pass its future in data=."
)
_BY_HAND = "Write a forecast model that shares names with the trace, or use cr.from_dynamics."


@functools.singledispatch
def future_of(operation: Any, ahead: Continuation, value: Value, axis: int) -> Value:
    """Continue the result of an operation. By default only a constant that does not change in time can be."""
    if value.varies != Varies.NEVER or any(source.name for source in ancestors([value])):
        raise ahead.refuse(
            value, f"it passes through an operation that has no continuation in time. {_BY_HAND}"
        )
    if not (value.data == value.data.take([0], axis)).all():
        raise ahead.refuse(
            value,
            f"it uses a fixed array of {value.shape[axis]} values along time, a covariate with no "
            "future values. Wrap that array in pm.Data(name, ...) and pass data={name: future "
            "values}; the trace stays valid.",
        )
    return value.take(slice(1), axis).broadcast(ahead.resized(value.shape, axis))


def _aligned(ahead: Continuation, value: Value, axis: int, inputs: Sequence[Value]) -> list[Value]:
    """Continue inputs that broadcast against ``value`` from the right."""
    return [ahead.operand(source, axis - len(value.shape) + len(source.shape)) for source in inputs]


@future_of.register
def _(operation: ops.Map, ahead: Continuation, value: Value, axis: int) -> Value:
    return apply(operation, *_aligned(ahead, value, axis, value.inputs))


@future_of.register
def _(operation: ops.Broadcast, ahead: Continuation, value: Value, axis: int) -> Value:
    return _aligned(ahead, value, axis, value.inputs)[0].broadcast(ahead.resized(value.shape, axis))


@future_of.register
def _(operation: ops.Stacked, ahead: Continuation, value: Value, axis: int) -> Value:
    if axis >= len(value.shape) - 2 or value.shape != value.inputs[0].shape:
        raise ahead.refuse(value, f"time is an axis of a matrix function. {_BY_HAND}")
    return apply(operation, ahead(value.inputs[0], axis))


@future_of.register
def _(operation: Draw, ahead: Continuation, value: Value, axis: int) -> Value:
    if axis >= len(operation.size) or operation.one_by_one:
        raise ahead.refuse(
            value, f"its distribution is not known to be independent over time. {_BY_HAND}"
        )
    resized = dataclasses.replace(operation, size=ahead.resized(operation.size, axis))
    return apply(resized, *(ahead.operand(source, axis) for source in value.inputs))


@future_of.register
def _(operation: ops.Range, ahead: Continuation, value: Value, axis: int) -> Value:
    return apply(
        ops.Range(operation.start + operation.count * operation.step, operation.step, ahead.steps)
    )


@future_of.register
def _(operation: ops.Shuffle, ahead: Continuation, value: Value, axis: int) -> Value:
    if operation.order[axis] == "x":
        raise ahead.refuse(
            value, "it has a single value along time, so there is no series to continue."
        )
    return apply(operation, ahead(value.inputs[0], operation.order[axis]))


@future_of.register
def _(operation: ops.Reshape, ahead: Continuation, value: Value, axis: int) -> Value:
    (source,) = value.inputs
    for own, length in enumerate(source.shape):
        if length == value.shape[axis] and np.prod(source.shape[:own]) == np.prod(
            value.shape[:axis]
        ):
            return ahead(source, own).reshape(ahead.resized(value.shape, axis))
    raise ahead.refuse(value, _TILED)


@future_of.register
def _(operation: ops.Reduce, ahead: Continuation, value: Value, axis: int) -> Value:
    (source,) = value.inputs
    own = [a for a in range(len(source.shape)) if a not in operation.axes][axis]
    for summed in operation.axes:
        _refuse_sum_over_time(ahead, source, own, summed)
    return apply(operation, ahead(source, own))


def _refuse_sum_over_time(ahead: Continuation, terms: Value, time: int, summed: int) -> None:
    """Refuse a table of time against time: its future rows would lack the future's own terms."""
    if terms.shape[summed] == terms.shape[time] > 3 and any(
        isinstance(v.operation, ops.Range) for v in ancestors([terms])
    ):
        raise ahead.refuse(terms, "it sums over all of time. Write that with cumsum or scan.")


@future_of.register
def _(operation: ops.Accumulate, ahead: Continuation, value: Value, axis: int) -> Value:
    running = apply(operation, ahead(value.inputs[0], axis))
    if axis != operation.axis:
        return running
    last = ahead.fitted(value.take(slice(-1, None), axis))
    return last + running if operation.ufunc is np.add else last * running


@future_of.register
def _(operation: ops.Join, ahead: Continuation, value: Value, axis: int) -> Value:
    if axis != operation.axis:
        return apply(operation, *(ahead(part, axis) for part in value.inputs))
    if value.inputs[-1].shape[axis] == 1:
        raise ahead.refuse(value, f"it is assembled step by step. {_BY_HAND}")
    *earlier, last = value.inputs
    if any(
        v.name and v.varies != Varies.NEVER and v.shape == last.shape
        for v in {*ancestors(earlier)} & {*ancestors([last])}
    ):
        raise ahead.refuse(value, _TILED)
    return ahead(last, axis)


@future_of.register
def _(operation: ops.MatMul, ahead: Continuation, value: Value, axis: int) -> Value:
    left, right = value.inputs
    from_end = len(value.shape) - axis
    if from_end > 2:
        return apply(operation, *_aligned(ahead, value, axis, value.inputs))
    moving = left if from_end == 2 else right
    if isinstance(moving.operation, ops.Stacked):
        raise ahead.refuse(
            value, f"it is multivariate over time, like a Gaussian process. {_BY_HAND}"
        )
    _refuse_sum_over_time(ahead, moving, -from_end, from_end - 3)
    future = ahead(moving, len(moving.shape) - from_end)
    return apply(operation, *((future, right) if from_end == 2 else (left, future)))


@future_of.register
def _(operation: ops.Index, ahead: Continuation, value: Value, axis: int) -> Value:
    source, *indices = value.inputs
    pattern = [*operation.pattern, *[slice(None)] * (len(source.shape) - len(operation.pattern))]
    sliced = [i for i, entry in enumerate(pattern) if entry is not None]
    depth, first = len(value.shape) - len(sliced), operation.position
    if not first <= axis < first + depth:
        own = sliced[axis if axis < first else axis - depth]
        _, stop, stride = pattern[own].indices(source.shape[own])  # type: ignore[union-attr]
        if stride != 1:
            raise ahead.refuse(value, f"time is reversed or thinned. {_BY_HAND}")
        pattern[own] = slice(None)
        return apply(ops.Index(tuple(pattern)), _from_position(ahead, source, own, stop), *indices)
    futures = []
    for own, index in zip(
        [i for i, entry in enumerate(pattern) if entry is None], indices, strict=True
    ):
        along = axis - first - depth + len(index.shape)
        if along >= 0 and _is_every_step(index, along, source.shape[own]):
            source = ahead(source, own)
            futures.append(
                constant(np.arange(ahead.steps)).reshape(ahead.resized(index.shape, along))
            )
            continue
        futures.append(ahead.operand(index, along))
        if futures[-1].varies == Varies.NEVER and futures[-1].data.max() >= source.shape[own]:
            source = join([ahead.fitted(source), ahead(source, own)], own)
            if futures[-1].data.max() >= source.shape[own]:
                raise ahead.refuse(
                    value,
                    f"an index is past the {source.shape[own]} entries that exist. Raise steps.",
                )
    return apply(operation, source, *futures)


def _is_every_step(index: Value, axis: int, length: int) -> bool:
    is_line = index.varies == Varies.NEVER and index.size == index.shape[axis] > 1
    is_plain = all(
        isinstance(v.operation, ops.Range | ops.Shuffle | ops.Reshape | ops.Broadcast | None)
        and not v.name
        for v in ancestors([index])
    )
    return is_line and is_plain and np.array_equal(index.data.ravel(), np.arange(length))


def _from_position(ahead: Continuation, source: Value, axis: int, start: int) -> Value:
    """Take K entries from ``start`` on: those that exist, as a lagged series has, then new ones."""
    if start == source.shape[axis]:
        return ahead(source, axis)
    if any(
        isinstance(v.operation, LaneByLane) and v.inputs
        for v in ancestors([source], lambda v: bool(v.name))
    ):
        # What lies past the slice may be padding, as after a convolution, rather than history.
        raise ahead.refuse(
            source, f"it passes through an operation that has no continuation in time. {_BY_HAND}"
        )
    known = ahead.fitted(source.take(slice(start, start + ahead.steps), axis))
    lacking = ahead.steps - known.shape[axis]
    return join([known, ahead(source, axis).take(slice(lacking), axis)], axis) if lacking else known


@future_of.register
def _(operation: ops.Pick, ahead: Continuation, value: Value, axis: int) -> Value:
    (loop,) = value.inputs
    if not isinstance(loop.operation, Loop) or axis != 0:
        return future_of(None, ahead, value, axis)
    if (loop, 0) not in ahead.futures:
        ahead.futures[loop, 0] = resume(
            ahead, loop, [apply(ops.Pick(i), loop) for i in range(len(loop.probe))]
        )
    return apply(operation, ahead.futures[loop, 0])


def resume(ahead: Continuation, loop: Value, outputs: Sequence[Value | None]) -> Value:
    """Run a loop on from where it ended, given the past of its outputs where that is known."""
    operation: Any = loop.operation
    n_states, n_fixed, _ = operation.counts
    states = []
    for origin in operation.origins:
        past = origin and outputs[origin[0]]
        if not past or past.varies == Varies.BY_TRAJECTORY or past.shape[0] <= origin[1]:
            raise ahead.refuse(
                loop,
                "its scan has a state whose last value is not in the trace or the data. "
                f"{_BY_HAND}",
            )
        states.append(ahead.fitted(past.take(-1 - origin[1], 0)))
    sequences = [
        _from_position(ahead, s, 0, operation.steps) for s in loop.inputs[n_states + n_fixed :]
    ]
    longer = copy.copy(operation)
    longer.steps = ahead.steps
    return apply(longer, *states, *loop.inputs[n_states : n_states + n_fixed], *sequences)
