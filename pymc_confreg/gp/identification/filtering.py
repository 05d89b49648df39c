"""The extended Kalman filter, and the derivatives that fitting needs.

Outputs are taken one at a time, so each may be missing by itself (Durbin and Koopman 2012, 6.4).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.gp.identification.model import START_VARIANCE, Model, Record
from pymc_confreg.gp.identification.ridges import fill_features, linearise
from pymc_confreg.gp.kernels import VECTORISED

NO_ROWS = np.zeros(0, dtype=int)


class Trail(NamedTuple):
    """What the filter computed at each row. States are as predicted before the row is seen."""

    states: Array
    state_covs: Array
    errors: Array
    variances: Array
    gains: Array
    transition_slopes: Array
    sensor_slopes: Array
    transition_features: Array
    sensor_features: Array


class NoiseScore(NamedTuple):
    """The slope of the log-likelihood by a noise's variance is (seen − expected) / 2."""

    process_seen: Array
    process_expected: Array
    sensor_seen: Array
    sensor_expected: Array
    by_start: Array


@dataclass(frozen=True)
class Filtered:
    """One pass of a model over a record."""

    model: Model
    record: Record
    trail: Trail

    @cached_property
    def residuals(self) -> Array:
        """The errors of prediction in sds, (row, output); 0 where nothing was measured."""
        return self.trail.errors / np.sqrt(self.trail.variances)

    @cached_property
    def loss(self) -> float:
        """Minus the log-likelihood, but for a constant. It is infinite if the filter broke down."""
        loss = (np.square(self.residuals).sum() + np.log(self.trail.variances).sum()) / 2
        return loss if np.isfinite(loss + self.trail.states.sum()) else np.inf

    def sensitivities(self, rows: Array = NO_ROWS) -> tuple[Array, Array]:
        """Differentiate by the weights, at fixed gains.

        Returns the slopes of the predictions in sds, (value, weight), and those of the states at
        some rising ``rows``, (row, state, weight).
        """
        return _sensitivities(self.record, self.trail, rows)

    def noise_score(self) -> NoiseScore:
        """Differentiate by the variances of the noise, and by the first states."""
        return NoiseScore(*_smooth(self.record, self.trail))


def run_filter(
    model: Model,
    record: Record,
    like: Filtered | None = None,
    start_variance: Array | float = START_VARIANCE,
) -> Filtered:
    """Filter a record. With ``like``, the gains and variances of that pass are used again."""
    (n_rows, n_outputs), n = record.y.shape, model.n_states
    trail = Trail(
        states=np.empty((n_rows, n)),
        state_covs=like.trail.state_covs if like else np.empty((n_rows, n, n)),
        errors=np.zeros((n_rows, n_outputs)),
        variances=like.trail.variances if like else np.ones((n_rows, n_outputs)),
        gains=like.trail.gains if like else np.zeros((n_rows, n_outputs, n)),
        transition_slopes=np.empty((n_rows, n, model.transition.width - 1)),
        sensor_slopes=np.empty((n_rows, n_outputs, n)),
        transition_features=np.empty((n_rows, model.transition.weights.shape[1])),
        sensor_features=np.empty((n_rows, model.sensor.weights.shape[1])),
    )
    start_variances = np.full(len(model.starts), start_variance)
    _filter(model, record, start_variances, like is None, trail)
    return Filtered(model, record, trail)


@kernel
def _filter(
    model: Model, record: Record, start_variances: Array, finds_gains: bool, trail: Trail
) -> None:
    n = len(model.process_cov)
    x, cov = np.empty(n), np.empty((n, n))
    space = np.ones(len(model.transition.ridges)), np.empty(record.y.shape[1]), np.empty((n, n))
    for run in range(len(model.starts)):
        for i in range(n):
            x[i] = model.starts[run, i]
            for j in range(n):
                cov[i, j] = start_variances[run] * (i == j)
        for k in range(record.edges[run], record.edges[run + 1]):
            _filter_row(model, record, k, finds_gains, trail, x, cov, space)


@subroutine(inline=True)
def _filter_row(
    model: Model,
    record: Record,
    k: int,
    finds_gains: bool,
    trail: Trail,
    x: Array,
    cov: Array,
    space: tuple[Array, Array, Array],
) -> None:
    """Take the belief (x, cov) from before row k to before the next."""
    transition, sensor = model.transition, model.sensor
    z, predicted, work = space
    n, n_outputs = len(x), len(predicted)
    for i in range(n):
        z[1 + i] = trail.states[k, i] = x[i]
        for j in range(n if finds_gains else 0):
            trail.state_covs[k, i, j] = cov[i, j]
    for i in range(record.u.shape[1]):
        z[1 + n + i] = record.u[k, i]

    features, slopes = trail.sensor_features[k], trail.sensor_slopes[k]
    fill_features(sensor.ridges, z, features)
    linearise(sensor.ridges, sensor.weights, features, predicted, slopes)
    for output in range(n_outputs):
        if np.isnan(record.y[k, output]):
            continue
        error, gain = record.y[k, output] - predicted[output], trail.gains[k, output]
        for i in range(n):
            error -= slopes[output, i] * (z[1 + i] - x[i])
        trail.errors[k, output] = error
        if finds_gains:
            noise = model.sensor_variance[output]
            trail.variances[k, output] = _condition(cov, slopes[output], noise, gain)
        for i in range(n):
            z[1 + i] += gain[i] * error

    features, slopes = trail.transition_features[k], trail.transition_slopes[k]
    fill_features(transition.ridges, z, features)
    linearise(transition.ridges, transition.weights, features, x, slopes)
    if finds_gains:
        _carry(cov, slopes, model.process_cov, record.doubt[k], work)


