"""Small states, stiff systems, and the check of each call's solver."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate

import pymc_confreg as cr
from models import ode_problems
from tests.helpers import posterior
from tests.ode.solving import BOTH, assert_gradient, by_solve


def by_scipy(f, y0, times, params=None, atol=1e-30):
    rate = lambda t, y: np.ravel(f(y, t, params))
    options = {"t_eval": times, "rtol": 1e-10, "atol": atol}
    return integrate.solve_ivp(rate, (times[0], times[-1]), y0, "LSODA", **options).y.T


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize("start", [1e-12, 1e-40])
def test_growth_from_next_to_nothing(start, solver):
    times = -np.log(start) * np.linspace(0, 1.2, 7)
    exact = 1 / (1 + (1 / start - 1) * np.exp(-times))
    found = solver(lambda y, t, p: y * (1 - y), y0=start, times=times)
    np.testing.assert_allclose(found[:, 0], exact, rtol=1e-3)


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize("unit", [1e-30, 5e-11, 1, 1e20])
def test_units_do_not_matter(unit, solver):
    times, rates = np.linspace(0, 5, 6), {"on": 3.0, "off": 0.5, "loss": 0.1}
    exact = by_scipy(ode_problems.binding, [1, 2, 0], times, rates)
    options = {"y0": [unit, 2 * unit, 0], "times": times, "params": rates | {"on": 3 / unit}}
    np.testing.assert_allclose(solver(ode_problems.binding, **options) / unit, exact, atol=2e-5)


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize("kill", [3, 6])
def test_a_state_that_nearly_dies_out_and_returns(kill, solver):
    f = lambda y, t, p: [(0.5 - kill * y[1]) * y[0], -0.05 * y[1]]
    end = 40 * kill
    exact = np.exp(0.5 * end - 20 * kill * (1 - np.exp(-0.05 * end)))
    assert solver(f, y0=[1, 1], times=[0, end])[1, 0] == pytest.approx(exact, rel=2e-3)


@pytest.mark.parametrize("solver", BOTH)
def test_a_long_chain_that_starts_empty(solver):
    f = lambda y, t, p: pt.concatenate([pt.zeros(1), y[:-1]]) - y
    exact = np.exp(-8) * np.cumprod(np.append(1, 8 / np.arange(1, 10)))
    np.testing.assert_allclose(solver(f, y0=np.eye(10)[0], times=[0, 8])[1], exact, rtol=1e-3)


def hill(y, t, p):
    return [t * np.exp(-t) - 2 * y[0], y[0] ** p["h"] / (0.1 ** p["h"] + y[0] ** p["h"]) - y[1]]


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize("power", [0.7, 2.5])
def test_a_power_of_a_state_that_starts_at_0(power, solver):
    times = np.array([0, 1, 4, 60.0])
    exact = by_scipy(lambda y, t, p: hill(abs(y), t, p), [0, 0], times, {"h": power}, 1e-14)
    found = solver(hill, y0=[0, 0], times=times, params={"h": power})
    np.testing.assert_allclose(found, exact, atol=1e-5)


def test_the_gradient_of_that_power():
    options = {"y0": [0, 0], "times": [0, 1, 4], "rtol": 1e-9}
    assert_gradient(lambda theta: cr.ode.solve(hill, params={"h": theta[0]}, **options), [1.5])


@pytest.mark.parametrize("solver", BOTH)
def test_robertson_to_its_end(solver):
    times, rates = np.append(0, np.geomspace(1e-3, 1e11, 15)), ode_problems.ROBERTSON
    exact = by_scipy(ode_problems.robertson, [1, 0, 0], times, rates)
    found = solver(ode_problems.robertson, y0=[1, 0, 0], times=times, params=rates)
    np.testing.assert_allclose(found, exact, rtol=1e-3, atol=1e-9 * (solver is not by_solve))


def test_stiff_gradients():
    def solution(theta):
        params = dict(zip(ode_problems.ROBERTSON, theta, strict=True))
        options = {"y0": [1, 0, 0], "t0": 0, "times": np.geomspace(1e-2, 1e9, 12), "rtol": 1e-9}
        return pt.log(cr.ode.solve(ode_problems.robertson, params=params, **options))

    assert_gradient(solution, list(ode_problems.ROBERTSON.values()))


def test_a_stiff_state_is_right_between_the_steps():
    f, times = lambda y, t, p: [y[1], -y[0], -1e6 * (y[2] - y[0] ** 7)], np.linspace(0, 6, 200)
    found = by_solve(f, y0=[1, 0, 1], times=times)
    np.testing.assert_allclose(found[:, 2], np.cos(times) ** 7, atol=1e-4)


def test_a_stiff_binding_model_fits():
    times, start = np.linspace(0, 48, 13), [2e-9, 1e-9, 0]
    true = {"on": 1e13, "off": 1e3, "loss": 0.1}
    exact = by_scipy(ode_problems.binding, start, times, true)[1:, 2]
    with pm.Model():
        # The data cannot tell tighter binding from a slower loss, so the former is nearly known.
        rates = {"on": pm.LogNormal("on", np.log(1e13), 0.1), "loss": pm.LogNormal("loss")}
        y = cr.ode.solve(ode_problems.binding, y0=start, times=times, params=true | rates)
        seen = np.random.default_rng(0).lognormal(np.log(exact), 0.05)
        pm.LogNormal("seen", pt.log(y[1:, 2]), 0.05, observed=seen)
        loss = pm.sample(300, tune=300, chains=2, random_seed=0, quiet=True).posterior["loss"]
    assert abs(loss.mean() - 0.1) < 4 * loss.std() < 0.05


def test_daily_counts_of_an_epidemic_that_is_over():
    f = lambda y, t, p: [-p["b"] * y[0] * y[1] / 1e6, p["b"] * y[0] * y[1] / 1e6 - 0.25 * y[1]]
    with pm.Model() as model:
        options = {"y0": [1e6, 10], "times": np.arange(366), "params": {"b": pm.LogNormal("b")}}
        pm.Poisson("cases", -pt.diff(cr.ode.solve(f, **options)[:, 0]))
    simulator = cr.from_pymc(posterior(draws=100, b=(0.7, 0.08)), model, "cases")
    assert np.isfinite(cr.simulate(simulator, 400, random_seed=0)["cases"]).all()


def test_coarse_fixed_steps_are_refused_or_reported():
    problem = ode_problems.problems()["Lotka-Volterra"][0] | {"order": 1, "dt": 0.1}
    with pytest.raises(cr.ModelError, match="smaller dt"):
        cr.from_ode(None, **problem)
    attrs = cr.ode.propagate(**problem, rule="cubature").attrs
    assert attrs["solver_error"] > 0.1 and not attrs["solver_error_is_covered"]


def lorenz(y, t, p):
    return [10 * (y[1] - y[0]), y[0] * (p["r"] - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]


def test_a_fitted_solve_is_refined_or_refused():
    with pm.Model() as model:
        options = {"times": pm.Data("times", [0.0, 1]), "params": {"r": pm.Normal("r", 28)}}
        pm.Deterministic("y", cr.ode.solve(lorenz, y0=[-6, -8, 22], **options))
    at = lambda end: cr.from_pymc(posterior(draws=2, r=28.0), model, "y", data={"times": [end]})
    exact = by_scipy(lorenz, [-6, -8, 22], [0, 10], {"r": 28})[1]
    assert (
        abs(by_solve(lorenz, y0=[-6, -8, 22], times=[0, 10], params={"r": 28})[1] - exact).max()
        > 0.03
    )
    np.testing.assert_allclose(cr.simulate(at(10), 1)["y"][0, 0], exact, atol=0.03)
    with pytest.raises(cr.ModelError, match="chaotic"):
        at(60)


def test_a_failure_at_the_start_is_explained():
    f = lambda y, t, p: p["k"] * y**2
    with pm.Model(), pytest.raises(cr.ModelError, match=r"initial point.*t = 0\.5.*blows up"):
        cr.ode.solve(f, y0=1, times=[0, 5], params={"k": pm.Normal("k", 2, 0.1)})
    with pm.Model(), pytest.warns(UserWarning, match="initval"):
        cr.ode.solve(f, y0=1, times=[0, 5], params={"k": pm.Normal("k", -2, 0.1, initval=1)})
