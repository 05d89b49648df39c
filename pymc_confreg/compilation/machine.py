"""Pieces of kernels that plain numba cannot express, or cannot vectorise."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_confreg.arrays import Array, subroutine

_CACHE_LINE_BYTES = 64
_FLOAT_BYTES = 8


@subroutine(allocates=True)
def aligned(size: int) -> Array:
    """Make room for floats that starts a cache line, so that no vector of them straddles two."""
    room = np.empty(size + _CACHE_LINE_BYTES // _FLOAT_BYTES)
    start = -np.int64(room.ctypes.data) % _CACHE_LINE_BYTES // _FLOAT_BYTES
    return room[start : start + size]


def _address(context: Any, builder: Any, kind: Any, array: Any, position: Any) -> Any:
    """Point at a position of a contiguous array, read as flat."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [position])


@intrinsic
def copy(_: Any, source: Any, start: Any, target: Any, place: Any, count: Any) -> Any:
    """Copy ``count`` floats from ``start`` of a contiguous array to ``place`` of another."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        read = _address(context, builder, source, *arguments[:2])
        written = _address(context, builder, target, *arguments[2:4])
        cgutils.raw_memmove(builder, written, read, arguments[4], _FLOAT_BYTES)

    return types.void(source, types.intp, target, types.intp, types.intp), generate


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Ask the cache for a position that is soon to be written. One past the end does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_writing, nearest_cache, is_data = flag(1), flag(3), flag(1)
        builder.call(function, [address, for_writing, nearest_cache, is_data])

    return types.void(array, types.intp), generate


def _shuffled(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    places = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
    return builder.shuffle_vector(left, right, places)


def _vector_at(builder: Any, address: Any, length: int) -> Any:
    return builder.bitcast(address, ir.VectorType(ir.DoubleType(), length).as_pointer())


@intrinsic
def scale_four(_: Any, values: Any, words: Any, first: Any, table: Any, mask: Any) -> Any:
    """Multiply four values from ``first`` on by ``table[word & mask]``, in place.

    Bit i of the result says whether product i is, in size, at least the next entry of the table.
    Compilers look the two entries up one by one, which takes twice as long.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_array, word_array, start, table_array, low_bits = arguments
        pairs = []
        for i in range(4):
            position = builder.add(start, start.type(i))
            word = builder.load(_address(context, builder, words, word_array, position))
            entry = _address(context, builder, table, table_array, builder.and_(word, low_bits))
            pairs.append(builder.load(_vector_at(builder, entry, 2), align=_FLOAT_BYTES))
        even = _shuffled(builder, pairs[0], pairs[2], [0, 1, 2, 3])
        odd = _shuffled(builder, pairs[1], pairs[3], [0, 1, 2, 3])
        factors = _shuffled(builder, even, odd, [0, 4, 2, 6])
        following = _shuffled(builder, even, odd, [1, 5, 3, 7])
        four = _vector_at(builder, _address(context, builder, values, value_array, start), 4)
        products = builder.fmul(builder.load(four, align=_FLOAT_BYTES), factors)
        builder.store(products, four, align=_FLOAT_BYTES)
        kind = ir.FunctionType(products.type, [products.type])
        absolute = cgutils.get_or_insert_function(builder.module, kind, "llvm.fabs.v4f64")
        reaches = builder.fcmp_ordered(">=", builder.call(absolute, [products]), following)
        return builder.zext(builder.bitcast(reaches, ir.IntType(4)), ir.IntType(64))

    return types.int64(values, words, types.intp, table, types.int64), generate


@intrinsic
def count_four_at_most(_: Any, values: Any, first: Any, limit: Any) -> Any:
    """Count which of four values from ``first`` on are at most ``limit``, in one comparison."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _vector_at(builder, _address(context, builder, values, *arguments[:2]), 4)
        four = builder.load(address, align=_FLOAT_BYTES)
        one = builder.insert_element(four.type(None), arguments[2], ir.IntType(32)(0))
        holds = builder.fcmp_ordered("<=", four, _shuffled(builder, one, one, [0] * 4))
        return builder.ctpop(builder.zext(builder.bitcast(holds, ir.IntType(4)), ir.IntType(64)))

    return types.int64(values, types.intp, types.float64), generate


@intrinsic
def is_rare(_: Any, condition: Any) -> Any:
    """Pass on a condition that seldom holds, so that its branch is kept out of a loop's way."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bit = ir.IntType(1)
        kind = ir.FunctionType(bit, [bit, bit])
        expect = cgutils.get_or_insert_function(builder.module, kind, "llvm.expect.i1")
        return builder.call(expect, [arguments[0], bit(0)])

    return types.boolean(types.boolean), generate


@intrinsic
def call_step(_: Any, address: Any, work: Any) -> Any:
    """Call the ``void(double *)`` function at ``address`` on an array.

    Loops take generated code this way, so that they are compiled and cached once for all models.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[1])(context, builder, arguments[1]).data
        builder.call(
            builder.inttoptr(
                arguments[0], ir.FunctionType(ir.VoidType(), [data.type]).as_pointer()
            ),
            [data],
        )

    return types.void(types.intp, work), generate


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    """Read 64 bits as a float."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.DoubleType())

    return types.float64(types.uint64), generate


@intrinsic
def _power_of_two(_: Any, shifted: Any) -> Any:
    """Move the low bits of a float, which hold a biased exponent, into the exponent's place."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(64))
        return builder.bitcast(builder.shl(bits, bits.type(52)), ir.DoubleType())

    return types.float64(types.float64), generate


_ROUNDER = 1.5 * 2.0**52 + 1023
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_LOG2_E = 1 / math.log(2)


@numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)
def _exp_parts(x: float) -> tuple[float, float]:
    """Return (2ᵏ, eʳ − 1) with x = k log 2 + r, for |x| < 709."""
    shifted = x * _LOG2_E + _ROUNDER
    k = shifted - _ROUNDER
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    s = r * r
    even = 1 / 2 + s * (
        1 / 24 + s * (1 / 720 + s * (1 / 40320 + s * (1 / 3628800 + s * (1 / 479001600))))
    )
    odd = 1 / 6 + s * (
        1 / 120 + s * (1 / 5040 + s * (1 / 362880 + s * (1 / 39916800 + s * (1 / 6227020800))))
    )
    return _power_of_two(shifted), r + s * (even + r * odd)


@numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)
def exp(x: float) -> float:
    """Compute the exponential to 2 ulp, in a form that vectorises, as libm's does not."""
    scale, rest = _exp_parts(x)
    value = scale + scale * rest
    value = 0.0 if x < -708.0 else value
    return math.inf if x > 709.0 else value


@numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)
def tanh(x: float) -> float:
    """Compute the hyperbolic tangent, in a form that vectorises."""
    scale, rest = _exp_parts(2 * abs(x))
    grown = (scale - 1.0) + scale * rest
    return math.copysign(1.0 if abs(x) > 20.0 else grown / (grown + 2.0), x)
