"""For each of PyTensor's operations, which axes of its inputs and outputs grow together."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg import Cholesky
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d

from pymc_confreg.compilation.fallback import IfElse
from pymc_confreg.compilation.settings import length_inputs
from pymc_confreg.forecasting.growth import Axis, Growth, Suspect, Ties, connect
from pymc_confreg.forecasting.lengths import Lengths

RESHAPES = (Reshape, JoinDims, SplitDims)


def axes_of(variable: Variable) -> list[Axis]:
    """List the axes of a variable."""
    return [Axis(variable, number) for number in range(getattr(variable.type, "ndim", 0))]


def _tie_alike(ties: Ties, result: Variable, inputs: Sequence[Variable]) -> None:
    for axis in axes_of(result):
        ties.broadcast(axis, result.ndim - axis.number, inputs)


def _tie_to_lengths(ties: Ties, node: Apply, results: Sequence[Axis]) -> None:
    sizes = [node.inputs[i] for i in length_inputs(node)]
    if results and all(hasattr(size.type, "dtype") for size in sizes):
        Lengths(ties, sizes).tie(results)


@connect.register(Elemwise)
def _elementwise(op: Op, node: Apply, ties: Ties) -> None:
    for output in node.outputs:
        _tie_alike(ties, output, node.inputs)


@connect.register(TypeCastingOp)
@connect.register(SpecifyShape)
@connect.register(CheckAndRaise)
def _same(op: Op, node: Apply, ties: Ties) -> None:
    for result, source in zip(axes_of(node.outputs[0]), axes_of(node.inputs[0]), strict=True):
        ties.tie(result, source)


@connect.register(Shape)
def _nothing(op: Op, node: Apply, ties: Ties) -> None:
    pass


@connect.register(IfElse)
def _branch(op: Op, node: Apply, ties: Ties) -> None:
    for i, output in enumerate(node.outputs):
        _tie_alike(ties, output, node.inputs[1 + i :: op.n_outs])


@connect.register(DimShuffle)
def _shuffle(op: Op, node: Apply, ties: Ties) -> None:
    for result, source in zip(axes_of(node.outputs[0]), op.new_order, strict=True):
        if source != "x":
            ties.tie(result, Axis(node.inputs[0], source))


@connect.register(CAReduce)
@connect.register(Argmax)
def _reduce(op: Op, node: Apply, ties: Ties) -> None:
    (source,) = node.inputs
    summed = [Axis(source, number % source.ndim) for number in op.axis]
    kept = [axis for axis in axes_of(source) if axis not in summed]
    for result, axis in zip(axes_of(node.outputs[0]), kept, strict=True):
        ties.tie(result, axis)
        ties.suspects += [Suspect(one, axis) for one in summed]


@connect.register(extra_ops.CumOp)
def _accumulate(op: Op, node: Apply, ties: Ties) -> None:
    (result,) = node.outputs
    _tie_alike(ties, result, node.inputs)
    ties.recurrent.add(Axis(result, op.axis % result.ndim))


@connect.register(basic.Alloc)
@connect.register(basic.AllocEmpty)
@connect.register(basic.Eye)
def _filled(op: Op, node: Apply, ties: Ties) -> None:
    (result,) = node.outputs
    # An empty array is a scan's buffer, whose length also counts the first states.
    if not isinstance(op, basic.AllocEmpty):
        _tie_to_lengths(ties, node, axes_of(result))
    if isinstance(op, basic.Alloc):
        _tie_alike(ties, result, node.inputs[:1])
    if isinstance(op, basic.Eye) and len(set(ties.values.shape(result))) == 1:
        ties.tie(*axes_of(result))


@connect.register(basic.ARange)
def _range(op: Op, node: Apply, ties: Ties) -> None:
    ties.counted.add(Axis(node.outputs[0]))
    if ties.values(node.inputs[2]) == 1:
        _tie_to_lengths(ties, node, axes_of(node.outputs[0]))


@connect.register(basic.ExtractDiag)
def _diagonal(op: Op, node: Apply, ties: Ties) -> None:
    (source,) = node.inputs
    *others, diagonal = axes_of(node.outputs[0])
    crossed = [Axis(source, op.axis1), Axis(source, op.axis2)]
    kept = [axis for axis in axes_of(source) if axis not in crossed]
    for result, axis in [*zip(others, kept, strict=True), *((diagonal, one) for one in crossed)]:
        ties.tie(result, axis)


@connect.register(extra_ops.SearchsortedOp)
def _search(op: Op, node: Apply, ties: Ties) -> None:
    _tie_alike(ties, node.outputs[0], node.inputs[1:2])


def _tie_by_signature(
    ties: Ties, arrays: Sequence[Variable], cores: Sequence[Sequence[str]]
) -> dict[str, Axis]:
    """Tie batch axes to those of the last array, and core axes by name. Return one of each name."""
    result, result_core = arrays[-1], cores[-1]
    n_batch = result.ndim - len(result_core)
    named: dict[str, Axis] = {}
    for array, core in zip(arrays, cores, strict=True):
        for number in range(n_batch) if array is not result else ():
            ties.broadcast(Axis(result, number), n_batch - number + len(core), [array])
        for name, axis in zip(core, axes_of(array)[array.ndim - len(core) :], strict=True):
            ties.tie(axis, named.setdefault(name, axis))
    return named


@connect.register(RandomVariable)
def _random(op: Op, node: Apply, ties: Ties) -> None:
    result = node.outputs[1]
    named = _tie_by_signature(ties, [*node.inputs[2:], result], [*op.inputs_sig, op.output_sig])
    ties.joint.update(named[name] for name in op.output_sig)
    _tie_to_lengths(ties, node, axes_of(result)[: result.ndim - op.ndim_supp])


@connect.register(TruncatedRV)
def _truncated(op: Op, node: Apply, ties: Ties) -> None:
    _tie_alike(ties, node.outputs[0], node.inputs[2:])
    _tie_to_lengths(ties, node, axes_of(node.outputs[0]))


@connect.register(Dot)
def _product(op: Op, node: Apply, ties: Ties) -> None:
    cores = [("row", "term"), ("term", "column"), ("row", "column")]
    named = _tie_by_signature(ties, [*node.inputs, *node.outputs], cores)
    ties.suspects += [Suspect(named["term"], axis) for axis in axes_of(node.outputs[0])]


@connect.register(Blockwise)
def _batched(op: Op, node: Apply, ties: Ties) -> None:
    if isinstance(op.core_op, Dot):
        return _product(op, node, ties)
    for result, core in zip(node.outputs, op.outputs_sig, strict=True):
        named = _tie_by_signature(ties, [*node.inputs, result], [*op.inputs_sig, core])
        if isinstance(op.core_op, Cholesky):
            ties.joint.update(named.values())
        elif isinstance(op.core_op, Convolve1d):
            _convolution(node, ties)
        elif core:
            ties.shifted.update(named.values())
            ties.unknown_axes.update(axes_of(result)[-len(core) :])
    return None


def _convolution(node: Apply, ties: Ties) -> None:
    result = axes_of(node.outputs[0])[-1]
    operands = [axes_of(source)[-1] for source in node.inputs[:2]]
    ties.shifted.add(result)
    ties.suspects += [Suspect(operand, result) for operand in operands]

    def choose(growth: Growth) -> Mapping[Axis, int]:
        if grown := [operand for operand in operands if operand in growth]:
            return {} if result in growth else {result: growth.rows[grown[0]]}
        if result not in growth:
            return {}
        length = min(growth.time_lengths) if ties.values(node.inputs[2]).all() else math.inf
        series = min(operands, key=lambda one: (abs(ties.length(one) - length), -ties.length(one)))
        return {series: growth.rows[result]}

    ties.choices.append(choose)


@connect.register(Scan)
def _scan(op: Op, node: Apply, ties: Ties) -> None:
    info = op.info
    if info.as_while or info.n_mit_mot:
        return connect.dispatch(object)(op, node, ties)
    buffers = [*op.outer_mitsot(node.inputs), *op.outer_sitsot(node.inputs)]
    traced = node.outputs[: len(buffers) + info.n_nit_sot]
    if not traced:
        return None
    time = Axis(traced[0])
    for variable in (*op.outer_seqs(node.inputs), *buffers, *traced):
        ties.tie(time, Axis(variable))
    Lengths(ties, node.inputs[:1]).tie([time])
    if buffers or info.n_untraced_sit_sot:
        ties.recurrent.add(time)
    for held in op.outer_non_seqs(node.inputs):
        ties.suspects += [Suspect(axis, time) for axis in axes_of(held)]
    # What the step does with its other axes is not looked into.
    for output in node.outputs:
        ties.unknown_axes.update(
            axis for axis in axes_of(output) if axis != Axis(output) or output not in traced
        )
    return None


@connect.register(Reshape)
@connect.register(JoinDims)
@connect.register(SplitDims)
def _reshape(op: Op, node: Apply, ties: Ties) -> None:
    """Of axes that are merged or split, the slowest is the one that grows."""
    source, result = node.inputs[0], node.outputs[0]
    if is_tiled_once(node, ties):
        period = ties.length(Axis(result))
        ties.link(Axis(result), Axis(source), Fraction(1, period))
        ties.shifted.add(Axis(result))
        return
    for before, after in _regroupings(ties, source, result):
        if len(before) == len(after) == 1:
            ties.tie(before[0], after[0])
            continue
        ratio = Fraction(ties.length(before[0]), ties.length(after[0]))
        ties.link(after[0], before[0], ratio)
        ties.link(before[0], after[0], 1 / ratio)
        ties.merged += [(before[0], faster) for faster in before[1:]]
        ties.shifted.add(after[0])


def is_tiled_once(node: Apply, ties: Ties) -> bool:
    """Tell ``tile(x, 1)``, in which it is the number of copies that grows."""
    source, result = node.inputs[0], node.outputs[0]
    is_filled = source.owner and isinstance(source.owner.op, basic.Alloc)
    return bool(is_filled and result.ndim == 1 and ties.values.shape(source)[:-1] == (1,))


def _regroupings(
    ties: Ties, source: Variable, result: Variable
) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """Pair the runs of axes that hold the same entries before and after a reshape."""
    before, after = ([a for a in axes_of(v) if ties.length(a) > 1] for v in (source, result))
    while before and after:
        groups = [before.pop(0)], [after.pop(0)]
        while True:
            old, new = (math.prod(map(ties.length, group)) for group in groups)
            if old == new:
                break
            if old < new:
                groups[0].append(before.pop(0))
            else:
                groups[1].append(after.pop(0))
        yield groups
