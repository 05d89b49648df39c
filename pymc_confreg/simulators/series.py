"""How each of PyMC's time series goes on from its last state."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph.basic import Variable

from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Value, ancestors, apply, elementwise
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.noise import Draw, normal, valid_scale
from pymc_confreg.compilation.recurrence import Loop, recur
from pymc_confreg.simulators.continuation import Continuation, resume


@dataclass
class Series:
    """A random variable whose past is known, and what is needed to continue it.

    A rule may add to ``states``: outputs, by suffix, that hold one of so many hidden states per
    step. It sets ``dtype`` if the future's is not the variable's.
    """

    variable: Variable
    past: Value
    axis: int
    lower: Lowering
    ahead: Continuation
    states: dict[str, tuple[Value, int]] = field(default_factory=dict)
    dtype: str | None = None

    @property
    def inputs(self) -> Sequence[Variable]:
        """The inputs of the variable's node."""
        return self.variable.owner.inputs

    def lagged(self, lag: int) -> Value:
        """Return the value ``lag`` steps before the first new one."""
        return self.ahead.fitted(self.past.take(-lag, self.axis))


@functools.singledispatch
def time_axis(op: Any, variable: Variable) -> int | None:
    """Return the axis along which a variable is a time series; None if it is not one."""
    return None


for _kind in (AutoRegressiveRV, GARCH11RV, EulerMaruyamaRV, RandomWalkRV):
    time_axis.register(_kind, lambda op, variable: variable.ndim - op.ndim_supp)


@functools.singledispatch
def aligned_draws(op: Any, variable: Variable, model: Any, posterior: xr.Dataset) -> xr.Dataset:
    """Return the draws with any arbitrary numbering, such as that of hidden states, made to agree."""
    return posterior


@functools.singledispatch
def continue_series(op: Any, series: Series) -> Value:
    """Return a variable's next steps. By default, those of its definition, which may be a ``scan``."""
    definition = series.lower.definition(series.variable)
    # Undo what a scan's result is usually wrapped in, to find which of its outputs the variable is.
    inner, past, axis = definition, series.past, series.axis
    while True:
        step = inner.operation
        if (
            isinstance(step, ops.Shuffle)
            and len(step.order) == len(inner.inputs[0].shape)
            and "x" not in step.order
        ):
            past = apply(ops.Shuffle(tuple(np.argsort(step.order).tolist())), past)
            inner, axis = inner.inputs[0], step.order[axis]
        elif isinstance(step, ops.Join) and step.axis == axis:
            inner = inner.inputs[-1]
        elif isinstance(step, ops.Index) and axis == 0 and _is_tail(step, inner):
            inner = inner.inputs[0]
        else:
            break
    if isinstance(step, ops.Accumulate) and step.axis == axis:
        last = series.ahead.fitted(past.take(slice(-1, None), axis))
        running = apply(step, series.ahead(inner.inputs[0], axis))
        series.ahead.futures[inner, axis] = elementwise(step.ufunc, last, running)
    elif isinstance(step, ops.Pick) and isinstance(inner.inputs[0].operation, Loop) and axis == 0:
        (loop,) = inner.inputs
        known = [past if i == step.which else None for i in range(len(loop.probe))]
        series.ahead.futures[loop, 0] = resume(series.ahead, loop, known)
    future = series.ahead(definition, series.axis)
    noise = [
        {v for v in ancestors([x], lambda v: bool(v.name)) if isinstance(v.operation, Draw)}
        for x in (definition, future)
    ]
    if noise[0] & noise[1]:
        raise series.ahead.refuse(
            future,
            "its steps share noise that is not in the trace. Make that noise a variable of the "
            "model.",
        )
    return future


def _is_tail(index: ops.Index, value: Value) -> bool:
    first, length = index.pattern[0], value.inputs[0].shape[0]
    return (
        len(index.pattern) == 1 and first is not None and first.indices(length)[1:] == (length, 1)
    )


@continue_series.register
def _random_walk(op: RandomWalkRV, series: Series) -> Value:
    innovations = series.lower(series.inputs[1])

    def step(state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        one_step = Continuation(1, series.ahead.named)
        one_step.owners = series.ahead.owners
        x = state[0] + one_step(innovations, 0)
        return [x], [x]

    start = series.lagged(1).expand(0)
    return recur(step, [start], [], series.ahead.steps)[0].take(0, 1).move(0, series.axis)


@continue_series.register
def _autoregression(op: AutoRegressiveRV, series: Series) -> Value:
    rho, sigma = map(series.lower, series.inputs[:2])
    weights = [
        rho.take(i if rho.shape[-1] > 1 else 0) for i in range(op.constant_term + op.ar_order)
    ]

    def step(lags: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        x = valid_scale(sigma) * normal(lags[0].shape)
        for weight, lag in zip(weights[op.constant_term :], lags, strict=True):
            x = x + weight * lag
        x = x + weights[0] if op.constant_term else x
        return [x, *lags[:-1]], [x]

    start = [series.lagged(lag) for lag in range(1, op.ar_order + 1)]
    return recur(step, start, [], series.ahead.steps)[0].move(0, -1)


@continue_series.register
def _garch(op: GARCH11RV, series: Series) -> Value:
    omega, alpha, beta, first_sd = map(series.lower, series.inputs[:4])
    batch = series.past.shape[:-1]

    def following(variance: Value, y: Value) -> Value:
        return omega + alpha * y * y + beta * variance

    def replay(state: list[Value], item: list[Value]) -> tuple[list[Value], list[Value]]:
        variance = following(state[0], item[0])
        return [variance], [variance]

    def step(state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        y = elementwise(np.sqrt, state[0]) * normal(batch)
        return [following(state[0], y)], [y]

    start = (first_sd * first_sd).broadcast(batch)
    (variances,) = recur(replay, [start], [series.past.move(-1, 0)], series.past.shape[-1])
    return recur(step, [series.ahead.fitted(variances.take(-1, 0))], [], series.ahead.steps)[
        0
    ].move(0, -1)


@continue_series.register
def _euler_maruyama(op: EulerMaruyamaRV, series: Series) -> Value:
    parameters = series.inputs[2:-1]
    for variable in (*parameters, pt.as_tensor(op.dt)):
        series.lower(variable)

    def step(state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        x, noise = (pt.tensor(dtype="float64", shape=state[0].shape) for _ in range(2))
        series.lower.known |= {x: state[0], noise: normal(state[0].shape)}
        drift, diffusion = op.sde_fn(x, *parameters)
        following = series.lower(x + op.dt * drift + pt.sqrt(op.dt) * diffusion * noise)
        return [following], [following]

    return recur(step, [series.lagged(1)], [], series.ahead.steps)[0].move(0, -1)
