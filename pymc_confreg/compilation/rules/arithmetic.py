"""Rules for operations that compute: elementwise functions, reductions, products, branches and checks."""

import functools
import math
from typing import Any

import numpy as np
import scipy
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import blockwise, elemwise, extra_ops
from pytensor.tensor.linalg import Cholesky
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.subtensor import Subtensor

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.fallback import IfElse
from pymc_confreg.compilation.graph import (
    Value,
    Varies,
    apply,
    check_size,
    constant,
    elementwise,
    guard,
    join,
    required,
)
from pymc_confreg.compilation.noise import zero_if
from pymc_confreg.compilation.rules.integers import in_type
from pymc_confreg.compilation.rules.registry import NotFixedError, fixed, rule


@rule(IfElse)
def _branch(op: Op, node: Apply, condition: Value, *options: Value) -> list[Value]:
    yes, no = options[: op.n_outs], options[op.n_outs :]
    if condition.varies == Varies.NEVER:
        return list(yes if condition.data else no)
    if any(a.shape != b.shape for a, b in zip(yes, no, strict=True)):
        raise NotFixedError
    return [elementwise(np.where, condition, a, b) for a, b in zip(yes, no, strict=True)]


@rule(CheckAndRaise)
def _check(op: Op, node: Apply, x: Value, *conditions: Value) -> Value:
    for condition in conditions:
        # Not an error yet, even for a constant: PyMC's graphs have failing checks on values that
        # nothing uses.
        if condition.varies != Varies.NEVER or not condition.data.all():
            x = x + zero_if(condition)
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


def clip(x: Array, low: Array, high: Array) -> Array:
    """Clip as PyTensor does: where the limits cross, what is under the lower one goes to it."""
    if np.all(low <= high):
        return np.maximum(np.minimum(x, high), low)
    return np.where(x < low, low, np.where(x > high, high, x))


_LOGICAL = {
    "AND": np.logical_and,
    "OR": np.logical_or,
    "XOR": np.logical_xor,
    "Invert": np.logical_not,
}
_OVERFLOWING = ("Sub", "Abs", "Sqr", "IntDiv")
_OWN: dict[str, Any] = {"Softplus": softplus, "Log1mexp": log1mexp, "RoundHalfToEven": np.rint}


def _ufunc(scalar_op: Any, is_boolean: bool) -> Any:
    kind = type(scalar_op).__name__
    if kind in _LOGICAL:
        return _LOGICAL[kind] if is_boolean else None
    if kind in _OWN or not getattr(scalar_op, "nfunc_spec", None):
        return _OWN.get(kind)
    module, _, name = scalar_op.nfunc_spec[0].rpartition(".")
    return getattr(scipy.special if module == "scipy.special" else np, name, None)


@rule(elemwise.Elemwise)
def _elementwise(op: Op, node: Apply, *inputs: Value) -> Value | None:
    kind, result = type(op.scalar_op).__name__, np.dtype(node.outputs[0].dtype).kind
    together = np.broadcast_shapes(*(value.shape for value in inputs))
    check_size(together)
    for value, source in zip(inputs, node.inputs, strict=True):
        if any(
            a != b and not may
            for a, b, may in zip(value.shape, together, source.broadcastable, strict=True)
        ):
            raise ValueError(f"shapes {value.shape} and {together} differ")
    if kind in ("Second", "Identity"):
        return inputs[-1].broadcast(together)
    if kind == "Required":
        return required(inputs[0])
    if kind == "Clip":
        return _clip(*inputs)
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
        return in_type(elementwise(as_float if result == "f" else np.trunc, inputs[0]), node)
    function = _ufunc(op.scalar_op, result == "b")
    if function is None:
        return None
    if kind == "Pow":
        return in_type(_power(elementwise(as_float, inputs[0]), inputs[1]), node)
    if kind in ("Add", "Mul"):
        return in_type(functools.reduce(functools.partial(elementwise, function), inputs), node)
    value = elementwise(function, *inputs)
    # A minimum is written as −max(−x), so the least signed integer must negate without overflow.
    overflows = kind in _OVERFLOWING or (kind, result) == ("Neg", "u")
    return in_type(value, node) if overflows and result != "b" else value


def _clip(x: Value, low: Value, high: Value) -> Value:
    # PyMC censors on one side by giving x itself as the other limit.
    if high is x:
        return elementwise(np.maximum, x, low)
    return elementwise(clip, x, low, high)


