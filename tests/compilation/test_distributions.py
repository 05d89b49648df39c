"""Draws follow PyMC's laws, and parameters that PyMC rejects put a trajectory outside."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.logprob.utils import ParameterValueError
from scipy import stats

import pymc_confreg as cr
from tests.compilation.running import PYTENSOR
from tests.helpers import RISK, assert_same_law

N = 4000
FIRST = np.array([1.0, 0, 0])
WEIGHTS = np.array([0, 0.3, 0.5])
COVARIANCE = np.array([[0, 0.6], [0.6, 2]])


def weights(a):
    return WEIGHTS + a * FIRST


def covariance(a):
    return COVARIANCE + a * np.diag([1.0, 0])


def truncated(law, *limits):
    return pm.Truncated.dist(law, *limits)


# Each law is a function of one number, with a valid value of it and then invalid ones.
LAWS = {
    "Normal": (lambda a: pm.Normal.dist(1, a), 2, -1),
    "Normal by tau": (lambda a: pm.Normal.dist(1, tau=a), 2, -1),
    "HalfNormal": (lambda a: pm.HalfNormal.dist(a), 2, -1),
    "LogNormal": (lambda a: pm.LogNormal.dist(1, a), 0.5, -1),
    "Uniform": (lambda a: pm.Uniform.dist(a, 3), 1, 4),
    "Exponential": (lambda a: pm.Exponential.dist(a), 2, -1),
    "Gamma": (lambda a: pm.Gamma.dist(a, 2), 0.7, -1, 0),
    "Gamma's rate": (lambda a: pm.Gamma.dist(3, a), 2, -1),
    "StudentT": (lambda a: pm.StudentT.dist(a, mu=1, sigma=2), 4, -1, 0),
    "Cauchy": (lambda a: pm.Cauchy.dist(1, a), 2, -1),
    "Laplace": (lambda a: pm.Laplace.dist(1, a), 2, -1),
    "Logistic": (lambda a: pm.Logistic.dist(1, a), 2, -1),
    "Gumbel": (lambda a: pm.Gumbel.dist(1, a), 2, -1),
    "Beta": (lambda a: pm.Beta.dist(a, 2), 3, -1, 0),
    "Weibull": (lambda a: pm.Weibull.dist(a, 2), 1.5, -1, 0),
    "Weibull's scale": (lambda a: pm.Weibull.dist(1.5, a), 2, -1),
    "Kumaraswamy": (lambda a: pm.Kumaraswamy.dist(a, 2), 3, -1),
    "AsymmetricLaplace": (lambda a: pm.AsymmetricLaplace.dist(kappa=2, mu=1, b=a), 3, -1),
    "ExGaussian": (lambda a: pm.ExGaussian.dist(1, 2, nu=a), 3, -1),
    "HalfCauchy": (lambda a: pm.HalfCauchy.dist(a), 2, -1),
    "HalfStudentT": (lambda a: pm.HalfStudentT.dist(4, a), 2, -1),
    "InverseGamma": (lambda a: pm.InverseGamma.dist(3, a), 2, -1),
    "Pareto": (lambda a: pm.Pareto.dist(3, a), 2, -1),
    "SkewNormal": (lambda a: pm.SkewNormal.dist(alpha=3, mu=1, sigma=a), 2, -1),
    "Triangular": (lambda a: pm.Triangular.dist(lower=0, upper=3, c=a), 1, 4),
    "VonMises": (lambda a: pm.VonMises.dist(1, a), 2, -1),
    "Wald": (lambda a: pm.Wald.dist(a, 3), 2, -1),
    "TruncatedNormal": (lambda a: pm.TruncatedNormal.dist(0, 1, lower=a, upper=2), 0.5, 3),
    "Bernoulli": (lambda a: pm.Bernoulli.dist(a), 0.3, -0.1, 1.1),
    "Binomial": (lambda a: pm.Binomial.dist(9, a), 0.3, -0.1, 1.1),
    "BetaBinomial": (lambda a: pm.BetaBinomial.dist(a, 2, 9), 3, -1),
    "Poisson": (lambda a: pm.Poisson.dist(a), 3, -1),
    "NegativeBinomial": (lambda a: pm.NegativeBinomial.dist(n=3, p=a), 0.4, -0.1, 1.1),
    "Geometric": (lambda a: pm.Geometric.dist(a), 0.3, 1.1),
    "DiscreteUniform": (lambda a: pm.DiscreteUniform.dist(a, 5), 1, 7),
    "DiscreteWeibull": (lambda a: pm.DiscreteWeibull.dist(0.8, a), 1.5, -1),
    "Categorical": (lambda a: pm.Categorical.dist(weights(a)), 0.2, 0.1, 0.21),
    "Multinomial": (lambda a: pm.Multinomial.dist(9, weights(a)), 0.2, 0.1),
    "Dirichlet": (lambda a: pm.Dirichlet.dist(weights(a)), 2, -1, 0),
    "DirichletMultinomial": (lambda a: pm.DirichletMultinomial.dist(9, weights(a)), 2, -1),
    "MvNormal": (lambda a: pm.MvNormal.dist([1, 2], covariance(a)), 1, 0.1),
    "MvStudentT": (lambda a: pm.MvStudentT.dist(a, mu=[1, 2], scale=covariance(1)), 5, -1),
    "ZeroSumNormal": (lambda a: pm.ZeroSumNormal.dist(a, shape=3), 2),
    "NormalMixture": (lambda a: pm.NormalMixture.dist(weights(a), [-3, 0, 3], 1), 0.2, 0.1),
    "a rare component": (
        lambda a: pm.Mixture.dist([0.99, 0.01], [pm.Normal.dist(), pm.Normal.dist(5, a)]),
        *(2, -1),
    ),
    "ZeroInflatedPoisson": (lambda a: pm.ZeroInflatedPoisson.dist(0.4, a), 3, -1),
    "HurdlePoisson": (lambda a: pm.HurdlePoisson.dist(a, 2), 0.6, 1.1),
    "Censored": (lambda a: pm.Censored.dist(pm.Normal.dist(0, a), -1, 1), 2, -1),
    "truncated Exponential": (lambda a: truncated(pm.Exponential.dist(1), a, 2), 1, 3),
    "truncated Poisson": (lambda a: truncated(pm.Poisson.dist(3), a, 5), 2, 7),
    "truncated Categorical": (lambda a: truncated(pm.Categorical.dist(weights(a)), 0, 1), 0.2, 0.1),
    "truncated Categoricals": (
        lambda a: truncated(pm.Categorical.dist(pt.stack([weights(a), weights(a)[::-1]])), 1, 2),
        *(0.2, 0.1),
    ),
    "AR": (lambda a: pm.AR.dist([0.5], a, init_dist=pm.Normal.dist(), shape=4), 2, -1),
    "GaussianRandomWalk": (
        lambda a: pm.GaussianRandomWalk.dist(1, a, init_dist=pm.Normal.dist(), steps=3),
        *(2, -1),
    ),
}


def trace(values):
    return xr.Dataset({"a": (("chain", "draw"), np.array([values], dtype=float))})


def each_draw_once(simulator, n):
    return simulator.sample(np.arange(n), np.random.default_rng(0))


def in_a_model(function, values):
    with pm.Model() as model:
        pm.Deterministic("y", function(pm.Flat("a")))
    return each_draw_once(cr.from_pymc(trace(values), model, "y"), len(values))["y"]


def in_a_loop(function, values):
    """Take the number from a state, so that the draw cannot be made ahead of the loop."""
    simulator = cr.from_dynamics(
        trace(values),
        lambda x, p: {"a": x["a"], "y": function(x["a"]).astype("float64")},
        x0=lambda p: {"a": p["a"], "y": np.zeros(function(p["a"]).shape.eval({p["a"]: 1.0}))},
        steps=2,
    )
    return each_draw_once(simulator, len(values))["y"][:, 1:]


def is_finite(paths):
    return np.isfinite(paths).reshape(len(paths), -1).all(axis=1)


@pytest.mark.parametrize("name", LAWS)
def test_draws_follow_the_law(name):
    law, valid, *_ = LAWS[name]
    batch = pm.distributions.shape_utils.change_dist_size(
        law(pt.constant(valid, dtype=float)), N, True
    )
    theirs = pm.draw(batch, random_seed=1, mode=PYTENSOR).reshape(N, -1)
    ours = in_a_model(law, [valid] * N).reshape(N, -1)
    if ours.shape[1] > 1:
        assert_same_law(ours, theirs)
    assert stats.ks_2samp(ours[:, 0], theirs[:, 0], method="asymp").pvalue > RISK


@pytest.mark.parametrize("name", LAWS)
def test_what_pymc_rejects_is_outside_even_behind_a_comparison(name):
    law, valid, *invalid = LAWS[name]
    a = pt.dscalar()
    point = pm.draw(law(pt.constant(valid, dtype=float)), random_seed=1, mode=PYTENSOR)
    for value in invalid:
        with pytest.raises(ParameterValueError):
            pm.logp(law(a), point).eval({a: value}, mode=PYTENSOR)
    # Invalid ones come first, as the first draw is the example from which shapes are taken.
    values = [*invalid, valid] * 20
    paths = in_a_model(lambda a: pt.switch(law(a) > 0, 1.0, 0.0), values)
    np.testing.assert_array_equal(is_finite(paths), np.equal(values, valid))


HIDING = {
    "nothing": lambda draw: draw,
    "switch": lambda draw: pt.switch(draw.sum() > 0, 1.0, 2.0),
    "the other branch": lambda draw: pt.switch(pt.eq(draw.size, 0), draw, 2.0),
    "a limit": lambda draw: pt.clip(1.0, draw, 9),
    "the first rows": lambda draw: pt.concatenate([draw, [1.0]])[2:],
    "argmax": lambda draw: pt.argmax(draw),
    "power": lambda draw: 1.0**draw,
    "index": lambda draw: pt.concatenate([draw, [1.0]])[-1],
    "a later law": lambda draw: pm.Bernoulli.dist(0.2 + 0.5 * (draw > 0)),
}
SOURCES = {
    "sigma": lambda a: pm.Normal.dist(0, a, shape=2),
    "mean": lambda a: pm.Normal.dist(pt.log(a), 1, shape=2),
    "rate": lambda a: pm.Poisson.dist(a, shape=2),
    "Weibull": lambda a: pm.Weibull.dist(2, a, shape=2),
}


def in_a_scan(function, values):
    """Keep only the last step, which is always valid, so the loop itself must show the fault."""

    def last(a):
        def step(item, rng):
            rng, draw = pt.random.normal(0, item, rng=rng, return_next_rng=True)
            return function(draw), rng

        starts = [None, pt.random.shared_rng(seed=0)]
        return pytensor.scan(step, [pt.stack([a, 1.0])], starts, return_updates=False)[0][-1]

    return in_a_model(last, values)


@pytest.mark.parametrize("hiding", ["nothing", "switch", "argmax"])
def test_an_invalid_step_of_a_scan_counts_though_it_is_not_kept(hiding):
    assert is_finite(in_a_scan(HIDING[hiding], [1, -1])).tolist() == [True, False]


@pytest.mark.parametrize("setting", [in_a_model, in_a_loop])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("hiding", HIDING)
def test_nothing_hides_an_invalid_parameter(hiding, source, setting):
    paths = setting(lambda a: HIDING[hiding](SOURCES[source](a)), [1, -1, 2, -3])
    assert is_finite(paths).tolist() == [True, False, True, False]


@pytest.mark.parametrize("setting", [in_a_model, in_a_loop])
def test_nan_that_no_draw_uses_is_no_fault(setting):
    def logarithm_if_any(a):
        x = pm.Normal.dist(a, abs(a))
        return pt.switch(x > 0, pt.log(x), 0.0)

    assert is_finite(setting(logarithm_if_any, [-1, 1] * 50)).all()


def test_a_scale_of_zero_is_allowed():
    assert in_a_model(lambda a: pm.Normal.dist(3, a), [0, 0]).tolist() == [3, 3]


@pytest.mark.parametrize(("steps", "is_sound"), [(3, True), (4, False)])
def test_only_the_steps_that_are_taken_count(steps, is_sound):
    # The scale is 2.5, 1.5, 0.5 and then negative.
    transition = lambda x, p: x - 1 + 0 * (pm.Normal.dist(0, x) > 0)
    simulator = cr.from_dynamics(None, transition, x0=2.5, steps=steps)
    assert is_finite(each_draw_once(simulator, 5)["x"]).tolist() == [is_sound] * 5


def test_a_path_that_shows_its_fault_keeps_the_steps_before():
    transition = lambda x, p: x - 1 + 0 * pm.Normal.dist(0, x)
    paths = each_draw_once(cr.from_dynamics(None, transition, x0=1.5, steps=4), 2)["x"]
    np.testing.assert_array_equal(paths, [[1.5, 0.5, -0.5, np.nan, np.nan]] * 2)


def test_an_observation_cannot_hide_an_invalid_state():
    simulator = cr.from_dynamics(
        trace([1, -1]),
        lambda x, p: pm.Normal.dist(x, p["a"] * (1 + abs(x))),
        observation=lambda x, p: pt.switch(x > 0, 1.0, 0.0),
        x0=0.0,
        steps=3,
    )
    assert is_finite(each_draw_once(simulator, 2)["y"]).tolist() == [True, False]


@pytest.mark.parametrize("law", ["Normal", "Weibull's scale", "Binomial"])
def test_a_forecast_cannot_hide_an_invalid_new_row(law):
    law, valid, invalid, *_ = LAWS[law]
    with pm.Model(coords={"time": range(5)}) as model:
        x = pm.Data("x", np.zeros(5), dims="time")
        draw = model.register_rv(
            law(valid + pm.Flat("a") * x), "y", observed=np.ones(5), dims="time"
        )
        pm.Deterministic("alarm", pt.switch(draw > 1, 1.0, 0.0), dims="time")
    idata = trace([0, invalid - valid])
    simulator = cr.from_pymc(idata, model, "alarm", steps=2, data={"x": [0.0, 1.0]})
    assert is_finite(each_draw_once(simulator, 2)["alarm"]).tolist() == [True, False]


def test_a_continued_diffusion_with_a_negative_scale_is_outside():
    with pm.Model(coords={"time": range(5)}) as model:
        start = pm.Normal.dist()
        sde = lambda x, a: (-x, a)
        pm.EulerMaruyama(
            "y", 0.1, sde, (pm.Flat("a"),), init_dist=start, observed=np.ones(5), dims="time"
        )
    simulator = cr.from_pymc(trace([1, -1]), model, "y", steps=2)
    assert is_finite(each_draw_once(simulator, 2)["y"]).tolist() == [True, False]


def test_the_checks_of_a_custom_density_count():
    def logp(value, scale):
        return pm.distributions.dist_math.check_parameters(-((value / scale) ** 2), scale > 0)

    def random(scale, rng=None, size=None):
        return scale * rng.normal(size=size)

    paths = in_a_model(lambda a: pm.CustomDist.dist(a, logp=logp, random=random), [1, -1])
    assert is_finite(paths).tolist() == [True, False]


def test_invalid_draws_count_against_a_certificate():
    scales = np.random.default_rng(0).normal(1, 1, size=(4, 1000))
    idata = xr.Dataset({"a": (("chain", "draw"), scales)})
    transition = lambda x, p: pt.switch(pm.Normal.dist(0, p["a"]) > 0, 1.0, 0.0)
    simulator = cr.from_dynamics(idata, transition, x0=0.0, steps=3)
    result = cr.certify(simulator, cr.Band(-1, 2), random_seed=0)
    assert result.delta > stats.norm.cdf(-1)
