"""Rules for operations that make arrays or move their entries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pymc.data import MinibatchOp
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor import basic, elemwise, extra_ops, subtensor
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import (
    Value,
    Varies,
    apply,
    check_size,
    constant,
    elementwise,
    join,
)
from pymc_confreg.compilation.rules.integers import in_type
from pymc_confreg.compilation.rules.registry import fixed, rule, whole


@rule(
    TypeCastingOp,
    basic.TensorFromScalar,
    basic.ScalarFromTensor,
    SpecifyShape,
    MinibatchRandomVariable,
)
def _same(op: Op, node: Apply, x: Value, *_: Value) -> Value:
    return x


@rule(MinibatchOp)
def _all_of_the_data(op: Op, node: Apply, *inputs: Value) -> Sequence[Value]:
    return inputs[: len(node.outputs)]


@rule(elemwise.DimShuffle)
def _shuffle(op: Op, node: Apply, x: Value) -> Value:
    return apply(ops.Shuffle(tuple(op.new_order)), x)


@rule(Shape, Shape_i)
def _shape(op: Op, node: Apply, x: Value) -> Value:
    return constant(np.array(x.shape, dtype=int)[getattr(op, "i", ...)])


@rule(Reshape)
def _reshape(op: Op, node: Apply, x: Value, new: Value) -> Value:
    return x.reshape(x.probe[..., 0].reshape(whole([new])).shape)


@rule(JoinDims, SplitDims)
def _regroup(op: Op, node: Apply, x: Value, *settings: Value) -> Value:
    result: list[list[Any]] = [[None]]
    op.perform(node, [x.data, *(fixed(s).astype(int) for s in settings)], result)
    return x.reshape(result[0][0].shape)


@rule(extra_ops.Repeat, basic.ExtractDiag, basic.Split)
def _rearrange(op: Op, node: Apply, x: Value, *settings: Value) -> list[Value]:
    """Run an operation that only moves entries on their positions, then gather."""
    moved: list[list[Any]] = [[None] for _ in node.outputs]
    op.perform(
        node, [np.arange(x.size).reshape(x.shape), *(fixed(s).astype(int) for s in settings)], moved
    )
    return [x.reshape([x.size]).take(cell[0]) for cell in moved]


@rule(basic.Alloc)
def _alloc(op: Op, node: Apply, x: Value, *sizes: Value) -> Value:
    check_size(whole(sizes))
    return x.broadcast(whole(sizes))


@rule(basic.AllocEmpty)
def _empty(op: Op, node: Apply, *sizes: Value) -> Value:
    return constant(np.nan).broadcast(whole(sizes))


@rule(basic.ARange)
def _range(op: Op, node: Apply, *limits: Value) -> Value:
    start, stop, step = (fixed(limit).item() for limit in limits)
    count = max(0, math.ceil((stop - start) / step))
    check_size([count])
    return constant(start + step * np.arange(count))


@rule(basic.MakeVector)
def _vector(op: Op, node: Apply, *items: Value) -> Value:
    return (
        join([item.expand(0) for item in items], 0) if items else constant(np.zeros(0, dtype=int))
    )


@rule(basic.Join)
def _join(op: Op, node: Apply, *parts: Value) -> Value:
    return join(parts, op.axis)


def _index_parts(
    op: Op, variables: Sequence[Variable], values: Sequence[Value]
) -> tuple[ops.Index, list[Value]]:
    pattern: list[slice | None] = []
    indices = []
    for entry in op.idx_list:
        if isinstance(entry, slice):
            ends = (entry.start, entry.stop, entry.step)
            pattern.append(
                slice(*(None if end is None else whole([values[end]])[0] for end in ends))
            )
            continue
        is_mask = variables[entry].dtype == "bool"
        found = (
            [constant(axis) for axis in fixed(values[entry]).nonzero()]
            if is_mask
            else [values[entry]]
        )
        pattern += [None] * len(found)
        indices += found
    return ops.Index(tuple(pattern)), indices


@rule(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _index(op: Op, node: Apply, x: Value, *indices: Value) -> Value:
    index, used = _index_parts(op, node.inputs[1:], indices)
    return apply(index, x, *used)


@rule(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _update(op: Op, node: Apply, x: Value, new: Value, *indices: Value) -> Value | None:
    if any(index.varies != Varies.NEVER for index in indices) or getattr(
        op, "ignore_duplicates", False
    ):
        return None
    index, used = _index_parts(op, node.inputs[2:], indices)
    key = index.key([value.data.astype(int)[()] for value in used])
    updated = apply(ops.Update(key, not op.set_instead_of_inc), x, new)
    is_copy = op.set_instead_of_inc and np.can_cast(node.inputs[1].dtype, node.inputs[0].dtype)
    if is_copy:
        return updated
    if node.inputs[1].dtype.startswith("float") and node.inputs[0].dtype.startswith(
        ("int", "uint")
    ):
        updated = elementwise(np.trunc, updated)
    return in_type(updated, node)
