"""Lowered graphs: values of known shape, and the program that computes them for a block of lanes."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.coupling import stream_of
from pymc_confreg.errors import LimitError

MAX_VALUES = 50_000_000
_serials = itertools.count()


class Varies(IntEnum):
    """How often a value changes."""

    NEVER = 0
    BY_DRAW = 1
    BY_TRAJECTORY = 2


class Value:
    """A node of a lowered graph.

    It is computed once, for one lane, when it is made. That ``probe`` gives its shape, is the value
    of a constant, and makes a wrong model fail before any simulation.
    """

    __array_priority__ = 100

    def __init__(
        self,
        probe: Any,
        varies: Varies,
        operation: ops.Operation | None = None,
        inputs: Sequence[Value] = (),
    ) -> None:
        self.probe = probe
        self.varies = varies
        self.operation = operation
        self.inputs = tuple(inputs)
        self.serial = next(_serials)
        self.name: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape for one lane."""
        return self.probe.shape[:-1]

    @property
    def size(self) -> int:
        """The number of values for one lane."""
        return (
            sum(np.size(part) for part in self.probe)
            if isinstance(self.probe, tuple)
            else self.probe.size
        )

    @property
    def data(self) -> Array:
        """The value of a constant."""
        return self.probe[..., 0]

    @property
    def is_literal(self) -> bool:
        """Whether this is one number that no new data can change, so that code may be specialised to it."""
        return (
            self.varies == Varies.NEVER
            and self.size == 1
            and not any(v.name for v in ancestors([self]))
        )

    def __add__(self, other: Any) -> Value:
        return elementwise(np.add, self, other)

    def __sub__(self, other: Any) -> Value:
        return elementwise(np.subtract, self, other)

    def __mul__(self, other: Any) -> Value:
        return elementwise(np.multiply, self, other)

    def __truediv__(self, other: Any) -> Value:
        return elementwise(np.divide, self, other)

    def take(self, where: Any, axis: int = -1) -> Value:
        """Index one axis by a slice, a number or a value."""
        leading = (slice(None),) * (axis % len(self.shape))
        if isinstance(where, slice):
            return apply(ops.Index((*leading, where)), self)
        return apply(ops.Index((*leading, None)), self, as_value(where))

    def move(self, source: int, destination: int) -> Value:
        """Move an axis."""
        order = list(range(len(self.shape)))
        order.insert(destination % len(order), order.pop(source))
        return apply(ops.Shuffle(tuple(order)), self)

    def expand(self, axis: int) -> Value:
        """Add an axis of length 1."""
        order: list[Any] = list(range(len(self.shape)))
        order.insert(axis % (len(order) + 1), "x")
        return apply(ops.Shuffle(tuple(order)), self)

    def broadcast(self, shape: Sequence[int]) -> Value:
        """Repeat up to a shape."""
        return self if self.shape == tuple(shape) else apply(ops.Broadcast(tuple(shape)), self)

    def reshape(self, shape: Sequence[int]) -> Value:
        """Give another shape."""
        return apply(ops.Reshape(tuple(shape)), self)


def widen(array: Any) -> Array:
    """Return numbers as float64, int64 or bool."""
    array = np.asarray(array)
    return array.astype(
        {"f": float, "i": int, "u": int}.get(array.dtype.kind, array.dtype), copy=False
    )


def constant(data: Any) -> Value:
    """Make a value that all lanes share."""
    return Value(widen(data)[..., None], Varies.NEVER)


def as_value(item: Any) -> Value:
    """Read numbers as a constant."""
    return item if isinstance(item, Value) else constant(item)


def placeholder(like: Array) -> Value:
    """Make an input that differs by trajectory, from an example with one lane."""
    return Value(like, Varies.BY_TRAJECTORY)


def check_size(shape: Sequence[int]) -> None:
    """Refuse a value past the stated limit, before it is made."""
    if math.prod(shape) > MAX_VALUES:
        raise LimitError(
            f"One trajectory needs an array of shape {tuple(shape)}; the limit is {MAX_VALUES:,} "
            "values. Ask for fewer steps or series."
        )


def apply(operation: ops.Operation, *inputs: Value) -> Value:
    """Add a node to the graph."""
    probes = [value.probe for value in inputs]
    with np.errstate(all="ignore"):
        probe = (
            operation(np.random.default_rng(0), 1, *probes)
            if operation.random
            else operation(*probes)
        )
    varies = (
        Varies.BY_TRAJECTORY
        if operation.random
        else max((v.varies for v in inputs), default=Varies.NEVER)
    )
    return Value(probe, varies, operation, inputs)


def elementwise(function: Callable[..., Array], *inputs: Any) -> Value:
    """Apply a NumPy function elementwise."""
    return apply(ops.Map(function.__name__, function), *map(as_value, inputs))


