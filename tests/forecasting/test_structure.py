"""Seasons, carry-over, sums and indices: the forecast is the longer model's last values."""

from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

N = 4000
T = 14
K = 4
TINY = 1e-9
X = np.random.default_rng(0).uniform(1, 5, T + K)
SHOCKS = np.random.default_rng(1).normal(1, 1, T)
WEIGHTS = np.array([0.5, 0.3, 0.2])


def observe(mean, n=T):
    pm.Normal("y", mean, TINY, observed=np.zeros(n))


def paths(draws, model, name="y", steps=K, **options):
    simulator = cr.from_pymc(draws, model, name, steps=steps, **options)
    return cr.simulate(simulator, N, random_seed=0)[name].values


def assert_all_equal(ours, expected):
    np.testing.assert_allclose(ours, [expected] * N, atol=1e-6)


def longer_shocks():
    """The fitted shocks, followed by fresh ones."""
    fresh = np.random.default_rng(2).normal(size=(N, K))
    return np.hstack([np.tile(SHOCKS, (N, 1)), fresh])


def over_time(step, *constants, start=None):
    """A scan whose only sequence is the time index."""
    return pytensor.scan(step, [pt.arange(T)], start, list(constants), return_updates=False)


SEASONS = {
    "concatenated": (lambda week: pt.concatenate([week] * 4), 28),
    "tiled": (lambda week: pt.tile(week, 4), 28),
    "tiled and cut": (lambda week: pt.tile(week, 4)[:24], 24),
    "indexed": (lambda week: week[pt.arange(24) % 7], 24),
}


@pytest.mark.parametrize("kind", SEASONS)
def test_the_fitted_week_repeats(kind):
    repeat, n = SEASONS[kind]
    with pm.Model() as model:
        observe(repeat(pt.concatenate([pt.zeros(1), pm.Normal("s", shape=6)])), n)
    week = np.array([0.0, 3, 1, 4, 15, 9, 2])
    ours = paths(posterior(s=week[1:]), model, steps=7)
    assert_all_equal(ours, week[np.arange(n, n + 7) % 7])


def test_a_scan_that_looks_up_the_season():
    with pm.Model() as model:
        observe(over_time(lambda i, s: s[i % 12], pm.Normal("s", shape=12)))
    season = np.arange(12.0) ** 2
    assert_all_equal(paths(posterior(s=season), model, steps=12), np.roll(season, -T))


def triangle(e):
    t = pt.arange(T)
    return (t[:, None] >= t) @ e


def scan_of_sums(e):
    return over_time(lambda i, e: e[: i + 1].sum(), e)


def scan_that_indexes(e):
    return over_time(lambda i, total, e: total + e[i], e, start=[pt.zeros(())])


@pytest.mark.parametrize("total", [pt.cumsum, triangle, scan_of_sums, scan_that_indexes])
def test_running_totals(total):
    with pm.Model() as model:
        observe(total(pm.Normal("e", shape=T)))
    assert_same_law(paths(posterior(e=SHOCKS), model), longer_shocks().cumsum(axis=1)[:, T:])


def test_a_running_total_over_times_held_in_data():
    with pm.Model() as model:
        t = pm.Data("t", np.arange(T))
        observe((t[:, None] >= t) @ pm.Normal("e", shape=T))
    ours = paths(posterior(e=SHOCKS), model, data={"t": np.arange(T, T + K)})
    assert_same_law(ours, longer_shocks().cumsum(axis=1)[:, T:])


def test_a_total_of_earlier_shocks_only():
    with pm.Model() as model:
        t = pt.arange(T)
        observe((t[:, None] > t[:-1]) @ pm.Normal("e", shape=T)[:-1])
    ours = paths(posterior(e=SHOCKS), model)
    np.testing.assert_allclose(ours[:, 0], SHOCKS.sum(), atol=1e-6)
    assert_same_law(ours[:, 1:], longer_shocks().cumsum(axis=1)[:, T:-1])


def test_a_walk_pinned_at_its_start():
    with pm.Model() as model:
        observe(pt.set_subtensor(pm.Normal("e", shape=T)[0], 0).cumsum())
    expected = longer_shocks().cumsum(axis=1)[:, T:] - SHOCKS[0]
    assert_same_law(paths(posterior(e=SHOCKS), model), expected)


def full_convolution(x, w):
    return pt.signal.convolve1d(x, w, mode="full")[:T]


def valid_convolution(x, w):
    return pt.signal.convolve1d(pt.concatenate([pt.zeros(2), x]), w, mode="valid")


def shifted_by_set_subtensor(x, w):
    once = pt.set_subtensor(pt.zeros_like(x)[1:], x[:-1])
    twice = pt.set_subtensor(pt.zeros_like(x)[2:], x[:-2])
    return w[0] * x + w[1] * once + w[2] * twice


def shifted_by_pad(x, w):
    padded = pt.pad(x, (2, 0), mode="constant")
    return w[0] * padded[2:] + w[1] * padded[1:-1] + w[2] * padded[:-2]


