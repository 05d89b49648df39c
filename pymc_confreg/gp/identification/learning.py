"""Fitting one model: its weights, its noise and its GPs' amplitudes, in turn.

The weights take Levenberg–Marquardt steps on the filter's errors of prediction. The variances and
the amplitudes take fixed-point steps towards the maximum of the marginal likelihood (MacKay 1992).
"""

import numpy as np
from scipy import linalg, signal

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification.filtering import Filtered, NoiseScore, run_filter
from pymc_confreg.gp.identification.model import START_VARIANCE, Model, Record
from pymc_confreg.gp.identification.ridges import Function
from pymc_confreg.gp.identification.stability import instability

# Floors on variances, in standardised units, at which the filter keeps its digits.
_LEAST_PROCESS_VARIANCE = 1e-9
_LEAST_SENSOR_VARIANCE = 1e-7
# One step changes a variance or an amplitude by at most this factor.
_VARIANCE_STRIDE = 5.0
_AMPLITUDE_STRIDE = 2.0
_FARTHEST_START = 4.0
# An amplitude's prior counts as this many weights, of this share of its usual size.
_PRIOR_WEIGHTS = 0.1
_PRIOR_SHARE = 0.1
_ROUNDS_PER_AMPLITUDE = 3
# A fit ends after so many rounds that each gained less than so many nats.
_CALM_ROUNDS = 3
_SMALL_GAIN = 0.015
# A step is made at fixed gains. New gains may cost this many nats, as the steps ignore them.
_SLACK = 3.0
_FIRST_DAMPING = 1e-5
_DAMPING_TRIES = 8


def fit_model(model: Model, record: Record, rounds: int, learns_noise: bool = True) -> Filtered:
    """Improve a model. Unless it ``learns_noise``, the filter's gain stays as it is."""
    current = run_filter(model, record)
    damping, n_calm = _FIRST_DAMPING, 0
    for turn in range(1, rounds + 1):
        if current.loss == np.inf or n_calm == _CALM_ROUNDS:
            break
        current = improve_noise(current, learns_noise)
        slopes, _ = current.sensitivities()
        redundancy = residual_redundancy(current)
        curvature = slopes.T @ slopes / redundancy
        pull = slopes.T @ current.residuals.ravel() / redundancy
        try:
            if turn % _ROUNDS_PER_AMPLITUDE == 0 and not model.is_linear:
                current = Filtered(_new_amplitudes(current.model, curvature), record, current.trail)
            current, damping, gain = _step(current, curvature, pull, redundancy, damping)
        except linalg.LinAlgError:
            break
        n_calm = n_calm + 1 if gain < _SMALL_GAIN else 0
    return current


