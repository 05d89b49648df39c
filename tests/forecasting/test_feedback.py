"""Lagged observations: each forecast step feeds the next."""

from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

N = 4000
TINY = 1e-9
SERIES = np.array([3.1, 4.7, 2.2, 5.3, 6.8, 4.1, 3.6, 7.2, 5.0, 6.3, 4.4, 5.9])
PAIRS = np.column_stack([SERIES, np.cos(SERIES)])


def paths(draws, model, **options):
    simulator = cr.from_pymc(draws, model, "y", **options)
    return cr.simulate(simulator, N, random_seed=0)["y"].values


def assert_all_equal(ours, expected):
    np.testing.assert_allclose(ours, [expected] * N, atol=1e-6)


def slices_of_data(series):
    data = pm.Data("d", series)
    return data[:-1], data[1:]


def numpy_slices(series):
    return series[:-1], series[1:]


def data_of_its_own(series):
    return pm.Data("lagged", series[:-1]), pm.Data("current", series[1:])


def only_the_lag_is_data(series):
    return pm.Data("lagged", series[:-1]), series[1:]


LAGS = [slices_of_data, numpy_slices, data_of_its_own, only_the_lag_is_data]


def autoregression(lag, series=SERIES, sigma=TINY):
    with pm.Model() as model:
        lagged, current = lag(series)
        pm.Normal("y", 2 + pm.Normal("phi") * lagged, sigma, observed=current)
    return model


@pytest.mark.parametrize("lag", LAGS)
def test_the_mean_of_an_autoregression(lag):
    ours = paths(posterior(phi=0.8), autoregression(lag), steps=3)
    assert_all_equal(ours, [6.72, 7.376, 7.9008])


@pytest.mark.parametrize("lag", [slices_of_data, numpy_slices])
def test_the_noise_feeds_back_too(lag):
    ours = paths(posterior(phi=0.8), autoregression(lag, sigma=0.1), steps=3)
    noise = np.random.default_rng(1).normal(0, 0.1, (N, 3))
    response = np.array([[1, 0.8, 0.64], [0, 1, 0.8], [0, 0, 1]])
    assert_same_law(ours, [6.72, 7.376, 7.9008] + noise @ response)


@pytest.mark.parametrize("lag", [slices_of_data, numpy_slices, data_of_its_own])
def test_placeholders_in_a_longer_model_are_not_fed_back(lag):
    future = autoregression(lag, np.r_[SERIES, 100.0, -50.0, 0.0])
    ours = paths(posterior(phi=0.8), autoregression(lag), future=future)
    assert_all_equal(ours, [6.72, 7.376, 7.9008])


def sum_of_slices(rho):
    data = pm.Data("d", SERIES)
    return rho[0] * data[1:-1] + rho[1] * data[:-2], data[2:]


def stacked_slices(rho):
    data = pm.Data("d", SERIES)
    return pt.stack([data[1:-1], data[:-2]], axis=1) @ rho, data[2:]


def numpy_lag_matrix(rho):
    return pt.dot(np.column_stack([SERIES[1:-1], SERIES[:-2]]), rho), SERIES[2:]


def lag_matrix_as_data(rho):
    return pm.Data("lags", np.column_stack([SERIES[1:-1], SERIES[:-2]])) @ rho, SERIES[2:]


@pytest.mark.parametrize(
    "lags", [sum_of_slices, stacked_slices, numpy_lag_matrix, lag_matrix_as_data]
)
def test_two_lags(lags):
    with pm.Model() as model:
        mean, observed = lags(pm.Normal("rho", shape=2))
        pm.Normal("y", mean, TINY, observed=observed)
    expected = list(SERIES)
    for _ in range(4):
        expected.append(0.5 * expected[-1] - 0.25 * expected[-2])
    assert_all_equal(paths(posterior(rho=[0.5, -0.25]), model, steps=4), expected[-4:])


@pytest.mark.parametrize("lag", [slices_of_data, numpy_slices, data_of_its_own])
def test_vector_autoregression(lag):
    matrix = np.array([[0.5, 0.3], [-0.4, 0.9]])
    with pm.Model() as model:
        lagged, current = lag(PAIRS)
        pm.Normal("y", pt.dot(lagged, pm.Normal("A", shape=(2, 2)).T), TINY, observed=current)
    expected = [np.linalg.matrix_power(matrix, k) @ PAIRS[-1] for k in (1, 2, 3)]
    assert_all_equal(paths(posterior(A=matrix), model, steps=3), expected)


def test_two_observed_variables_feed_each_other():
    with pm.Model() as model:
        prey = pm.Data("prey", PAIRS[:, 0])
        predators = pm.Data("predators", PAIRS[:, 1])
        gain = pm.Normal("gain")
        pm.Normal("y", prey[:-1] - gain * predators[:-1], TINY, observed=prey[1:])
        pm.Normal("z", gain * prey[:-1], TINY, observed=predators[1:])
    matrix = np.array([[1, -0.5], [0.5, 0]])
    expected = [np.linalg.matrix_power(matrix, k)[0] @ PAIRS[-1] for k in (1, 2, 3)]
    assert_all_equal(paths(posterior(gain=0.5), model, steps=3), expected)


def test_a_lag_beside_a_covariate():
    with pm.Model() as model:
        lagged, current = slices_of_data(SERIES)
        mean = pm.Normal("phi") * lagged + pm.Data("x", np.sin(SERIES[1:]))
        pm.Normal("y", mean, TINY, observed=current)
    ours = paths(posterior(phi=0.5), model, steps=2, data={"x": [1.0, -2.0]})
    assert_all_equal(ours, [3.95, -0.025])


