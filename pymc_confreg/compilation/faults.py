"""Keeping a trajectory outside once a draw of it is invalid, whatever follows.

An invalid draw is NaN, and arithmetic passes that on. But a comparison, a switch or an index can
drop it, and not every NaN is a fault: ``switch(x > 0, log(x), 0)`` is sound. So the parameters of
draws are *watched*. Where NaN is not sure to reach an output, the watched value itself is read.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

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
        for which, rows in value.operation.watched_results:
            result = picks.get((value, which)) or apply(ops.Pick(which), value)
            found.append(result if rows is None else result.take(rows, 0))
    return found


def shown_by(result: Value) -> set[Value]:
    """Find values of which any NaN is sure to be in ``result`` too."""
    return set(ancestors([result], lambda value: not _keeps_nan(value)))


def _keeps_nan(value: Value) -> bool:
    if isinstance(value.operation, ops.Map):
        return value.operation.name in _KEEPING_FUNCTIONS
    return isinstance(value.operation, _KEEPING_OPERATIONS)


def outputs_to_watch(
    inside: Collection[Value], outputs: Sequence[Value], following: Mapping[Value, Value]
) -> tuple[list[Value], list[tuple[int, slice | None]]]:
    """Make a loop show the watched values ``inside`` its step. ``following`` maps each state on.

    Return the outputs that it needs beside its own, and its ``watched_results``.
    """
    # A loop that gives the states from which steps start never uses what its last step draws.
    is_lagging = all(output in following for output in outputs)
    hidden = dict.fromkeys(inside)
    results: list[tuple[int, slice | None]] = []
    for which, output in enumerate(outputs if inside else ()):
        shown = shown_by(following[output] if is_lagging else output)
        if not shown.isdisjoint(hidden):
            results.append((which, None))
            hidden = {value: None for value in hidden if value not in shown}
    rows = slice(-1) if is_lagging else None
    results += [(len(outputs) + i, rows) for i in range(len(hidden))]
    return list(hidden), results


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
            output = apply(_Spoil(), output, any_fault)
        results.append(output)
    return results


class _HasNaN(ops.Operation):
    """Whether any entry of a lane is NaN."""

    def __call__(self, x: Array) -> Array:
        if x.dtype.kind != "f":
            return np.zeros(x.shape[-1], dtype=bool)
        return np.isnan(x).any(axis=tuple(range(x.ndim - 1)))


class _Spoil(ops.Operation):
    """Fill faulty lanes with NaN. One that has some keeps its values, which say when it broke."""

    def __call__(self, x: Array, is_faulty: Array) -> Array:
        if not is_faulty.any():
            return x
        return np.where(is_faulty & ~_HasNaN()(x), np.nan, x)
