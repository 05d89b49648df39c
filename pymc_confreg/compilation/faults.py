"""Keeping a trajectory outside once a draw of it is invalid, whatever follows.

An invalid draw is NaN, and arithmetic passes that on. But a comparison, a switch or an index can
drop it, and not every NaN is a fault: ``switch(x > 0, log(x), 0)`` is sound. So the parameters of
draws are *watched*. Where NaN is not sure to reach an output, the watched value itself is read.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Value, Varies, ancestors, apply, elementwise

_KEEPING_FUNCTIONS = {
    *("required", "as_float", "add", "subtract", "multiply", "divide", "negative", "absolute"),
    *("square", "sqrt", "exp", "log", "log1p", "expm1", "expit", "softplus", "tanh", "sin", "cos"),
    *("maximum", "minimum", "floor", "ceil", "trunc", "rint"),
}
_KEEPING_OPERATIONS = (ops.Shuffle, ops.Reshape, ops.Broadcast, ops.Join, ops.Accumulate)


def watched(
    results: Sequence[Value], stop: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """List the values behind some results in which NaN means an invalid draw."""
    graph = [value for value in ancestors(results, stop) if value.operation and not stop(value)]
    picks = {
        (v.inputs[0], v.operation.which): v for v in graph if isinstance(v.operation, ops.Pick)
    }
    found = []
    for value in graph:
        assert value.operation
        if value.operation.is_watched:
            found.append(value)
        for which in value.operation.watched_results:
            found.append(picks.get((value, which)) or apply(ops.Pick(which), value))
    return found


def shown_by(result: Value) -> set[Value]:
    """Find values of which any NaN is sure to be in ``result`` too."""
    shown: set[Value] = set()
    pending = [result]
    while pending:
        value = pending.pop()
        if value not in shown:
            shown.add(value)
            pending += _kept_inputs(value)
    return shown


def _kept_inputs(value: Value) -> Sequence[Value]:
    operation = value.operation
    if isinstance(operation, ops.Map):
        if operation.name == "clip":
            return value.inputs[:1]
        return value.inputs if operation.name in _KEEPING_FUNCTIONS else ()
    if isinstance(operation, ops.Index) and _drops_first_part(operation, value.inputs[0]):
        return value.inputs[0].inputs[1:]
    return value.inputs if isinstance(operation, _KEEPING_OPERATIONS) else ()


def _drops_first_part(index: ops.Index, source: Value) -> bool:
    """Recognise how a scan's path is cut from its starting values."""
    return source.operation == ops.Join(0) and index.pattern == (
        slice(source.inputs[0].shape[0], None),
    )


class LoopWatch(NamedTuple):
    """How a loop shows the watched values in its step.

    Attributes
    ----------
    showing : list of int
        The outputs that are sure to hold the NaN of some of them.
    hidden : list of Value
        The rest. Each is a further result of one row, NaN if it was so at any step that counts.
    steps : int
        The number of steps that count.
    """

    showing: list[int]
    hidden: list[Value]
    steps: int


def watch_loop(
    inside: Sequence[Value], outputs: Sequence[Value], following: Mapping[Value, Value], steps: int
) -> LoopWatch:
    """Plan for the watched values ``inside`` a step. ``following`` maps each state to the next."""
    # A loop that gives the states from which steps start never uses what its last step draws.
    is_lagging = all(output in following for output in outputs)
    hidden = list(inside)
    showing = []
    for which, output in enumerate(outputs):
        shown = shown_by(following[output] if is_lagging else output)
        if not shown.isdisjoint(hidden):
            showing.append(which)
            hidden = [value for value in hidden if value not in shown]
    return LoopWatch(showing, hidden, steps - 1 if is_lagging else steps)


def with_faults_shown(outputs: Sequence[Value]) -> list[Value]:
    """Make each output not finite in the trajectories in which a draw behind it was invalid."""
    has_nan = functools.cache(lambda value: apply(_HasNaN(), value))
    results = []
    for output in outputs:
        shown = shown_by(output)
        faults = [has_nan(value) for value in watched([output]) if value not in shown]
        faults = [fault for fault in faults if fault.varies != Varies.NEVER or fault.data]
        # Those that depend on the draw alone come first, to be joined once for each draw.
        faults.sort(key=lambda fault: fault.varies)
        if faults:
            any_fault = functools.reduce(functools.partial(elementwise, np.logical_or), faults)
            output = apply(Spoil(), output, any_fault)
        results.append(output)
    return results


class _HasNaN(ops.Operation):
    """Whether any entry of a lane is NaN."""

    def __call__(self, x: Array) -> Array:
        # Most blocks have none, which one pass shows.
        if x.dtype.kind != "f" or not np.isnan(x.max(initial=0.0)):
            return np.zeros(x.shape[-1], dtype=bool)
        return np.isnan(x).any(axis=tuple(range(x.ndim - 1)))


class Spoil(ops.Operation):
    """Fill faulty lanes with NaN. One that has some keeps its values, which say when it broke."""

    def __call__(self, x: Array, is_faulty: Array) -> Array:
        """Apply it."""
        if not is_faulty.any():
            return x
        return np.where(is_faulty & ~_HasNaN()(x), np.nan, x)
