"""Pieces of kernels that plain numba cannot express, or cannot vectorise."""

import math
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic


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
