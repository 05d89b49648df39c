"""``gp.identify`` and its simulator, against systems whose truth is known."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import signal, stats

import pymc_confreg as cr
from models.machines import draw_machine

QUIET = {"random_seed": 0, "progressbar": False}
DATES = pd.date_range("2020-01-01", periods=440, freq="h", tz="Europe/Berlin")


def paths(simulator, name="y", n=2000):
    return cr.simulate(simulator, n, var_names=name, **QUIET)[name].values


def lag(u):
    return signal.lfilter([0, 0, 0, 0, 0, 0, 0.5], [1, -0.7], u)


@pytest.fixture(scope="module")
def table():
    """A lag behind a dead time, with a gain of 5/3 and sensor noise of sd 0.1."""
    rng = np.random.default_rng(0)
    u = rng.uniform(-1, 1, 440)
    return pd.DataFrame({"heat": u, "warmth": lag(u) + rng.normal(0, 0.1, 440)}, DATES)


@pytest.fixture(scope="module")
def heater(table):
    return cr.gp.identify(table[["warmth"]][:400], table[["heat"]][:400], n_states=2)


def test_a_forecast_lines_up_with_its_inputs_and_their_dates(heater, table):
    simulator = cr.from_gp(heater, steps=40, inputs=table[["heat"]][400:])
    y = cr.simulate(simulator, 2000, **QUIET)["y"]
    assert y.indexes["time"].equals(DATES[400:])
    assert y["output"].values.tolist() == ["warmth"]
    assert np.abs(y.mean("sample")[:, 0] - lag(table["heat"])[400:]).max() < 0.05
    assert y.std("sample").mean() == pytest.approx(0.1, rel=0.25)
    assert heater.delays.tolist() == [5]
    assert heater.report["sensor_sd"].item() == pytest.approx(0.1, rel=0.2)
    assert (heater.report["rmse"] <= heater.report["linear_rmse"]).all()


def test_past_sets_the_state_and_the_inputs_that_have_yet_to_act(heater, table):
    past = table["warmth"][100:130], table["heat"][100:130]
    y = paths(cr.from_gp(heater, steps=10, inputs=table["heat"][130:140], past=past))
    assert np.abs(y.mean(axis=0)[:, 0] - lag(table["heat"])[130:140]).max() < 0.05


def test_a_trajectory_follows_one_function(heater):
    """The gain's uncertainty is the same all along a path, so it does not average out."""
    rise = cr.contrast(*(cr.from_gp(heater, steps=80, inputs=[u] * 80) for u in (0.3, 0.0)))
    y = paths(rise)[..., 0]
    assert y[:, -1].mean() == pytest.approx(0.5, rel=0.1)
    assert np.corrcoef(y[:, 40], y[:, -1])[0, 1] > 0.9
    assert not y[:, :5].any()


def test_inputs_past_the_record_are_not_trusted(heater):
    y = paths(cr.from_gp(heater, steps=40, inputs=[3.0] * 40))[:, -1]
    saturated, linear = 5 / 3, 5
    assert np.nanquantile(y, 0.025) < saturated < linear < np.nanquantile(y, 0.975)


def test_a_controller_with_a_memory_and_a_moving_set_point(heater):
    def integral(y, k, total):
        total = total + pm.math.switch(k < 100, 0.3, -0.4) - y[0]
        return 0.03 * total, total

    loop = cr.from_gp(heater, steps=200, policy=integral, memory=0.0)
    run = cr.simulate(loop, 500, var_names=["y", "u"], **QUIET).squeeze()
    targets = np.where(np.arange(200) < 100, 0.3, -0.4)
    np.testing.assert_allclose(run["u"], 0.03 * (targets - run["y"]).cumsum("time"), atol=1e-12)
    np.testing.assert_allclose(run["y"].mean("sample")[[99, 199]], [0.3, -0.4], atol=0.03)
    assert list(cr.simulate(loop, 2, **QUIET)) == ["y"]


def test_divergence_is_named(heater):
    runaway = cr.from_gp(heater, steps=300, policy=lambda y: 3 * y)
    with pytest.raises(cr.NotCertifiableError, match="diverge"):
        cr.confidence_region(runaway, n_samples=2000, **QUIET)


def test_it_pickles_and_gives_the_same_bits_on_any_number_of_cores(heater):
    simulator = cr.from_gp(heater, steps=300, inputs=np.zeros(300))
    one = cr.simulate(pickle.loads(pickle.dumps(simulator)), 4000, cores=1, **QUIET)
    assert one.identical(cr.simulate(simulator, 4000, cores=2, **QUIET))
    assert any("Laplace" in note for note in simulator.assumptions)


