"""Eight floats as one numba value, so that a kernel written for one solve does eight in lock-step.

Arrays end in an axis of ``WIDTH`` lanes; ``get`` and ``put`` index all axes before it, with no
bounds check.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_lanes = _LanesType()


def _as_vector(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, _VECTOR(None), ir.VectorType(ir.IntType(32), WIDTH)(None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, index_kind = signature.args[:2]
    is_tuple = isinstance(index_kind, types.BaseTuple)
    given = (
        zip(cgutils.unpack_tuple(builder, arguments[1]), index_kind, strict=True)
        if is_tuple
        else [(arguments[1], index_kind)]
    )
    index = [context.cast(builder, value, own, types.intp) for value, own in given] + [
        context.get_constant(types.intp, 0)
    ]
    array = context.make_array(kind)(context, builder, arguments[0])
    shape = [
        *cgutils.unpack_tuple(builder, array.shape)[:-1],
        context.get_constant(types.intp, WIDTH),
    ]
    pointer = cgutils.get_item_pointer2(context, builder, array.data, shape, None, "C", index)
    return builder.bitcast(pointer, _VECTOR.as_pointer())


@intrinsic
def get(_: Any, array: Any, index: Any) -> Any:
    """Load the lanes at an index of a contiguous array."""
    assert array.layout == "C"
    return _lanes(array, index), lambda c, builder, s, a: builder.load(
        _address(c, builder, s, a), align=8, typ=_VECTOR
    )


@intrinsic
def put(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store lanes, or one float in all of them."""
    assert array.layout == "C"

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            _as_vector(builder, arguments[2]),
            _address(context, builder, signature, arguments),
            align=8,
        )

    return types.void(array, index, value), generate


@intrinsic
def full(_: Any, value: Any) -> Any:
    """Repeat a float."""
    return _lanes(types.float64), lambda c, builder, s, arguments: _as_vector(builder, arguments[0])


@intrinsic
def where_positive(_: Any, test: Any, yes: Any, no: Any) -> Any:
    """Choose, lane by lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        test, yes, no = (_as_vector(builder, argument) for argument in arguments)
        return builder.select(builder.fcmp_ordered(">", test, _VECTOR(None)), yes, no)

    return _lanes(test, yes, no), generate


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """Take square roots."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        root = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.sqrt.v{WIDTH}f64"
        )
        return builder.call(root, arguments)

    return _lanes(_lanes), generate


def _define(operation: Callable[..., Any], instruction: str) -> None:
    pairs = [(_lanes, _lanes), (_lanes, types.float64), (types.float64, _lanes)]
    type_callable(operation)(lambda _: lambda a, b: _lanes if (a, b) in pairs else None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(
            *(_as_vector(builder, a) for a in arguments), flags=["contract"]
        )

    for pair in pairs:
        lower_builtin(operation, *pair)(generate)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)
