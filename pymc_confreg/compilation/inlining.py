"""Flattening a PyTensor graph, so that each operation on an array can be seen in one place.

Graphs inside nodes are written out, labelled tensors become plain ones, and what a scan computes
alike at every step is moved outside it. The user's own graph is never changed.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.truncated import TruncatedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import view_op
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import TensorType

from pymc_confreg.compilation.validity import checked_outputs
from pymc_confreg.compilation.walking import Walk


class Inliner(Walk[Variable]):
    """Copies a graph in flat form, back to the variables in ``leaves``."""

    def __init__(
        self, leaves: Collection[Variable] = (), given: Mapping[Variable, Variable] | None = None
    ) -> None:
        super().__init__(given)
        self.leaves = leaves

    def stand_in(self, variable: Variable) -> Variable | None:
        """Stop at the leaves."""
        return self.leaf(variable) if variable in self.leaves else None

    def leaf(self, variable: Variable) -> Variable:
        """Keep an input, seen as a plain tensor."""
        if not hasattr(variable.type, "dims"):
            return variable
        return Apply(view_op, [variable], [_plain_like(variable)]).outputs[0]

    def node(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        """Write out a node."""
        if isinstance(node.op, MinibatchOp | MinibatchRandomVariable):
            return inputs[: len(node.outputs)]
        if is_labelled(node.op):
            return _written_out(*plain_graph(node), inputs)
        if isinstance(node.op, OpFromGraph) and not draws_by_rejection(node.op):
            return _written_out(node.op.inner_inputs, checked_outputs(node.op), inputs)
        if isinstance(node.op, Scan):
            return _without_invariants(node, inputs).outputs
        return copied(node, inputs).outputs


def copied(node: Apply, inputs: Sequence[Variable], op: Op | None = None) -> Apply:
    """Apply a node's operation to other inputs. Only the static lengths of its types may be off."""
    return Apply(op or node.op, list(inputs), [output.type() for output in node.outputs])


def is_labelled(op: Op) -> bool:
    """Tell whether an operation is one of those behind ``pymc.dims``."""
    return type(op).__module__.startswith("pytensor.xtensor")


def draws_by_rejection(op: Op) -> bool:
    """Tell whether an operation is a truncation that PyMC samples by trying again."""
    return (
        isinstance(op, TruncatedRV)
        and isinstance(op.base_rv_op, RandomVariable)
        and any(isinstance(node.op, Scan) for node in op.fgraph.apply_nodes)
    )


def plain_graph(node: Apply) -> tuple[list[Variable], list[Variable]]:
    """Return the inputs and outputs of PyTensor's own translation of a labelled node."""
    from pytensor.xtensor import basic

    inputs = [_plain_like(source) for source in node.inputs]
    only_rng = all(isinstance(output.type, RandomType) for output in node.outputs)
    relabelling = (basic.TensorFromXTensor, basic.XTensorFromTensor, basic.Rename)
    if only_rng or isinstance(node.op, relabelling):
        return inputs, inputs[:1]
    arguments = [
        basic.xtensor_from_tensor(plain, source.type.dims)
        if hasattr(source.type, "dims")
        else plain
        for plain, source in zip(inputs, node.inputs, strict=True)
    ]
    outputs = [getattr(out, "values", out) for out in node.op.make_node(*arguments).outputs]
    return inputs, rewrite_graph(outputs, include=("lower_xtensor",), clone=False)


def _plain_like(variable: Variable) -> Variable:
    if hasattr(variable.type, "dims"):
        return pt.tensor(dtype=variable.type.dtype, shape=variable.type.shape)
    return variable if isinstance(variable, Constant) else variable.type()


def _written_out(
    inner_inputs: Sequence[Variable], inner_outputs: Sequence[Variable], inputs: Sequence[Variable]
) -> list[Variable]:
    inner = Inliner(given=dict(zip(inner_inputs, inputs, strict=True)))
    return [inner(output) for output in inner_outputs]


def downstream(
    sources: Collection[Variable],
    outputs: Sequence[Variable],
    blockers: Collection[Variable] = (),
    passes: Callable[[Apply], bool] = lambda _: True,
) -> set[Variable]:
    """Find ``sources``, and what is computed from them on the way to ``outputs``."""
    reached = set(sources)
    for node in toposort(outputs, blockers):
        if not reached.isdisjoint(node.inputs) and passes(node):
            reached.update(node.outputs)
    return reached


def _without_invariants(node: Apply, inputs: list[Variable]) -> Apply:
    """Pass a scan the arrays and statistics that its step would otherwise hold or compute."""
    op = node.op
    held = op.inner_non_seqs(op.inner_inputs)
    stepping = [variable for variable in op.inner_inputs if variable not in held]
    graph = list(ancestors(op.inner_outputs))
    generators = [variable for variable in graph if isinstance(variable.type, RandomType)]
    moving = downstream([*stepping, *generators], op.inner_outputs)
    from_held = downstream(held, op.inner_outputs)

    def is_invariant(variable: Variable) -> bool:
        if variable in moving or not isinstance(variable.type, TensorType):
            return False
        return variable in from_held or not all(variable.broadcastable)

    candidates = {variable for variable in graph if is_invariant(variable)}
    invariants = [v for v in ancestors(op.inner_outputs, candidates) if v in candidates]
    if all(variable in held for variable in invariants):
        return copied(node, inputs)
    invariants += [v for v in held if v not in candidates and v in graph]
    outside = _written_out(held, invariants, op.outer_non_seqs(inputs))
    inside = [variable.type() for variable in invariants]
    step = _written_out([*stepping, *invariants], op.inner_outputs, [*stepping, *inside])
    info = dataclasses.replace(op.info, n_non_seqs=len(inside))
    scan = Scan([*stepping, *inside], step, info, name=op.name)
    return copied(node, [*inputs[: len(inputs) - len(held)], *outside], scan)
