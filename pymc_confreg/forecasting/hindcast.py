"""The check of a series' rule: continue a path that PyTensor made, and see it end the same way.

Noise is pinned to one value on both sides, so that the two paths can be compared exactly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV
from pytensor.graph.basic import Apply, Variable

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation import variates
from pymc_confreg.compilation.comparing import disagreement
from pymc_confreg.compilation.graph import Value, ancestors, apply, constant, join
from pymc_confreg.compilation.inlining import copied
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.noise import Draw
from pymc_confreg.compilation.reference import EvaluationError, Reference, undrawn
from pymc_confreg.compilation.selection import Selection
from pymc_confreg.forecasting.longer import BY_HAND, Rows, refusal
from pymc_confreg.forecasting.series import Series, continue_series

_HIDDEN_ROWS = 2
# PyMC's series are alike at every step, so a short one shows as much as a long one.
_SHORT_STEPS = 5
_STEPS_INPUT = {AutoRegressiveRV: 3, GARCH11RV: 5, EulerMaruyamaRV: 1}
_NOISE = 0.7

# PyTensor's laws, by name, and our samplers, at that noise.
_THEIRS: dict[str, Callable[..., Array]] = {
    "normal": lambda loc, scale: loc + scale * _NOISE,
    "halfnormal": lambda loc, scale: loc + scale * _NOISE,
    "lognormal": lambda loc, scale: np.exp(loc + scale * _NOISE),
    "t": lambda nu, loc, scale: loc + scale * _NOISE,
    "gamma": lambda shape, scale: shape * scale,
    "poisson": np.ceil,
    "negative_binomial": lambda n, p: np.ceil(n * ((1 - p) / p)),
    "multivariate_normal": lambda mean, cov: mean + np.linalg.cholesky(cov).sum(-1) * _NOISE,
}
_OURS: dict[Callable[..., Array], Callable[..., Array | float]] = {
    variates.standard_normal: lambda: _NOISE,
    variates.standard_gamma: lambda shape: shape,
    variates.poisson: np.ceil,
}


def check_rule(series: Series, bound: BoundModel) -> None:
    """Refuse a series whose rule does not continue PyTensor's own path."""
    definition = _shortened(series.fitted)
    if series.states or not series.reads_past:
        return
    try:
        path = Reference(bound.values.point, draw=_pinned_draw)(definition)
    except EvaluationError, np.linalg.LinAlgError:
        return
    axis, length = series.axis, path.shape[series.axis]
    if length <= _HIDDEN_ROWS or not np.isfinite(path).all():
        return
    rows = Rows(axis, *np.split(np.arange(length), [-_HIDDEN_ROWS]))

    def at_the_draw(variable: Variable) -> Value | None:
        value = bound.values.point(variable)
        return None if value is None else constant(value)

    past = constant(path.take(rows.old, axis))
    short = Series(
        series.written, definition, definition, past, rows, Lowering(bind=at_the_draw), Selection()
    )
    future = continue_series(definition.owner.op, short)
    # One step at a time, which leaves no noise inside a loop.
    steps = [short.selection.rows(future, axis, np.array([k])) for k in range(_HIDDEN_ROWS)]
    ours = _pinned(join([past, *steps], axis))
    if ours is None or np.isnan(ours).any():
        return
    if where := disagreement(ours, path, [definition], bound.graph.leaves):
        reason = f"its continuation disagrees with PyTensor's own path ({where}). {BY_HAND}"
        raise refusal(series.written.name, reason)


def _shortened(definition: Variable) -> Variable:
    node = definition.owner
    for kind, i in _STEPS_INPUT.items():
        if isinstance(node.op, kind):
            inputs = [*node.inputs[:i], pt.constant(_SHORT_STEPS), *node.inputs[i + 1 :]]
            return copied(node, inputs).outputs[definition.index]
    return definition


def _pinned_draw(node: Apply, inputs: list[Any]) -> Sequence[Any]:
    zeros = undrawn(node, inputs)[1]
    law = _THEIRS.get(node.op.name)
    return [None, (zeros + law(*inputs[2:])).astype(zeros.dtype) if law else zeros]


def _pinned(value: Value) -> Array | None:
    """Compute a value with its noise pinned; None if it has noise of another kind."""
    pinned: dict[Value, Value] = {}
    for one in ancestors([value]):
        operation = one.operation
        inputs = tuple(pinned[source] for source in one.inputs)
        if isinstance(operation, Draw) and operation.sampler in _OURS:
            noise = _OURS[operation.sampler](*(source.data for source in inputs))
            pinned[one] = constant(np.broadcast_to(noise, one.shape))
        elif operation and operation.random:
            return None
        else:
            pinned[one] = apply(operation, *inputs) if operation and inputs != one.inputs else one
    return pinned[value].data