def lag_matrix(x, w):
    return x[pt.maximum(pt.arange(T)[:, None] - pt.arange(3), 0)] @ w


CARRY_OVER = [
    full_convolution,
    valid_convolution,
    shifted_by_set_subtensor,
    shifted_by_pad,
    lag_matrix,
]


@pytest.mark.parametrize("carry", CARRY_OVER)
def test_a_covariate_carries_over(carry):
    with pm.Model() as model:
        observe(carry(pm.Data("x", X[:T]), pm.Normal("w", shape=3)))
    ours = paths(posterior(w=WEIGHTS), model, data={"x": X[T:]})
    assert_all_equal(ours, np.convolve(X, WEIGHTS)[T : T + K])


@pytest.mark.parametrize("carry", [full_convolution, shifted_by_pad])
def test_shocks_carry_over(carry):
    with pm.Model() as model:
        observe(carry(pm.Normal("e", shape=T), WEIGHTS))
    expected = np.array([np.convolve(e, WEIGHTS)[T : T + K] for e in longer_shocks()])
    assert_same_law(paths(posterior(e=SHOCKS), model), expected)


def test_interpolation_between_knots():
    knots = np.array([0.0, 8, 15, 30])
    heights = np.array([1.0, 5, -2, 4])
    with pm.Model() as model:
        observe(pt.interp(pt.arange(T), knots, pm.Normal("heights", shape=4)))
    ours = paths(posterior(heights=heights), model)
    assert_all_equal(ours, np.interp(np.arange(T, T + K), knots, heights))


def test_levels_between_breaks():
    with pm.Model() as model:
        regime = pt.searchsorted(np.array([5, 15]), pt.arange(T))
        observe(pm.Normal("levels", shape=3)[regime])
    assert_all_equal(paths(posterior(levels=[10.0, 20, 30]), model), [20, 20, 30, 30])


def test_a_lag_that_is_a_parameter():
    with pm.Model() as model:
        lag = pm.DiscreteUniform("k", 0, 5)
        observe(pm.Data("x", X[:T])[pt.maximum(pt.arange(T) - lag, 0)])
    draws = posterior(k=0).astype(int)
    draws["k"][:] = np.arange(500) % 6
    simulator = cr.from_pymc(draws, model, "y", steps=K, data={"x": X[T:]})
    ours = cr.simulate(simulator, N, random_seed=0)["y"]
    lags = ours["draw"].values % 6
    np.testing.assert_allclose(ours, X[np.arange(T, T + K) - lags[:, None]], atol=1e-6)


def test_statistics_of_a_covariate_keep_their_fitted_values():
    with pm.Model() as model:
        x = pm.Data("x", X[:T])
        observe(pm.Normal("b") * (x - x.mean()) / x.std() + x / x.max())
    new = 10 * X[T:]
    expected = 2 * (new - X[:T].mean()) / X[:T].std() + new / X[:T].max()
    assert_all_equal(paths(posterior(b=2.0), model, data={"x": new}), expected)


class TotalToCome(Op):
    """An operation of a user's own, which keeps the shape and looks ahead."""

    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0][::-1].cumsum()[::-1].copy()


LOOKING_AHEAD = {
    "lead": lambda x: pt.roll(x, -2),
    "centred window": lambda x: pt.signal.convolve1d(x, WEIGHTS, mode="full")[1:-1],
    "total to come": lambda x: x[::-1].cumsum()[::-1],
    "unknown operation": TotalToCome(),
}


@pytest.mark.parametrize("kind", LOOKING_AHEAD)
def test_looking_ahead_is_refused(kind):
    with pm.Model() as model:
        observe(pm.Normal("b") * LOOKING_AHEAD[kind](pm.Data("x", X[:T])))
    with pytest.raises(cr.ModelError):
        cr.from_pymc(posterior(b=1.0), model, "y", steps=K, data={"x": X[T:]})


@pytest.mark.parametrize("price", [[5.0] * 4, [1.0] * 10 + [5.0] * 4], ids=["new", "all"])
def test_data_that_is_longer_than_the_observations(price):
    with pm.Model() as model:
        observe(pm.Normal("b") * pm.Data("price", np.ones(14))[:10], 10)
    with suppress(cr.ConfregError):
        assert_all_equal(paths(posterior(b=1.0), model, data={"price": price}), [5] * 4)


def test_a_walk_made_by_a_potential():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 10, shape=T)
        pm.Potential("walk", pm.logp(pm.Normal.dist(0, 0.1), pt.diff(x)))
        observe(x)
    with suppress(cr.ConfregError):
        ours = paths(posterior(x=np.linspace(24, 25, T)), model)
        assert abs(ours - 25).max() < 8 * 0.1 * np.sqrt(K)


def test_an_ordered_series_stays_ordered():
    past = np.linspace(0, 25, T)
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        observe(pm.Normal("x", 0, 10, shape=T, transform=ordered, initval=past))
    with suppress(cr.ConfregError):
        ours = paths(posterior(x=past), model)
        assert (np.diff(ours, prepend=25) > -1e-6).all()