def autocorrelation_time(series: Array) -> float:
    """Count the values of a series with mean 0 that are worth one independent value."""
    covariances = signal.correlate(series, series, method="fft")[len(series) - 1 :]
    covariances = covariances[: len(series) // 4 + 1]
    if not covariances[0] > 0:
        return 1.0
    positive = covariances[np.logical_and.accumulate(covariances > 0)]
    return 2 * positive.sum() / covariances[0] - 1


def residual_redundancy(filtered: Filtered) -> float:
    """Say how much less the data are worth than the model thinks, since its errors repeat."""
    is_measured = ~np.isnan(filtered.record.y)
    return autocorrelation_time(filtered.residuals.T[is_measured.T])


def inverse_root(precision: Array) -> Array:
    """Return R with R Rᵀ = precision⁻¹."""
    inverse, _ = linalg.lapack.dtrtri(np.linalg.cholesky(precision), lower=True)
    return inverse.T


def _step(
    current: Filtered, curvature: Array, pull: Array, redundancy: float, damping: float
) -> tuple[Filtered, float, float]:
    """Take one damped step. Return the new pass, the next damping, and the nats gained."""
    model, record = current.model, current.record
    prior = model.prior_precision

    def penalised(filtered: Filtered) -> float:
        excess, _ = instability(filtered.model)
        penalty = prior @ filtered.model.weights**2 + excess @ excess
        return filtered.loss / redundancy + penalty / 2

    before = penalised(current)
    scale = np.diag(curvature).mean() + prior / 100
    excess, slopes = instability(model)
    curvature = curvature + slopes.T @ slopes
    pull = pull - prior * model.weights - excess @ slopes
    for _ in range(_DAMPING_TRIES):
        root = np.linalg.cholesky(curvature + np.diag(prior + damping * scale))
        step = linalg.cho_solve((root, True), pull, check_finite=False)
        moved = model.with_weights(model.weights + step)
        gain = before - penalised(run_filter(moved, record, like=current))
        if gain > 0 and penalised(accepted := run_filter(moved, record)) < before + _SLACK:
            return accepted, damping / 4, gain
        damping *= 5
    return current, 10 * _FIRST_DAMPING, 0.0


def determined_shares(model: Model, curvature: Array) -> Array:
    """Return the share of each weight's prior variance that the data remove."""
    prior = model.prior_precision
    variances = np.square(inverse_root(curvature + np.diag(prior))).sum(axis=1)
    return 1 - prior * variances


def _new_amplitudes(model: Model, curvature: Array) -> Model:
    of_transition, of_sensor = model.split(determined_shares(model, curvature))
    return model._replace(
        transition=_with_amplitudes(model.transition, of_transition),
        sensor=_with_amplitudes(model.sensor, of_sensor),
    )


def _with_amplitudes(function: Function, determined: Array) -> Function:
    """Set each amplitude to the size of its weights, counting those that the data have determined."""
    is_same_family = function.family[:, None] == function.family
    squares = function.weights**2 @ is_same_family
    squares += _PRIOR_WEIGHTS * (_PRIOR_SHARE * function.usual_sd) ** 2
    sd = np.sqrt(squares / (determined @ is_same_family + _PRIOR_WEIGHTS))
    sd = sd.clip(function.prior_sd / _AMPLITUDE_STRIDE, function.prior_sd * _AMPLITUDE_STRIDE)
    return function._replace(prior_sd=np.where(function.family > 0, sd, function.prior_sd))


def improve_noise(current: Filtered, learns_noise: bool = True) -> Filtered:
    """Move the first states and the noise; if not ``learns_noise``, only the noise's overall size."""
    model, score = current.model, current.noise_score()
    if not all(np.isfinite(part).all() for part in score):
        return current
    if learns_noise:
        process_cov = _next_process_cov(model.process_cov, score)
        factor = _limited(score.sensor_seen / score.sensor_expected)
    else:
        factor = np.square(current.residuals).sum(axis=0) / (~np.isnan(current.record.y)).sum(0)
        process_cov = model.process_cov * factor.mean()
    variance = np.maximum(model.sensor_variance * factor, _LEAST_SENSOR_VARIANCE)
    starts = model.starts + START_VARIANCE * score.by_start
    whole_way = model._replace(
        process_cov=process_cov,
        sensor_variance=variance,
        starts=starts.clip(-_FARTHEST_START, _FARTHEST_START),
    )
    half_way = model._replace(
        process_cov=(model.process_cov + process_cov) / 2,
        sensor_variance=(model.sensor_variance + variance) / 2,
    )
    for moved in (whole_way, half_way):
        if (filtered := run_filter(moved, current.record)).loss < current.loss + 1:
            return filtered
    return current


def _limited(factors: Array) -> Array:
    return factors.clip(1 / _VARIANCE_STRIDE, _VARIANCE_STRIDE)


def _next_process_cov(cov: Array, score: NoiseScore) -> Array:
    """Stretch the covariance in each direction by the ratio of the noise seen to that expected."""
    identity = np.eye(len(cov))
    root = symmetric_power(cov, 0.5)
    # Where the data say nothing, this makes the ratio 1.
    neutral = 1e-6 * identity
    whitening = symmetric_power(root @ score.process_expected @ root + neutral, -0.5)
    ratio = whitening @ (root @ score.process_seen @ root + neutral) @ whitening
    ratios, axes = np.linalg.eigh(ratio)
    stretched = root @ axes * np.sqrt(_limited(ratios))
    return stretched @ stretched.T + _LEAST_PROCESS_VARIANCE * identity


def symmetric_power(cov: Array, power: float) -> Array:
    """Raise covariances, (..., n, n), to a power. Eigenvalues that rounding has spoilt count as tiny."""
    values, axes = np.linalg.eigh(cov)
    values = np.maximum(values, np.finfo(float).eps ** 2)
    return (axes * values[..., None, :] ** power) @ axes.mT
