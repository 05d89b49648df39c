"""Switches and bumps in a field, against closed forms."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_confreg as cr
from tests.compilation.running import PYTENSOR
from tests.helpers import posterior
from tests.ode.solving import BOTH, assert_gradient


def infused(rate, decay, starts, lengths, t):
    """Give the level after constant infusions into a compartment that decays."""
    since_start, since_end = (np.clip(t - edge, 0, None) for edge in (starts, starts + lengths))
    return (rate / decay * (np.exp(-decay * since_end) - np.exp(-decay * since_start))).sum(-1)


def weekly(y, t, p):
    return -0.08 * y + pt.where(t % 168 < 1 / 60, 300 * 60, 0)


@pytest.mark.parametrize("solver", BOTH)
def test_weekly_pushes_of_one_minute(solver):
    starts = 168.0 * np.arange(26)
    exact = infused(300 * 60, 0.08, starts, 1 / 60, starts[:, None] + 4)
    assert exact[-1] == pytest.approx(218, abs=0.1)
    np.testing.assert_allclose(solver(weekly, y0=0, t0=0, times=starts + 4)[:, 0], exact, rtol=1e-4)


def test_a_limit_that_the_pushes_break_is_disproved():
    simulator = cr.from_ode(None, weekly, y0=0, t0=0, times=168 * np.arange(26) + 4)
    assert (
        cr.certify(simulator, cr.Band(upper=100), prob=0.95, n_samples=100).verdict == "disproved"
    )


def test_a_pulse_that_only_some_draws_have():
    f = lambda y, t, p: pt.where((t > p["at"]) & (t < p["at"] + 0.1), 10, 0) + 0 * y
    options = {"y0": 0, "times": [0, 100], "params": {"at": pm.Normal.dist(104, 8)}}
    result = cr.certify(cr.from_ode(None, f, **options), cr.Band(upper=0.5), random_seed=0)
    assert result.certificate.delta_lower < stats.norm.cdf(99.95, 104, 8) < result.delta < 0.32


def test_a_pulse_after_the_fitted_times():
    f = lambda y, t, p: -p["k"] * y + pt.where((t >= 60) & (t < 60.01), 100, 0)
    with pm.Model() as model:
        options = {"times": pm.Data("times", [0.0, 24, 48]), "params": {"k": pm.HalfNormal("k")}}
        pm.Deterministic("y", cr.ode.solve(f, y0=0, **options)[:, 0])
    later = cr.from_pymc(posterior(k=0.1), model, "y", data={"times": [61, 72]})
    exact = infused(100, 0.1, np.array([60]), 0.01, np.array([[61], [72]]))
    np.testing.assert_allclose(cr.simulate(later, 1)["y"][0], exact, rtol=1e-5)


def test_daily_infusions_with_uncertain_lag_and_duration():
    def f(y, t, p):
        is_running = (t > p["lag"]) & ((t - p["lag"]) % 24 < p["length"])
        return -0.1 * y + pt.where(is_running, 10 / p["length"], 0)

    draws = posterior(draws=100, lag=(2.0, 0.4), length=(-2.0, 1.0))
    draws["length"] = np.exp(draws["length"])
    times = np.arange(12.0, 240, 12)
    paths = cr.simulate(cr.from_ode(draws, f, y0=0, t0=0, times=times), 400, random_seed=0)
    own = draws.sel(chain=paths["chain"], draw=paths["draw"])
    lag, length = (own[name].values[:, None, None] for name in ("lag", "length"))
    exact = infused(10 / length, 0.1, lag + 24 * np.arange(10), length, times[:, None])
    np.testing.assert_allclose(paths["y"][..., 0], exact, rtol=1e-4)


KNOTS = np.array([0, 70.3, 70.31, 70.33, 100])
# A rate in terms of a clock, and its integral from 0 to 100.
RATES = {
    "Gaussian": (lambda x: pt.exp(-2 * (x - 50) ** 2), np.sqrt(np.pi / 2)),
    "narrow Gaussian": (lambda x: pt.exp(-(((x - 61.3) / 1e-3) ** 2)), 1e-3 * np.sqrt(np.pi)),
    "sigmoids": (lambda x: pt.sigmoid(1e3 * (x - 37)) * pt.sigmoid(1e3 * (37.05 - x)), 0.05),
    "rational": (lambda x: 1 / (1 + ((x - 41.7) / 0.01) ** 4), 0.01 * np.pi / np.sqrt(2)),
    "hat": (lambda x: pt.maximum(0, 1 - abs(x - 33.3) / 0.01), 0.01),
    "hat by max": (lambda x: pt.max(pt.stack([0, 1 - abs(x - 33.3) / 0.01])), 0.01),
    "clipped": (lambda x: pt.clip(2 - 100 * abs(x - 12.1), 0, 1), 0.03),
    "angle": (lambda x: pt.arctan2(x - 50, -1e9), 0),
    "square": (lambda x: (x - 77.7) ** 2 < 1e-4, 0.02),
    "crests": (lambda x: pt.sin(2 * np.pi * x / 10) > np.cos(0.002), 0.04 * 10 / (2 * np.pi)),
    "floor": (lambda x: pt.eq(pt.floor(x / 0.5), 77), 0.5),
    "rounded": (lambda x: pt.eq(pt.round(x), 7) + pt.eq(x.astype("int64"), 9), 2),
    "sign": (lambda x: pt.sign(x - 20.1) - pt.sign(x - 20.11), 0.02),
    "table": (lambda x: pt.interp(x, KNOTS, np.array([0, 0, 1.0, 0, 0])), 0.015),
    "guarded root": (lambda x: pt.where(x < 4, pt.sqrt(4 - x), 0), 16 / 3),
}


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize("name", RATES)
def test_what_a_state_does_briefly_is_seen(name, solver):
    rate, integral = RATES[name]
    f = lambda y, t, p: [1.0, 1.0 * rate(y[0])]
    assert solver(f, y0=[0, 1], times=[0, 100])[1, 1] - 1 == pytest.approx(integral, abs=3e-5)


# Each rises by 1 within about 0.0001 of the time `at`.
SIGMOIDS = {
    "arctan": lambda t, at: pt.arctan(1e9 * (t - at)) / np.pi,
    "angle": lambda t, at: -pt.arctan2(1e-9, t - at) / np.pi,
    "power": lambda t, at: -1 / (1 + (t / at) ** 1e6),
    "softmax": lambda t, at: pt.special.softmax(pt.stack([0, 1e6 * (t - at)]), axis=0)[1],
    "root": lambda t, at: 5e3 * (rounded_abs(t - at) - rounded_abs(t - at - 1e-4)),
    "logaddexp": lambda t, at: (
        pt.logaddexp(0, 1e6 * (t - at) + 1) - pt.logaddexp(0, 1e6 * (t - at))
    ),
}


def rounded_abs(x):
    return pt.sqrt(x**2 + 1e-16)


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize("name", SIGMOIDS)
def test_a_pulse_between_two_steep_sigmoids_of_time(name, solver):
    rise = SIGMOIDS[name]
    f = lambda y, t, p: 100 * (rise(t, 37.3) - rise(t, 37.303))
    assert solver(f, y0=1, times=[0, 100])[1, 0] == pytest.approx(1.3, abs=1e-3)


@pytest.mark.parametrize("solver", BOTH)
def test_a_bump_into_an_empty_state(solver):
    f = lambda y, t, p: [1.0, pt.exp(-2 * (y[0] - 50) ** 2)]
    assert solver(f, y0=[0, 0], times=[0, 100])[1, 1] == pytest.approx(1.2533, abs=1e-4)


@pytest.mark.parametrize("solver", BOTH)
def test_a_tank_that_runs_empty(solver):
    for f in (lambda y, t, p: -pt.sqrt(y), lambda y, t, p: pt.where(y > 0, -pt.sqrt(y), 0)):
        np.testing.assert_allclose(solver(f, y0=1, times=[0, 1, 3])[:, 0], [1, 0.25, 0], atol=1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda y, t, p: pt.where(t > p["a"], -p["k"] * y, 0),
        lambda y, t, p: pt.where(y < p["a"], p["k"] * y, -0.1 * (y - 3 * p["a"])),
        lambda y, t, p: -y + pt.where(t % p["a"] < p["k"], 5, 0),
        lambda y, t, p: p["k"] * pt.floor(y / p["a"] + 1),
    ],
    ids=["a fitted start", "a fitted level", "a fitted period", "stairs"],
)
def test_gradients_cross_switches(f):
    def solution(theta):
        params = {"a": theta[0], "k": theta[1]}
        return cr.ode.solve(f, y0=theta[2], times=[0, 1, 3.1, 6], params=params, rtol=1e-10)

    assert_gradient(solution, [1.7, 0.6, 0.9])


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize(
    "saturation",
    [lambda y: y / (1e-4 + y), lambda y: y * (1e-9 + y) ** -1, lambda y: y**2 / (1e-6 + y**2)],
)
def test_saturated_elimination_stops_at_0(saturation, solver):
    options = {"y0": 0, "times": [31, 49], "doses": {"time": [0, 48], "amount": 100}}
    found = solver(lambda y, t, p: -5 * saturation(y), **options)
    np.testing.assert_allclose(found[:, 0], [0, 95], atol=1e-3)


@pytest.mark.parametrize("solver", BOTH)
def test_a_divisor_may_pass_0_where_the_quotient_is_finite(solver):
    f = lambda y, t, p: pt.sin(t - np.sqrt(2)) / (t - np.sqrt(2) + 1e-300)
    exact = special.sici(3 - np.sqrt(2))[0] + special.sici(np.sqrt(2))[0]
    assert solver(f, y0=0, times=[0, 3])[1, 0] == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize("speed", [1e3, 1e9])
def test_a_gradient_crosses_a_switch_on_a_stiff_state(speed):
    """The second state follows exp(−0.2 t), and the third is its time above a level."""
    f = lambda y, t, p: [-0.1 * y[0], speed * (y[0] ** 2 - y[1]), y[1] > p["level"]]
    level = pt.dscalar()
    above = cr.ode.solve(f, y0=[1, 1, 0], times=[0, 20], params={"level": level})[1, 2]
    slope = pt.grad(above, level).eval({level: 0.5}, mode=PYTENSOR)
    assert slope == pytest.approx(-1 / (0.2 * 0.5), rel=1e-3)


def in_a_scan(y, t, p):
    add = lambda start, total, t: total + (t > start)
    options = {"non_sequences": t, "return_updates": False}
    return pytensor.scan(add, pt.arange(3.0), pt.zeros(()), **options)[-1] - y


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda y, t, p: pt.where(y > 0, -1.0, 1.0), "caught on a switch"),
        (lambda y, t, p: pt.where(pt.eq(t, 1), 5, 0) - y, "doses="),
        (lambda y, t, p: pt.argmax(pt.stack([t, y[0]])) - y, "cannot be located"),
        (in_a_scan, "cannot be located"),
    ],
)
def test_what_cannot_be_located_is_refused(f, message, solver):
    with pytest.raises(cr.ModelError, match=message):
        solver(f, y0=1.0, times=[0, 3])
