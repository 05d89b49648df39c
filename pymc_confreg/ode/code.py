"""Machine code for a graph and its slopes. It reads and writes the rows of one array."""

import functools
import hashlib
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import pushforward
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_confreg.compilation.graph import Program, Value, constant, placeholder
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.scalar import NotUnrollableError, c_function, compile_step, unroll

# An ODE's field runs thousands of times per solve, so longer code still pays for its compiling.
_MOST_STATEMENTS = 2500


def size_of(variables: Sequence[Variable]) -> int:
    """Count the entries of some variables whose shapes are static."""
    return sum(int(np.prod(variable.type.shape)) for variable in variables)


def flat(variables: Sequence[Variable]) -> Variable:
    """Join variables into one vector."""
    return pt.concatenate([pt.zeros(0, "float64"), *(one.flatten() for one in variables)])


def placeholders(inputs: Sequence[Variable]) -> dict[Variable, Value]:
    """Stand in for some inputs. Zeros are a valid index into any table."""
    return {variable: placeholder(np.zeros((*variable.type.shape, 1))) for variable in inputs}


def _unpacked(vector: Any, variables: Sequence[Variable]) -> dict[Variable, Any]:
    ends = [size_of(variables[:i]) for i in range(len(variables) + 1)]
    return {v: vector[ends[i] : ends[i + 1]].reshape(v.type.shape) for i, v in enumerate(variables)}


def along(value: Variable, inputs: Sequence[Variable], directions: Sequence[Variable]) -> Variable:
    """Differentiate in a direction."""
    # Through one vector: given several inputs, PyTensor 3.4's pushforward silently drops terms,
    # as in (a − b x) y.
    shape = (size_of(inputs),)
    vector = pt.tensor(shape=shape, dtype="float64")
    packed = graph_replace(value, _unpacked(vector, inputs), strict=False)
    direction = pt.specify_shape(flat(directions), shape)
    slope = pushforward(packed, vector, direction, disconnected_outputs="ignore")
    return graph_replace(slope, {vector: pt.specify_shape(flat(inputs), shape)}, strict=False)


class Code:
    """Reads ``inputs``, and writes ``vector`` and then its slope by each entry of ``by``.

    Each value is a row of ``width`` lanes. Small graphs are unrolled to source, and others are left
    for PyTensor to compile. It pickles.

    Attributes
    ----------
    name : str
        The same in every process for the same source.
    """

    def __init__(
        self, inputs: Sequence[Variable], vector: Variable, by: Sequence[Variable], width: int
    ) -> None:
        directions = [variable.type() for variable in by]
        slope = along(vector, by, directions) if by else vector
        given = placeholders(inputs)
        lower = Lowering(given)
        columns = [lower(vector)]
        for unit in np.eye(size_of(by)):
            parts = _unpacked(unit, directions)
            columns.append(lower.branch({v: constant(part) for v, part in parts.items()})(slope))
        program = Program(list(given.values()), columns)
        shapes = [value.shape for value in given.values()]
        self.source: str | None = None
        self.graph: Any = None
        try:
            self.source = unroll(program, shapes, width, _MOST_STATEMENTS, sparse=True)
        except NotUnrollableError:
            self.graph = (inputs, vector, directions, slope, columns[0].size, width)
        self.name = hashlib.sha256((self.source or str(uuid.uuid4())).encode()).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "graph": self.graph, "name": self.name}

    @functools.cached_property
    def _compiled(self) -> Any:
        if self.source:
            return compile_step(self.source)
        return c_function(_through_pytensor(*self.graph), cache=False)

    @property
    def address(self) -> int:
        """Where the code is, in this process."""
        return int(self._compiled.address)


def _through_pytensor(
    inputs: Sequence[Variable],
    vector: Variable,
    directions: Sequence[Variable],
    slope: Variable,
    size: int,
    width: int,
) -> Any:
    n_in, n_columns = size_of(inputs), size_of(directions)
    packed, direction = pt.dvector(), pt.dvector()
    pieces = _unpacked(packed, inputs) | _unpacked(direction, directions)
    outputs = graph_replace([vector, slope], pieces, strict=False)
    options = {"mode": "NUMBA", "on_unused_input": "ignore"}
    compiled = pytensor.function([packed, direction], outputs, **options).vm.jit_fn

    def step(work: Any) -> None:
        values, unit = np.empty(n_in), np.zeros(max(n_columns, 1))
        for lane in range(width):
            for i in range(size * (1 + n_columns)):
                work[(n_in + i) * width + lane] = np.nan
            for column in range(max(n_columns, 1)):
                for i in range(n_in):
                    values[i] = work[i * width + lane]
                unit[:] = 0.0
                unit[column] = 1.0
                try:
                    results, slopes = compiled(values, unit)
                except Exception:  # Such as an index past the end of a table; the solve fails.
                    break
                for i in range(size):
                    work[(n_in + i) * width + lane] = results[i]
                    if n_columns:
                        work[(n_in + (1 + column) * size + i) * width + lane] = slopes[i]

    return step
