"""How a random variable goes on from its fitted rows."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.random.basic import MvNormalRV

from pymc_confreg.arrays import Array
from pymc_confreg.binding.graph import is_row_by_row
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Value, apply, elementwise, required
from pymc_confreg.compilation.inlining import Inliner
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.noise import Draw, normal, valid_scale
from pymc_confreg.compilation.patchwork import take_rows
from pymc_confreg.compilation.recurrence import recur
from pymc_confreg.compilation.rules.arithmetic import cholesky
from pymc_confreg.compilation.selection import Selection
from pymc_confreg.forecasting.growth import Axis, Ties, connect_series
from pymc_confreg.forecasting.longer import BY_HAND, Rows, refusal
from pymc_confreg.forecasting.resuming import resumption


class HiddenStates(NamedTuple):
    """The states of the new rows, and their laws at the fitted ones, (..., time, state)."""

    path: Value
    past: Value


@dataclass
class Series:
    """A random variable whose past is known, and what is needed to continue it.

    Attributes
    ----------
    written : Variable
        The variable as the model has it.
    fitted, definition : Variable
        What draws it in the fitted model and in the longer one. A scenario is only in the second.
    states : dict of str to HiddenStates
        A rule may add such outputs, by suffix.
    lengths : tuple of int or None
        Set by a rule if each series along the first axis goes on from its own end.
    notes : list of str
        What a rule wants the certificate to say.
    dtype : str or None
        Set by a rule if the future's type is not the variable's.
    reads_past : bool
        Cleared by a rule if the new rows are independent of the old, given their parameters.
    """

    written: Variable
    fitted: Variable
    definition: Variable
    past: Value
    rows: Rows
    lower: Lowering
    selection: Selection
    states: dict[str, HiddenStates] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lengths: tuple[int, ...] | None = None
    dtype: str | None = None
    reads_past: bool = True

    @property
    def inputs(self) -> Sequence[Variable]:
        """The inputs of the longer definition."""
        return self.definition.owner.inputs

    @property
    def axis(self) -> int:
        """The axis of time."""
        return self.rows.axis

    @property
    def steps(self) -> int:
        """The number of new rows."""
        return len(self.rows.new)

    def lagged(self, lag: int) -> Value:
        """Return the value ``lag`` steps before the first new one."""
        return self.past.take(-lag, self.axis)

    def ahead(self, parameter: Value, axis: int) -> Value:
        """Return the new rows of a longer parameter, unless it is broadcast along time."""
        if parameter.shape[axis] == 1:
            return parameter
        return parameter.take(slice(-self.steps, None), axis)


@functools.singledispatch
def continue_series(op: Op, series: Series) -> Value:
    """Return a variable's new rows. By default those of its definition, which may be a ``scan``."""
    whole = series.lower(series.definition)
    resumed = None
    if series.rows.are_appended:
        resumed = resumption(whole, series.lower(series.fitted), series.past, series.rows)
    series.reads_past = resumed is not None
    future = Selection(supplies=False)
    if resumed:
        future.resume(*resumed)
        series.selection.resume(*resumed)
    refuse_shared_noise(series.written.name, whole, series.rows, future)
    return take_rows(whole, series.axis, series.rows.new)


def refuse_shared_noise(name: str, whole: Value, rows: Rows, future: Selection) -> None:
    """Refuse new rows that depend on noise of the fitted ones, since the data has a say in it."""
    past = Selection(supplies=False)
    past.rows(whole, rows.axis, rows.old)
    future.rows(whole, rows.axis, rows.new)
    if future.shares_noise(past):
        raise refusal(
            name,
            "its new steps share noise with the past, and that past noise is in neither the trace "
            f"nor the data. Make it a variable of the model, with independent entries. {BY_HAND}",
        )


@continue_series.register
def _custom(op: CustomDistRV, series: Series) -> Value:
    """Take a ``random`` function's entries as independent if its ``logp`` says that they are."""
    whole = series.lower(series.definition)
    if isinstance(whole.operation, Draw) and _has_separate_terms(series.fitted):
        separate = apply(dataclasses.replace(whole.operation, joint=False), *whole.inputs)
        series.lower.known[series.definition] = separate
    return continue_series.dispatch(object)(op, series)


def _has_separate_terms(variable: Variable) -> bool:
    value = variable.type()
    node = variable.owner
    parameters = [source.type() for source in node.inputs[2:]]
    alone = Apply(node.op, [*node.inputs[:2], *parameters], [out.type() for out in node.outputs])
    try:
        terms = Inliner()(pm.logp(alone.outputs[1], value))
    except NotImplementedError:
        return False
    return terms.ndim == value.ndim and is_row_by_row(terms, [value])