def _power(base: Value, exponent: Value) -> Value:
    # NumPy's pow is slow, for negative bases most of all.
    if exponent.is_literal and exponent.data.item() in range(1, 9):
        return functools.reduce(Value.__mul__, [base] * int(exponent.data.item()))
    return elementwise(np.power, base, exponent)


def _axes(op: Op, x: Value) -> tuple[int, ...]:
    return (
        tuple(range(len(x.shape)))
        if op.axis is None
        else tuple(int(a) % len(x.shape) for a in op.axis)
    )


@rule(elemwise.CAReduce)
def _reduce(op: Op, node: Apply, x: Value) -> Value | None:
    ufunc = _ufunc(op.scalar_op, is_boolean=True)
    if ufunc is None:
        return None
    folded = apply(ops.Reduce(ufunc, _axes(op, x)), x)
    return in_type(folded, node) if ufunc in (np.add, np.multiply) else folded


@rule(Argmax)
def _argmax(op: Op, node: Apply, x: Value) -> Value | None:
    axes = _axes(op, x)
    return (
        apply(ops.Stacked(lambda stack: stack.argmax(axes[0] + 1)), x) if len(axes) == 1 else None
    )


@rule(extra_ops.CumOp)
def _accumulate(op: Op, node: Apply, x: Value) -> Value:
    ufunc = np.add if op.mode == "add" else np.multiply
    # PyTensor declares the type of x, but like NumPy it gives running counts in a wide one.
    return apply(ops.Accumulate(ufunc, op.axis % len(x.shape)), x)


@rule(blockwise.Blockwise)
def _batched(op: Op, node: Apply, *inputs: Value) -> Any:
    value = lower_batched(op.core_op, *inputs)
    return value and in_type(value, node)


@functools.singledispatch
def lower_batched(op: Op, *inputs: Value) -> Value | None:
    """Lower an operation whose inputs have batch axes in front; None if it has no such rule."""
    return None


@rule(Dot)
def _product(op: Dot, node: Apply, *inputs: Value) -> Value:
    return in_type(_batched_product(op, *inputs), node)


@lower_batched.register
def _batched_product(op: Dot, *inputs: Value) -> Value:
    factors = [elementwise(as_float, v) if v.probe.dtype == bool else v for v in inputs]
    return apply(ops.MatMul(), *factors)


@lower_batched.register
def _convolution(op: Convolve1d, first: Value, second: Value, is_full: Value) -> Value:
    """Weigh a window of the longer input at each step."""
    kernel, series = sorted((first, second), key=lambda value: value.shape[-1])
    width = kernel.shape[-1]
    if fixed(is_full).all():
        padding = constant(np.zeros((*series.shape[:-1], width - 1)))
        series = join([padding, series, padding], -1)
    ends = np.arange(width - 1, series.shape[-1])
    check_size((*series.shape[:-1], len(ends), width))
    windows = elementwise(as_float, series).take(ends[:, None] - np.arange(width))
    return apply(ops.MatMul(), windows, kernel.expand(-1)).take(0)


@lower_batched.register
def _search(op: extra_ops.SearchsortedOp, knots: Value, x: Value, *sorter: Value) -> Value | None:
    if sorter or x.varies == knots.varies == Varies.NEVER:
        return None
    if len(x.shape) == len(knots.shape):
        knots = knots.expand(-2)
    is_before = np.less if op.side == "left" else np.less_equal
    passed = elementwise(as_float, elementwise(is_before, knots, x.expand(-1)))
    return guard(apply(ops.Reduce(np.add, (len(x.shape),)), passed), elementwise(np.equal, x, x))


@rule(extra_ops.SearchsortedOp)
def _plain_search(op: Op, node: Apply, knots: Value, x: Value, *sorter: Value) -> Value | None:
    return _search(op, knots.reshape((1,) * len(x.shape) + knots.shape), x, *sorter)


@lower_batched.register
def _look_up(op: Subtensor, table: Value, *indices: Value) -> Value | None:
    is_shared = table.size == table.shape[-1]
    if op.idx_list != (0,) or not is_shared or len(table.shape) != len(indices[0].shape) + 1:
        return None
    return table.reshape([table.size]).take(indices[0])


@lower_batched.register
def _cholesky(op: Cholesky, matrix: Value) -> Value | None:
    return apply(ops.Stacked(cholesky, of_matrices=True), matrix) if op.lower else None


def cholesky(matrices: Array) -> Array:
    """Factor a stack of matrices; NaN for one that is not positive definite."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full(matrices.shape, np.nan)
        return np.stack([cholesky(matrix) for matrix in matrices])
