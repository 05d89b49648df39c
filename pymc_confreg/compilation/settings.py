"""Which inputs of a PyTensor node are values, and which only say how long its result is."""

from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Second
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.reshape import SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_confreg.compilation.inlining import draws_by_rejection

READS = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
WRITES = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)


def first_index(node: Apply) -> int:
    """Return the number of the input from which an indexing node's ``idx_list`` counts."""
    return 2 if isinstance(node.op, WRITES) else 1


def length_inputs(node: Apply) -> list[int]:
    """Return the numbers of the inputs that are sizes, counts or the ends of slices."""
    op = node.op
    every = list(range(len(node.inputs)))
    if isinstance(op, READS + WRITES):
        slices = [entry for entry in op.idx_list if isinstance(entry, slice)]
        ends = [end for one in slices for end in (one.start, one.stop) if end is not None]
        return [first_index(node) + end for end in ends]
    if isinstance(op, RandomVariable) or draws_by_rejection(op):
        return [1]
    if isinstance(op, basic.Alloc | Reshape | SplitDims):
        return every[1:]
    if isinstance(op, basic.AllocEmpty):
        return every
    if isinstance(op, basic.Eye):
        return [0, 1]
    if isinstance(op, basic.ARange):
        return [1]
    if isinstance(op, Scan):
        first_count = len(every) - op.info.n_non_seqs - op.info.n_nit_sot
        return [0, *range(first_count, first_count + op.info.n_nit_sot)]
    return []


def value_inputs(node: Apply) -> list[Variable]:
    """Return the inputs whose entries reach the result."""
    if isinstance(node.op, Shape | Shape_i):
        return []
    if isinstance(node.op, CheckAndRaise | SpecifyShape):
        return node.inputs[:1]
    if isinstance(getattr(node.op, "scalar_op", None), Second):
        return node.inputs[1:]
    lengths = length_inputs(node)
    return [
        source
        for i, source in enumerate(node.inputs)
        if i not in lengths and not isinstance(source.type, RandomType)
    ]