def test_units_offsets_gaps_and_several_records(table):
    y, u = 1e6 + 1e-3 * table["warmth"].to_numpy(), 300 + 50 * table["heat"].to_numpy()
    gappy_y, gappy_u = y.copy(), u.copy()
    gappy_y[::7] = gappy_u[[50, 51, 300]] = gappy_u[100:120] = np.nan
    records = ([part[:200], part[200:400]] for part in (gappy_y, gappy_u))
    system = cr.gp.identify(*records, n_states=2)
    mean = paths(cr.from_gp(system, steps=40, inputs=u[400:])).mean(axis=0)[:, 0]
    assert np.abs(1e3 * (mean - 1e6) - lag(table["heat"])[400:]).max() < 0.07


def test_a_speed_that_is_read_without_its_sign():
    rng = np.random.default_rng(1)
    u = np.repeat(rng.choice([-1.0, 1.0], 80), 5)
    speed = np.abs(signal.lfilter([0, 0.3], [1, -1.4, 0.7], u))
    system = cr.gp.identify((speed + rng.normal(0, 0.05, 400))[:300], u[:300], n_states=2)
    mean = paths(cr.from_gp(system, steps=100, inputs=u[300:])).mean(axis=0)[:, 0]
    assert np.sqrt(np.mean((mean - speed[300:]) ** 2)) < 0.25 * speed.std()


def test_feedthrough_is_told_from_feedback():
    rng = np.random.default_rng(2)
    y, u, x = np.zeros(400), np.zeros(400), 0.0
    for k in range(400):
        y[k] = x + rng.normal(0, 0.1)
        u[k] = rng.normal(0, 0.3) - y[k]
        x = 0.9 * x + 0.3 * u[k] + rng.normal(0, 0.1)
    controlled = cr.gp.identify(y, u, n_states=1)
    assert (controlled.has_feedback, controlled.has_feedthrough) == (True, False)

    u = rng.normal(size=300)
    direct = cr.gp.identify(signal.lfilter([1], [1, -0.5], u) + 0.1 * y[:300], u, n_states=1)
    pulse = cr.contrast(*(cr.from_gp(direct, steps=3, inputs=[0, u, 0]) for u in (1, 0)))
    np.testing.assert_allclose(paths(pulse).mean(axis=0)[:, 0], [0, 1, 0.5], atol=0.03)
    run = cr.simulate(cr.from_gp(direct, steps=5, policy=lambda y: -y / 2), 9, var_names=["y", "u"])
    np.testing.assert_allclose(run["u"][:, 1:], -run["y"][:, :-1] / 2)


@pytest.mark.parametrize("kind", ["two by two", "oscillator"])
def test_the_spread_is_that_of_the_true_machine(kind):
    rng = np.random.default_rng(3)
    machine, u = draw_machine(kind, 430, rng)
    (y,), states = machine.run(np.full((2, 1), 0.5), u[:400], rng)
    truth, _ = machine.run(np.repeat(states[-1], 2000, axis=1), u[400:], rng)
    past, coming = (u[:400], u[400:]) if u.size else (None, None)
    ours = paths(cr.from_gp(cr.gp.identify(y, past, n_states=2), steps=30, inputs=coming))
    assert np.mean(((truth - ours.mean(axis=0)) / ours.std(axis=0)) ** 2) < 1.5
    assert ours.std(axis=0).mean() < 1.5 * truth.std(axis=0).mean()


