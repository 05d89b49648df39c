"""Random variables in lowered graphs.

Where a law is a fixed function of standard noise it is written that way. The noise can then be
drawn for all steps at once, and a time step is plain arithmetic. These laws check their own
parameters, in fewer operations than PyMC's checks take. They also allow a scale of 0 and a singular
covariance, which have draws though no density.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation import variates
from pymc_confreg.compilation.graph import (
    Value,
    apply,
    check_size,
    constant,
    elementwise,
    guard,
    required,
)

# PyMC takes weights as summing to 1 by `isclose`, with its default tolerances.
_SUM_TOLERANCE = 1e-5 + 1e-8
_OWN_WITH_PARAMETERS = (variates.standard_gamma, variates.poisson, variates.truncated_normal)


@dataclass
class Draw(ops.Operation):
    """Independent draws of shape ``size``. Each input has the axes of ``size``, then its own.

    ``sampler(rng, *parameters, size)`` has NumPy's broadcasting, unless ``one_by_one``. A lane
    whose parameters it rejects is NaN. Our ``own`` samplers, ``sampler(rng, shape, *parameters)``,
    see to that themselves. The entries of a ``joint`` draw may depend on each other.
    """

    size: tuple[int, ...]
    sampler: Callable[..., Array]
    dtypes: tuple[str, ...] = ()
    core_shape: tuple[int, ...] = ()
    one_by_one: bool = False
    own: bool = False
    joint: bool = False
    random = True

    @property
    def is_watched(self) -> bool:
        """Whether it has parameters that it may reject."""
        return bool(self.dtypes) or self.sampler in _OWN_WITH_PARAMETERS

    def along(self, axis: int, shape: ops.Shape, inputs: Sequence[ops.Shape]) -> ops.Axes | None:
        """Follow the axes that count independent draws."""
        if self.joint or axis >= len(self.size):
            return None
        return [axis if own[axis] == shape[axis] else None for own in inputs]

    def resized(self, axis: int, length: int) -> ops.Operation:
        """Change the number of draws."""
        return replace(self, size=ops.with_length(self.size, axis, length))

    def __call__(self, rng: np.random.Generator, lanes: int, *parameters: Array) -> Array:
        """Draw."""
        check_size(self.size)
        if self.own:
            return self.sampler(rng, (*self.size, lanes), *parameters)
        if not parameters and not self.one_by_one:
            return self.sampler(rng, size=(*self.size, lanes)).astype(float, copy=False)
        by_lane = [np.moveaxis(parameter, -1, 0) for parameter in parameters]
        sound = np.ones(lanes, dtype=bool)
        for parameter in by_lane:
            sound &= ~np.isnan(parameter).reshape(len(parameter), -1).any(axis=1)
        drawn = np.full((lanes, *self.size, *self.core_shape), np.nan)
        pending = [np.flatnonzero(sound)] if sound.any() else []
        while pending:
            chosen = pending.pop()
            typed = [
                (p if len(p) in (1, len(chosen)) else p[chosen]).astype(dtype, copy=False)
                for p, dtype in zip(by_lane, self.dtypes, strict=True)
            ]
            if self.one_by_one:
                for i, lane in enumerate(chosen):
                    drawn[lane] = self.sampler(
                        rng, *(p[i % len(p), ...] for p in typed), self.size or None
                    )
                continue
            try:
                drawn[chosen] = self.sampler(rng, *typed, (len(chosen), *self.size))
            except ValueError:
                pending.extend(np.array_split(chosen, 2) if len(chosen) > 1 else [])
        return np.moveaxis(drawn, 0, -1)


@dataclass
class Rejection:
    """A sampler held between limits by drawing again. Its last two parameters are the limits."""

    sampler: Callable[..., Array]
    attempts: int

    def __call__(self, rng: np.random.Generator, *arguments: Any) -> Array:
        """Draw; NaN where no attempt fell between the limits."""
        *arrays, size = arguments
        *parameters, low, high = (_by_draw(array, size) for array in arrays)
        drawn, pending = np.full(low.size, np.nan), np.arange(low.size)
        for _ in range(self.attempts):
            trial = self.sampler(rng, *(p[pending] for p in parameters), pending.shape)
            fits = (trial >= low[pending]) & (trial <= high[pending])
            drawn[pending[fits]] = trial[fits]
            pending = pending[~fits]
            if not pending.size:
                break
        return drawn.reshape(size)


def _by_draw(parameter: Array, size: tuple[int, ...]) -> Array:
    """Give a parameter one row for each draw. Its own axes, as a categorical's, follow."""
    core = parameter.shape[len(size) :]
    return np.broadcast_to(parameter, (*size, *core)).reshape(-1, *core)


def normal(size: Sequence[int]) -> Value:
    """Add standard normal noise to the graph."""
    return apply(Draw(tuple(size), variates.standard_normal, own=True))


def uniform(size: Sequence[int]) -> Value:
    """Add noise uniform on [0, 1) to the graph."""
    return apply(Draw(tuple(size), variates.uniform, own=True))


def _standard(method: Callable[..., Array], size: Sequence[int]) -> Value:
    return apply(Draw(tuple(size), method))


