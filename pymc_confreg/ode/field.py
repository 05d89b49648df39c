"""A vector field ``f(y, t, p)``: its derivatives, and machine code for them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import pushforward
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.compilation.graph import Program, Value, constant, join, placeholder
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.scalar import (
    NotUnrollableError,
    c_function,
    compile_step,
    define,
    unroll,
)
from pymc_confreg.errors import ConfregError, LimitError, ModelError, listing
from pymc_confreg.simulators.compiled import as_tensor
from pymc_confreg.simulators.function import Parameters

MAX_DIMENSION = 200
# An ODE's field runs thousands of times per solve, so longer code still pays for its compiling.
_MOST_STATEMENTS = 2500
_SCANNED, _FEWEST_STEPS = 1 << 15, 256


def read_times(times: Any, t0: Any) -> tuple[Array, float]:
    """Check output times, and find the start."""
    if np.asarray(times).dtype.kind not in "iuf":
        raise ConfregError(
            "times must be numbers in the ODE's unit of time. Convert dates, as with (dates - "
            "dates[0]).days."
        )
    times = np.array(as_floats(times))
    if (
        times.ndim != 1
        or not len(times)
        or not np.isfinite(times).all()
        or (np.diff(times) < 0).any()
    ):
        raise ConfregError(
            "times must be a rising sequence of finite numbers. Sort them, and drop any NaN."
        )
    t0 = times[0] if t0 is None else t0
    if not times[0] >= t0 > -np.inf:
        raise ConfregError(
            f"times start at {times[0]}, before t0 = {t0}, where y0 holds. Pass later times, or "
            "an earlier t0."
        )
    return times, float(t0)


def _check_argument_order(f: Callable[..., Any]) -> None:
    """Refuse ``solve_ivp``'s order, which with one state would run and solve another equation."""
    names = list(inspect.signature(f).parameters)
    if names[:1] in (["t"], ["time"]) and names[1:2] in (["y"], ["x"], ["u"], ["z"], ["state"]):
        raise ModelError(
            f"f takes ({', '.join(names)}), but is called as f(y, t, p). Put the state first."
        )


class Field:
    """Traces ``f`` once. ``shape_of(name)`` gives the shape of a parameter that it asks for."""

    def __init__(
        self,
        f: Callable[..., Any],
        y_shape: tuple[int, ...],
        names: list[str],
        shape_of: Callable[[str], Any],
    ) -> None:
        if len(y_shape) > 1 or y_shape == (0,):
            raise ConfregError(
                f"y0 must be a number or a vector; it has shape {y_shape}. Flatten it, and "
                "reshape inside f."
            )
        _check_argument_order(f)
        self.d = int(np.prod(y_shape))
        if self.d > MAX_DIMENSION:
            raise LimitError(f"An ODE may have up to {MAX_DIMENSION} states; this has {self.d}.")
        self.y, self.t = pt.tensor(shape=(self.d,), dtype="float64"), pt.dscalar()
        p = Parameters(
            names,
            lambda name: pt.tensor(shape=shape_of(name), dtype="float64"),
            "params or the trace",
        )
        try:
            rate = as_tensor(f(self.y, self.t, p)).astype("float64").flatten()
        except (TypeError, IndexError) as error:
            raise ModelError(
                f"f(y, t, p) must be written in PyTensor, with pt.where for if: {error}"
            ) from error
        self.names, self.parameters = list(p.used), list(p.used.values())
        self.inputs = [self.y, self.t, *self.parameters]
        self.sizes = [int(np.prod(variable.type.shape)) for variable in self.inputs]
        if strays := [
            v for v in graph_inputs([rate]) if v not in self.inputs and not isinstance(v, Constant)
        ]:
            named = listing([v.name for v in strays if v.name] or ["a random variable"])
            raise ModelError(f"f uses {named} directly. Pass it in params, and read it as p[name].")
        given = Lowering(self._placeholders())(rate).shape
        if given != (self.d,):
            raise ModelError(
                f"f must return {self.d} rates, one for each state; it returned {given[0]}."
            )
        self.rate = pt.specify_shape(rate, (self.d,))

    def _placeholders(self) -> dict[Variable, Value]:
        return {
            variable: placeholder(np.ones((*variable.type.shape, 1))) for variable in self.inputs
        }

    def _along(
        self, value: Variable, inputs: list[Variable], directions: list[Variable]
    ) -> Variable:
        """Differentiate in a direction."""
        # Through one vector: given several inputs, PyTensor 3.4's pushforward silently drops terms,
        # as in (a − b x) y.
        point, direction = (
            pt.concatenate([v.flatten() for v in variables]) for variables in (inputs, directions)
        )
        vector = pt.tensor(
            shape=(sum(int(np.prod(v.type.shape)) for v in inputs),), dtype="float64"
        )
        packed = graph_replace(value, _unpacked(vector, inputs), strict=False)
        slope = pushforward(
            packed,
            vector,
            pt.specify_shape(direction, vector.type.shape),
            disconnected_outputs="ignore",
        )
        return graph_replace(
            slope, {vector: pt.specify_shape(point, vector.type.shape)}, strict=False
        )

    def taylor(self, y0: Value, t0: float, parameters: list[Value], order: int) -> Value:
        """Lower the solution's derivatives at the start, shaped (order + 1, d)."""
        derivatives = [self.y, self.rate]
        direction = self.y.type()
        for _ in range(order - 1):
            derivative = self._along(
                derivatives[-1], [self.y, self.t], [direction, pt.ones((), "float64")]
            )
            derivatives.append(graph_replace(derivative, {direction: self.rate}, strict=False))
        lower = Lowering(
            dict(zip(self.inputs, [y0.reshape([self.d]), constant(t0), *parameters], strict=True))
        )
        return join([lower(derivative).expand(0) for derivative in derivatives], 0)

    def longest_step(
        self, max_step: float | None, y0: Value, parameters: list[Value], t0: float, end: float
    ) -> float:
        """Return ``max_step``, or else a step too short to jump over anything that ``f`` does in time.

        Error control cannot notice a dose that no step lands on, so ``f`` is scanned, at example
        values.
        """
        if max_step is not None or end <= t0 or self.t not in graph_inputs([self.rate]):
            return float(max_step or np.inf)
        given = self._placeholders()
        # Beside the start, where terms that are multiplied by a state of 0 show too.
        examples = [
            1.01 * y0.probe.reshape(-1, 1) + 0.01,
            np.linspace(t0, end, _SCANNED + 1),
            *(p.probe for p in parameters),
        ]
        (rates,) = Program(list(given.values()), [Lowering(given)(self.rate)])(examples)
        variation = lambda samples: np.nansum(np.abs(np.diff(samples)), axis=-1)
        stride = _SCANNED // _FEWEST_STEPS
        while stride > 1 and any(
            (variation(rates[:, i::stride]) < 0.98 * variation(rates)).any() for i in range(stride)
        ):
            stride //= 2
        return stride * (end - t0) / _SCANNED

    def step(self, width: int, by_parameters: bool) -> Step:
        """Make code that reads y, t and the parameters, and writes f, then its derivative by each y (and parameter)."""
        inputs = [self.y, *self.parameters] if by_parameters else [self.y]
        directions = [variable.type() for variable in inputs]
        slope = self._along(self.rate, inputs, directions)
        sizes = [int(np.prod(variable.type.shape)) for variable in inputs]
        units = [
            {
                v: part.reshape(v.type.shape)
                for v, part in zip(directions, np.split(unit, np.cumsum(sizes)[:-1]), strict=True)
            }
            for unit in np.eye(sum(sizes))
        ]
        given = self._placeholders()
        primal = Lowering(given)
        columns = [primal(self.rate)]
        columns += [
            primal.branch({v: constant(part) for v, part in unit.items()})(slope) for unit in units
        ]
        program = Program(list(given.values()), columns)
        shapes = [value.shape for value in given.values()]
        try:
            return Step(unroll(program, shapes, width, _MOST_STATEMENTS, sparse=True))
        except NotUnrollableError:
            return Step(None, (self.inputs, self.rate, directions, slope, width))


