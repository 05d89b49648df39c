"""The state in which a ``scan`` or a running sum of noise ended, given the values that it gave."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Value, ancestors, apply, placeholder
from pymc_confreg.compilation.recurrence import Loop
from pymc_confreg.forecasting.longer import Rows


class Resumption(NamedTuple):
    """A recurrence has reached ``states`` after ``start`` steps."""

    recurrence: Value
    start: int
    states: Sequence[Value]


def resumption(longer: Value, fitted: Value, past: Value, rows: Rows) -> Resumption | None:
    """Find the recurrence that a definition is, and its last states. None if they are unknown."""
    inner, known, axis = _unwrapped(longer, past, rows.axis)
    operation = inner.operation
    start = inner.shape[axis] - len(rows.new)
    if start < 1:
        return None
    if isinstance(operation, ops.Accumulate) and operation.axis == axis:
        return Resumption(inner, start, [known.take(slice(-1, None), axis)])
    before = _unwrapped(fitted, past, rows.axis)[0]
    if not (axis == 0 and _is_of_a_loop(inner) and _is_of_a_loop(before)):
        return None
    states = _last_states(before, known, start)
    return None if states is None else Resumption(inner.inputs[0], start, states)


def _is_of_a_loop(value: Value) -> bool:
    return isinstance(value.operation, ops.Pick) and isinstance(value.inputs[0].operation, Loop)


def _unwrapped(value: Value, past: Value, axis: int) -> tuple[Value, Value, int]:
    """Undo transposing, and the adding or dropping of first rows, which keep the end in place."""
    while not value.name:
        step = value.operation
        if isinstance(step, ops.Shuffle) and _is_transposition(step, value):
            past = apply(ops.Shuffle(tuple(np.argsort(step.order).tolist())), past)
            value, axis = value.inputs[0], step.order[axis]
        elif isinstance(step, ops.Join) and step.axis == axis:
            value = value.inputs[-1]
        elif _keeps_the_end(value, axis):
            value = value.inputs[0]
        else:
            break
    return value, past, axis


def _is_transposition(shuffle: ops.Shuffle, value: Value) -> bool:
    return len(shuffle.order) == len(value.inputs[0].shape) and "x" not in shuffle.order


def _keeps_the_end(value: Value, axis: int) -> bool:
    index = value.operation
    if isinstance(index, ops.Broadcast | ops.Reshape):
        return value.shape == value.inputs[0].shape
    if not isinstance(index, ops.Index):
        return False
    for number, (entry, length) in enumerate(
        zip(index.pattern, value.inputs[0].shape, strict=False)
    ):
        if entry is None:
            return False
        first, stop, stride = entry.indices(length)
        if (stop, stride) != (length, 1) or (first and number != axis):
            return False
    return True


def _last_states(output: Value, past: Value, steps: int) -> Sequence[Value] | None:
    """Run a loop with one output held at its known values, as its likelihood does."""
    (node,) = output.inputs
    loop, pick = node.operation, output.operation
    assert isinstance(loop, Loop) and isinstance(pick, ops.Pick)
    first, fixed, sequences = loop.sort(node.inputs)
    n_known = min(past.shape[0], steps)

    def through_the_last(count: int, states: Sequence[Value]) -> Sequence[Value]:
        items = [sequence.take(slice(steps - count, steps), 0) for sequence in sequences]
        known = {pick.which: past.take(slice(-count, None), 0)}
        return loop.resume(states, fixed, items, count, known)[1]

    # Where the states are just the last few values, the earlier steps need not be run.
    unknown = [placeholder(state.probe) for state in first]
    states: Sequence[Value] = unknown
    for t in range(-min(len(first), n_known), 0):
        items = [sequence.take(steps + t, 0) for sequence in sequences]
        states, _ = loop.step([*states, *fixed, *items], {pick.which: past.take(t, 0)})
    if not set(unknown).isdisjoint(ancestors(states)):
        if n_known < steps:
            return None
        states = through_the_last(steps, first)
    unnamed = ancestors(states, lambda value: bool(value.name))
    has_noise = any(value.operation and value.operation.random for value in unnamed)
    return None if has_noise else states