NOISE = np.random.default_rng(4).normal(size=(200, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((NOISE.T,), "down the rows"),
        ((NOISE[:30],), "longer record"),
        ((NOISE[:, 0], 1 - 2 * NOISE[:, 0]), "fixed set-point"),
        ((NOISE[:, 0], np.ones(200)), "never varies"),
        ((NOISE[:, 0], NOISE[:150, 1]), "one row for each"),
        ((np.tile(NOISE, (300, 1)),), "100,000 values"),
        (([NOISE, NOISE[:, :1]],), "differ in their columns"),
        ((pd.DataFrame(NOISE, np.arange(200) ** 2),), "not evenly spaced"),
    ],
)
def test_bad_records_are_refused(arguments, message):
    with pytest.raises(cr.ConfregError, match=message):
        cr.gp.identify(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": None}, "has 1 inputs"),
        ({"inputs": [0.0] * 2}, "needs 3 rows"),
        ({"x0": 0.0}, "leave out 'x0'"),
        ({"past": NOISE[:, 0]}, r"pair \(y, u\)"),
        ({"past": (NOISE[:3, 0], NOISE[:3, 1])}, "last 6 rows"),
        ({"past": (NOISE[:, 0], np.append(NOISE[1:, 1], np.nan))}, "last 6 rows"),
        ({"past": (100 * NOISE[:, 0], NOISE[:, 1])}, "units"),
        ({"inputs": pd.Series(0.0, DATES[410:413])}, "do not follow"),
        ({"past": (pd.Series(0.0, DATES[::2]), np.zeros(220))}, "Resample"),
    ],
)
def test_bad_forecasts_are_refused(heater, options, message):
    with pytest.raises(cr.ConfregError, match=message):
        cr.from_gp(heater, steps=3, **({"inputs": [0.0] * 3} | options))


def controlled(law, n=400):
    """Record a lag under a controller, which sets each row's input from that row's reading."""
    rng = np.random.default_rng(5)
    y, u, x = np.zeros(n), np.zeros(n), 0.0
    for k in range(n):
        y[k] = x + rng.normal(0, 0.02)
        u[k] = law([0.5, -1, 1][3 * k // n] - y[k], u[k - 1])
        x = 0.9 * x + 0.2 * u[k] + rng.normal(0, 0.02)
    return y, u


@pytest.mark.parametrize(
    "law",
    [
        lambda error, before: 2 * error,
        lambda error, before: np.round(0.5 * before + error, 2),
        lambda error, before: np.sign(error + 0.1 * before),
    ],
    ids=["proportional", "rounded, with a memory", "thermostat"],
)
def test_a_controller_is_not_learned_as_the_machine(law):
    system = cr.gp.identify(*controlled(law), n_states=1)
    assert (system.has_feedback, system.has_feedthrough) == (True, False)
    pulse = cr.contrast(*(cr.from_gp(system, steps=2, inputs=[u, u]) for u in (1, -1)))
    np.testing.assert_allclose(paths(pulse).mean(axis=0)[:, 0], [0, 0.4], atol=0.1)


def test_an_input_between_its_two_levels_is_not_trusted():
    rng = np.random.default_rng(6)
    u = rng.choice([0.0, 1.0], 200)
    system = cr.gp.identify(np.roll(u, 1) + rng.normal(0, 0.01, 200), u, n_states=1)
    y = paths(cr.from_gp(system, steps=3, inputs=[0.5, 1, 1]))
    assert y[:, 1].std() > 0.2 > 0.03 > y[:, 2].std()


def test_noise_keeps_its_tails_and_its_growth_with_the_reading():
    rng = np.random.default_rng(7)
    u = np.repeat(rng.uniform(0.2, 2, 200), 5)
    y = signal.lfilter([0, 0.5], [1, -0.5], u) * (1 + 0.03 * rng.standard_t(3, 1000))
    system = cr.gp.identify(y, u, n_states=1)
    low, high = (paths(cr.from_gp(system, steps=60, inputs=[u] * 60))[:, 20:] for u in (0.5, 1.8))
    assert stats.iqr(high, axis=None) > 2 * stats.iqr(low, axis=None)
    # For normal noise this share would be 0.00005.
    assert np.mean(np.abs(high - np.median(high)) > 3 * stats.iqr(high, axis=None)) > 0.002


@pytest.mark.parametrize(
    ("upper", "verdict"),
    [
        ({"heat": 0.6}, "proved"),
        ({"heat": 0.4, "warmth": 5}, "disproved"),
        ({"y": {"warmth": 5}}, "proved"),
        ({"y": pd.Series({"warmth": 0.0})}, "disproved"),
    ],
)
def test_limits_by_the_name_of_a_column(heater, upper, verdict):
    simulator = cr.from_gp(heater, steps=20, inputs=[0.5] * 20)
    assert cr.certify(simulator, cr.Band(upper=upper), prob=0.95, **QUIET).verdict == verdict


def test_doubt_outlasts_an_excursion(heater):
    y = paths(cr.from_gp(heater, steps=80, inputs=[1.0] * 20 + [0.0] * 60))[..., 0]
    is_back = y.mean(axis=0) < 0.5
    first_back = 25 + is_back[25:].argmax()
    assert y[:, first_back].std() > 1.5 * y[:, -1].std()