def test_counts_feed_back_through_a_function():
    with pm.Model() as model:
        lagged, current = slices_of_data(np.array([3, 7, 4, 9, 2, 6, 11, 5, 8, 20]))
        pm.Poisson("y", pt.exp(pm.Normal("power") * pt.log1p(lagged)), observed=current)
    rng = np.random.default_rng(1)
    expected = [np.full(N, 20)]
    for _ in range(3):
        expected.append(rng.poisson((1 + expected[-1]) ** 0.9))
    assert_same_law(paths(posterior(power=0.9), model, steps=3), np.stack(expected[1:], axis=1))


def test_a_threshold_switches_the_autoregression():
    with pm.Model() as model:
        lagged, current = slices_of_data(SERIES)
        mean = pt.switch(lagged > 5, pm.Normal("phi") * lagged, lagged + 2)
        pm.Normal("y", mean, TINY, observed=current)
    assert_all_equal(paths(posterior(phi=0.5), model, steps=4), [2.95, 4.95, 6.95, 3.475])


def test_a_hidden_chain_switches_the_autoregression():
    """The two intercepts are 0 and 0.1, and each is as likely at every step."""
    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("phi") * SERIES[:-1, None] + np.array([0, 0.1]), 1)
        cr.HiddenMarkov("y", P=np.full((2, 2), 0.5), emission=emission, observed=SERIES[1:])
    rng = np.random.default_rng(1)
    expected = [np.full(N, SERIES[-1])]
    for _ in range(10):
        expected.append(rng.normal(0.95 * expected[-1] + rng.choice([0, 0.1], N)))
    assert_same_law(paths(posterior(phi=0.95), model, steps=10), np.stack(expected[1:], axis=1))


@pytest.mark.parametrize("wrap", [lambda y: pm.Data("d", y), pt.as_tensor], ids=["data", "numpy"])
def test_exponential_smoothing(wrap):
    with pm.Model() as model:
        data = wrap(SERIES)
        levels = pytensor.scan(
            lambda value, level, alpha: alpha * value + (1 - alpha) * level,
            sequences=[data[:-1]],
            outputs_info=[pt.zeros(())],
            non_sequences=[pm.Uniform("alpha")],
            return_updates=False,
        )
        pm.Normal("y", levels, 0.1, observed=data[1:])
    level = 0.6 * SERIES[::-1] @ 0.4 ** np.arange(len(SERIES))
    noise = np.random.default_rng(1).normal(0, 0.1, (N, 5))
    earlier_noise = noise.cumsum(axis=1) - noise
    expected = level + 0.6 * earlier_noise + noise
    assert_same_law(paths(posterior(alpha=0.6), model, steps=5), expected)


def test_arma_carries_its_residual():
    def step(previous, current, residual, phi, theta):
        mean = phi * previous + theta * residual
        return mean, current - mean

    with pm.Model() as model:
        lagged, current = slices_of_data(SERIES)
        means, _ = pytensor.scan(
            step,
            sequences=[lagged, current],
            outputs_info=[None, pt.zeros(())],
            non_sequences=[pm.Normal("phi"), pm.Normal("theta")],
            return_updates=False,
        )
        pm.Normal("y", means, 0.1, observed=current)
    residual = 0.0
    for t in range(1, len(SERIES)):
        residual = SERIES[t] - 0.7 * SERIES[t - 1] - 0.5 * residual
    rng = np.random.default_rng(1)
    expected = [SERIES[-1]]
    for _ in range(4):
        mean = 0.7 * expected[-1] + 0.5 * residual
        residual = rng.normal(0, 0.1, N)
        expected.append(mean + residual)
    ours = paths(posterior(phi=0.7, theta=0.5), model, steps=4)
    assert_same_law(ours, np.stack(expected[1:], axis=1))


@pytest.mark.parametrize(
    "lagged",
    [np.log(SERIES[:-1]), SERIES[:-1] + 1e-3 * (np.arange(11) == 4)],
    ids=["transformed", "one value differs"],
)
def test_an_array_that_is_not_exactly_the_lag_is_refused(lagged):
    model = autoregression(lambda series: (lagged, series[1:]))
    with pytest.raises(cr.ModelError, match="pm.Data"):
        cr.from_pymc(posterior(phi=0.8), model, "y", steps=3)


def test_an_array_that_equals_the_lag_by_accident_is_not_fed_back():
    model = autoregression(numpy_slices, np.ones(12))
    with suppress(cr.ConfregError):
        assert_all_equal(paths(posterior(phi=0.8), model, steps=3), [2.8] * 3)


def test_an_observed_scan_does_not_restart():
    def walk(drift, size):
        def step(x, rng, drift):
            rng, following = pm.Normal.dist(x + drift, TINY, rng=rng, return_next_rng=True)
            return following, rng

        start = [pt.zeros(()), pt.random.shared_rng(seed=None)]
        return pytensor.scan(step, None, start, [drift], n_steps=12, return_updates=False)[0]

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("drift"), dist=walk, observed=SERIES)
    with pytest.raises(cr.ModelError, match="steps="):
        cr.from_pymc(posterior(drift=1.0), model, "y")
    assert_all_equal(paths(posterior(drift=1.0), model, steps=2), [6.9, 7.9])


def test_an_observed_markov_chain_does_not_restart():
    extras = pytest.importorskip("pymc_extras")
    with pm.Model() as model:
        extras.distributions.DiscreteMarkovChain(
            "y",
            P=pm.Dirichlet("P", np.ones((2, 2))),
            init_dist=pm.Categorical.dist([0.5, 0.5]),
            observed=[0, 0, 1, 0, 1, 1],
        )
    with pytest.raises(cr.ModelError, match="steps="):
        cr.from_pymc(posterior(P=[[0.9, 0.1], [0.2, 0.8]]), model, "y")
