"""Arrays that are put together along time: which part grows, or whether the parts repeat."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.op import Op
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.subtensor import Subtensor

from pymc_confreg.forecasting.growth import Axis, Growth, Ties, connect
from pymc_confreg.forecasting.ties import axes_of

JOINS = (Join, MakeVector)


def _along(node: Apply) -> int:
    return node.op.axis if isinstance(node.op, Join) else 0


@connect.register(MakeVector)
def _vector(op: Op, node: Apply, ties: Ties) -> None:
    ties.shifted.add(Axis(node.outputs[0]))


@connect.register(Join)
def _join(op: Op, node: Apply, ties: Ties) -> None:
    joined = Axis(node.outputs[0], op.axis)
    parts = [Axis(part, op.axis) for part in node.inputs]
    ties.shifted.add(joined)
    for axis in set(axes_of(node.outputs[0])) - {joined}:
        for part in node.inputs:
            ties.tie(axis, Axis(part, axis.number))

    def choose(growth: Growth) -> Mapping[Axis, int]:
        if rows := sum(growth.rows.get(part, 0) for part in parts):
            return {} if joined in growth else {joined: rows}
        if joined not in growth:
            return {}
        # Any part but the last moves what follows it. The check refuses that, unless it is padding.
        timely = [part for part in parts if _holds_a_series(part, growth)]
        if cycle(node) or (not timely and ties.length(parts[-1]) == 1):
            return {}
        return {(timely or parts)[-1]: growth.rows[joined]}

    ties.choices.append(choose)


def _holds_a_series(part: Axis, growth: Growth) -> bool:
    """Tell whether a part is made from an input of the model that is as long as time."""
    ties = growth.ties
    inputs = [
        axis
        for axis in ties.tied(part)
        if not isinstance(axis.of, str) and (axis.of in ties.graph.leaves or not axis.of.owner)
    ]
    return any(ties.length(axis) in growth.time_lengths for axis in inputs)


def cycle(node: Apply) -> Sequence[Variable]:
    """Return the parts that a join repeats, from the one that its last part begins again.

    The first part may be any, and the last may be cut short. There are none if nothing repeats.
    """
    *parts, last = node.inputs
    for period in range(1, len(node.inputs) // 2 + 1):
        pairs = zip(parts[1:], parts[1 + period :], strict=False)
        if _begins(last, parts[-period], _along(node)) and all(_equal(*pair) for pair in pairs):
            return parts[-period:]
    return []


def _equal(first: Variable, second: Variable) -> bool:
    return first is second or equal_computations([first], [second])


def _begins(part: Variable, whole: Variable, along: int) -> bool:
    node = part.owner
    if _equal(part, whole):
        return True
    if not (node and isinstance(node.op, Subtensor) and _equal(node.inputs[0], whole)):
        return False
    return node.op.idx_list == (*[slice(None)] * along, slice(None, 0))


def longer_cycle(node: Apply, growth: Growth) -> Variable:
    """Go on with a join's cycle from where it ends."""
    (joined,), along = node.outputs, _along(node)
    parts = [part if part.ndim else part[None] for part in cycle(node)]
    one_cycle = pt.concatenate(parts, along)
    shape = growth.ties.values.shape
    begun = shape(node.inputs[-1])[along] if node.inputs[-1].ndim else 1
    positions = (begun + np.arange(growth.rows[Axis(joined, along)])) % shape(one_cycle)[along]
    return pt.concatenate([joined, pt.take(one_cycle, positions, axis=along)], along)


def repeats(node: Apply, growth: Growth) -> bool:
    """Tell whether a join grows along its own axis, by a cycle rather than by a part."""
    along = _along(node)
    has_growing_part = growth.meets(Axis(part, along) for part in node.inputs)
    return Axis(node.outputs[0], along) in growth and not has_growing_part and bool(cycle(node))