@continue_series.register
def _jointly_normal(op: MvNormalRV, series: Series) -> Value:
    """Condition the new rows on the old, as for a Gaussian process."""
    if series.axis != len(series.past.shape) - 1:
        return continue_series.dispatch(object)(op, series)
    mean, covariance = map(series.lower, series.inputs[2:])
    old, new = series.rows.old, series.rows.new
    order = np.hstack([old, new])
    covariance = take_rows(take_rows(covariance, -1, order), -2, order)
    fitted_mean = series.lower(series.fitted.owner.inputs[2])
    if fitted_mean.shape[-1] > len(old):
        fitted_mean = take_rows(fitted_mean, -1, old)
    law = apply(ops.Stacked(_conditional), covariance, series.past - fitted_mean)
    noise = normal((*series.past.shape[:-1], len(new), 1))
    spread = apply(ops.MatMul(), law.take(slice(1, None)), noise).take(0)
    prior_mean = mean if mean.shape[-1] == 1 else take_rows(mean, -1, new)
    return required(prior_mean + law.take(0) + spread)


def _conditional(covariance: Array, residual: Array) -> Array:
    """Return the shift of the new rows' mean, and in further columns a root of their covariance."""
    n = residual.shape[-1]
    root = cholesky(covariance)
    noise = scipy.linalg.solve_triangular(
        root[..., :n, :n], residual[..., None], lower=True, check_finite=False
    )
    shift = root[..., n:, :n] @ noise
    spread = np.broadcast_to(root[..., n:, n:], (*shift.shape[:-1], shift.shape[-2]))
    return np.concatenate([shift, spread], axis=-1)


@connect_series.register
def _innovations(op: RandomWalkRV, node: Apply, time: Axis, ties: Ties) -> None:
    ties.tie(time, Axis(node.inputs[1]))


@continue_series.register
def _random_walk(op: RandomWalkRV, series: Series) -> Value:
    def step(state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        # Lowered inside the step, so that its noise is new at each. All rows have one law.
        innovations = Lowering(bind=series.lower.bind)(series.inputs[1])
        last = np.array([innovations.shape[0] - 1])
        x = state[0] + Selection().rows(innovations, 0, last)
        return [x], [x]

    (path,) = recur(step, [series.lagged(1).expand(0)], [], series.steps)
    return path.take(0, 1).move(0, series.axis)


@continue_series.register
def _autoregression(op: AutoRegressiveRV, series: Series) -> Value:
    rho, sigma = map(series.lower, series.inputs[:2])
    n_weights = op.constant_term + op.ar_order
    weights = [rho.take(i if rho.shape[-1] > 1 else 0) for i in range(n_weights)]

    def step(lags: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        x = valid_scale(sigma) * normal(lags[0].shape)
        for weight, lag in zip(weights[op.constant_term :], lags, strict=True):
            x = x + weight * lag
        x = x + weights[0] if op.constant_term else x
        return [x, *lags[:-1]], [x]

    start = [series.lagged(lag) for lag in range(1, op.ar_order + 1)]
    return recur(step, start, [], series.steps)[0].move(0, -1)


@continue_series.register
def _garch(op: GARCH11RV, series: Series) -> Value:
    *fitted, first_sd = map(series.lower, series.fitted.owner.inputs[:4])
    later = [series.lower(parameter) for parameter in series.inputs[:3]]
    *batch, n_past = series.past.shape

    def following(parameters: list[Value], variance: Value, y: Value) -> Value:
        omega, alpha, beta = parameters
        return omega + alpha * y * y + beta * variance

    def replay(state: list[Value], item: list[Value]) -> tuple[list[Value], list[Value]]:
        return [following(fitted, state[0], item[0])], [state[0]]

    def step(state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        y = required(elementwise(np.sqrt, state[0])) * normal(batch)
        return [following(later, state[0], y)], [y]

    first = (first_sd * first_sd).broadcast(batch)
    (variances,) = recur(replay, [first], [series.past.move(-1, 0)], n_past)
    start = following(later, variances.take(-1, 0), series.lagged(1))
    return recur(step, [start], [], series.steps)[0].move(0, -1)


@continue_series.register
def _euler_maruyama(op: EulerMaruyamaRV, series: Series) -> Value:
    parameters = series.inputs[2:-1]
    for variable in (*parameters, pt.as_tensor(op.dt)):
        series.lower(variable)

    def step(state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        x = pt.tensor(dtype="float64", shape=state[0].shape)
        series.lower.known[x] = state[0]
        drift, diffusion = op.sde_fn(x, *parameters)
        mean = required(series.lower(x + op.dt * drift))
        scale = valid_scale(series.lower(pt.sqrt(op.dt) * diffusion))
        following = mean + scale * normal(state[0].shape)
        return [following], [following]

    return recur(step, [series.lagged(1)], [], series.steps)[0].move(0, -1)
