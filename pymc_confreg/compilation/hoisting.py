"""Work inside a step of a loop that can be done for all steps at once, beforehand."""

import dataclasses
from collections.abc import Collection, Mapping

from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Value, apply
from pymc_confreg.compilation.noise import Draw


def hoisted(
    value: Value, moving: Collection[Value], sequences: Mapping[Value, Value], steps: int
) -> Value | None:
    """Return a value of the step for all steps, if it is plain noise or a look-up by position.

    ``moving`` has what differs between steps, and ``sequences`` all steps of each item.
    """
    operation = value.operation
    moves = [source in moving for source in value.inputs]
    if isinstance(operation, Draw) and not (any(moves) or operation.one_by_one):
        for_all_steps = dataclasses.replace(operation, size=(steps, *operation.size))
        return apply(for_all_steps, *(source.expand(0) for source in value.inputs))
    if isinstance(operation, ops.Index) and any(moves) and not moves[0]:
        source, *indices = value.inputs
        if all_steps := _broadcasting(indices, moving, sequences):
            return apply(operation, source, *all_steps).move(operation.position, 0)
    return None


def _broadcasting(
    values: Collection[Value], moving: Collection[Value], sequences: Mapping[Value, Value]
) -> list[Value] | None:
    """Give the moving ones among some values a first axis of steps; None if one has a state."""
    depth = max(len(value.shape) for value in values)
    results = []
    for value in values:
        if value not in moving:
            results.append(value)
            continue
        all_steps = _all_steps(value, moving, sequences)
        if all_steps is None:
            return None
        padding = (1,) * (depth - len(value.shape))
        results.append(all_steps.reshape((all_steps.shape[0], *padding, *value.shape)))
    return results


def _all_steps(
    value: Value, moving: Collection[Value], sequences: Mapping[Value, Value]
) -> Value | None:
    if value in sequences:
        return sequences[value]
    if not isinstance(value.operation, ops.Map | ops.Shuffle):
        return None
    inputs = _broadcasting(value.inputs, moving, sequences)
    if inputs is None:
        return None
    if isinstance(value.operation, ops.Map):
        return apply(value.operation, *inputs)
    order = (axis if axis == "x" else axis + 1 for axis in value.operation.order)
    return apply(ops.Shuffle((0, *order)), *inputs)