class Step:
    """The code of a field: unrolled source, or else a graph for PyTensor to compile. It pickles."""

    def __init__(self, source: str | None, graph: Any = None) -> None:
        self.source, self.graph = source, graph

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "graph": self.graph}

    @functools.cached_property
    def function(self) -> Any:
        """The step as a function that numba can compile."""
        if self.source:
            return define(self.source, key=self.source)
        inputs, rate, directions, slope, width = self.graph
        n_in, d = sum(int(np.prod(v.type.shape)) for v in inputs), rate.type.shape[0]
        n_columns = sum(int(np.prod(v.type.shape)) for v in directions)
        packed, direction = pt.dvector(), pt.dvector()
        pieces = _unpacked(packed, inputs) | _unpacked(direction, directions)
        outputs = graph_replace([rate, slope], pieces, strict=False)
        compiled = pytensor.function(
            [packed, direction], outputs, mode="NUMBA", on_unused_input="ignore"
        ).vm.jit_fn

        def step(work: Any) -> None:
            values, unit = np.empty(n_in), np.zeros(n_columns)
            for lane in range(width):
                for column in range(n_columns):
                    for i in range(n_in):
                        values[i] = work[i * width + lane]
                    unit[:] = 0.0
                    unit[column] = 1.0
                    rates, slopes = compiled(values, unit)
                    for i in range(d):
                        work[(n_in + i) * width + lane] = rates[i]
                        work[(n_in + (1 + column) * d + i) * width + lane] = slopes[i]

        return step

    @functools.cached_property
    def c_function(self) -> Any:
        """The step, compiled to be called by its address."""
        return compile_step(self.source) if self.source else c_function(self.function, cache=False)


def _unpacked(vector: Variable, variables: list[Variable]) -> dict[Variable, Variable]:
    ends = np.cumsum([0] + [int(np.prod(v.type.shape)) for v in variables])
    return {v: vector[ends[i] : ends[i + 1]].reshape(v.type.shape) for i, v in enumerate(variables)}


def packed(values: list[Value]) -> Value:
    """Join parameters into one vector."""
    return join([constant(np.zeros(0)), *(value.reshape([value.size]) for value in values)], 0)
