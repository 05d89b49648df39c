"""Each kind of PyMC model against a simulation written by hand in NumPy, or against PyMC's own."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.ifelse import ifelse
from pytensor.scan.utils import until

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior, resampled

N, T, K = 20_000, 12, 6
PAST = np.random.default_rng(1).normal(size=T).cumsum()
PANEL = np.random.default_rng(2).normal(size=(3, T)).cumsum(1)
X = np.random.default_rng(3).normal(size=(T + K, 2))
START = lambda *shape: pm.Normal.dist(0, 5, shape=shape)


def roll(step, state):
    path = []
    for k in range(K):
        state = step(state, k)
        path.append(state[0] if isinstance(state, tuple) else state)
    return np.stack(path, axis=-1)


def ar2():
    pm.AR(
        "y",
        pm.Normal("rho", shape=3),
        pm.HalfNormal("s"),
        constant=True,
        init_dist=START(),
        observed=PAST,
    )

    def reference(p, rng):
        c, a, b = p["rho"].T
        return roll(
            lambda x, k: (c + a * x[0] + b * x[1] + p["s"] * rng.normal(size=N), x[0]),
            (PAST[-1], PAST[-2]),
        )

    return {"rho": ([1, 0.6, -0.3], 0.1), "s": (0.5, 0.05)}, {}, reference


def ar_panel():
    pm.AR(
        "y", pm.Normal("rho", shape=(3, 1)), np.array([1, 2, 3]), init_dist=START(), observed=PANEL
    )
    reference = lambda p, rng: roll(
        lambda x, k: p["rho"][..., 0] * x + rng.normal(0, [1, 2, 3], (N, 3)), PANEL[:, -1]
    )
    return {"rho": ([[0.9], [0.1], [-0.7]], 0.1)}, {}, reference


def ar_with_gaps():
    gappy = np.where(np.isin(np.arange(T), [3, T - 1]), np.nan, PAST)
    pm.AR("y", [0.8], 0.3, init_dist=START(), observed=gappy)
    reference = lambda p, rng: roll(
        lambda x, k: 0.8 * x + 0.3 * rng.normal(size=N), p["y_unobserved"][:, 1]
    )
    return {"y_unobserved": ([0.0, 7.0], 1)}, {}, reference


def local_level(observed=PAST):
    level = pm.GaussianRandomWalk("level", pm.Normal("drift"), 0.4, init_dist=START(), steps=T - 1)
    pm.StudentT("y", nu=4, mu=level, sigma=pm.HalfNormal("s"), observed=observed)

    def reference(p, rng):
        level = roll(lambda x, k: x + p["drift"] + 0.4 * rng.normal(size=N), p["level"][:, -1])
        return level + p["s"][:, None] * rng.standard_t(4, (N, K))

    return {"level": (PAST, 0.5), "drift": (0.3, 0.2), "s": (0.5, 0.05)}, {}, reference


def local_level_with_gaps():
    return local_level(np.where(np.arange(T) % 5 == 1, np.nan, PAST))


def multivariate_walk():
    covariance = np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 4]])
    pm.MvGaussianRandomWalk(
        "y",
        pm.Normal("mu", shape=3),
        cov=covariance,
        init_dist=pm.MvNormal.dist(0, np.eye(3)),
        observed=PANEL.T,
    )
    step = lambda p, rng: (
        lambda x, k: x + p["mu"] + rng.multivariate_normal(np.zeros(3), covariance, N)
    )
    return (
        {"mu": ([1, 0, -1], 0.3)},
        {},
        lambda p, rng: roll(step(p, rng), PANEL[:, -1]).swapaxes(1, 2),
    )


def student_walk():
    start = pm.MvNormal.dist(0, np.eye(3))
    pm.MvStudentTRandomWalk(
        "y", nu=5, mu=pm.Normal("mu", shape=3), scale=np.eye(3), init_dist=start, observed=PANEL.T
    )
    step = lambda p, rng: (
        lambda x, k: x + p["mu"] + rng.normal(size=(N, 3)) / np.sqrt(rng.chisquare(5, (N, 1)) / 5)
    )
    return (
        {"mu": ([1, 0, -1], 0.3)},
        {},
        lambda p, rng: roll(step(p, rng), PANEL[:, -1]).swapaxes(1, 2),
    )


def garch():
    pm.GARCH11("y", 0.2, pm.Uniform("a"), 0.6, initial_vol=0.5, observed=PAST)

    def reference(p, rng):
        def step(state, k):
            variance = 0.2 + p["a"] * state[0] ** 2 + 0.6 * state[1]
            return np.sqrt(variance) * rng.normal(size=N), variance

        variance = 0.25
        for y in PAST[:-1]:
            variance = 0.2 + p["a"] * y**2 + 0.6 * variance
        return roll(step, (PAST[-1], variance))

    return {"a": (0.3, 0.05)}, {}, reference


def euler_maruyama():
    sde = lambda x, rate: (-rate * pt.sin(x), 0.5 + 0.1 * x**2)
    pm.EulerMaruyama("y", 0.1, sde, (pm.Normal("rate"),), init_dist=START(), observed=PAST)
    step = lambda p, rng: (
        lambda x, k: (
            x - 0.1 * p["rate"] * np.sin(x) + 0.1**0.5 * (0.5 + 0.1 * x**2) * rng.normal(size=N)
        )
    )
    return {"rate": (3.0, 1)}, {}, lambda p, rng: roll(step(p, rng), PAST[-1])


def cumsum_walk_with_counts():
    level = pt.concatenate([[pm.Normal("first")], 0.1 * pm.Normal("z", shape=T - 1)]).cumsum()
    pm.Poisson("y", pt.exp(level), observed=np.arange(T))
    step = lambda rng: lambda x, k: x + 0.1 * rng.normal(size=N)
    reference = lambda p, rng: rng.poisson(
        np.exp(roll(step(rng), p["first"] + 0.1 * p["z"].sum(1)))
    )
    return {"first": (2.0, 0.1), "z": (np.ones(T - 1), 0.5)}, {}, reference


def stochastic_volatility():
    h = pm.AR("h", [0.9], 0.3, init_dist=START(), shape=T)
    pm.Normal("y", 0, pt.exp(h / 2), observed=PAST)
    step = lambda rng: lambda x, k: 0.9 * x + 0.3 * rng.normal(size=N)
    return (
        {"h": (PAST, 1)},
        {},
        lambda p, rng: rng.normal(0, np.exp(roll(step(rng), p["h"][:, -1]) / 2)),
    )


def trend_season_regression():
    x, quarter = pm.Data("x", X[:T]), pm.Data("quarter", np.arange(T) % 4)
    trend = 0.5 * pt.arange(T) + pm.GaussianRandomWalk("level", 0, 0.2, init_dist=START(), shape=T)
    mean = (
        trend
        + pm.Normal("season", shape=4)[quarter]
        + (x - x.mean(axis=0)) @ pm.Normal("b", shape=2)
    )
    pm.Normal("y", mean, 0.3, observed=PAST)
    future = np.arange(T, T + K)

    def reference(p, rng):
        level = roll(lambda x, k: x + 0.2 * rng.normal(size=N), p["level"][:, -1])
        return rng.normal(
            0.5 * future + level + p["season"][:, future % 4] + p["b"] @ (X[T:] - X[:T].mean(0)).T,
            0.3,
        )

    draws = {"level": (PAST, 0.1), "season": ([3, 0, -3, 1], 0.2), "b": ([2, -1], 0.2)}
    return draws, {"data": {"x": X[T:], "quarter": future % 4}}, reference


def lagged_state():
    level = pm.GaussianRandomWalk("level", 0, 1, init_dist=START(), shape=T)
    pm.Normal("y", level[1:] + 2 * level[:-1], 0.1, observed=PAST[1:])

    def reference(p, rng):
        level = np.hstack(
            [p["level"][:, -1:], roll(lambda x, k: x + rng.normal(size=N), p["level"][:, -1])]
        )
        return rng.normal(level[:, 1:] + 2 * level[:, :-1], 0.1)

    return {"level": (PAST, 0.3)}, {}, reference


def zero_inflated_walk():
    level = pm.GaussianRandomWalk("level", 0, 0.2, init_dist=START(), shape=T)
    pm.ZeroInflatedPoisson("y", psi=0.7, mu=pt.exp(level), observed=np.arange(T))
    level_of = lambda p, rng: roll(lambda x, k: x + 0.2 * rng.normal(size=N), p["level"][:, -1])
    reference = lambda p, rng: rng.poisson(np.exp(level_of(p, rng))) * (rng.random((N, K)) < 0.7)
    return {"level": (np.linspace(0, 2, T), 0.2)}, {}, reference


def censored_walk():
    level = pm.GaussianRandomWalk("level", 0, 1, init_dist=START(), shape=T)
    pm.Censored("y", pm.Normal.dist(level, 0.5), lower=0, upper=None, observed=np.abs(PAST))
    reference = lambda p, rng: rng.normal(
        roll(lambda x, k: x + rng.normal(size=N), p["level"][:, -1]), 0.5
    ).clip(0)
    return {"level": (np.linspace(3, 0, T), 0.2)}, {}, reference


def deterministic_scan():
    z, a = pm.Normal("z", shape=T), pm.Normal("a")
    level = pytensor.scan(lambda z, x, a: a * x + z, [z], [pt.zeros(())], [a], return_updates=False)
    pm.Normal("y", level, 0.1, observed=PAST)

    def reference(p, rng):
        last = sum(p["z"][:, t] * p["a"] ** (T - 1 - t) for t in range(T))
        return rng.normal(roll(lambda x, k: p["a"] * x + rng.normal(size=N), last), 0.1)

    return {"z": (np.ones(T), 0.3), "a": (0.8, 0.05)}, {}, reference


def tanh_scan(a, size):
    def step(x, rng, a):
        rng, following = pm.Normal.dist(a * pt.tanh(x), 0.5, rng=rng, return_next_rng=True)
        return following, rng

    rng = pt.random.shared_rng(seed=None)
    return pytensor.scan(step, None, [pt.ones(()), rng], [a], n_steps=T, return_updates=False)[0]


def observed_scan():
    pm.CustomDist("y", pm.Normal("a"), dist=tanh_scan, observed=PAST)
    return (
        {"a": (1.5, 0.2)},
        {},
        lambda p, rng: roll(lambda x, k: rng.normal(p["a"] * np.tanh(x), 0.5), PAST[-1]),
    )


def scenario():
    price = pm.Data("price", 1.0)
    pm.Normal("y", (price * pm.Normal("z", 1, 0.1, shape=T)).cumsum(), 0.1, observed=PAST)
    reference = lambda p, rng: rng.normal(
        roll(lambda x, k: x + 5 * rng.normal(1, 0.1, N), p["z"].sum(1)), 0.1
    )
    return {"z": (np.ones(T), 0.1)}, {"data": {"price": 5.0}}, reference


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    "kind",
    [
        *(
            ar2,
            ar_panel,
            ar_with_gaps,
            local_level,
            local_level_with_gaps,
            multivariate_walk,
            student_walk,
            garch,
        ),
        *(
            euler_maruyama,
            cumsum_walk_with_counts,
            stochastic_volatility,
            trend_season_regression,
            lagged_state,
        ),
        *(zero_inflated_walk, censored_walk, deterministic_scan, observed_scan, scenario),
    ],
)
def test_forecast_follows_a_numpy_simulation(kind):
    with pm.Model() as model:
        variables, options, reference = kind()
    draws, rng = posterior(**variables), np.random.default_rng(4)
    ours = cr.simulate(cr.from_pymc(draws, model, "y", steps=K, **options), N, random_seed=5)["y"]
    assert ours["time"].size == K
    assert_same_law(ours.values, reference(resampled(draws, N, rng), rng))


def while_scan(a, size):
    def step(total, rng, a):
        rng, gain = pm.Exponential.dist(pt.exp(a), rng=rng, return_next_rng=True)
        return (total + gain, rng), until(total + gain > 3)

    totals = pytensor.scan(
        step,
        None,
        [pt.zeros(()), pt.random.shared_rng(seed=None)],
        [a],
        n_steps=99,
        return_updates=False,
    )[0]
    return pt.stack([totals[0], totals[-1], totals.shape[0]])


def labelled(a):
    import pymc.dims as pmd

    pm.modelcontext(None).add_coord("day", range(4))
    slope = pmd.Data("x", np.arange(4.0), dims="day") * pmd.as_xtensor(a)
    return pmd.Normal("y", slope.cumsum("day"), 1, dims="day")


GRID = np.linspace(-1, 1, 5)
WHOLE_MODELS = {
    "scan in CustomDist": lambda a: pm.CustomDist("y", a, dist=tanh_scan, shape=T),
    "random function": lambda a: pm.CustomDist(
        "y", a, random=lambda a, rng, size: a + rng.normal(size=size).cumsum(), shape=4
    ),
    "mixture": lambda a: pm.NormalMixture("y", [0.3, 0.7], pt.stack([a, a + 5]), 1, shape=4),
    "truncated normal": lambda a: pm.TruncatedNormal("y", a * GRID, 1, lower=0),
    "truncated by inversion": lambda a: pm.Truncated(
        "y", pm.Exponential.dist(pt.exp(a * GRID)), upper=1
    ),
    "truncated by rejection": lambda a: pm.Truncated(
        "y", pm.Poisson.dist(pt.exp(a * GRID)), lower=1
    ),
    "negative binomial": lambda a: pm.NegativeBinomial("y", pt.exp(2 + a * GRID), 3),
    "binomial": lambda a: pm.Binomial("y", 10, logit_p=a * GRID),
    "bernoulli": lambda a: pm.Bernoulli("y", logit_p=a * GRID),
    "categorical": lambda a: pm.Categorical("y", logit_p=a * GRID, shape=3),
    "ordered": lambda a: pm.OrderedLogistic("y", a * GRID, [-1, 1], compute_p=False),
    "multinomial": lambda a: pm.Multinomial("y", 20, pt.special.softmax(a * GRID)),
    "dirichlet": lambda a: pm.Dirichlet("y", pt.exp(a * GRID)),
    "gamma": lambda a: pm.Gamma("y", mu=pt.exp(a * GRID), sigma=0.5),
    "location and scale": lambda a: pm.Deterministic(
        "y",
        pt.stack(
            [d.dist(a, 2) for d in (pm.Laplace, pm.Logistic, pm.Gumbel, pm.Cauchy, pm.LogNormal)]
        ),
    ),
    "positive": lambda a: pm.Deterministic(
        "y", pt.stack([pm.HalfNormal.dist(a**2), pm.Weibull.dist(2, 3), pm.Uniform.dist(a, 9)])
    ),
    "gaussian process": lambda a: pm.MvNormal(
        "y", a * GRID, pm.gp.cov.ExpQuad(1, pt.exp(a))(GRID[:, None]) + 1e-3 * np.eye(5)
    ),
    "zero sum": lambda a: pm.ZeroSumNormal("y", pt.exp(a), shape=4),
    "curve": lambda a: pm.Deterministic(
        "y", pt.linalg.solve(np.eye(5) + np.outer(GRID, GRID) * a**2, pt.sort(a * GRID))
    ),
    "mask": lambda a: pm.Deterministic(
        "y", (lambda z: pt.stack([z[z > 0].sum(), z.max(), z.argmax()]))(pm.Normal.dist(a * GRID))
    ),
    "rearranged": lambda a: pm.Deterministic(
        "y", pt.diff(pt.repeat(pt.tile(pm.Normal.dist(a, shape=2), 2), 2) * np.arange(8))
    ),
    "while loop": lambda a: pm.CustomDist("y", a, dist=while_scan, signature="()->(n)"),
    "labelled dims": labelled,
    "integer rates": lambda a: pm.Deterministic(
        "y", a + pt.stack([pm.Exponential.dist(2), pm.Gamma.dist(3, 2)])
    ),
    "branches": lambda a: pm.Deterministic(
        "y", ifelse(a > 1, a * GRID, GRID) + pt.median(pm.Normal.dist(shape=3))
    ),
    "correlations": lambda a: pm.Deterministic(
        "y", a * pm.LKJCholeskyCov.dist(2, 2, pm.HalfNormal.dist(), compute_corr=False)
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", WHOLE_MODELS)
def test_any_variable_follows_pymc(kind):
    with pm.Model() as model:
        WHOLE_MODELS[kind](pm.Normal("a"))
    draws = posterior(draws=1000, a=(1.0, 0.3))
    theirs = pm.sample_posterior_predictive(
        draws,
        model,
        var_names=["y"],
        random_seed=1,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
    ).posterior_predictive["y"]
    ours = cr.simulate(cr.from_pymc(draws, model, "y"), 4000, random_seed=2)["y"]
    assert_same_law(ours.values, theirs.values.reshape(4000, -1))
