"""Translating PyTensor graphs to lowered ones. All knowledge of PyTensor's operations is here."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.truncated import TruncatedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors as graph_ancestors
from pytensor.ifelse import IfElse
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, blockwise, elemwise, extra_ops, subtensor
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from scipy import special

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.fallback import LaneByLane, Unbox, boxed
from pymc_confreg.compilation.graph import Value, Varies, apply, check_size, constant, elementwise, guard, join
from pymc_confreg.compilation.noise import FROM_STANDARD_NOISE, Draw, Rejection
from pymc_confreg.compilation.recurrence import recur
from pymc_confreg.errors import ModelError, listing


class Lowering:
    """Lowers variables, each once. ``bind(variable)`` may supply a value in place of a variable's definition."""

    def __init__(
        self, given: Mapping[Variable, Value] | None = None, bind: Callable[[Variable], Value | None] = lambda _: None
    ) -> None:
        self.known, self.bind = dict(given or {}), bind
        self.nodes: dict[Apply, Sequence[Value]] = {}

    def __call__(self, variable: Variable) -> Value:
        """Return the value of a variable."""
        value = self._resolve(variable)
        return apply(Unbox(), value) if _is_boxed(value) and hasattr(variable.type, "shape") else value

    def definition(self, variable: Variable) -> Value:
        """Return what a variable is defined as, even if it is bound to something else."""
        node = variable.owner
        if node not in self.nodes:
            inputs = [self._resolve(source) for source in node.inputs]
            try:
                self.nodes[node] = _lower_node(node, inputs)
            except (ValueError, IndexError) as error:
                if type(error) not in (ValueError, IndexError):
                    raise
                names = {v.name for v in graph_ancestors([variable]) if v.name and hasattr(v.type, "dtype")}
                raise ModelError(
                    f"The model cannot be evaluated at {node.op}, which uses {listing(sorted(names))}: {error}. "
                    "Check that the trace and any new data or coords have the shapes that the model needs. "
                    "An observed variable follows new data if it has dims, or shape=x.shape[0]."
                ) from error
        return self.nodes[node][variable.index]

    def _resolve(self, variable: Variable) -> Value:
        # A stack, not recursion: models unrolled in a Python loop are thousands of nodes deep.
        pending, opened = [variable], set()
        while pending:
            current = pending[-1]
            if current in self.known:
                pending.pop()
            elif current in opened:
                self.known[current] = self.definition(current)
            elif (bound := self.bind(current)) is not None:
                self.known[current] = bound
            elif current.owner is None:
                self.known[current] = _leaf(current)
            else:
                opened.add(current)
                pending.extend(current.owner.inputs)
        return self.known[variable]


def _opaque(item: Any) -> Value:
    return Value(boxed([item]), Varies.NEVER)


def _is_boxed(value: Value) -> bool:
    return value.probe.dtype == object


def _leaf(variable: Variable) -> Value:
    if isinstance(variable.type, RandomType):
        return _opaque(None)
    if not isinstance(variable, Constant | SharedVariable):
        raise ModelError(f"The graph has an input, {variable}, that is neither data nor a parameter. Give it a value.")
    data = variable.data if isinstance(variable, Constant) else variable.get_value()
    value = constant(data) if isinstance(data, np.ndarray | np.generic | int | float) else _opaque(data)
    value.name = variable.name if isinstance(variable, SharedVariable) else None
    return value


class _NotFixedError(Exception):
    """A shape or slice differs between trajectories."""


def _fixed(value: Value) -> Array:
    if value.varies != Varies.NEVER:
        raise _NotFixedError
    return value.data


def _whole(values: Sequence[Value]) -> tuple[int, ...]:
    return tuple(int(number) for value in values for number in _fixed(value).ravel())


