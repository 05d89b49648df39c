"""The pieces of ``gp.identify``, against statsmodels, finite differences and plain NumPy."""

import numpy as np
import pytest
from scipy import optimize, signal
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from pymc_confreg.gp.identification import guesses, regression
from pymc_confreg.gp.identification.filtering import run_filter
from pymc_confreg.gp.identification.model import START_VARIANCE, Model, Record
from pymc_confreg.gp.identification.ridges import Function, add_along, iterate
from pymc_confreg.gp.identification.stability import instability


def record_of(y, u):
    return Record.of([(y.reshape(len(y), -1), u, np.zeros_like(u))])


@pytest.fixture
def linear():
    """A pass of a model with 3 states, 2 outputs and 2 inputs, over two runs with gaps."""
    rng = np.random.default_rng(0)
    y, u = rng.normal(size=(2, 60, 2))
    y[rng.random(y.shape) < 0.2] = np.nan
    root = rng.normal(0, 0.3, (3, 3))
    transition, sensor = (Function.linear(rng.normal(0, 0.35, (n, 6))) for n in (3, 2))
    model = Model(transition, sensor, root @ root.T, np.array([0.3, 0.6]), rng.normal(size=(2, 3)))
    return run_filter(model, record_of(y, u).take([range(25), range(25, 60)]))


@pytest.fixture
def curved(linear):
    rng = np.random.default_rng(1)
    model = guesses.with_transition_gp(linear, rng)
    model = guesses.with_sensor_gp(run_filter(model, linear.record))
    model = model.with_weights(model.weights + rng.normal(0, 0.03, len(model.weights)))
    return run_filter(model, linear.record)


def test_the_likelihood_of_a_linear_model_is_that_of_statsmodels(linear):
    model, total = linear.model, 0
    f, h = model.transition.weights, model.sensor.weights
    for rows, start in zip(linear.record.spans, model.starts, strict=True):
        u = linear.record.u[rows]
        peer = KalmanFilter(k_endog=2, k_states=3)
        peer.bind(linear.record.y[rows].copy())
        peer["transition"], peer["state_intercept"] = f[:, 1:4], f[:, :1] + f[:, 4:] @ u.T
        peer["design"], peer["obs_intercept"] = h[:, 1:4], h[:, :1] + h[:, 4:] @ u.T
        peer["selection"], peer["state_cov"] = np.eye(3), model.process_cov
        peer["obs_cov"] = np.diag(model.sensor_variance)
        peer.initialize_known(start, START_VARIANCE * np.eye(3))
        total += peer.loglike()
    constant = np.isfinite(linear.record.y).sum() * np.log(2 * np.pi) / 2
    assert linear.loss + constant == pytest.approx(-total)


def test_the_noise_score_is_the_slope_of_the_likelihood(linear):
    model, score = linear.model, linear.noise_score()

    def slope(name, direction):
        moved = model._replace(**{name: getattr(model, name) + 1e-7 * direction})
        return (linear.loss - run_filter(moved, linear.record).loss) / 1e-7

    direction = np.array([[1.0, 2, 0], [2, -1, 1], [0, 1, 3]])
    by_process = ((score.process_seen - score.process_expected) * direction).sum() / 2
    by_sensor = (score.sensor_seen - score.sensor_expected) @ [1, -2] / 2
    assert slope("process_cov", direction) == pytest.approx(by_process, rel=1e-4)
    assert slope("sensor_variance", np.array([1, -2])) == pytest.approx(by_sensor, rel=1e-4)
    by_start = (score.by_start * direction[:2]).sum()
    assert slope("starts", direction[:2]) == pytest.approx(by_start, rel=1e-4)


def test_sensitivities_are_the_slopes_at_fixed_gains(curved):
    # With both outputs in one row, the second's error would also hold the sensor's curvature.
    curved.record.y[::2, 0] = curved.record.y[1::2, 1] = np.nan
    model, record = curved.model, curved.record
    curved = run_filter(model, record)
    rows = np.array([10, 25, 59])
    of_predictions, of_states = curved.sensitivities(rows)
    step = np.random.default_rng(2).normal(0, 1e-8, len(model.weights))
    moved = run_filter(model.with_weights(model.weights + step), record, like=curved)
    change = (curved.residuals - moved.residuals).ravel()
    np.testing.assert_allclose(change, of_predictions @ step, atol=1e-12)
    shift = (moved.trail.states - curved.trail.states)[rows]
    np.testing.assert_allclose(shift, of_states @ step, atol=1e-12)


def test_free_runs_give_each_lane_its_own_function(curved):
    rng, function = np.random.default_rng(3), curved.model.transition
    weights = function.weights[..., None] + rng.normal(0, 0.02, (*function.weights.shape, 19))
    z = rng.normal(size=(8, function.width, 19))
    z[:, 0] = 1

    def plain(point):
        features = np.vstack([point, np.tanh(function.ridges.T @ point)])
        return np.einsum("rfl,fl->rl", weights, features)

    values, expected = np.zeros((8, 3, 19)), z.copy()
    add_along(function.ridges, weights, z, values)
    np.testing.assert_allclose(values, [plain(point) for point in z], atol=1e-12)
    for k in range(7):
        expected[k + 1, 1:4] += plain(expected[k])
    iterate(function.ridges, weights, z)
    np.testing.assert_allclose(z, expected, atol=1e-11)


def test_the_slopes_of_the_poles(curved):
    model = curved.model._replace(pole_limit=0.0)
    excess = lambda weights: instability(model.with_weights(weights))[0].sum()
    expected = optimize.approx_fprime(model.weights, excess)
    np.testing.assert_allclose(instability(model)[1].sum(axis=0), expected, atol=1e-2)


@pytest.mark.parametrize("delay", [0, 1, 7, 20])
def test_a_dead_time_is_found_and_never_overstated(delay):
    rng = np.random.default_rng(delay)
    u = rng.normal(size=(600, 2))
    late = signal.lfilter([0] * delay + [1], [1, -0.8], u[:, 0])
    y = late + signal.lfilter([0, 1], [1, -0.8], u[:, 1]) + rng.normal(0, 0.2, 600)
    record = record_of(y, u)
    assert regression.dead_times(record).tolist() == [max(delay - 1, 0), 0]
    assert regression.has_feedthrough(record) == (delay == 0)
    assert regression.feedback(record) is regression.Feedback.NONE
