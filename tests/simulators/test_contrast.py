"""Differences of two scenarios, against closed forms."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_confreg as cr
from tests.helpers import RISK, assert_same_law, assert_share, noise, posterior

N = 6000
DRAWS = posterior(b=(2.0, 0.1))


def paths_of(simulator, name="y", n=N):
    return cr.simulate(simulator, n, random_seed=0)[name].values


def priced(outcome):
    with pm.Model(coords={"week": range(8)}) as model:
        mean = pm.Normal("b") * pm.Data("x", np.linspace(1, 3, 8), dims="week")
        outcome(mean, observed=np.arange(1, 9), dims="week")
    return model


def effect(model, treated, untreated, draws=DRAWS):
    steps = len(treated)
    return cr.contrast(
        *(cr.from_pymc(draws, model, "y", steps=steps, data={"x": x}) for x in (treated, untreated))
    )


def test_additive_noise_cancels():
    def outcome(mean, **options):
        level = pm.Normal("e", dims="week").cumsum()
        pm.StudentT("y", nu=3, mu=mean + level, **options)

    draws = posterior(b=(2.0, 0.1), e=(np.zeros(8), 1), dims={"e": ["week"]})
    paths = cr.simulate(effect(priced(outcome), [2, 1, 4], [1, 1, 1], draws), N, random_seed=0)
    b = draws["b"].sel(chain=paths["chain"], draw=paths["draw"]).values
    np.testing.assert_allclose(paths["y"], b[:, None] * [1, 0, 3], atol=1e-9)


OUTCOMES = {
    "Poisson": (lambda m, **k: pm.Poisson("y", m, **k), stats.poisson),
    "Binomial": (
        lambda m, **k: pm.Binomial("y", 400, m / 400, **k),
        lambda m: stats.binom(400, m / 400),
    ),
    "Gamma": (lambda m, **k: pm.Gamma("y", m, 1, **k), stats.gamma),
}


@pytest.mark.parametrize("kind", OUTCOMES)
@pytest.mark.parametrize("base", [1.0, 40.0])
def test_counts_lie_at_the_same_quantile(kind, base):
    outcome, law = OUTCOMES[kind]
    treated, untreated = base * np.array([1.5, 1, 2, 1]), np.full(4, base)
    ours = paths_of(effect(priced(outcome), treated, untreated, posterior(b=2.0)))
    assert not ours[:, [1, 3]].any()
    assert (ours >= 0).all()
    shares = np.random.default_rng(1).random((N, 4))
    assert_same_law(ours, law(2 * treated).ppf(shares) - law(2 * untreated).ppf(shares))


def test_overdispersed_counts_stay_in_step():
    model = priced(lambda m, **k: pm.NegativeBinomial("y", mu=m, alpha=0.7, **k))
    ours = paths_of(effect(model, [60, 30, 30], [30, 30, 30]))
    assert not ours[:, 1:].any()
    assert ours[:, 0].min() >= 0
    assert stats.ttest_1samp(ours[:, 0], 60).pvalue > RISK


def counts(mean):
    return cr.from_function(
        None, lambda p, rng, size: rng.poisson(mean, (size, 2)) + rng.normal(size=(size, 2))
    )


def test_a_function_of_ones_own_stays_in_step_after_counts():
    ours = paths_of(cr.contrast(counts([90, 50]), counts([3, 50])))
    np.testing.assert_allclose(ours, ours.round(), atol=1e-9)
    np.testing.assert_allclose(ours[:, 1], 0, atol=1e-9)
    assert stats.ttest_1samp(ours[:, 0], 87).pvalue > RISK


def test_an_intervention_that_removes_a_variable_leaves_the_other_noise_shared():
    with pm.Model() as model:
        mediator = pm.Normal("mediator", 1, 2, shape=3)
        pm.Normal("y", mediator, 50)
    treated = pm.do(model, {"mediator": np.full(3, 5.0)})
    ours = paths_of(cr.contrast(cr.from_pymc(None, treated, "y"), cr.from_pymc(None, model, "y")))
    assert_same_law(ours, np.random.default_rng(1).normal(4, 2, (N, 3)))


def test_feedback_carries_the_effect_on():
    with pm.Model() as model:
        d = pm.Data("d", np.random.default_rng(0).normal(size=20))
        pm.Normal("y", 0.5 * d[:-1] + pm.Data("x", np.zeros(19)), 3, observed=d[1:])
    ours = paths_of(effect(model, [1, 0, 0], [0, 0, 0], None))
    np.testing.assert_allclose(ours, [[1, 0.5, 0.25]] * N, atol=1e-9)


def test_hidden_states_are_shared():
    def forecast(shift):
        with pm.Model() as model:
            emission = pm.Normal.dist(np.array([0.0, 9]) + pm.Data("shift", 0.0), 1)
            cr.HiddenMarkov("y", [[0.6, 0.4], [0.4, 0.6]], emission=emission, observed=[0.1, 9, 8])
        return cr.from_pymc(None, model, steps=4, data={"shift": shift})

    difference = cr.contrast(forecast(2.0), forecast(0.0))
    assert list(difference.outputs) == ["y"]
    np.testing.assert_allclose(paths_of(difference), 2, atol=1e-9)


def test_two_doses_of_an_ode():
    times = np.array([0.5, 1, 2])

    def solved(dose):
        options = {"y0": dose, "times": times, "t0": 0.0, "noise_sd": 0.5}
        return cr.from_ode(DRAWS, lambda y, t, p: -p["b"] * y, **options)

    paths = cr.simulate(cr.contrast(solved(3.0), solved(1.0)), 200, random_seed=0)
    b = DRAWS["b"].sel(chain=paths["chain"], draw=paths["draw"]).values
    np.testing.assert_allclose(paths["y"][..., 0], 2 * np.exp(-b[:, None] * times), atol=1e-3)


def vague_gp():
    far = np.array([[50.0, 50], [60, 60]])
    return cr.gp.GaussianProcess(
        far, [0.0, 0], lengthscale=1.0, amplitude=1, noise_sd=0.3, mean="zero"
    )


def test_two_gp_rollouts_follow_one_function():
    gp = vague_gp()
    first, second = (cr.from_gp(gp, x0=[0.0], steps=1, inputs=[u]) for u in (0.4, 0.0))
    ours = paths_of(cr.contrast(first, second), "x")[:, 1, 0]
    sd = np.sqrt(2 - 2 * np.exp(-(0.4**2) / 2))
    assert stats.kstest(ours, stats.norm(0, sd).cdf).pvalue > RISK


def test_equal_gp_rollouts_do_not_differ():
    gp = vague_gp()
    first, second = (cr.from_gp(gp, x0=[0.0], steps=4, inputs=np.zeros(4)) for _ in range(2))
    assert np.quantile(np.abs(paths_of(cr.contrast(first, second), "x", 500)), 0.99) < 1e-3


def test_derived_scenarios_and_broken_trajectories():
    def total(shift):
        def paths(params, rng, size):
            values = rng.normal(size=(size, 3))
            return np.where(rng.random((size, 1)) < 0.1 * shift, np.nan, values + shift)

        return cr.derive(cr.from_function(None, paths), lambda p: p["y"].sum("time"))

    ours = paths_of(cr.contrast(total(1), total(0)))
    assert_share(np.isnan(ours).sum(), N, 0.1)
    np.testing.assert_allclose(ours[~np.isnan(ours)], 3)


def test_stored_paths_pair_by_draw():
    def stored(slope):
        predictions = (DRAWS["b"] * xr.DataArray([slope, 2 * slope], dims="time")).to_dataset(
            name="y"
        )
        return cr.from_paths(
            xr.DataTree.from_dict({"posterior": DRAWS, "predictions": predictions})
        )

    result = cr.confidence_region(cr.contrast(stored(3), stored(1)), random_seed=0)
    np.testing.assert_allclose(result.center["y"], [4, 8], rtol=0.02)
    assert result.certificate.n_samples == 1500


def test_workers_give_the_same_bits_and_the_assumption_is_named():
    total = cr.derive(cr.contrast(counts([9, 5]), counts([3, 4])), lambda p: p.cumsum("time"))
    here = cr.confidence_region(total, random_seed=0, cores=1)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        there = cr.confidence_region(total, random_seed=0, executor=executor)
    assert here.upper.equals(there.upper)
    assert "same quantile" in repr(here)


def reading(draws):
    return cr.from_function(draws, lambda p, rng, size: p["b"][:, None] + np.zeros(20))


def angles(concentration):
    return cr.from_function(None, lambda p, rng, size: rng.vonmises(0, concentration, (size, 2)))


def gp_rollout():
    return cr.from_gp(vague_gp(), x0=[0.0], steps=1, inputs=[0.0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (noise(3), noise(4)), "labels"),
        (lambda: (reading(DRAWS), reading(posterior(b=(2.0, 0.1), seed=1))), "one trace"),
        (lambda: (angles(0.5), angles(50)), "alike"),
        (lambda: (noise(2), counts([1, 2])), "alike"),
        (lambda: (gp_rollout(), gp_rollout()), "one function"),
        (lambda: (noise(), cr.from_paths(np.eye(20), independent=True)), "Stored"),
        (lambda: (cr.contrast(noise(), noise()), noise()), "another"),
        (lambda: (noise(), 3), "simulator"),
    ],
)
def test_what_cannot_be_paired_is_refused(make, message):
    with pytest.raises(cr.ConfregError, match=message):
        cr.contrast(*make())


def test_correlated_noise_keeps_its_axes_when_the_covariance_changes():
    def normal(cov):
        return cr.from_function(
            None, lambda p, rng, size: rng.multivariate_normal([1, 2], cov, size)
        )

    ours = paths_of(cr.contrast(normal(np.diag([1, 1.1**2])), normal(np.diag([1, 0.9**2]))))
    rng = np.random.default_rng(1)
    assert_same_law(ours, rng.normal(size=(N, 2)) * [0, 0.2])
    cov = np.array([[1, 1.6], [1.6, 4]])
    ours = paths_of(cr.contrast(normal(cov), normal(0 * cov)))
    assert_same_law(ours, rng.multivariate_normal([0, 0], cov, N))


def test_copies_among_the_stored_paths_of_either_scenario_count_for_less():
    paths = np.random.default_rng(0).normal(size=(2000, 3))
    fresh, copied, fixed = (
        cr.from_paths(np.resize(paths[:n], paths.shape), independent=True) for n in (2000, 100, 1)
    )
    for pair, worth in (((fresh, copied), 100), ((copied, fresh), 100), ((fresh, fixed), 2000)):
        result = cr.certify(cr.contrast(*pair), cr.Band(-50, 50))
        assert result.certificate.n_effective == worth