def _lower_node(node: Apply, inputs: list[Value]) -> Sequence[Value]:
    if type(node.op).__module__.startswith("pytensor.xtensor"):
        return _lower_labelled(node, inputs)
    ragged = any(_is_boxed(v) and hasattr(s.type, "dtype") for v, s in zip(inputs, node.inputs, strict=True))
    if not ragged:
        try:
            lowered = lower_operation(node.op, node, *inputs)
        except _NotFixedError:
            lowered, ragged = None, True
        if lowered is not None:
            return [lowered] if isinstance(lowered, Value) else lowered
    ragged |= isinstance(node.op, basic.Nonzero | extra_ops.Unique)
    ragged &= any(
        v.varies != Varies.NEVER or isinstance(s.type, RandomType) for v, s in zip(inputs, node.inputs, strict=True)
    )
    unknown = [ragged and None in getattr(output.type, "shape", ()) for output in node.outputs]
    together = apply(LaneByLane(node, unknown), *inputs)
    return [
        _opaque(None) if isinstance(output.type, RandomType) else apply(ops.Pick(i), together)
        for i, output in enumerate(node.outputs)
    ]


def _lower_labelled(node: Apply, inputs: list[Value]) -> Sequence[Value]:
    """Lower a node of ``pymc.dims`` through PyTensor's own translation to plain tensors."""
    from pytensor.xtensor.basic import Rename, TensorFromXTensor, XTensorFromTensor, xtensor_from_tensor

    only_rng = all(isinstance(output.type, RandomType) for output in node.outputs)
    if only_rng or isinstance(node.op, TensorFromXTensor | XTensorFromTensor | Rename):
        return inputs[:1]
    given, arguments = {}, []
    for source, value in zip(node.inputs, inputs, strict=True):
        dims = getattr(source.type, "dims", None)
        plain = source.type() if dims is None else pt.tensor(dtype=source.type.dtype, shape=source.type.shape)
        plain = source if isinstance(source, Constant) and dims is None else plain
        given[plain] = value
        arguments.append(plain if dims is None else xtensor_from_tensor(plain, dims))
    outputs = [getattr(output, "values", output) for output in node.op.make_node(*arguments).outputs]
    inner = Lowering(given)
    return [inner._resolve(output) for output in rewrite_graph(outputs, include=("lower_xtensor",), clone=False)]


@functools.singledispatch
def lower_operation(op: Any, node: Apply, *inputs: Value) -> Any:
    """Return the lowered outputs of a node, or None to have PyTensor run it lane by lane."""
    return None


