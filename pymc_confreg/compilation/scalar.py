"""Unrolling a small program to scalar code, compiled for a tile of lanes.

The code is a C function of one array, in which row i, of ``width`` lanes, is input or output number
i. Its text holds only numbers and our own names, never a user's.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pytensor
from numba.core.ccallback import CFunc

from pymc_confreg.arrays import Array
from pymc_confreg.caching import keep_on_disk, source_version
from pymc_confreg.compilation import machine
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Program

# Past this, numba takes longer to compile than a default run takes in NumPy.
MAX_STATEMENTS = 600

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}
_STEP_SIGNATURE = (numba.types.CPointer(numba.float64),), numba.void

_COMPARISONS = {
    "less": "<",
    "greater": ">",
    "less_equal": "<=",
    "greater_equal": ">=",
    "equal": "==",
}
_UNARY = (
    "sqrt log log1p log2 log10 expm1 sin cos tan arcsin arccos arctan sinh cosh arcsinh arctanh"
)
_UNARY += " absolute sign floor ceil trunc rint"
_TEMPLATES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "floor_divide": "{} // {}",
    "remainder": "{} % {}",
    "power": "{} ** {}",
    "negative": "-{}",
    "square": "{0} * {0}",
    "reciprocal": "1.0 / {}",
    "exp": "exp({})",
    "tanh": "tanh({})",
    "expit": "1.0 / (1.0 + exp(-{}))",
    "softplus": "np.logaddexp(0.0, {})",
    "erf": "math.erf({})",
    "erfc": "math.erfc({})",
    "where": "select({}, {}, {})",
    "not_equal": "np.float64({} != {})",
    "logical_and": "np.float64(({} != 0) & ({} != 0))",
    "logical_or": "np.float64(({} != 0) | ({} != 0))",
    "logical_not": "np.float64({} == 0)",
    "logical_xor": "np.float64(({} != 0) != ({} != 0))",
    "clip": "select({0} < {1}, {1}, select({0} > {2}, {2}, {0}))",
    "as_float": "{}",
    "wrap": "{0} - {2} * np.floor(({0} - {1}) / {2})",
    "log1mexp": "select({0} < -math.log(2), np.log1p(-exp({0})), np.log(-np.expm1({0})))",
    "isinf": "np.float64(np.isinf({}))",
    "isnan": "np.float64(np.isnan({}))",
    **{name: f"np.float64({{}} {sign} {{}})" for name, sign in _COMPARISONS.items()},
    **{name: f"np.{name}({{}})" for name in _UNARY.split()},
    **{name: f"np.{name}({{}}, {{}})" for name in ("maximum", "minimum", "arctan2")},
}
_REARRANGING = (
    ops.Shuffle,
    ops.Reshape,
    ops.Broadcast,
    ops.Join,
    ops.Update,
    ops.Accumulate,
    ops.MatMul,
)


class NotUnrollableError(Exception):
    """The program is too large for scalar code, or has an operation that has none."""


class Symbol:
    """A scalar that the generated code will hold."""

    def __init__(self, tape: Tape, name: str) -> None:
        self.tape, self.name = tape, name

    def __add__(self, other: Any) -> Any:
        return self.tape.emit("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return self.tape.emit("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__


class Tape:
    """The statements written so far, each once."""

    def __init__(self, most: int, sparse: bool) -> None:
        self.statements: dict[str, Symbol] = {}
        self.most, self.sparse = most, sparse

    def assign(self, expression: str) -> Symbol:
        """Name an expression."""
        if len(self.statements) > self.most:
            raise NotUnrollableError
        return self.statements.setdefault(expression, Symbol(self, f"v{len(self.statements)}"))

    def emit(self, name: str, *arguments: Any) -> Any:
        """Write one scalar operation, unless it changes nothing."""
        if name not in _TEMPLATES:
            raise NotUnrollableError
        for fixed, other in (arguments, arguments[::-1]) if name in ("add", "multiply") else ():
            if not isinstance(fixed, Symbol) and fixed == (name == "multiply"):
                return other
            if self.sparse and not isinstance(fixed, Symbol) and fixed == 0:
                return 0.0
        if (
            self.sparse
            and name == "divide"
            and not isinstance(arguments[0], Symbol)
            and arguments[0] == 0
        ):
            return 0.0
        if name == "power" and not isinstance(arguments[1], Symbol) and arguments[1] in range(1, 9):
            return functools.reduce(lambda a, b: a * b, [arguments[0]] * int(arguments[1]))
        return self.assign(_TEMPLATES[name].format(*map(_text, arguments)))

    def run(self, operation: ops.Operation, *arrays: Array) -> Array:
        """Apply an operation to arrays of symbols and numbers."""
        if isinstance(operation, ops.Required):
            return arrays[0]
        if isinstance(operation, ops.Map):
            return self._elementwise(operation.name, operation.function, len(arrays))(*arrays)
        if isinstance(operation, ops.Reduce) and all(arrays[0].shape):
            folded = arrays[0]
            pair = self._elementwise(operation.ufunc.__name__, operation.ufunc, 2)
            for axis in sorted(operation.axes, reverse=True):
                folded = pair.reduce(folded, axis=axis)
            return folded
        if isinstance(operation, ops.Index) and all(index.dtype != object for index in arrays[1:]):
            return operation(*arrays)
        if isinstance(operation, _REARRANGING):
            return operation(*(array.astype(object) for array in arrays))
        raise NotUnrollableError

    def _elementwise(self, name: str, function: Any, count: int) -> np.ufunc:
        def one(*arguments: Any) -> Any:
            if any(isinstance(argument, Symbol) for argument in arguments):
                return self.emit(name, *arguments)
            return float(function(*map(np.float64, arguments)))

        return np.frompyfunc(one, count, 1)


def _text(item: Any) -> str:
    return item.name if isinstance(item, Symbol) else f"({float(item)!r})"


def unroll(
    program: Program,
    shapes: Sequence[Sequence[int]],
    width: int,
    most: int = MAX_STATEMENTS,
    sparse: bool = False,
    series: int = 1,
    n_in_place: int = 0,
) -> str:
    """Write the source of a program whose inputs have ``shapes``.

    If ``sparse``, 0 times anything is 0. ``series`` is how many separate ones the program was
    traced on. The first ``n_in_place`` outputs replace the first inputs, and have no rows of their own.
    """
    if program.largest > most * series:
        raise NotUnrollableError
    tape, inputs, row = Tape(most, sparse), [], 0
    for shape in shapes:
        symbols = [
            tape.assign(f"work[{(row + i) * width} + lane]") for i in range(math.prod(shape))
        ]
        inputs.append(np.array(symbols, dtype=object).reshape(*shape, 1))
        row += len(symbols)
    results = [item for output in program(inputs, run=tape.run) for item in output.ravel()]
    lines = [f"{symbol.name} = {expression}" for expression, symbol in tape.statements.items()]
    n_replaced = sum(math.prod(shape) for shape in shapes[:n_in_place])
    for i, item in enumerate(results):
        target = i if i < n_replaced else row + i - n_replaced
        lines.append(f"work[{target * width} + lane] = {_text(item)}")
    return "\n        ".join([f"def step(work):\n    for lane in range({width}):", *lines])


@numba.njit(forceinline=True)
def _select(condition: float, yes: float, no: float) -> float:
    return yes if condition != 0 else no


def define(source: str, key: str | None, **names: Any) -> Any:
    """Make the one function in ``source``. With a ``key``, numba may keep its code in PyTensor's cache."""
    # The backend takes longer to import than a brief forecast does to make.
    from pymc_confreg.compilation.backend import compile_numba_function_src

    names |= {"np": np, "math": math, "inf": math.inf, "nan": math.nan, "select": _select}
    names |= {"exp": machine.exp, "tanh": machine.tanh, "__name__": __name__}
    key = key and hashlib.sha256(f"{source_version(__name__)} {key}".encode()).hexdigest()
    return compile_numba_function_src(
        source, source[len("def ") : source.index("(")], names, cache_key=key
    )


def jit(function: Any, cache: bool) -> Any:
    """Compile generated code. To ``cache`` it, it must have been defined with a key."""
    return _kept(numba.njit(function, nogil=True, **_OPTIONS), function, cache)


def c_function(step: Any, cache: bool) -> Any:
    """Compile a step for :func:`machine.call_step`. Keep the result while its address is in use."""
    compiled = _kept(CFunc(step, _STEP_SIGNATURE, {}, dict(_OPTIONS)), step, cache)
    compiled.compile()
    return compiled


def _kept(compiled: Any, function: Any, cache: bool) -> Any:
    is_wanted = cache and pytensor.config.numba__cache
    return keep_on_disk(compiled, function) if is_wanted else compiled


@functools.lru_cache(maxsize=256)
def compile_step(source: str) -> Any:
    """Compile unrolled source, or load it from the cache."""
    return c_function(define(source, key=source), cache=True)