def _gamma(size: Sequence[int], shape: Value) -> Value:
    return apply(Draw(tuple(size), variates.standard_gamma, own=True), shape)


def _poisson(size: Sequence[int], mean: Value) -> Value:
    return apply(Draw(tuple(size), variates.poisson, own=True), mean)


def _truncated_normal(size: Sequence[int], *law: Value) -> Value:
    return apply(Draw(tuple(size), variates.truncated_normal, own=True), *law)


def categorical(size: Sequence[int], p: Value, sums_to_one: bool = False) -> Value:
    """Draw the index of a category by inverting the running sum of the weights ``p``."""
    last = len(p.shape) - 1
    running = apply(ops.Accumulate(np.add, last), p)
    total = running.take(-1)
    level = (uniform(size) * total).expand(-1)
    passed = elementwise(
        np.where, elementwise(np.less_equal, running.take(slice(None, -1)), level), 1.0, 0.0
    )
    sound = elementwise(np.greater_equal, apply(ops.Reduce(np.minimum, (last,)), p), 0.0)
    if sums_to_one:
        is_one = elementwise(np.less_equal, elementwise(np.abs, total - 1.0), _SUM_TOLERANCE)
        sound = elementwise(np.logical_and, sound, is_one)
    return apply(ops.Reduce(np.add, (len(size),)), passed) + zero_if(sound)


def zero_if(holds: Value) -> Value:
    """Return 0, or a fault where a condition fails."""
    return required(guard(constant(0.0), holds))


def _between(size: Sequence[int], low: Value, high: Value) -> Value:
    return low + valid_scale(high - low) * uniform(size)


def _bernoulli(size: Sequence[int], p: Value) -> Value:
    drawn = elementwise(np.where, elementwise(np.less, uniform(size), p), 1.0, 0.0)
    return required(guard(drawn, elementwise(np.less_equal, elementwise(np.abs, p - 0.5), 0.5)))


def matrix_root(covariance: Array) -> Array:
    """Return R with R Rᵀ = covariance, singular ones included; NaN for what is no covariance."""
    finite = np.isfinite(covariance).all(axis=(-2, -1), keepdims=True)
    covariance = np.where(finite, covariance, 0.0)
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(covariance)
    # Scaling first keeps small variances exact beside large ones.
    scale = np.sqrt(np.abs(np.diagonal(covariance, axis1=-2, axis2=-1)))[..., None]
    values, vectors = np.linalg.eigh(
        covariance / np.maximum(scale * scale.swapaxes(-1, -2), 1e-300)
    )
    sound = finite & (values[..., None, :1] > -1e-8)
    return np.where(sound, scale * vectors * np.sqrt(values.clip(min=0))[..., None, :], np.nan)


def _multivariate_normal(size: Sequence[int], mean: Value, covariance: Value) -> Value:
    root = required(apply(ops.Stacked(matrix_root, of_matrices=True), covariance))
    noise = normal((*size, covariance.shape[-1], 1))
    return required(mean) + apply(ops.MatMul(), root, noise).take(0)


def valid_scale(scale: Value) -> Value:
    """Make a negative scale a fault."""
    return required(guard(scale, elementwise(np.greater_equal, scale, 0.0)))


def _placed(loc: Value, scale: Value, noise: Value) -> Value:
    return required(loc) + valid_scale(scale) * noise


def _student(size: Sequence[int], nu: Value, loc: Value, scale: Value) -> Value:
    noise = normal(size) * elementwise(np.sqrt, nu * 0.5 / _gamma(size, nu * 0.5))
    return _placed(loc, scale, noise)


def _shifted(method: Callable[..., Array]) -> Callable[..., Value]:
    return lambda size, loc, scale: _placed(loc, scale, _standard(method, size))


_Rng = np.random.Generator
# By the name of PyTensor's random variable: (size, *parameters) -> value.
FROM_STANDARD_NOISE: dict[str, Callable[..., Value]] = {
    "normal": lambda size, loc, scale: _placed(loc, scale, normal(size)),
    "halfnormal": lambda size, loc, scale: _placed(loc, scale, elementwise(np.abs, normal(size))),
    "lognormal": lambda size, loc, scale: elementwise(np.exp, _placed(loc, scale, normal(size))),
    "truncated_normal": _truncated_normal,
    "uniform": _between,
    "exponential": lambda size, scale: (
        valid_scale(scale) * _standard(_Rng.standard_exponential, size)
    ),
    "gamma": lambda size, shape, scale: valid_scale(scale) * _gamma(size, shape),
    "poisson": _poisson,
    "negative_binomial": lambda size, n, p: _poisson(
        size, _gamma(size, n) * ((constant(1.0) - p) / p)
    ),
    "t": _student,
    "cauchy": _shifted(_Rng.standard_cauchy),
    "laplace": _shifted(_Rng.laplace),
    "logistic": _shifted(_Rng.logistic),
    "gumbel": _shifted(_Rng.gumbel),
    "bernoulli": _bernoulli,
    "categorical": lambda size, p: categorical(size, p, sums_to_one=True),
    "multivariate_normal": _multivariate_normal,
}
