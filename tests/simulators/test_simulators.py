"""The contract that every simulator keeps, on threads, processes and a Dask cluster."""

import os
import resource
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
import pytest
from distributed import Client, LocalCluster

import pymc_confreg as cr
from tests.helpers import posterior

DRAWS = posterior(a=(0.5, 0.1))


def from_model(build):
    with pm.Model() as model:
        build(pm.Normal("a"))
    return cr.from_pymc(DRAWS, model, "y", steps=60)


X = np.linspace(-2, 2, 20)
FAMILIES = {
    "pymc": lambda: from_model(lambda a: pm.AR("y", [a], init_dist=pm.Normal.dist(), observed=X)),
    "hmm": lambda: from_model(
        lambda a: cr.HiddenMarkov("y", [[0.9, 0.1], [0.2, 0.8]], pm.Normal.dist([a, 3]), observed=X)
    ),
    "solve": lambda: from_model(
        lambda a: pm.Deterministic(
            "y",
            cr.ode.solve(lambda y, t, p: -p["a"] * y, y0=1, times=[0, 0.1, 0.2], params={"a": a})[
                :, 0
            ],
        )
    ),
    "dynamics": lambda: cr.from_dynamics(
        DRAWS, lambda x, p: pm.Poisson.dist(1 + p["a"] * x), x0=1, steps=80
    ),
    "function": lambda: cr.from_function(
        DRAWS, lambda p, rng, size: rng.normal(p["a"][:, None], 1, (size, 200))
    ),
    "paths": lambda: cr.from_paths(posterior(y=(np.zeros(900), 1))),
    "gp": lambda: cr.from_gp(
        cr.gp.GaussianProcess(X, np.sin(X), lengthscale=1, amplitude=1, noise_sd=0.1),
        x0=1.0,
        steps=5,
    ),
    "ode": lambda: cr.from_ode(DRAWS, lambda y, t, p: -p["a"] * y, y0=1.0, times=[0, 1, 2], dt=0.2),
}


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("family", FAMILIES)
def test_contract(family, client, processes):
    simulator = FAMILIES[family]()
    paths = cr.simulate(simulator, 50, random_seed=1)
    named = cr.simulate(simulator, 50, var_names=list(simulator.outputs), random_seed=1)
    assert named[list(paths)].equals(paths)
    assert all(
        named[name].dims == ("sample", *variable.dims)
        for name, variable in simulator.outputs.items()
    )
    assert paths.identical(cr.simulate(simulator, 50, random_seed=1))
    assert not paths.equals(cr.simulate(simulator, 50, random_seed=2))
    assert ("draw" in paths.coords) == (family != "gp")
    places = [{"cores": 1}, {"cores": 2}, {"executor": processes}, {"executor": client}]
    first, *others = (
        cr.confidence_region(simulator, n_samples=20_000, random_seed=1, **place)
        for place in places
    )
    for other in others:
        assert other.intervals.identical(first.intervals) and cr.summary(other).equals(
            cr.summary(first)
        )


def dying_once(marker):
    parent = os.getpid()

    def paths(params, rng, size):
        values = rng.normal(size=(size, 200))
        if os.getpid() != parent and values[0, 0] > 1.5 and not marker.exists():
            marker.touch()
            os._exit(1)
        return values

    return cr.from_function(None, paths)


def test_a_killed_worker(client, tmp_path):
    run = lambda marker, **place: cr.certify(
        dying_once(tmp_path / marker), cr.Band(-3, 3), n_samples=300_000, random_seed=1, **place
    )
    assert run("dask", executor=client).delta == run("threads").delta
    assert (tmp_path / "dask").exists()
    with (
        ProcessPoolExecutor(2, get_context("spawn")) as pool,
        pytest.raises(BrokenExecutor, match="worker of the executor died"),
    ):
        run("pool", executor=pool)


def test_a_worker_unpacks_the_simulator_once(client, tmp_path):
    class Recording(cr.Simulator):
        outputs = FAMILIES["function"]().outputs

        def __init__(self):
            self.log = tmp_path / "log"

        def __setstate__(self, state):
            with state["log"].open("a") as log:
                print(os.getpid(), file=log)

        def sample(self, index, rng):
            return {"y": rng.normal(size=(len(index), 200))}

    cr.exit_times(Recording(), cr.Band(-3, 3), n_samples=200_000, executor=client)
    workers = (tmp_path / "log").read_text().split()
    assert len(workers) == len(set(workers)) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_limits_refuse_before_they_allocate():
    program = """
import numpy as np, pymc as pm, pytest, pymc_confreg as cr
step, x = lambda x, p: x + pm.Normal.dist(shape=x.shape), np.zeros(10**5)
for call in (
    lambda: cr.from_dynamics(None, step, x0=np.zeros(10**4), steps=10**5),
    lambda: cr.simulate(cr.from_dynamics(None, step, x0=0.0, steps=999), 10**7),
    lambda: cr.confidence_region(cr.from_dynamics(None, step, x0=0.0, steps=9), n_samples=10**11),
    lambda: cr.gp.fit(x, x),
    lambda: cr.from_ode(None, lambda y, t, p: y, y0=1.0, times=[0, 1], dt=1e-9),
    lambda: cr.ode.propagate(lambda y, t, p: y, y0=1.0, times=[0, 1], n_nodes=10**9),
):
    pytest.raises(cr.LimitError, call)
"""
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    subprocess.run([sys.executable, "-c", program], check=True, preexec_fn=cap)
