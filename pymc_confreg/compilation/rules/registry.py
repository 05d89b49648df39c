"""The table from PyTensor's operations to their rules, and what all rules use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.graph import Value, Varies


class NotFixedError(Exception):
    """A shape or slice differs between trajectories."""


def fixed(value: Value) -> Array:
    """Return a value that has to be the same for all trajectories."""
    if value.varies != Varies.NEVER:
        raise NotFixedError
    return value.data


def whole(values: Sequence[Value]) -> tuple[int, ...]:
    """Read fixed values as whole numbers, such as a shape."""
    return tuple(int(number) for value in values for number in fixed(value).ravel())


def is_boxed(value: Value) -> bool:
    """Tell whether a value holds objects: a generator, None, or arrays whose shapes differ by lane."""
    return value.probe.dtype == object


@functools.singledispatch
def lower_operation(op: Op, node: Apply, *inputs: Value) -> Any:
    """Return the lowered outputs of a node, or None to have PyTensor run it lane by lane."""
    return None


def rule(*kinds: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as the rule for some kinds of operation."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for kind in kinds:
            lower_operation.register(kind, function)
        return function

    return register
