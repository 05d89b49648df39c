"""Any other PyTensor operation, run by PyTensor itself, one lane at a time."""

import importlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.basic import Apply
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import widen
from pymc_confreg.errors import ModelError

# PyTensor 3.3 and 3.4 keep this class in different modules, each time beside the function.
IfElse = importlib.import_module(pytensor.ifelse.__module__).IfElse
# Neither PyTensor's compiled functions nor users' operations are safe to share between threads.
_LOCK = threading.RLock()


class LaneByLane(ops.Operation):
    """Runs one node. Outputs marked ``ragged`` may differ in shape by lane, and are held as objects."""

    def __init__(self, node: Apply, ragged: list[bool]) -> None:
        inputs = [source.type() for source in node.inputs]
        is_plain = isinstance(node.op, Blockwise) and not node.op.batch_ndim(node)
        outputs = [output.type() for output in node.outputs]
        self.node = (
            node.op.core_op.make_node(*inputs) if is_plain else Apply(node.op, inputs, outputs)
        )
        self.ragged = ragged
        self.random = any(isinstance(source.type, RandomType) for source in node.inputs)
        self.function: Any = None

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        """Run it."""
        rng, lanes, inputs = self.split(inputs)
        types = [source.type for source in self.node.inputs]
        with _LOCK:
            results = [
                self._run(
                    [
                        _argument(array, lane, kind, rng)
                        for array, kind in zip(inputs, types, strict=True)
                    ]
                )
                for lane in range(lanes)
            ]
        return tuple(
            _collect([r[i] for r in results], ragged) for i, ragged in enumerate(self.ragged)
        )

    def along(self, axis: int, shape: ops.Shape, inputs: Sequence[ops.Shape]) -> ops.Axes | None:
        """Follow the axes over which PyTensor broadcasts the operation."""
        op = self.node.op
        is_batch = isinstance(op, Blockwise) and axis < op.batch_ndim(self.node)
        if any(self.ragged) or not (is_batch or isinstance(op, Elemwise)):
            return None
        return [axis if own[axis] == shape[axis] else None for own in inputs]

    def _run(self, arguments: list[Any]) -> list[Any]:
        if isinstance(self.node.op, HasInnerGraph | IfElse):
            self.function = self.function or pytensor.function(
                self.node.inputs, self.node.outputs, on_unused_input="ignore"
            )
            return self.function(*arguments)
        storage: list[list[Any]] = [[None] for _ in self.node.outputs]
        self.node.op.perform(self.node, arguments, storage)
        return [cell[0] for cell in storage]


def _argument(array: Array, lane: int, kind: Any, rng: Any) -> Any:
    if isinstance(kind, RandomType):
        return np.random.default_rng(rng.integers(1 << 63))
    lane %= array.shape[-1]
    item = array[lane] if array.dtype == object else array[..., lane]
    if not isinstance(item, np.ndarray | np.generic):
        return item
    typed = np.array(item, dtype=kind.dtype)
    return typed if hasattr(kind, "broadcastable") else typed[()]


def boxed(items: list[Any]) -> Array:
    """Hold one object per lane."""
    return np.fromiter(items, dtype=object, count=len(items))


def stack(items: Any) -> Array:
    """Join one array per lane."""
    if len({np.shape(item) for item in items}) > 1:
        raise ModelError(
            "The shape of a variable differs between trajectories, so it has no band. "
            "Use pt.where in place of a mask or a loop that stops at a random step."
        )
    return widen(np.moveaxis(np.array(list(items)), 0, -1))


class Unbox(ops.Operation):
    """Turns lanes held as objects, which must agree in shape, into an array."""

    def __call__(self, lanes: Array) -> Array:
        """Apply it."""
        return stack(lanes)


def _collect(items: list[Any], ragged: bool) -> Array:
    return (
        boxed(items)
        if ragged or not isinstance(items[0], np.ndarray | np.number | np.bool_)
        else stack(items)
    )
