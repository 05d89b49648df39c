"""Models to start a fit from."""

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification.filtering import Filtered, run_filter
from pymc_confreg.gp.identification.learning import symmetric_power
from pymc_confreg.gp.identification.model import Model, Record
from pymc_confreg.gp.identification.regression import lagged, ridge_regression, without_gaps
from pymc_confreg.gp.identification.ridges import Function, steps_along, steps_at_random
from pymc_confreg.gp.identification.stability import pole_limit

_LONGEST_WINDOW = 12
_ROWS_PER_LAG = 25
_LARGEST_POLE = 0.995
_LITTLE_VARIANCE = 1e-6
_JOINT_STEPS = 20
# A step's usual height, as a share of a state's change in one row, or of an output's sd.
_USUAL_HEIGHT = 0.1
# The ranges of a random filter: radians per row, damping, and the speed of its lag beside that.
_FREQUENCIES = (0.03, 1.5)
_DAMPINGS = (0.1, 0.9)
_LAG_SPEEDS = (0.15, 2.7)


def _linear_model(
    transition: Array, sensor: Array, process_cov: Array, sensor_variance: Array, record: Record
) -> Model:
    return Model(
        Function.linear(transition),
        Function.linear(sensor),
        process_cov + _LITTLE_VARIANCE * np.eye(len(transition)),
        sensor_variance + _LITTLE_VARIANCE,
        np.zeros((len(record.spans), len(transition))),
    )


def subspace_model(record: Record, n: int, has_feedthrough: bool) -> Model:
    """Take as states the n functions of the past that best predict the future, and regress on them."""
    y, u = without_gaps(record), record.u
    window = max(n + 1, min(_LONGEST_WINDOW, len(y) // len(record.spans) // _ROWS_PER_LAG))
    window = min(window, max(map(len, record.spans)) // 3)
    rows = record.inner_rows(window, window)
    behind, ahead = range(1, window + 1), range(0, -window, -1)
    past = lagged(np.hstack([y, u]), rows, behind)
    ones = np.ones((len(rows), 1))
    known = np.hstack([past, lagged(u, rows, ahead), ones])
    effects, _ = ridge_regression(known, lagged(y, rows, ahead))
    directions = np.linalg.svd(past @ effects[:, : past.shape[1]].T, full_matrices=False).U
    states = np.zeros((len(rows), n))
    states[:, : directions.shape[1]] = directions[:, :n] * np.sqrt(len(rows))

    z = np.hstack([ones, states, u[rows]])
    now = np.flatnonzero(np.diff(rows) == 1)
    transition, process_errors = ridge_regression(z[now], states[now + 1])
    sensor, sensor_errors = ridge_regression(z if has_feedthrough else z[:, : 1 + n], y[rows])
    dynamics = transition[:, 1 : 1 + n]
    dynamics /= max(1, np.abs(np.linalg.eigvals(dynamics)).max() / _LARGEST_POLE)
    process_cov = process_errors.T @ process_errors / len(now)
    return _linear_model(transition, sensor, process_cov, sensor_errors.var(axis=0), record)


def random_filter(record: Record, has_feedthrough: bool, rng: np.random.Generator) -> Model:
    """Pass the inputs through a random resonance and lag, and regress the outputs on steps of that.

    It finds systems that no linear model resembles, such as a speed read without its sign.
    """
    n_outputs, n_inputs = record.y.shape[1], record.u.shape[1]
    n = rng.choice([2, 3])
    frequency, lag_speed = np.exp(rng.uniform(*np.log([_FREQUENCIES, _LAG_SPEEDS]).T))
    damping = rng.uniform(*_DAMPINGS)
    pole = np.exp(frequency * complex(-damping, np.sqrt(1 - damping**2)))
    lag = np.exp(-frequency * lag_speed)
    dynamics = np.array([[pole.real, pole.imag, 0], [-pole.imag, pole.real, 1], [0, 0, lag]])
    transition = np.zeros((n, 1 + n + n_inputs))
    transition[:, 1 : 1 + n] = dynamics[:n, :n]
    transition[-1, 1 + n :] = rng.normal(size=n_inputs)
    sensor = np.zeros((n_outputs, 1 + n + n_inputs * has_feedthrough))
    sensor[:, 1] = 1
    model = _linear_model(transition, sensor, np.zeros((n, n)), np.ones(n_outputs), record)

    unseen = record._replace(y=np.full_like(record.y, np.nan))
    model = in_output_basis(run_filter(model, unseen))
    model = model._replace(process_cov=_LITTLE_VARIANCE * np.eye(n))
    model = with_sensor_gp(run_filter(model, unseen), height=1.0)
    features = run_filter(model, unseen).trail.sensor_features
    weights, errors = ridge_regression(features, without_gaps(record), 1 / len(features))
    return model._replace(
        sensor=model.sensor._replace(weights=weights),
        sensor_variance=errors.var(axis=0) + _LITTLE_VARIANCE,
    )


def in_output_basis(linear: Filtered) -> Model:
    """Make a linear model's states white, with the outputs first and then their changes.

    Physical nonlinearities tend to lie along those axes, where the transition's GP is finest.
    """
    model, n = linear.model, linear.model.n_states
    own = slice(1, 1 + n)
    transition, sensor = model.transition.weights.copy(), model.sensor.weights.copy()
    cov = np.atleast_2d(np.cov(linear.trail.states.T)) + _LITTLE_VARIANCE * np.eye(n)
    root = symmetric_power(cov, 0.5)
    seen = [sensor[:, own] @ np.linalg.matrix_power(transition[:, own], k) for k in range(n)]
    to_old = root @ np.linalg.qr((np.vstack(seen) @ root).T).Q
    to_new = np.linalg.inv(to_old)
    transition[:, own] = transition[:, own] @ to_old
    sensor[:, own] = sensor[:, own] @ to_old
    return Model(
        Function.linear(to_new @ transition),
        Function.linear(sensor),
        to_new @ model.process_cov @ to_new.T,
        model.sensor_variance,
        model.starts @ to_new.T,
    )


def _points(filtered: Filtered) -> Array:
    states = filtered.trail.states
    return np.hstack([np.ones((len(states), 1)), states, filtered.record.u])


def with_sensor_gp(filtered: Filtered, height: float = _USUAL_HEIGHT) -> Model:
    """Let each output be a smooth function of its linear reading, and of the inputs that it reads."""
    model, sensor = filtered.model, filtered.model.sensor
    points = _points(filtered)[:, : sensor.width]
    first_input = 1 + model.n_states
    readings = sensor.weights[:, : sensor.width].copy()
    readings[:, first_input:] = 0
    directions = [*np.unique(readings, axis=0), *np.eye(sensor.width)[first_input:]]
    families = [steps_along(direction, points) for direction in directions]
    return model._replace(sensor=sensor.with_steps(families, np.full(len(readings), height)))


def with_transition_gp(filtered: Filtered, rng: np.random.Generator) -> Model:
    """Add to the transition a GP on each state and input, and one on all of them."""
    model, points = filtered.model, _points(filtered)
    axes = np.eye(points.shape[1])[1:]
    families = [steps_along(axis, points) for axis in axes]
    if len(axes) > 1:
        families.append(steps_at_random(_JOINT_STEPS, points, rng))
    rows = filtered.record.inner_rows(1)
    changes = filtered.trail.states[rows] - filtered.trail.states[rows - 1]
    heights = _USUAL_HEIGHT * np.sqrt(changes.var(axis=0) + _LITTLE_VARIANCE)
    transition = model.transition.with_steps(families, heights)
    return model._replace(transition=transition, pole_limit=pole_limit(model))
