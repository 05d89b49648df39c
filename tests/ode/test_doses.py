"""Doses and populations, against matrix exponentials."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import linalg

import pymc_confreg as cr
from tests.helpers import posterior
from tests.ode.solving import BOTH, assert_gradient, by_solve

STATES = ["gut", "blood"]


def linear(y, t, p):
    return p["A"] @ y


def oral(y, t, p):
    return {"gut": -p["ka"] * y[0], "blood": p["ka"] * y[0] - 0.2 * y[1]}


def oral_matrix(ka):
    return np.array([[-ka, 0], [ka, -0.2]])


def exact(matrix, doses, times):
    """Add up the response to each dose."""
    total = np.zeros((len(times), len(matrix)))
    for dose in pd.DataFrame(doses).to_dict("records"):
        given = dose["amount"] * np.eye(len(matrix))[int(dose.get("state", 0))]
        length = dose.get("duration", 0)
        for i in np.flatnonzero(np.greater(times, dose["time"])):
            since = times[i] - dose["time"]
            flow = linalg.expm(matrix * since)
            if length:
                flow = flow - linalg.expm(matrix * max(since - length, 0))
                flow = np.linalg.solve(matrix, flow) / length
            total[i] += flow @ given
    return total


def random_schedule(rng):
    """Make three compartments, of which some exchange quickly, with boluses and infusions."""
    matrix = 10 ** rng.uniform(-1.5, rng.choice([0.5, 4]), (3, 3))
    np.fill_diagonal(matrix, 0)
    matrix -= np.diag(matrix.sum(axis=0) + rng.uniform(0.02, 0.5, 3))
    n = rng.integers(1, 8)
    doses = {
        "time": rng.uniform(0.1, 40, n),
        "amount": rng.uniform(1, 10, n),
        "duration": rng.choice([0, 0, 0.01, 3], n) * rng.uniform(1, 2, n),
        "state": rng.integers(3, size=n),
    }
    return matrix, pd.DataFrame(doses), np.sort(rng.uniform(0, 50, 12))


@pytest.mark.parametrize("solver", BOTH)
@pytest.mark.parametrize("seed", range(12))
def test_random_schedules_in_random_units(seed, solver):
    rng = np.random.default_rng(seed)
    matrix, doses, times = random_schedule(rng)
    units, hour = 10 ** rng.uniform(-15, 10, 3), 10 ** rng.uniform(-4, 6)
    converted = doses * [hour, 1, hour, 1]
    converted["amount"] *= units[doses["state"]]
    params = {"A": units[:, None] * matrix / units / hour}
    found = solver(linear, y0=np.zeros(3), t0=0, times=hour * times, params=params, doses=converted)
    expected = exact(matrix, doses, times)
    np.testing.assert_allclose(found / units, expected, rtol=1e-4, atol=1e-6 * expected.max())


@pytest.mark.parametrize("seed", range(6))
def test_gradients_of_random_schedules(seed):
    matrix, doses, times = random_schedule(np.random.default_rng(seed))

    def solution(theta):
        fitted = {name: theta[i] * doses[name].values for i, name in enumerate(doses.columns[:3])}
        options = {"t0": 0, "times": times, "doses": {**doses, **fitted}, "rtol": 1e-10}
        return cr.ode.solve(linear, y0=theta[3:6], params={"A": theta[6] * matrix}, **options)

    assert_gradient(solution, np.ones(7), rtol=1e-3)


@pytest.mark.parametrize("solver", BOTH)
def test_an_output_at_a_bolus_is_the_value_before_it(solver):
    options = {"y0": 1, "times": [0, 0.1 * 3, 0.6], "doses": {"time": [0, 0.3, 0.6], "amount": 2}}
    np.testing.assert_allclose(solver(lambda y, t, p: 0 * y, **options)[:, 0], [1, 3, 5], rtol=1e-6)


@pytest.mark.parametrize("dt", [None, 0.02])
def test_extremes_between_the_listed_times(dt):
    doses = {"time": [0, 12, 15], "amount": [100, 100, 40], "state": ["gut", "gut", "blood"]}
    options = {"y0": {"blood": 0, "gut": 0}, "times": [0, 12, 24], "params": {"ka": 1.5}}
    simulator = cr.from_ode(None, oral, doses=doses, states=STATES, dt=dt, **options)
    paths = cr.simulate(simulator, 1, var_names=["y", "y_min", "y_max"], random_seed=0).squeeze()
    for i, start in [(1, 0), (2, 12)]:
        grid = np.sort(
            np.append(np.linspace(start, start + 12, 1201), np.array([0, 3]) + start + 1e-9)
        )
        curve = exact(oral_matrix(1.5), doses | {"state": [0, 0, 1]}, grid)
        np.testing.assert_allclose(paths["y_min"][i], curve.min(axis=0), atol=2e-3)
        np.testing.assert_allclose(paths["y_max"][i], curve.max(axis=0), atol=2e-3)
    assert cr.simulate(simulator, 1, random_seed=0).squeeze().equals(paths[["y"]])
    assert list(cr.confidence_region(simulator, var_names="blood", n_samples=200).lower) == [
        "blood"
    ]
    halved = cr.derive(simulator, lambda paths: paths / 2)
    assert list(cr.confidence_region(halved, n_samples=200).lower) == ["y"]
    verdict = lambda name: cr.certify(simulator, cr.Band(upper={name: 60}), prob=0.9).verdict
    assert (verdict("y"), verdict("y_max")) == ("proved", "disproved")


def test_doses_that_depend_on_the_draw():
    doses = {"time": lambda p: p["lag"] + np.array([0, 5]), "amount": 10}
    options = {"y0": [0, 0], "t0": 0, "times": [1, 6], "params": {"ka": 1}, "states": STATES}
    draws = posterior(draws=5, lag=(1.0, 0.1))
    moments = cr.ode.propagate(oral, idata=draws, doses=doses, **options)
    each = [
        exact(oral_matrix(1), {"time": [lag, lag + 5], "amount": 10}, [1, 6])
        for lag in draws["lag"].values.ravel()
    ]
    np.testing.assert_allclose(moments["mean"], np.mean(each, axis=0), rtol=1e-4)


ROWS = pd.DataFrame({"subject": [2, 0, 0, 2, 1, 0], "time": [9.0, 3, 1, 2, 30, 14]})
DOSES = pd.DataFrame({"subject": [0, 2, 0], "time": [0.0, 1, 12], "amount": [100.0, 30, 50]})


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_population_is_its_subjects_one_by_one(is_shared):
    def solution(theta):
        doses = {**DOSES, "amount": theta[3] * DOSES["amount"].values}
        if is_shared:
            del doses["subject"]
        options = {"times": ROWS["time"], "subjects": ROWS["subject"], "doses": doses}
        options |= {"params": {"ka": theta[:3]}, "states": STATES, "rtol": 1e-10}
        return cr.ode.solve(oral, y0=[0, theta[4:7]], **options)

    point = np.array([0.5, 1, 2, 1, 7, 8, 9])
    theta = pt.vector(shape=(7,))
    total = solution(theta).sum()
    found, by_numba = pytensor.function([theta], [solution(theta), pt.grad(total, theta)])(point)
    for row, (subject, time) in enumerate(ROWS.itertuples(index=False)):
        own = DOSES if is_shared else DOSES[DOSES["subject"] == subject]
        expected = exact(oral_matrix(point[subject]), own, [time])[0]
        expected[1] += point[4 + subject] * np.exp(-0.2 * time)
        np.testing.assert_allclose(found[row], expected, rtol=1e-7)
    assert by_numba[5] == pytest.approx(np.exp(-6))
    assert_gradient(solution, point)


def population():
    with pm.Model(coords={"subject": ["a", "b", "c"]}) as model:
        ka = pm.LogNormal("ka", pm.Normal("mu"), 0.3, dims="subject")
        doses = {name: pm.Data(f"dose_{name}", column) for name, column in DOSES.items()}
        rows = {"times": pm.Data("times", ROWS["time"]), "subjects": pm.Data("of", ROWS["subject"])}
        y = cr.ode.solve(oral, y0=[0, 0], params={"ka": ka}, doses=doses, states=STATES, **rows)
        blood = pm.Deterministic("blood", y[:, 1])
        pm.Normal("seen", blood, 1, observed=np.arange(6.0), shape=blood.shape)
    draws = posterior(draws=500, mu=0.0)
    draws["ka"] = xr.DataArray([0.5, 1, 2], {"subject": ["a", "b", "c"]}) + draws["mu"]
    return model, draws


def regimen(subject):
    doses = {"dose_time": [0, 6, 12, 18], "dose_amount": [20] * 4, "dose_subject": [subject] * 4}
    return doses | {"times": [2, 20, 25], "of": [subject] * 3}


def test_a_new_regimen_for_a_known_subject():
    model, draws = population()
    found = cr.simulate(cr.from_pymc(draws, model, "blood", data=regimen(2)), 1)["blood"][0]
    expected = exact(oral_matrix(2), {"time": [0, 6, 12, 18], "amount": 20}, [2, 20, 25])
    np.testing.assert_allclose(found, expected[:, 1], rtol=1e-5)


def test_a_new_regimen_for_a_new_subject():
    model, draws = population()
    options = {"data": regimen(0), "coords": {"subject": ["new"]}, "sample_vars": "ka"}
    paths = cr.simulate(cr.from_pymc(draws, model, ["blood", "ka"], **options), 200, random_seed=0)
    assert np.log(paths["ka"]).std() == pytest.approx(0.3, rel=0.3)
    matrix = oral_matrix(paths["ka"][7].item())
    expected = exact(matrix, {"time": [0, 6, 12, 18], "amount": 20}, [2, 20, 25])
    np.testing.assert_allclose(paths["blood"][7], expected[:, 1], rtol=1e-5)


def test_a_selected_subject_does_not_get_the_doses_of_another():
    model, draws = population()
    with pytest.raises(cr.ModelError, match="index is past"):
        cr.from_pymc(
            draws, model, "blood", data={"times": [2], "of": [0]}, coords={"subject": ["c"]}
        )


def test_a_start_for_each_subject_by_state():
    options = {"times": [1, 1], "t0": 0, "subjects": [1, 0], "params": {"ka": 1}, "states": STATES}
    found = by_solve(oral, y0={"gut": 0, "blood": np.array([1.0, 2])}, **options)
    np.testing.assert_allclose(found[:, 1], np.exp(-0.2) * np.array([2, 1]), rtol=1e-5)


def test_more_steps_than_the_filter_can_keep():
    doses = {"time": np.arange(3000.0), "amount": 1}
    with pytest.raises(cr.LimitError, match="from_pymc"):
        cr.from_ode(None, lambda y, t, p: -9 * y, y0=0, times=[3000], doses=doses)


def test_steps_go_on_through_later_doses():
    doses = {"time": [0, 2.5, 4.5], "amount": [10, 20, 30]}
    with pm.Model(coords={"hour": np.arange(1, 4)}) as model:
        params = {"ka": pm.LogNormal("ka")}
        options = {"times": np.arange(1, 4), "doses": doses, "states": STATES}
        y = cr.ode.solve(oral, y0=[0, 0], params=params, **options)
        pm.Deterministic("blood", y[:, 1], dims="hour")
    found = cr.simulate(cr.from_pymc(posterior(ka=1.0), model, "blood", steps=3), 1)["blood"][0]
    np.testing.assert_allclose(found, exact(oral_matrix(1), doses, [4, 5, 6])[:, 1], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"doses": {"time": [0], "amt": [1]}}, "needs 'time' and 'amount'"),
        ({"doses": {"time": [0, 1], "amount": [1, 2, 3]}}, "one for each dose"),
        ({"doses": {"time": [0, 1], "amount": [1, None]}}, "amount"),
        ({"doses": {"time": pd.date_range("2024", periods=2), "amount": 1}}, "unit of time"),
        ({"doses": {"time": [-1], "amount": 1}, "t0": 0}, "before t0"),
        ({"doses": {"time": [0], "amount": 1, "state": "liver"}}, "'liver'"),
        ({"doses": {"time": [0], "amount": 1, "state": 2}}, "from 0 to 1"),
        ({"doses": {"time": [0], "amount": 1, "duration": -1}}, "negative"),
        ({"doses": {"time": pm.Normal.dist(), "amount": 1}}, "pass t0"),
        ({"doses": DOSES}, "subject of each time"),
        ({"subjects": [1, 2], "params": {"ka": [1, 2]}}, "counted from 0"),
        ({"subjects": ["a", "b"]}, "pd.factorize"),
        ({"states": ["gut"]}, "1 names"),
        ({"atol": [1, 2, 3]}, "one for each state"),
    ],
)
def test_bad_input(options, message):
    good = {"y0": [0, 0], "times": [0, 1], "params": {"ka": 1}, "states": STATES}
    with pytest.raises(cr.ConfregError, match=message):
        by_solve(oral, **good | options)
