"""Gaussian processes against a dense Algorithm 2, closed forms and scikit-learn."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

import pymc_confreg as cr
from benchmarks import gp_coverage
from models import pendulum
from pymc_confreg.gp import hyperparameters
from pymc_confreg.gp.functions import ExactFunctions
from pymc_confreg.gp.likelihood import log_marginal
from tests.helpers import assert_same_law, posterior

PEERS = {
    "se": RBF,
    "matern32": lambda ls: Matern(ls, nu=1.5),
    "matern52": lambda ls: Matern(ls, nu=2.5),
}
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (60, 2))
Y = np.column_stack([np.sin(X[:, 0]) + 0.3 * X[:, 1], np.cos(X.sum(1))]) + 0.1 * RNG.normal(
    size=(60, 2)
)
SMOOTH = {"lengthscale": 1.0, "amplitude": 1.0}


class DenseFunction:
    """Algorithm 2 as printed: condition on the data and on every value so far, then draw."""

    def __init__(self, covariance, x, y, noise_sd):
        self.k, self.x, self.y, self.noise = covariance, x, y, np.full(len(x), noise_sd**2)

    def __call__(self, point, normal):
        near = self.k(self.x, point[None])[:, 0]
        gain = np.linalg.solve(self.k(self.x) + np.diag(self.noise), near)
        value = gain @ self.y + np.sqrt(max(self.k(point[None])[0, 0] - gain @ near, 0)) * normal
        self.x = np.vstack([self.x, point])
        self.y = np.append(self.y, value)
        self.noise = np.append(self.noise, 0)
        return value


@pytest.mark.parametrize("kernel", PEERS)
def test_same_normals_give_the_dense_trajectories(kernel):
    scales = np.array([0.5, 0.8])
    gp = cr.gp.GaussianProcess(X, Y, lengthscale=scales, amplitude=1.5, noise_sd=0.1, kernel=kernel)
    ours = [ExactFunctions(gp, i, np.zeros(1, int), np.random.default_rng(i)) for i in range(2)]
    dense = [DenseFunction(1.5**2 * PEERS[kernel](scales), X, Y[:, i], 0.1) for i in range(2)]
    for i, function in enumerate(dense):
        # Our functions are first drawn at their basis points.
        points = gp.basis(i).points.T * scales + X[0]
        for point, normal in zip(
            points, np.random.default_rng(i).normal(size=len(points)), strict=True
        ):
            function(point, normal)
    a = b = np.array([2.5, -1.0])
    for normals in np.random.default_rng(9).normal(size=(8, 2)):
        a = a / 2 + [f(a[:, None], z[None])[0] for f, z in zip(ours, normals, strict=True)]
        b = b / 2 + [f(b, z) for f, z in zip(dense, normals, strict=True)]
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("kernel", PEERS)
def test_joint_law_at_given_inputs_is_the_posterior(kernel, sampled):
    x = np.column_stack([np.zeros(60), X[:, 0]])
    gp = cr.gp.GaussianProcess(
        x, Y[:, 0], lengthscale=[1e9, 1], amplitude=2, noise_sd=0.3, kernel=kernel
    )
    if sampled:
        draws = posterior(draws=1, lengthscale=[[1e9, 1.0]], amplitude=[2.0], noise_sd=[0.3])
        gp = gp.sampled(x, Y[:, 0], draws, (), kernel=kernel)
    visits = np.array([0, 1.9, 2.5, 2.5, 3, 5, 2.7])
    ours = cr.simulate(
        cr.from_gp(gp, x0=0, steps=7, inputs=visits, process_sd=0), 8000, random_seed=0
    )["x"].values[:, 1:, 0]
    peer = GaussianProcessRegressor(4 * PEERS[kernel](1.0), alpha=0.09, optimizer=None).fit(
        X[:, :1], Y[:, 0]
    )
    mean, covariance = peer.predict(visits[:, None], return_cov=True)
    assert_same_law(ours, np.random.default_rng(0).multivariate_normal(mean, covariance, 8000))
    np.testing.assert_allclose(ours[:, 2], ours[:, 3], atol=1e-4)
    predicted = gp.predict(np.column_stack([0 * visits, visits]))
    np.testing.assert_allclose(
        np.squeeze(predicted), [mean, np.sqrt(np.diag(covariance))], atol=1e-3
    )


def test_correlation_along_a_path_is_kept():
    gp = cr.gp.GaussianProcess([], [], lengthscale=1e6, amplitude=1, noise_sd=0, mean="identity")
    sensor = cr.gp.GaussianProcess([], [], lengthscale=1e6, amplitude=3, noise_sd=1)
    paths = cr.simulate(cr.from_gp(gp, x0=0, steps=10, observation=sensor), 20_000, random_seed=0)
    x, y = paths["x"].values[..., 0], paths["y"].values[..., 0]
    assert x[:, -1].var() == pytest.approx(100, rel=0.06) and abs(np.diff(x, 2)).max() < 1e-3
    np.testing.assert_allclose(np.cov(y[:, [0, -1]].T), [[10, 9], [9, 10]], atol=0.6)


def test_repeated_points_no_noise_and_settling():
    x = np.tile(np.linspace(-1, 1, 40), 3)
    gp = cr.gp.GaussianProcess(x, 0.97 * x, noise_sd=0, **SMOOTH)
    paths = cr.simulate(cr.from_gp(gp, x0=0.9, steps=600), 50, random_seed=0)["x"].values[..., 0]
    np.testing.assert_allclose(paths, np.tile(0.9 * 0.97 ** np.arange(601), (50, 1)), atol=1e-4)
    creeping = cr.gp.GaussianProcess(
        [], [], lengthscale=1, amplitude=0.01, noise_sd=0, mean="identity"
    )
    paths = cr.simulate(cr.from_gp(creeping, x0=0, steps=2000), 200, random_seed=0)["x"].values
    assert abs(np.diff(paths, axis=1)).max() < 0.06 and abs(np.diff(paths, 2, axis=1)).max() < 1e-3


@pytest.mark.parametrize("kernel", PEERS)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_fit_reaches_scikit_learn_at_any_scale(kernel):
    peer = GaussianProcessRegressor(
        ConstantKernel() * PEERS[kernel]([1, 1]) + WhiteKernel(),
        n_restarts_optimizer=3,
        random_state=0,
    )
    best = [peer.fit(X, y - y.mean()).log_marginal_likelihood_value_ for y in Y.T]
    gp = cr.gp.fit(1e6 + X * [1e-3, 1e4], 1e-5 * Y, kernel=kernel, method="ml")
    np.testing.assert_allclose(gp.log_marginal_likelihood + 60 * np.log(1e-5), best, atol=1e-2)


@pytest.mark.parametrize("kind", range(3))
def test_likelihood_gradient(kind):
    data = (X.T.copy(), Y[:, 0].copy(), np.vstack([np.ones(60), X.T]))
    theta = np.array([0.1, 0.5, 0.2, -2.0])
    numeric = [
        (log_marginal(theta + h, kind, *data)[0] - log_marginal(theta - h, kind, *data)[0]) / 2e-5
        for h in 1e-5 * np.eye(4)
    ]
    np.testing.assert_allclose(log_marginal(theta, kind, *data)[1], numeric, rtol=1e-5)


def test_linear_mean_carries_its_uncertainty():
    gp = cr.gp.GaussianProcess(
        X[:, 0], Y[:, 0], lengthscale=1, amplitude=1e-6, noise_sd=0.5, mean="linear"
    )
    design, far = np.vander(X[:, 0], 2), np.array([50, 1])
    expected = (
        far @ np.linalg.lstsq(design, Y[:, 0])[0],
        0.5 * np.sqrt(far @ np.linalg.inv(design.T @ design) @ far),
    )
    ours = cr.simulate(cr.from_gp(gp, x0=50, steps=1, process_sd=0), 20_000, random_seed=0)[
        "x"
    ].values[:, 1, 0]
    np.testing.assert_allclose([ours.mean(), ours.std()], expected, rtol=0.04)


def test_record_with_lags_and_a_policy():
    u, y = RNG.normal(size=260), np.zeros(260)
    for k in range(1, 259):
        y[k + 1] = 0.9 * y[k] - 0.4 * y[k - 1] + u[k] + 0.5 * u[k - 1] + 1e-3 * RNG.normal()
    gp = cr.gp.fit(
        np.where(np.arange(250) == 9, np.nan, y[:250]),
        u=u[:250],
        lags=2,
        input_lags=2,
        mean="linear",
    )
    forecast = cr.simulate(
        cr.from_gp(gp, x0=y[249:251], steps=9, inputs=u[249:259]), 10, random_seed=0
    )["x"]
    np.testing.assert_allclose(forecast.mean("sample")[:, 0], y[250:], atol=0.02)
    steered = cr.simulate(
        cr.from_gp(gp, x0=[0, 1], steps=1, inputs=[0], policy=lambda x: -0.9 * x[0]),
        10,
        random_seed=0,
    )["x"]
    np.testing.assert_allclose(steered[:, 1], 0, atol=0.02)
    runs = cr.gp.fit([X[:30], X[30:]], method="ml")
    np.testing.assert_array_equal(runs.y, np.delete(X, [0, 30], axis=0))


def test_past_the_limit_of_exact_inference():
    x = RNG.uniform(-3, 3, 30_000)
    y = np.sin(x) + 0.1 * RNG.normal(size=len(x))
    with pytest.raises(cr.LimitError, match="inducing="):
        cr.gp.fit(x, y)
    gp = cr.gp.GaussianProcess(x, y, noise_sd=0.1, kernel="matern52", inducing=40, **SMOOTH)
    result = cr.confidence_region(cr.from_gp(gp, x0=1.0, steps=1, process_sd=0), n_samples=1000)
    assert "40 inducing points" in repr(result) and result.center["x"][1, 0] == pytest.approx(
        np.sin(1), abs=0.02
    )


def test_each_trajectory_draws_its_hyperparameters():
    with pm.Model() as model:
        marginal = pm.gp.Marginal(
            cov_func=pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.HalfNormal("ls"))
        )
        marginal.marginal_likelihood("y", X[:, :1], Y[:, 0], sigma=0.1)
    draws = posterior(chains=2, draws=10, eta=1.0, ls=(1.0, 0.05))
    draws["eta"][1] = 5
    paths = cr.simulate(
        cr.from_gp(cr.gp.from_marginal(draws, model, marginal), x0=99.0, steps=1, process_sd=0),
        20_000,
        random_seed=0,
    )
    np.testing.assert_allclose(paths["x"][:, 1, 0].groupby("chain").std(), [1, 5], rtol=0.05)


def test_the_default_mixture_stands_for_the_sampled_posterior():
    gp, mixture = (cr.gp.fit(X[:30], Y[:30, 0:1], method=method) for method in ("mcmc", "mixture"))
    for name, draws in gp.tables.items():
        gap = np.log(mixture.tables[name]).mean(axis=0) - np.log(draws).mean(axis=0)
        assert (abs(gap) < 5 * np.log(draws).std(axis=0) / np.sqrt(32)).all()
    assert gp.posterior.sizes["chain"] == 4 and 0.05 < gp.noise_sd[0] < 0.2
    assert (
        cr.confidence_region(
            cr.from_gp(gp, x0=0, steps=3, inputs=[0, 1, 0]), random_seed=0
        ).certificate.given
        == "posterior"
    )


def test_true_systems_stay_inside_and_redrawing_fails():
    exact, redrawn = (
        np.mean([gp_coverage.coverage(method, 20, seed) for seed in range(10)])
        for method in ("known", "redrawn")
    )
    assert exact > 0.95 - 5 * np.sqrt(0.05 / 4000) and redrawn < 0.8


def test_the_papers_experiment():
    results, table = pendulum.run()
    assert table.loc["paper", "trajectories"] == 3765 and table.loc["paper", "δ"] < 0.05
    assert results["union"].size < results["band"].size < results["paper"].size


def test_states_keep_their_names():
    table = pd.DataFrame(X, columns=["angle", "speed"])
    simulator = cr.from_gp(
        cr.gp.fit(table, method="ml"), x0=pd.Series({"speed": 1, "angle": 2}), steps=1
    )
    assert cr.simulate(simulator, 1)["x"].sel(state="angle")[0, 0] == 2


def test_hyperparameters_on_a_curved_ridge(monkeypatch):
    """Lagged inputs nearly repeat each other, which gives the likelihood such a ridge, beside values where it fails."""

    def ridge(theta, *_):
        a, b, c = theta - [1.5, 0, -2]
        off = b - a * a
        value = -(0.5 * a * a + 300 * off * off + 300 * c * c)
        gradient = np.array([1200 * a * off - a, -600 * off, -600 * c])
        return (value, gradient) if theta[1] > -0.3 else (-np.inf, np.zeros(3))

    monkeypatch.setattr(hyperparameters.likelihood, "log_marginal", ridge)
    data, rng = (
        hyperparameters.Data(0, np.zeros((1, 201)), np.arange(201.0) / 99, np.zeros((0, 201))),
        np.random.default_rng(0),
    )
    best = hyperparameters.maximise(data, 1, rng)
    assert ridge(best)[0] > -0.01
    # Twice the shortfall should be about χ² with three degrees of freedom.
    shortfalls = [-ridge(theta)[0] for theta in hyperparameters.representative(data, best, 32, rng)]
    assert 0.5 < np.mean(shortfalls) < 3 and max(shortfalls) < 20


def test_costly_trajectories_get_a_smaller_default_batch():
    simulator = cr.from_gp(cr.gp.GaussianProcess(X, Y, noise_sd=0.1, **SMOOTH), x0=[0, 0], steps=3)
    assert cr.confidence_region(simulator).certificate.n_samples == 50_000
    long = cr.from_gp(
        cr.gp.GaussianProcess(X, Y, noise_sd=0.1, kernel="matern32", **SMOOTH), x0=[0, 0], steps=600
    )
    simulator.cost = long.cost
    assert cr.confidence_region(simulator).certificate.n_samples == 1000


def labelled_record():
    days, rng = pd.date_range("2020", periods=60), np.random.default_rng(0)
    return pd.DataFrame(X, days, ["level", "heat"]), pd.DataFrame(
        rng.normal(size=(60, 2)), days, ["pump", "fan"]
    )


def test_columns_and_rows_are_matched_by_label():
    states, inputs = labelled_record()
    gp, shuffled = (cr.gp.fit(states, u=u, method="ml") for u in (inputs, inputs[::-1]))
    np.testing.assert_array_equal(gp.x, shuffled.x)

    def paths(columns, **options):
        sensor = cr.gp.GaussianProcess(
            states[columns], X[:, 0], lengthscale=9, amplitude=9, noise_sd=0
        )
        np.testing.assert_allclose(sensor.predict(states)[0], X[:, :1], atol=1e-3)
        return cr.simulate(cr.from_gp(gp, steps=2, observation=sensor, **options), 5, random_seed=0)

    plain = paths(["level", "heat"], x0=[1, 0], inputs=inputs.values[:2])
    named = paths(["heat", "level"], x0={"heat": 0, "level": 1}, inputs=inputs[["fan", "pump"]][:2])
    np.testing.assert_array_equal(plain["x"], named["x"])
    np.testing.assert_allclose(named["y"][:, 0], 1, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x0": pd.Series({"Heat": 0, "level": 1})}, "Rename"),
        ({"inputs": pd.DataFrame({"blower": [0], "pump": [0]})}, "Rename"),
        ({"coords": {"state": ["heat", "level"]}}, "same order"),
        ({"policy": lambda x: [1 if x[0] > 0 else 0, 0]}, "PyTensor"),
    ],
)
def test_bad_rollouts(options, message):
    states, inputs = labelled_record()
    gp = cr.gp.GaussianProcess(states.join(inputs), states, noise_sd=0.1, **SMOOTH)
    with pytest.raises(cr.ConfregError, match=message):
        cr.from_gp(gp, **{"x0": [0, 0], "steps": 1, "inputs": [[0, 0]]} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, u: cr.gp.fit(x, u=u[1:]), "different labels"),
        (lambda x, u: cr.gp.fit(x.drop(x.index[20:25])), "evenly spaced"),
        (lambda x, u: cr.gp.fit([x, x], u=u), "list of 2"),
        (lambda x, u: cr.gp.fit(x.reset_index()), "only numbers"),
        (lambda x, u: cr.gp.fit(x, lag=3), "'lag'"),
        (lambda x, u: cr.gp.fit(x, u=(0.7 * x).astype("float32"), mean="linear"), "Drop one"),
        (
            lambda x, u: cr.from_gp(cr.gp.fit(u.join(x), x, method="ml"), x0=[0, 0], steps=1),
            "begin with its states",
        ),
    ],
)
def test_bad_records(call, message):
    with pytest.raises(cr.ConfregError, match=message):
        call(*labelled_record())


def test_nearly_collinear_inputs_leave_the_noise_right():
    x = np.random.default_rng(0).uniform(-2, 2, 200)
    y = np.random.default_rng(1).normal(0.5 * x + 0.4 * np.sin(6 * x), 0.01)
    assert cr.gp.fit(x, y, (-0.7 * x).round(4), mean="linear").noise_sd[0] == pytest.approx(
        0.01, rel=0.3
    )
