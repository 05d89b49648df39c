import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_confreg as cr
from tests.helpers import assert_same_law, assert_share, posterior, resampled

N = 20_000


def test_vector_state_with_inputs_feedback_observation_and_random_start():
    draws = posterior(A=([[0.9, 0.2], [-0.2, 0.8]], 0.05))
    push = np.arange(5.0)
    rng = np.random.default_rng(0)
    simulator = cr.from_dynamics(
        draws,
        lambda x, p, u: (
            p["A"] @ x + pt.stack([u, -pt.tanh(x[0])]) + pm.Normal.dist(0, 0.3, shape=2)
        ),
        x0=pm.Normal.dist([1, -1], 0.5),
        steps=5,
        inputs=push,
        observation=lambda x, p: pm.Poisson.dist(x[0] ** 2),
    )
    paths = cr.simulate(simulator, N, random_seed=1)
    matrix, x = resampled(draws, N, rng)["A"], [rng.normal([1, -1], 0.5, (N, 2))]
    for u in push:
        forced = np.einsum("nij,nj->ni", matrix, x[-1]) + np.column_stack(
            [np.full(N, u), -np.tanh(x[-1][:, 0])]
        )
        x.append(rng.normal(forced, 0.3))
    x = np.stack(x, axis=1)
    assert paths["x"].dims == ("sample", "time", "state") and paths["y"].dtype == int
    assert_same_law(
        np.dstack([paths["x"], paths["y"]]), np.dstack([x, rng.poisson(x[..., 0] ** 2)])
    )


def test_named_and_discrete_states():
    matrix = pt.as_tensor([[0.9, 0.1], [0.2, 0.8]])

    def transition(x, p):
        regime = pm.Categorical.dist(matrix[x["regime"]])
        return {"regime": regime, "total": x["total"] + regime / 2}

    simulator = cr.from_dynamics(
        None, transition, x0={"regime": 0, "total": 0}, steps=2, n_states={"regime": 2}
    )
    paths = cr.simulate(simulator, N, random_seed=0)
    assert_share(paths["regime"][:, 2].sum(), N, 0.17)
    np.testing.assert_array_equal(paths["total"], paths["regime"].cumsum("time") / 2)


@pytest.mark.parametrize("width", [3, 700])
def test_noise_is_new_for_every_step_series_and_trajectory(width):
    step = lambda x, p: x[::-1] + pm.Normal.dist(shape=width)
    x = cr.simulate(
        cr.from_dynamics(None, step, x0=np.zeros(width), steps=25), 3000, random_seed=0
    )["x"][:, -1, :3]
    np.testing.assert_allclose(np.cov(x.T), 25 * np.eye(3), atol=6 * 25 * np.sqrt(2 / 3000))


def test_each_trajectory_keeps_its_own_draw():
    draws = posterior(a=(1.0, 0.3))
    paths = cr.simulate(
        cr.from_dynamics(draws, lambda x, p: x * p["a"], x0=lambda p: p["a"], steps=3), 100
    )
    own = draws["a"].sel(chain=paths["chain"], draw=paths["draw"])
    np.testing.assert_allclose(paths["x"], own.values[:, None] ** np.arange(1, 5))


def test_compiled_step_agrees_with_pytensor():
    def step(x, p):
        a, b = x[0], x[1]
        parts = [
            pt.exp(-(a**2)) + pt.tanh(3 * b),
            pt.where((a > b) & (a > 0), pt.sigmoid(a), pt.softplus(b) % 0.7),
        ]
        return (
            pt.stack(parts)
            + pt.clip(x, -0.3, 0.4).cumsum() * pt.sqrt(abs(x).max())
            - pt.sin(x).mean()
        )

    x = cr.simulate(
        cr.from_dynamics(None, step, x0=pm.Normal.dist(shape=2), steps=1), 200, random_seed=0
    )["x"].values
    state = pt.vector(shape=(2,))
    expected = pm.compile([state], step(state, None), mode="FAST_COMPILE")
    np.testing.assert_allclose(
        x[:, 1], [expected(start) for start in x[:, 0]], rtol=1e-12, atol=1e-14
    )


def test_mistakes_are_named():
    with pm.Model():
        prior = pm.Normal("a")
    draws = posterior(a=1.0)
    for transition, options, message in [
        (lambda x, p: x * p["b"], {}, "'b' is not in the trace"),
        (lambda x, p: x * prior, {}, "drawn from its prior"),
        (lambda x, p: pt.stack([x, x]), {}, "shape"),
        (lambda x, p, u: x + u, {"inputs": [1, 2]}, "3 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            cr.from_dynamics(draws, transition, x0=0.0, steps=3, **options)


def test_a_distribution_used_twice_gives_new_noise_each_time():
    w = pm.Normal.dist()
    paths = cr.simulate(
        cr.from_dynamics(None, lambda x, p: x + w, x0=w, steps=3, observation=lambda x, p: x + w),
        N,
        random_seed=0,
    )
    np.testing.assert_allclose(paths["x"].var("sample"), [1, 2, 3, 4], rtol=0.06)
    np.testing.assert_allclose(np.cov((paths["y"] - paths["x"]).T), np.eye(4), atol=0.06)
