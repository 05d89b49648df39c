"""Loops that draw their own noise and test limits as they go, against stored trajectories."""

from dataclasses import replace

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_confreg as cr
from pymc_confreg.layout.cells import Layout
from pymc_confreg.layout.limits import Limits
from pymc_confreg.simulators.compiled import GraphSimulator
from tests.helpers import RISK

STEPS = 9
QUIET = {"random_seed": 0, "progressbar": False}


def posterior(**means):
    rng = np.random.default_rng(0)
    return xr.Dataset(
        {
            name: (("chain", "draw"), rng.normal(mean, 0.01, (2, 200)))
            for name, mean in means.items()
        },
        {"chain": range(2), "draw": range(200)},
    )


def walk(x0=0.0, **options):
    step = lambda x, p: pm.Normal.dist(x, 1)
    return cr.from_dynamics(None, step, x0=x0, steps=STEPS, **options)


def coupled_pair():
    def transition(x, p, u):
        return pt.stack([0.5 * x[1] + u, 0.5 * x[0]]) + pm.Normal.dist(0, 1, shape=2)

    return cr.from_dynamics(None, transition, x0=[0.0, 1.0], steps=STEPS, inputs=np.sin(range(9)))


def panel():
    with pm.Model(coords={"firm": range(3), "time": range(5)}) as model:
        rho = pm.Normal("rho") * np.array([[0.2], [0.6], [1.0]])
        past = np.arange(15.0).reshape(3, 5) / 10
        pm.AR("y", rho, 1, init_dist=pm.Normal.dist(), observed=past, dims=("firm", "time"))
    return cr.from_pymc(posterior(rho=0.9), model, steps=STEPS)


SIMULATORS = {
    "scalar": walk,
    "separate series": lambda: walk(np.arange(3.0)),
    "coupled, with inputs": coupled_pair,
    "observed": lambda: walk(observation=lambda x, p: pm.Normal.dist(x, 0.5)),
    "time last": panel,
}


def random_limits(simulator, names):
    rng = np.random.default_rng(1)
    size = Layout(simulator.outputs).select(names).size
    lower, upper = -rng.uniform(2, 5, size), rng.uniform(2, 5, size)
    lower[::4] = -np.inf
    step, row = rng.integers(7, size=size), rng.integers(3, size=size)
    return Limits(tuple(names), lower, upper, step, row, n_steps=7, n_rows=3)


@pytest.mark.parametrize("kind", SIMULATORS)
def test_first_exits_are_those_of_the_stored_trajectories(kind):
    simulator = SIMULATORS[kind]()
    everything = list(simulator.outputs)
    for names in (everything[::-1], everything[:1], everything[-1:]):
        limits = random_limits(simulator, names)
        exit_finder = cloudpickle.loads(
            cloudpickle.dumps(simulator.narrowed(names).exit_finder(limits))
        )
        for lanes in (7, 128, 301):
            index = np.arange(lanes) * (simulator.draws is not None)
            paths = simulator.sample(index, np.random.default_rng(2))
            values = np.hstack([paths[name].reshape(lanes, -1) for name in names])
            steps = np.where((values < limits.lower) | (values > limits.upper), limits.step, 7)
            expected = [steps[:, limits.row == row].min(axis=1, initial=7) for row in range(3)]
            np.testing.assert_array_equal(exit_finder(index, np.random.default_rng(2)), expected)


def test_a_narrowed_simulator_gives_the_same_trajectories():
    simulator, index = SIMULATORS["observed"](), np.zeros(300, dtype=int)
    whole = simulator.sample(index, np.random.default_rng(0))
    for name in whole:
        part = simulator.narrowed([name]).sample(index, np.random.default_rng(0))
        assert list(part) == [name]
        np.testing.assert_array_equal(part[name], whole[name])


def test_noise_that_is_an_output_too_is_the_same_when_narrowed():
    with pm.Model() as model:
        noise = pm.Normal("noise", shape=STEPS)
        step = lambda shock, x: x + shock
        pm.Deterministic("x", pytensor.scan(step, [noise], [np.zeros(())], return_updates=False))
    simulator = cr.from_pymc(None, model, ["noise", "x"])
    whole = cr.simulate(simulator, 1000, **QUIET)
    np.testing.assert_allclose(whole["x"], whole["noise"].values.cumsum(axis=1), atol=1e-12)
    xr.testing.assert_equal(cr.simulate(simulator, 1000, var_names="x", **QUIET)["x"], whole["x"])


def test_each_series_step_and_lane_has_noise_of_its_own():
    noise = cr.simulate(walk(np.zeros(3)), 1000, **QUIET)["x"].diff("time").values.ravel()
    assert len(np.unique(noise.round(13))) == noise.size
    assert stats.kstest(noise, "norm").pvalue > RISK


def test_noise_that_series_share_stays_shared():
    step = lambda x, p: x + pm.Normal.dist()
    shared = cr.from_dynamics(None, step, x0=np.zeros(3), steps=STEPS)
    paths = cr.simulate(shared, 300, **QUIET)["x"]
    assert (paths == paths.isel(state=0)).all()


# Each breaks in some blocks, and leaves others whole.
BREAKING = {
    "never": lambda x, p: pm.Normal.dist(x, 1),
    "infinite": lambda x, p: pt.switch(x > 12, -np.inf, pm.Normal.dist(x, 1)),
    "NaN for one step": lambda x, p: pt.switch(pt.isnan(x), 0, pm.Normal.dist(x, 12 - x) / 4),
    "hidden fault": lambda x, p: pm.Normal.dist(x, 1) + (pm.Normal.dist(0, 11 - x) > 1e9),
    "invalid draw": lambda x, p: pm.Normal.dist(x, 1) + (pm.Normal.dist(0, p["s"]) > 1e9),
}


@pytest.mark.parametrize("kind", BREAKING)
def test_results_do_not_depend_on_stepping(kind, monkeypatch):
    simulator = cr.from_dynamics(posterior(s=0.02), BREAKING[kind], x0=0.0, steps=STEPS)
    simulator.block_size = 5000
    band = cr.Band(upper=20 if kind == "infinite" else 6)

    def answers(cores):
        options = {"n_samples": 200_000, "cores": cores, **QUIET}
        exits = cr.exit_times(simulator, band, **options)
        fixed = cr.certify(simulator, band, given="draws", **options).certificate
        decided = cr.certify(simulator, band, prob=0.9999, given="draws", **options).certificate
        counts = [(one.n_samples, one.n_nonfinite) for one in (fixed, decided)]
        return exits.delta, fixed.joint, decided.joint, xr.DataArray(counts)

    assert simulator.exit_finder(random_limits(simulator, ["x"]))
    stepped = answers(cores=2)
    assert (stepped[-1][0, 1] == 0) == (kind == "never")
    monkeypatch.setattr(GraphSimulator, "exit_finder", cr.Simulator.exit_finder)
    for ours, stored in zip(stepped, answers(cores=1), strict=True):
        xr.testing.assert_equal(ours, stored)


def test_clipped_values_are_not_judged_as_they_come():
    options = {"support": (-1, 1), "n_samples": 100_000, **QUIET}
    assert cr.certify(walk(), cr.Band(-1, 1), **options).certificate.joint["coverage"] == 1


def test_nothing_is_inside_a_limit_that_is_nan():
    region = cr.confidence_region(walk(), **QUIET).region
    lower = region.geometry.lower.copy()
    lower[4] = np.nan
    broken = replace(region, geometry=replace(region.geometry, lower=lower))
    assert cr.certify(walk(), broken, n_samples=300_000, **QUIET).delta == 1
