"""The ODE filter against a dense Gaussian computation and closed forms; the solver against SciPy."""

import math

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import integrate, linalg, stats

import pymc_confreg as cr
from models import ode_problems, predator_prey
from tests.helpers import RISK, assert_share, posterior, resampled

SYSTEM = np.array([[0, 1], [-2, -0.3]])
linear = lambda y, t, p: SYSTEM @ y
decay = lambda y, t, p: -y
logistic = lambda y, t, p: 3 * y * (1 - y)


def dense_posterior(order, grid, times):
    """Condition the whole prior on all residuals at once. For a linear ODE, EK1 is exactly that."""
    knots, q = np.union1d(grid, times), np.arange(order + 1)
    factorial, n = np.array([math.factorial(order - i) for i in q]), 2 * (order + 1)
    means = [np.concatenate([np.linalg.matrix_power(SYSTEM, i) @ [1.0, 0] for i in q])]
    roots = [np.zeros((n, n * len(knots)))]
    for k, h in enumerate(np.diff(knots)):
        move = np.kron(linalg.expm(h * np.eye(order + 1, k=1)), np.eye(2))
        powers = 2 * order + 1 - np.add.outer(q, q)
        means.append(move @ means[-1])
        roots.append(move @ roots[-1])
        roots[-1][:, k * n : (k + 1) * n] = np.kron(
            np.linalg.cholesky(h**powers / powers / np.outer(factorial, factorial)), np.eye(2)
        )
    means = np.array(means)
    roots = np.array(roots)
    at = np.searchsorted(knots, grid[1:])
    out = np.searchsorted(knots, times)
    residual = np.hstack([-SYSTEM, np.eye(2), np.zeros((2, n - 4))])
    constraints, misfit = np.vstack(residual @ roots[at]), (means[at] @ residual.T).ravel()
    noise = -np.linalg.lstsq(constraints, misfit)[0]
    free = np.vstack(roots[out, :2]) @ linalg.null_space(constraints)
    return means[out, :2] + roots[out, :2] @ noise, free @ free.T * (noise @ noise) / len(misfit)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_smoother_and_samples_against_the_dense_posterior(order):
    grid, times = np.arange(7) * 0.5, np.array([0.5, 0.7, 0.9, 2.0, 3.0])
    mean, covariance = dense_posterior(order, grid, times)
    options = {"y0": [1.0, 0], "times": times, "t0": 0, "order": order, "dt": 0.5}
    sd = np.sqrt(np.diag(covariance))
    out = cr.ode.propagate(linear, **options)
    np.testing.assert_allclose(out["mean"], mean, atol=1e-8)
    np.testing.assert_allclose(out["sd"][[0, 3, 4]], sd.reshape(-1, 2)[[0, 3, 4]], rtol=1e-6)
    np.testing.assert_allclose(out["sd"], sd.reshape(-1, 2), rtol=2e-3)
    y = cr.simulate(cr.from_ode(None, linear, **options), 40_000, random_seed=0)[
        "y"
    ].values.reshape(40_000, -1)
    np.testing.assert_allclose((y.mean(axis=0) - mean.ravel()) / sd, 0, atol=6 / 200)
    np.testing.assert_allclose(
        (np.cov(y.T) - covariance) / np.outer(sd, sd), 0, atol=6 * 1.42 / 200
    )


@pytest.mark.parametrize("method", ["ek0", "ek1"])
@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_order_of_convergence(order, method):
    exact = 1 / (1 + 9 * np.exp(-3))
    errors = [
        abs(
            cr.ode.propagate(logistic, y0=0.1, times=[0, 1], order=order, dt=dt, method=method)[
                "mean"
            ][1].item()
            - exact
        )
        for dt in (1 / 80, 1 / 160)
    ]
    assert np.log2(errors[0] / errors[1]) > order - 0.2 and errors[1] < 1e-3


@pytest.mark.parametrize("dt", [None, 0.03])
def test_fewer_times_change_no_value(dt):
    def run(times):
        options = {"y0": pm.Uniform.dist(0.1, 0.2), "times": times, "t0": 0, "dt": dt}
        return cr.ode.propagate(logistic, rule="cubature", **options), cr.simulate(
            cr.from_ode(None, logistic, **options), 9, random_seed=0
        )

    for many, few in zip(run(np.arange(21) / 10), run([0.7, 2.0]), strict=True):
        assert many.sel(time=few["time"]).equals(few)


