"""Growth of time and memory, one-in-a-million certificates, and Dask. Run: python -m benchmarks.scaling"""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pymc as pm

import pymc_confreg as cr
from benchmarks.harness import QUIET, best, seconds
from models import ode_problems, paper_hmm, pendulum


def known_ar(steps=100, series=1):
    return cr.from_dynamics(
        None, lambda x, p: pm.Normal.dist(0.8 * x, 1), x0=np.zeros(series), steps=steps
    )


def hmm(steps, series):
    with pm.Model() as model:
        cr.HiddenMarkov("y", paper_hmm.P, pm.Normal.dist(paper_hmm.MEANS, 0.5), shape=(series, 1))
    return cr.hmm.from_state(None, model, state=0, steps=steps)


def gp(steps, series):
    learned = cr.gp.GaussianProcess(
        *pendulum.training_pairs(1), lengthscale=[4, 30], amplitude=10, noise_sd=0.05
    )
    return cr.from_gp(learned, x0=[0, 0], steps=steps, process_sd=0)


def ode(steps, series):
    times = 0.01 * np.arange(steps + 1)
    return cr.from_ode(
        None, ode_problems.lotka_volterra, y0=pm.Normal.dist([5, 5], 0.3), times=times, dt=0.01
    )


def count(simulator, n, **options):
    return cr.certify(simulator, cr.Band(-9, 9), n_samples=n, **QUIET, **options)


def peak_megabytes(make, n):
    count(make(100, 1), n)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    import dask
    from distributed import Client

    for make, n in ((known_ar, 10**6), (known_ar, 10**8), (gp, 10**4), (gp, 300_000)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peak = pool.submit(peak_megabytes, make, n).result()
            print(f"Peak memory of {make.__name__}, {n:,} trajectories: {peak} MB")
    print(
        "A region with δ = 1e-6: "
        f"{seconds(lambda: cr.confidence_region(known_ar(), prob=1 - 1e-6, **QUIET)):.1f} s"
    )

    rows = {}
    for name, (make, n) in {
        "dynamics": (known_ar, 300_000),
        "hmm": (hmm, 100_000),
        "gp": (gp, 2000),
        "ode": (ode, 10_000),
    }.items():
        sizes = {"base": (100, 1, n), "trajectories": (100, 1, 10 * n), "steps": (1000, 1, n)}
        sizes |= {"series": (100, 10, n)} if name in ("dynamics", "hmm") else {}
        simulators = {
            key: (make(steps, series), size) for key, (steps, series, size) in sizes.items()
        }
        times = pd.Series(
            {key: best(lambda job=job: count(*job), budget=1) for key, job in simulators.items()}
        )
        rows[name] = times.drop("base") / times["base"]
    print("Cost of ten times the", pd.DataFrame(rows).round(1), sep="\n")

    simulator, n = known_ar(), 4 * 10**7
    threads = seconds(lambda: count(simulator, n, cores=2))
    print(f"{n:,} trajectories: {threads:.1f} s on two threads")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # Dask leaves its default in the environment, so the run without it comes first.
    for trim in (None, 65536):
        dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": trim})
        with Client(n_workers=2, **options) as client:
            count(simulator, 10**5, executor=client)
            workers = seconds(lambda: count(simulator, n, executor=client))
        print(f"{workers:.1f} s on two workers, with a trim threshold of {trim}")
