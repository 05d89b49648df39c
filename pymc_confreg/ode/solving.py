"""A differentiable ODE solve for use inside a PyMC model."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_confreg.arrays import Array
from pymc_confreg.caching import source_version
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.backend import numba_njit, register_funcify_and_cache_key
from pymc_confreg.compilation.graph import Value, apply, constant, required
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.rules.registry import lower_operation
from pymc_confreg.compilation.scalar import define, jit
from pymc_confreg.errors import LimitError, ModelError, check_count
from pymc_confreg.forecasting.growth import Axis, Ties, connect
from pymc_confreg.ode import runge_kutta
from pymc_confreg.ode.field import Field, Step, read_times
from pymc_confreg.ode.problem import MAX_STEPS, check_positive
from pymc_confreg.simulators.compiled import as_tensor

_ENTRY = """def solve(y0, parameters, t0, times, rtol, atol, max_steps, max_step):
    return inner(y0, parameters, t0, times, rtol, atol, max_steps, max_step)"""


@functools.lru_cache(maxsize=64)
def _compiled(step: str | Step, d: int, n_parameters: int, with_gradient: bool) -> Any:
    """Compile the solver of a field, given as its source if it has one: only then can it be kept on disk."""
    field = define(step, key=None) if isinstance(step, str) else step.function
    inner = runge_kutta.solver(field, d, n_parameters, (d + n_parameters) * with_gradient)
    key = (
        f"{step} {d} {n_parameters} {with_gradient} {source_version(__name__)}"
        if isinstance(step, str)
        else None
    )
    return jit(define(_ENTRY, key, inner=inner), cache=key is not None)


class Solve(Op):
    """From y0, the parameters and the times to the solution and its sensitivities, (time, column, state)."""

    def __init__(
        self,
        step: Step,
        d: int,
        n_parameters: int,
        t0: float,
        limits: tuple[float, float, int, float],
    ) -> None:
        self.step = step
        self.d = d
        self.n_parameters = n_parameters
        self.t0 = t0
        self.limits = limits
        self.step_error = limits[0]

    def __str__(self) -> str:
        return "ODESolve"

    def compiled(self, with_gradient: bool) -> Any:
        """Return the solver."""
        return _compiled(self.step.source or self.step, self.d, self.n_parameters, with_gradient)

    def make_node(self, y0: Variable, parameters: Variable, times: Variable) -> Apply:
        """Give the solution, and its derivatives by y0 and the parameters."""
        shapes = [
            (times.type.shape[0], *columns, self.d)
            for columns in ((), (self.d + self.n_parameters,))
        ]
        return Apply(
            self,
            [y0, parameters, times],
            [pt.tensor(dtype="float64", shape=shape) for shape in shapes],
        )

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Solve."""
        y0, parameters, times = map(np.array, inputs)
        both = self.compiled(True)(y0, parameters, self.t0, times, *self.limits)
        outputs[0][0], outputs[1][0] = both[:, 0].copy(), both[:, 1:].copy()

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        """Weigh the sensitivities."""
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError("cr.ode.solve has first derivatives only.")
        gradient = (cotangents[0][:, None] * outputs[1]).sum(axis=(0, 2))
        return [gradient[: self.d], gradient[self.d :], grad_not_implemented(self, 2, inputs[2])]


@register_funcify_and_cache_key(Solve)
def _numba_solve(op: Solve, **_: Any) -> tuple[Any, str | None]:
    run, t0, (rtol, atol, max_steps, max_step) = op.compiled(True), op.t0, op.limits

    @numba_njit
    def solve(y0: Array, parameters: Array, times: Array) -> tuple[Array, Array]:
        both = run(y0.copy(), parameters.copy(), t0, times.copy(), rtol, atol, max_steps, max_step)
        return both[:, 0].copy(), both[:, 1:].copy()

    described = (
        f"{op.step.source} {op.d} {op.n_parameters} {t0} {op.limits} {source_version(__name__)}"
    )
    return solve, op.step.source and hashlib.sha256(described.encode()).hexdigest()