@pytest.mark.parametrize("dt", [0.1, 0.01])
def test_the_start_is_uncertain_not_estimated(dt):
    out = cr.ode.propagate(decay, y0=pm.Normal.dist(1, 0.1), times=[0, 1], dt=dt, components=True)
    assert out["mean"][1].item() == pytest.approx(0.36788, abs=1e-5) and out["sd"][
        1
    ].item() == pytest.approx(0.036788, abs=1e-6)
    np.testing.assert_allclose(
        (out["weight"] * out["component_cov"]).sum("node"), out["cov_numerical"]
    )
    assert out["cov_numerical"][1] < 1e-6 * out["cov_model"][1]


@pytest.mark.parametrize("dt", [0.001, None])
def test_stiff_samples_are_stable(dt):
    f, times = lambda y, t, p: -1000 * (y - pt.cos(t)) - pt.sin(t), np.linspace(0, 1, 11)
    y = cr.simulate(cr.from_ode(None, f, y0=1.0, times=times, order=5, dt=dt), 50, random_seed=0)[
        "y"
    ]
    np.testing.assert_allclose(y[..., 0], np.tile(np.cos(times), (50, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("f", "y0", "end"),
    [
        (lambda y, t, p: [y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]], [2.0, 0], 1200),
        (lambda y, t, p: [-3e-7 * y[0] * y[1], 3e-7 * y[0] * y[1] - 0.1 * y[1]], [1e6, 1.0], 200),
        (lambda y, t, p: [y[0]], [1.0], 30),
        (lambda y, t, p: [y[0] * (1 - y[0])], [1.0], 5),
        (
            lambda y, t, p: [
                -0.04 * y[0] + 1e4 * y[1] * y[2],
                0.04 * y[0] - 1e4 * y[1] * y[2] - 3e7 * y[1] ** 2,
                3e7 * y[1] ** 2,
            ],
            [1.0, 0, 0],
            100,
        ),
    ],
)
def test_adaptive_steps_on_hard_problems(f, y0, end):
    times = np.linspace(0, end, 6)
    exact = integrate.solve_ivp(
        lambda t, y: f(y, t, None), (0, end), y0, "LSODA", times, rtol=1e-11, atol=1e-13
    ).y.T
    np.testing.assert_allclose(cr.ode.propagate(f, y0=y0, times=times)["mean"], exact, rtol=1e-3)


@pytest.mark.parametrize(
    ("law", "peer", "rule"),
    [
        (pm.Gamma.dist(4, 4), stats.gamma(4, scale=0.25), "auto"),
        (pm.Uniform.dist(0.5, 2), stats.uniform(0.5, 1.5), "sobol"),
        (pm.LogNormal.dist(0, 0.3), stats.lognorm(0.3), "gauss-hermite"),
        (pm.Dirichlet.dist([2, 3])[0], stats.beta(2, 3), "auto"),
    ],
)
def test_inputs_that_are_not_gaussian(law, peer, rule):
    out = cr.ode.propagate(
        lambda y, t, p: -p["k"] * y, y0=1.0, times=[0, 1], params={"k": law}, rule=rule
    )
    mean, second = (peer.expect(lambda k, i=i: np.exp(-i * k)) for i in (1, 2))
    sd = np.sqrt(second - mean**2)
    np.testing.assert_allclose(
        [out["mean"][1].item(), out["sd"][1].item()], [mean, sd], atol=0.03 * sd
    )


def test_correlated_start_and_posterior_match_closed_forms():
    start, flow = np.array([[1, 0.6], [0.6, 0.5]]), linalg.expm(2 * SYSTEM)
    out = cr.ode.propagate(
        linear, y0=pm.MvNormal.dist([1, 0], start), times=[0, 2], rule="cubature"
    )
    np.testing.assert_allclose(out["cov"][1], flow @ start @ flow.T, atol=1e-5)
    draws = posterior(k=(1.0, 0.2))
    out = cr.ode.propagate(
        lambda y, t, p: -p["k"] * y, y0=lambda p: p["k"], times=[0, 1], idata=draws
    )
    assert out["sd"][1].item() == pytest.approx(
        float((draws["k"] * np.exp(-draws["k"])).std()), rel=1e-3
    )
    cr.plot_propagation(out)


def test_the_papers_figures():
    assert ode_problems.variance_split().iloc[-1].sum() == pytest.approx(2.25, abs=0.01)
    assert ode_problems.variance_split(None).iloc[-1].sum() == pytest.approx(6.82, abs=0.01)
    table = ode_problems.compare_rules(2**15)
    assert (table["default"] < 0.01 + table["reference's error"]).all() and table.loc[
        "Van der Pol", "paper's method"
    ] > 0.8
    sds = ode_problems.wrong_way().iloc[-1]
    assert sds["covariance in the filter"] < 0.5 * sds["propagated"]


def test_exact_solutions_stay_inside_and_blow_ups_are_outside():
    times, start = np.linspace(0, 1, 6), pm.Normal.dist(0.5, 0.5 / stats.norm.isf(0.02))
    result = cr.confidence_region(
        cr.from_ode(None, lambda y, t, p: y**2, y0=start, times=times),
        n_samples=5000,
        random_seed=0,
    )
    assert_share(result.certificate.n_nonfinite, 5000, 0.02)
    y0 = np.random.default_rng(0).normal(0.5, 0.5 / stats.norm.isf(0.02), (100_000, 1))
    assert (
        result.contains(np.where(y0 < 1, y0 / (1 - y0 * times), np.nan)[..., None]).mean() > 0.945
    )
    with pytest.raises(cr.ModelError, match="blows up"):
        cr.ode.propagate(lambda y, t, p: y**2, y0=2.0, times=times)


def test_observation_noise():
    y = cr.simulate(
        cr.from_ode(posterior(s=0.3), decay, y0=1.0, times=[0, 1], noise_sd="s"),
        20_000,
        random_seed=0,
    )["y"]
    np.testing.assert_allclose(y.std("sample"), 0.3, rtol=0.03)


def with_a_linear_solve(y, t, p):
    return pt.linalg.solve(pt.eye(2) * (1 + y[0] ** 2), p["A"] @ y) + pt.sin(t) * p["b"]


@pytest.mark.parametrize(
    "f", [lambda y, t, p: p["A"] @ y / (1 + y[0] ** 2) + pt.sin(t) * p["b"], with_a_linear_solve]
)
def test_solve_and_its_gradient(f):
    theta, times = pt.vector(shape=(7,)), np.array([0.5, 0.5, 3, 6])
    y = cr.ode.solve(
        f,
        y0=theta[:2],
        times=times,
        t0=0,
        params={"A": theta[2:6].reshape((2, 2)), "b": theta[6]},
        rtol=1e-9,
        atol=1e-12,
    )
    function = pytensor.function([theta], [y, pytensor.grad((y**2).sum(), theta)])

    def exact(v):
        rate = lambda t, y: v[2:6].reshape(2, 2) @ y / (1 + y[0] ** 2) + np.sin(t) * v[6]
        return (
            integrate.solve_ivp(
                rate, (0, 6), v[:2], "DOP853", dense_output=True, rtol=1e-12, atol=1e-13
            )
            .sol(times)
            .T
        )

    point = np.array([1, 0, *SYSTEM.ravel(), 0.4])
    values, gradient = function(point)
    np.testing.assert_allclose(values, exact(point), atol=1e-7)
    np.testing.assert_allclose(
        gradient,
        [(exact(point + h) ** 2 - exact(point - h) ** 2).sum() / 2e-5 for h in 1e-5 * np.eye(7)],
        rtol=1e-4,
    )
    filtered = cr.ode.propagate(
        f, y0=[1, 0], times=times[1:], t0=0, params={"A": SYSTEM, "b": 0.4}, order=2
    )
    np.testing.assert_allclose(filtered["mean"], values[1:], atol=1e-4)


def test_derivatives_of_nested_products():
    # y′ = (a − t y) y has y″ = (a − 2 t y) y′ − y², and so on; an inexact start would spoil one
    # long step.
    f = lambda y, t, p: (p["a"] - t * y) * y
    exact = lambda a: integrate.solve_ivp(
        lambda t, y: f(y, t, {"a": a}), (1, 1.1), [2.0], rtol=1e-12, atol=1e-12
    ).y[0, -1]
    out = cr.ode.propagate(f, y0=2.0, times=[1, 1.1], params={"a": 3.0}, order=5, dt=0.1)
    assert out["mean"][1].item() == pytest.approx(exact(3.0), abs=2e-5)
    theta = pt.vector(shape=(2,))
    y = cr.ode.solve(
        lambda y, t, p: (p["a"] - p["b"] * t * y) * y,
        y0=2.0,
        times=[1, 1.1],
        params={"a": theta[0], "b": theta[1]},
    )
    by_a, by_b = pytensor.grad(y[1, 0], theta).eval({theta: [3, 1]})
    assert by_a == pytest.approx((exact(3.001) - exact(2.999)) / 0.002, rel=1e-4) and by_b < -0.1


def test_new_times_keep_the_start_and_failures_are_rejected():
    with pm.Model() as model:
        y = cr.ode.solve(
            lambda y, t, p: p["k"] * y**2,
            y0=1.0,
            times=pm.Data("t", [1.0, 2]),
            params={"k": pm.Normal("k", -1, 0.3)},
        )
        pm.Normal("seen", pm.Deterministic("y", y), 0.1, observed=[[1], [0.5]])
    later = cr.simulate(cr.from_pymc(posterior(k=-1.0), model, "y", data={"t": [4, 10]}), 1)["y"]
    np.testing.assert_allclose(later.values.ravel(), [1 / 4, 1 / 10], rtol=1e-5)
    with pytest.raises(ValueError, match="before t0"):
        cr.from_pymc(posterior(k=-1.0), model, "y", data={"t": [0, 1]})
    assert not np.isfinite(model.compile_logp()({"k": 5.0}))
    idata = pm.sample(
        200, tune=200, model=model, chains=2, nuts_sampler="pymc", random_seed=0, progressbar=False
    )
    assert float(idata.posterior["k"].mean()) == pytest.approx(-1, abs=0.2)


def populations(params, start, years):
    """Solve Lotka–Volterra with SciPy, for many draws as one system: (draw, year, species)."""
    rates = lambda t, y: np.ravel(predator_prey.rates(y.reshape(2, -1), t, params))
    solved = integrate.solve_ivp(rates, (0, years[-1]), start.T.ravel(), t_eval=years, rtol=1e-9)
    return solved.y.reshape(2, len(start), -1).transpose(1, 2, 0)


def test_from_noisy_data_to_a_certified_region(monkeypatch):
    traces, sample = [], pm.sample
    monkeypatch.setattr(pm, "sample", lambda **k: traces.append(sample(**k)) or traces[0])
    result = predator_prey.run()
    years = np.arange(21, 41)
    assert result.lower["year"].values.tolist() == years.tolist()
    lower, upper = (np.asarray(limit["count"]) for limit in (result.lower, result.upper))
    truth = populations(predator_prey.TRUE, np.array([[34, 6]]), years)
    assert ((lower < truth) & (truth < upper)).all()

    n, rng = 4000, np.random.default_rng(0)
    draws = resampled(traces[0].posterior.to_dataset(), n, rng)
    exact = populations(draws, draws["start"], years)
    counts = rng.lognormal(np.log(exact), draws["sigma"][:, None, None])
    outside = int(((counts < lower) | (counts > upper)).any(axis=(1, 2)).sum())
    assert stats.binomtest(outside, n, result.delta, alternative="greater").pvalue > RISK
    # A band that is far too wide would pass all of the above.
    assert stats.binomtest(outside, n, result.delta / 4, alternative="less").pvalue > RISK


def test_a_comparison_cannot_hide_a_failed_solve():
    with pm.Model() as model:
        blow_up = lambda y, t, p: p["k"] * y**2
        y = cr.ode.solve(blow_up, y0=1.0, times=[0.0, 2], params={"k": pm.Normal("k")})
        pm.Deterministic("is_high", pt.switch(y > 10, 1.0, 0.0))
    for k, is_solved in [(-1.0, True), (5.0, False)]:
        paths = cr.simulate(cr.from_pymc(posterior(draws=2, k=k), model, "is_high"), 2)
        assert np.isfinite(paths["is_high"].values).all() == is_solved


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [1, 0]}, "rising"),
        ({"order": 6}, "1 to 5"),
        ({"dt": 1e-9}, "up to 100,000 steps"),
        ({"f": lambda y, t, p: [y[0], y[0]]}, "1 rates"),
        ({"f": lambda y, t, p: p["k"] * y}, "'k' is not in params"),
        ({"f": lambda y, t, p: pm.Normal.dist() * y}, "Pass it in params"),
        ({"y0": pm.Normal.dist(shape=9), "rule": "gauss-hermite"}, "limit is 1,000,000"),
    ],
)
def test_bad_problems(options, message):
    with pytest.raises(ValueError, match=message):
        cr.ode.propagate(**{"f": decay, "y0": 1.0, "times": [0, 1]} | options)


@pytest.mark.parametrize("length", [0.5, 0.01])
def test_a_dose_is_not_stepped_over(length):
    f = lambda y, t, p: -0.1 * y + pt.where((t >= 24) & (t < 24 + length), 50 / length, 0)
    exact = 500 / length * np.expm1(0.1 * length) * np.exp(-2.4)
    options = {"y0": 0.0, "times": [0, 48]}
    assert cr.ode.solve(f, **options).eval()[1, 0] == pytest.approx(exact, rel=1e-3)
    assert cr.simulate(cr.from_ode(None, f, **options), 1)["y"][0, 1].item() == pytest.approx(
        exact, rel=1e-3
    )


def test_scipys_argument_order_is_refused():
    with pytest.raises(cr.ModelError, match="state first"):
        cr.from_ode(None, lambda t, y, p: -y, y0=1.0, times=[0, 1])