def guard(value: Value, holds: Value) -> Value:
    """Make a value NaN where a condition fails, so that its trajectory counts as outside."""
    return elementwise(np.where, holds, value, np.nan)


def required(value: Value) -> Value:
    """Mark a value whose NaN puts its trajectory outside, even if a later operation drops it."""
    if value.is_literal and not np.isnan(value.data).any():
        return value
    if isinstance(value.operation, ops.Broadcast) and not value.name:
        # Still a view of the smaller value, which is what gets tabled.
        return required(value.inputs[0]).broadcast(value.shape)
    return apply(ops.Required(), value)


def join(parts: Sequence[Value], axis: int) -> Value:
    """Concatenate."""
    return apply(ops.Join(axis % len(parts[0].shape)), *parts)


def ancestors(
    outputs: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """List values and all that they come from, inputs first. Where ``stop`` holds, go no further back."""
    found, pending = set(), list(outputs)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending.extend(() if stop(value) else value.inputs)
    return sorted(found, key=lambda value: value.serial)


def noise_named(name: str, make: Callable[[], Value]) -> Value:
    """Make a value, and give its noise a name by which another scenario can share it."""
    first = next(_serials)
    made = make()
    for value in ancestors([made], lambda earlier: earlier.serial < first):
        operation = value.operation
        if value.serial > first and operation and operation.random and not operation.noise_of:
            operation.noise_of = name
    return made


def substitute(
    outputs: Sequence[Value], new: Mapping[Value, Value], keep: Collection[Value] = ()
) -> list[Value]:
    """Rebuild a graph with some values replaced, except behind those in ``keep``."""
    rebuilt = dict(new)
    for value in ancestors(outputs, lambda value: value in new or value in keep):
        if (
            value.operation
            and value not in new
            and value not in keep
            and rebuilt.keys() & set(value.inputs)
        ):
            rebuilt[value] = apply(value.operation, *(rebuilt.get(v, v) for v in value.inputs))
            rebuilt[value].name = value.name
    return [rebuilt.get(value, value) for value in outputs]


class Program:
    """The steps that lead from ``inputs`` to ``outputs``. It holds no graph, and pickles."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        given = set(inputs)
        self.n_inputs = len(inputs)
        needed = ancestors(outputs, lambda value: value in given or value.varies == Varies.NEVER)
        order = [*inputs, *(value for value in needed if value not in given)]
        slot = {value: i for i, value in enumerate(order)}
        self.constants = [
            v.probe if v.varies == Varies.NEVER else None for v in order[len(inputs) :]
        ]
        self.outputs = [slot[value] for value in outputs]
        computed = [value for value in order[len(inputs) :] if value.varies != Varies.NEVER]
        last_use = {slot[source]: value for value in computed for source in value.inputs}
        self.steps: list[tuple[Any, list[int], int, list[int]]] = []
        for value in computed:
            sources = [slot[source] for source in value.inputs]
            spent = [i for i in sources if last_use[i] is value and i not in self.outputs]
            self.steps.append((value.operation, sources, slot[value], spent))
        self.largest = max([1, *(value.size for value in [*inputs, *computed])])

    def constant(self, slot: int) -> Array | None:
        """Return the value in a slot, if it never varies."""
        return self.constants[slot - self.n_inputs] if slot >= self.n_inputs else None

    def add(self, operation: ops.Operation, *sources: int) -> int:
        """Add a last step, and return its slot. Follow it with :meth:`giving`."""
        slot = self.n_inputs + len(self.constants)
        self.constants = [*self.constants, None]
        self.steps = [*self.steps, (operation, list(sources), slot, [])]
        return slot

    def giving(self, slots: Sequence[int]) -> Program:
        """Make a program of other outputs. All noise is still drawn, so that theirs is the same."""
        part = copy.copy(self)
        part.outputs = list(slots)
        part.steps = []
        needed = set(part.outputs)
        for operation, sources, target, _ in reversed(self.steps):
            if target in needed or operation.random:
                spent = [source for source in sources if source not in needed]
                part.steps.insert(0, (operation, sources, target, spent))
                needed.update(sources)
        return part

    def __call__(
        self,
        inputs: Sequence[Array],
        rng: Any = None,
        lanes: int = 1,
        run: Callable[..., Any] | None = None,
    ) -> list[Array]:
        """Compute the outputs. ``run(operation, *arrays)`` may stand in for the operations."""
        slots = [*inputs, *self.constants]
        with np.errstate(all="ignore"):
            for operation, sources, target, spent in self.steps:
                arrays = [slots[i] for i in sources]
                if run:
                    slots[target] = run(operation, *arrays)
                elif operation.random:
                    slots[target] = operation(stream_of(rng, operation.noise_of), lanes, *arrays)
                else:
                    slots[target] = operation(*arrays)
                for i in spent:
                    slots[i] = None
        return [slots[i] for i in self.outputs]  # type: ignore[misc]