@dataclass
class _Solutions(ops.Operation):
    op: Solve

    def __call__(self, y0: Array, parameters: Array, times: Array) -> Array:
        op, lanes, run = self.op, ops.widest([y0, parameters, times]), self.op.compiled(False)
        y0, parameters, times = (
            np.array(ops.spread(x, lanes).T, float, order="C") for x in (y0, parameters, times)
        )
        read_times(times[0], op.t0)
        solutions = [
            run(y0[i], parameters[i], op.t0, times[i], *op.limits)[:, 0] for i in range(lanes)
        ]
        return np.moveaxis(np.array(solutions), 0, -1)


@lower_operation.register
def _lower(op: Solve, node: Apply, *inputs: Value) -> list[Value]:
    return [required(apply(_Solutions(op), *inputs)), constant(np.nan)]


@connect.register
def _along_its_times(op: Solve, node: Apply, ties: Ties) -> None:
    time = Axis(node.outputs[0])
    ties.tie(time, Axis(node.inputs[2]))
    ties.tie(time, Axis(node.outputs[1]))
    ties.integrated.add(time)
    ties.unknown_axes.add(Axis(node.outputs[0], 1))


def solve(
    f: Callable[..., Any],
    *,
    y0: Any,
    times: Any,
    params: Mapping[str, Any] | None = None,
    t0: float | None = None,
    rtol: float = 1e-6,
    atol: float = 1e-9,
    max_steps: int = 10_000,
    max_step: float | None = None,
) -> Variable:
    """Solve y′ = f(y, t, p) inside a PyMC model, with error control and gradients.

    The method is explicit (Dormand–Prince), so a very stiff problem runs out of steps. A solve that
    fails is NaN, and the sampler rejects that proposal.

    Parameters
    ----------
    f : callable
        ``f(y, t, p)``, written in PyTensor. ``y`` is a vector, and ``p`` has the entries of
        ``params``.
    y0 : tensor_like
        The state at ``t0``.
    times : array_like or pm.Data
        Rising output times. Make them ``pm.Data`` to forecast at others.
    params : mapping of str to tensor_like, optional
        Every variable of the model that ``f`` uses.
    t0 : float, optional
        By default ``times[0]`` as it is now; new times do not move it.
    rtol, atol : float
        The tolerances of one step.
    max_steps : int
        Up to 100,000, beyond those that ``max_step`` forces.
    max_step : float, optional
        As for :func:`pymc_confreg.from_ode`.

    Returns
    -------
    TensorVariable
        Shaped (time, state).

    Examples
    --------
    >>> y = cr.ode.solve(lambda y, t, p: -p["rate"] * y, y0=1.0, times=[0, 1, 2], params={"rate": 0.5})
    >>> y.eval().round(4).ravel()
    array([1.    , 0.6065, 0.3679])
    """
    check_positive(max_step=max_step, rtol=rtol, atol=atol)
    if check_count("max_steps", max_steps) > MAX_STEPS:
        raise LimitError(f"max_steps may be up to {MAX_STEPS:,}; got {max_steps:,}.")
    lower = Lowering()
    given = {name: as_tensor(value).astype("float64") for name, value in (params or {}).items()}

    def shape_of(variable: Variable) -> tuple[int, ...]:
        return (
            tuple(variable.shape.eval(mode="FAST_COMPILE").tolist())
            if None in variable.type.shape
            else variable.type.shape
        )

    now, t0 = read_times(lower(times).data if isinstance(times, Variable) else times, t0)
    times = (times if isinstance(times, Variable) else pt.as_tensor(now)).astype("float64")
    y0 = as_tensor(y0).astype("float64")
    field = Field(f, shape_of(y0), list(given), lambda name: shape_of(given[name]))

    def example(variable: Variable) -> Value:
        try:
            return lower(variable)
        except ModelError:
            return constant(np.ones(shape_of(variable)))

    longest = field.longest_step(
        max_step, example(y0), [example(given[name]) for name in field.names], t0, now[-1]
    )
    n_parameters = sum(field.sizes[2:])
    parameters = pt.concatenate(
        [pt.zeros(0, "float64"), *(given[name].flatten() for name in field.names)]
    )
    op = Solve(
        field.step(1, by_parameters=True),
        field.d,
        n_parameters,
        t0,
        (float(rtol), float(atol), int(max_steps), longest),
    )
    return op(
        pt.specify_shape(y0.flatten(), (field.d,)),
        pt.specify_shape(parameters, (n_parameters,)),
        times,
    )[0]