def _rule(*kinds: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        for kind in kinds:
            lower_operation.register(kind, rule)
        return rule

    return register


@_rule(ViewOp, basic.TensorFromScalar, basic.ScalarFromTensor, SpecifyShape, MinibatchRandomVariable)
def _same(op: Any, node: Apply, x: Value, *_: Value) -> Value:
    return x


@_rule(MinibatchOp)
def _all_of_the_data(op: Any, node: Apply, *inputs: Value) -> Sequence[Value]:
    return inputs[: len(node.outputs)]


@_rule(IfElse)
def _branch(op: Any, node: Apply, condition: Value, *options: Value) -> list[Value]:
    yes, no = options[: op.n_outs], options[op.n_outs :]
    if condition.varies == Varies.NEVER:
        return list(yes if condition.data else no)
    if any(a.shape != b.shape for a, b in zip(yes, no, strict=True)):
        raise _NotFixedError
    return [elementwise(np.where, condition, a, b) for a, b in zip(yes, no, strict=True)]


@_rule(CheckAndRaise)
def _check(op: Any, node: Apply, x: Value, *conditions: Value) -> Value:
    for condition in conditions:
        # Not an error yet, even for a constant: PyMC's graphs have failing checks on values that nothing uses.
        if condition.varies != Varies.NEVER or not condition.data.all():
            x = guard(x, condition)
    return x


def as_float(x: Array) -> Array:
    """Turn booleans and integers into floats."""
    return x.astype(float, copy=False)


def softplus(x: Array) -> Array:
    """Compute log(1 + eˣ)."""
    return np.logaddexp(0.0, x)


def log1mexp(x: Array) -> Array:
    """Compute log(1 − eˣ)."""
    return np.where(x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


_LOGICAL = {"AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor, "Invert": np.logical_not}
_OWN: dict[str, Any] = {"Softplus": softplus, "Log1mexp": log1mexp, "RoundHalfToEven": np.rint}


def _numpy_function(scalar_op: Any, is_boolean: bool) -> Any:
    kind = type(scalar_op).__name__
    if kind in _LOGICAL:
        return _LOGICAL[kind] if is_boolean else None
    if kind in _OWN or not getattr(scalar_op, "nfunc_spec", None):
        return _OWN.get(kind)
    module, _, name = scalar_op.nfunc_spec[0].rpartition(".")
    return getattr(special if module == "scipy.special" else np, name, None)


@_rule(elemwise.Elemwise)
def _elementwise(op: Any, node: Apply, *inputs: Value) -> Value | None:
    kind, result = type(op.scalar_op).__name__, np.dtype(node.outputs[0].dtype).kind
    together = np.broadcast_shapes(*(value.shape for value in inputs))
    check_size(together)
    for value, source in zip(inputs, node.inputs, strict=True):
        if any(a != b and not may for a, b, may in zip(value.shape, together, source.broadcastable, strict=True)):
            raise ValueError(f"shapes {value.shape} and {together} differ")
    if kind in ("Second", "Identity"):
        return inputs[-1].broadcast(together)
    if kind == "Clip":
        return elementwise(np.maximum, elementwise(np.minimum, inputs[0], inputs[2]), inputs[1])
    if kind == "Cast" and result == "b":
        return elementwise(np.not_equal, inputs[0], 0)
    if result != "b":
        inputs = tuple(
            elementwise(as_float, value)
            if (source.dtype == "bool" or (result == "f" and value.probe.dtype.kind == "i"))
            and (kind, i) != ("Switch", 0)
            else value
            for i, (value, source) in enumerate(zip(inputs, node.inputs, strict=True))
        )
    if kind == "Cast":
        return elementwise(as_float if result == "f" else np.trunc, inputs[0])
    function = _numpy_function(op.scalar_op, result == "b")
    if function is None:
        return None
    if kind == "Pow":
        return _power(elementwise(as_float, inputs[0]), inputs[1])
    if kind in ("Add", "Mul"):
        return functools.reduce(functools.partial(elementwise, function), inputs)
    return elementwise(function, *inputs)


def _power(base: Value, exponent: Value) -> Value:
    # NumPy's pow is slow, for negative bases most of all.
    if exponent.is_literal and exponent.data.item() in range(1, 9):
        return functools.reduce(Value.__mul__, [base] * int(exponent.data.item()))
    return elementwise(np.power, base, exponent)


@_rule(elemwise.DimShuffle)
def _shuffle(op: Any, node: Apply, x: Value) -> Value:
    return apply(ops.Shuffle(tuple(op.new_order)), x)


def _axes(op: Any, x: Value) -> tuple[int, ...]:
    return tuple(range(len(x.shape))) if op.axis is None else tuple(int(a) % len(x.shape) for a in op.axis)


@_rule(elemwise.CAReduce)
def _reduce(op: Any, node: Apply, x: Value) -> Value | None:
    ufunc = _numpy_function(op.scalar_op, is_boolean=True)
    return ufunc and apply(ops.Reduce(ufunc, _axes(op, x)), x)


@_rule(Argmax)
def _argmax(op: Any, node: Apply, x: Value) -> Value | None:
    axes = _axes(op, x)
    return apply(ops.Stacked(lambda stack: stack.argmax(axes[0] + 1)), x) if len(axes) == 1 else None


@_rule(extra_ops.CumOp)
def _accumulate(op: Any, node: Apply, x: Value) -> Value:
    return apply(ops.Accumulate(np.add if op.mode == "add" else np.multiply, op.axis % len(x.shape)), x)


@_rule(Dot, blockwise.Blockwise)
def _product(op: Any, node: Apply, *inputs: Value) -> Value | None:
    is_product = isinstance(getattr(op, "core_op", op), Dot)
    return (
        apply(ops.MatMul(), *(elementwise(as_float, v) if v.probe.dtype == bool else v for v in inputs))
        if is_product
        else None
    )


@_rule(Shape, Shape_i)
def _shape(op: Any, node: Apply, x: Value) -> Value:
    return constant(np.array(x.shape, dtype=int)[getattr(op, "i", ...)])


@_rule(Reshape)
def _reshape(op: Any, node: Apply, x: Value, new: Value) -> Value:
    return x.reshape(x.probe[..., 0].reshape(_whole([new])).shape)


@_rule(extra_ops.Repeat, basic.ExtractDiag, basic.Split, JoinDims, SplitDims)
def _rearrange(op: Any, node: Apply, x: Value, *settings: Value) -> list[Value]:
    """Run an operation that only moves entries on their positions, then gather."""
    moved: list[list[Any]] = [[None] for _ in node.outputs]
    op.perform(node, [np.arange(x.size).reshape(x.shape), *(_fixed(s).astype(int) for s in settings)], moved)
    return [x.reshape([x.size]).take(cell[0]) for cell in moved]


@_rule(basic.Alloc)
def _alloc(op: Any, node: Apply, x: Value, *sizes: Value) -> Value:
    check_size(_whole(sizes))
    return x.broadcast(_whole(sizes))


@_rule(basic.AllocEmpty)
def _empty(op: Any, node: Apply, *sizes: Value) -> Value:
    return constant(np.nan).broadcast(_whole(sizes))


@_rule(basic.ARange)
def _range(op: Any, node: Apply, *limits: Value) -> Value:
    start, stop, step = (_fixed(limit).item() for limit in limits)
    return apply(ops.Range(start, step, max(0, math.ceil((stop - start) / step))))


@_rule(basic.MakeVector)
def _vector(op: Any, node: Apply, *items: Value) -> Value:
    return join([item.expand(0) for item in items], 0) if items else constant(np.zeros(0, dtype=int))


@_rule(basic.Join)
def _join(op: Any, node: Apply, *parts: Value) -> Value:
    return join(parts, op.axis)


def _index_parts(op: Any, variables: Sequence[Variable], values: Sequence[Value]) -> tuple[ops.Index, list[Value]]:
    pattern: list[slice | None] = []
    indices = []
    for entry in op.idx_list:
        if isinstance(entry, slice):
            ends = (entry.start, entry.stop, entry.step)
            pattern.append(slice(*(None if end is None else _whole([values[end]])[0] for end in ends)))
            continue
        is_mask = variables[entry].dtype == "bool"
        found = [constant(axis) for axis in _fixed(values[entry]).nonzero()] if is_mask else [values[entry]]
        pattern += [None] * len(found)
        indices += found
    return ops.Index(tuple(pattern)), indices


@_rule(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _index(op: Any, node: Apply, x: Value, *indices: Value) -> Value:
    index, used = _index_parts(op, node.inputs[1:], indices)
    return apply(index, x, *used)


@_rule(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _update(op: Any, node: Apply, x: Value, new: Value, *indices: Value) -> Value | None:
    if any(index.varies != Varies.NEVER for index in indices) or getattr(op, "ignore_duplicates", False):
        return None
    index, used = _index_parts(op, node.inputs[2:], indices)
    return apply(ops.Update(index.key([v.data.astype(int)[()] for v in used]), not op.set_instead_of_inc), x, new)


@_rule(OpFromGraph)
def _inline(op: Any, node: Apply, *inputs: Value) -> list[Value]:
    inner = Lowering(dict(zip(op.inner_inputs, inputs, strict=True)))
    return [inner._resolve(output) for output in op.inner_outputs]


def _batch_shape(node: Apply, size: Value, parameters: Sequence[Value], core: Sequence[int]) -> tuple[int, ...]:
    shapes = [value.shape[: len(value.shape) - ndim] for value, ndim in zip(parameters, core, strict=True)]
    if _is_boxed(size):
        return np.broadcast_shapes(*shapes)
    # An observed variable is sized by its old observations; at new data its parameters decide.
    lengths, decided = list(_whole([size])), set()
    for batch, source in zip(shapes, node.inputs[2:], strict=False):
        for axis in range(-len(batch), 0):
            if not source.broadcastable[len(batch) + axis]:
                if axis in decided and lengths[axis] != batch[axis]:
                    raise ValueError(f"its parameters have the lengths {lengths[axis]} and {batch[axis]}")
                lengths[axis] = batch[axis]
                decided.add(axis)
    return tuple(lengths)


@_rule(RandomVariable)
def _random(op: Any, node: Apply, rng: Value, size: Value, *parameters: Value) -> list[Value]:
    is_standard = type(op).__module__.startswith(("pytensor.", "pymc.")) and not isinstance(
        op, CustomDistRV | SimulatorRV
    )
    if not is_standard and not _is_boxed(size):
        batch = _whole([size])
    else:
        batch = _batch_shape(node, size, parameters, op.ndims_params)
    if is_standard and op.name in FROM_STANDARD_NOISE:
        return [rng, FROM_STANDARD_NOISE[op.name](batch, *parameters)]
    dtypes = tuple(source.dtype for source in node.inputs[2:])
    core_shape: tuple[int, ...] = ()
    try:
        if op.ndim_supp:
            examples = [value.data.astype(dtype) for value, dtype in zip(parameters, dtypes, strict=True)]
            core_shape = np.shape(op.rng_fn(np.random.default_rng(0), *examples, batch or None))[len(batch) :]
        return [rng, apply(Draw(batch, op.rng_fn, dtypes, core_shape, one_by_one=not is_standard), *parameters)]
    except NotImplementedError as error:
        raise ModelError(
            f"{node.outputs[1].name or op.name!r} has to be drawn, but its distribution has no random method. "
            "Pass a trace that has it, or give its CustomDist a dist or random argument."
        ) from error


@_rule(TruncatedRV)
def _truncated(op: Any, node: Apply, *inputs: Value) -> list[Value]:
    base = op.base_rv_op
    if not isinstance(base, RandomVariable) or not any(isinstance(n.op, Scan) for n in op.fgraph.apply_nodes):
        return _inline(op, node, *inputs)
    rng, size, *given = inputs
    batch = _batch_shape(node, size, given, [0] * len(given))
    padded = [value.reshape((1,) * (len(batch) - len(value.shape)) + value.shape) for value in given]
    draw = Draw(batch, Rejection(base.rng_fn, op.max_n_steps), tuple(source.dtype for source in node.inputs[2:]))
    return [apply(draw, *padded), rng]


@_rule(Scan)
def _scan(op: Any, node: Apply, n_steps: Value, *inputs: Value) -> list[Value]:
    if op.info.as_while or op.info.n_mit_mot or not _whole([n_steps])[0]:
        raise _NotFixedError
    outer = [n_steps, *inputs]
    buffers = [*op.outer_mitsot(outer), *op.outer_sitsot(outer)]
    taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    starts = [buffer.take(slice(None, -min(lags)), 0) for buffer, lags in zip(buffers, taps, strict=True)]
    untraced = op.outer_untraced_sit_sot(outer)
    carried = [i for i, value in enumerate(untraced) if not _is_boxed(value)]
    n_traced = len(taps) + op.info.n_nit_sot

    def step(states: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        remaining = iter(states)
        windows = [[next(remaining) for _ in range(start.shape[0])] for start in starts]
        lagged = [window[lag] for window, lags in zip(windows, taps, strict=True) for lag in lags]
        others = [next(remaining) if i in carried else value for i, value in enumerate(untraced)]
        results = _inline(op, None, *items, *lagged, *others, *op.outer_non_seqs(outer))
        shifted = [value for window, new in zip(windows, results, strict=False) for value in (*window[1:], new)]
        kept = [results[n_traced + i] for i in carried]
        return shifted + kept, results[:n_traced] + kept

    first = [start.take(i, 0) for start in starts for i in range(start.shape[0])] + [untraced[i] for i in carried]
    rolled = recur(step, first, op.outer_seqs(outer), _whole([n_steps])[0])
    finals = iter(rolled[n_traced:])
    return [
        *(join([start, states], 0) for start, states in zip(starts, rolled, strict=False)),
        *rolled[len(starts) : n_traced],
        *(next(finals).take(-1, 0) if i in carried else value for i, value in enumerate(untraced)),
    ]