@subroutine
def _condition(cov: Array, slopes: Array, noise: float, gain: Array) -> float:
    """Update a covariance by one measurement. Fill in its gain, and return its variance."""
    n, variance = len(cov), noise
    for i in range(n):
        gain[i] = 0.0
        for j in range(n):
            gain[i] += cov[i, j] * slopes[j]
        variance += gain[i] * slopes[i]
    for i in range(n):
        for j in range(n):
            cov[i, j] -= gain[i] * gain[j] / variance
    for i in range(n):
        gain[i] /= variance
    return variance


@subroutine
def _carry(cov: Array, slopes: Array, process_cov: Array, doubt: Array, work: Array) -> None:
    """P ← F P Fᵀ + Q, plus the effect of the inputs that are in doubt."""
    n = len(cov)
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(n):
                total += slopes[i, k] * cov[k, j]
            work[i, j] = total
    for i in range(n):
        for j in range(i + 1):
            total = process_cov[i, j]
            for k in range(n):
                total += work[i, k] * slopes[j, k]
            for k in range(len(doubt)):
                total += slopes[i, n + k] * doubt[k] * slopes[j, n + k]
            cov[i, j] = cov[j, i] = total


@subroutine(fastmath=VECTORISED, inline=True)
def _add_multiple(target: Array, factor: float, source: Array) -> None:
    for j in range(len(target)):
        target[j] += factor * source[j]


@kernel
def _sensitivities(record: Record, trail: Trail, rows: Array) -> tuple[Array, Array]:
    n_rows, n_outputs, n = trail.gains.shape
    per_state, per_output = trail.transition_features.shape[1], trail.sensor_features.shape[1]
    size = n * per_state + n_outputs * per_output
    of_predictions = np.zeros((n_rows * n_outputs, size))
    at_rows, n_kept = np.zeros((len(rows), n, size)), 0
    of_state, of_next = np.empty((n, size)), np.empty((n, size))
    for run in range(len(record.edges) - 1):
        of_state.fill(0.0)
        for k in range(record.edges[run], record.edges[run + 1]):
            while n_kept < len(rows) and rows[n_kept] == k:
                for i in range(n):
                    _add_multiple(at_rows[n_kept, i], 1.0, of_state[i])
                n_kept += 1
            for output in range(n_outputs):
                if np.isnan(record.y[k, output]):
                    continue
                sd = np.sqrt(trail.variances[k, output])
                slope = of_predictions[k * n_outputs + output]
                own = n * per_state + output * per_output
                _add_multiple(slope[own : own + per_output], 1 / sd, trail.sensor_features[k])
                for i in range(n):
                    _add_multiple(slope, trail.sensor_slopes[k, output, i] / sd, of_state[i])
                for i in range(n):
                    _add_multiple(of_state[i], -trail.gains[k, output, i] * sd, slope)
            of_next.fill(0.0)
            for i in range(n):
                own = i * per_state
                _add_multiple(of_next[i, own : own + per_state], 1.0, trail.transition_features[k])
                for j in range(n):
                    _add_multiple(of_next[i], trail.transition_slopes[k, i, j], of_state[j])
            of_state, of_next = of_next, of_state
    return of_predictions, at_rows


@kernel
def _smooth(record: Record, trail: Trail) -> tuple[Array, Array, Array, Array, Array]:
    """Run the disturbance smoother, and sum the terms of the score (Durbin and Koopman 2012, 7.3.3).

    ``pull`` and ``information`` are their r and N; ``surprise`` and ``precision`` their u and D.
    """
    _, n_outputs, n = trail.gains.shape
    process_seen, process_expected = np.zeros((n, n)), np.zeros((n, n))
    sensor_seen, sensor_expected = np.zeros(n_outputs), np.zeros(n_outputs)
    by_start = np.zeros((len(record.edges) - 1, n))
    information, backwards, work = np.empty((n, n)), np.empty((n, n)), np.empty((n, n))
    carried, nothing = np.empty(n), np.zeros((n, n))
    for run in range(len(by_start)):
        pull = by_start[run]
        information.fill(0.0)
        for k in range(record.edges[run + 1] - 1, record.edges[run] - 1, -1):
            for i in range(n):
                carried[i] = 0.0
                for j in range(n):
                    process_seen[i, j] += pull[i] * pull[j]
                    process_expected[i, j] += information[i, j]
                    backwards[i, j] = trail.transition_slopes[k, j, i]
                    carried[i] += backwards[i, j] * pull[j]
            for i in range(n):
                pull[i] = carried[i]
            _carry(information, backwards, nothing, carried[:0], work)
            for output in range(n_outputs - 1, -1, -1):
                if np.isnan(record.y[k, output]):
                    continue
                gain, slopes = trail.gains[k, output], trail.sensor_slopes[k, output]
                precision = 1 / trail.variances[k, output]
                surprise = trail.errors[k, output] * precision
                for i in range(n):
                    carried[i] = 0.0
                    for j in range(n):
                        carried[i] += information[i, j] * gain[j]
                    surprise -= gain[i] * pull[i]
                    precision += gain[i] * carried[i]
                sensor_seen[output] += surprise * surprise
                sensor_expected[output] += precision
                for i in range(n):
                    pull[i] += slopes[i] * surprise
                    for j in range(n):
                        cross = slopes[i] * carried[j] + carried[i] * slopes[j]
                        information[i, j] += precision * slopes[i] * slopes[j] - cross
    return process_seen, process_expected, sensor_seen, sensor_expected, by_start
