"""What ten times the trajectories, steps or series cost. Run: python -m benchmarks.growth"""

import sys
import time

import numpy as np
import pandas as pd
import pymc as pm

import pymc_confreg as cr
from benchmarks.harness import QUIET
from models import ode_problems, paper_hmm, pendulum

# Ten, with room for the noise of timing and for arrays that outgrow a cache.
MOST_GROWTH = 15
WARMING_PATHS = 200
REPEATS = 2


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


def region(simulator, n):
    return cr.confidence_region(simulator, n_samples=n, **QUIET)


# By name: the simulator, the verb, the trajectories to start from, and whether it has series.
JOBS = {
    "dynamics": (known_ar, count, 500_000, True),
    "region": (known_ar, region, 200_000, True),
    "hmm": (hmm, count, 100_000, True),
    "gp": (gp, count, 2000, False),
    "ode": (ode, count, 2000, False),
}


def processor_seconds(verb, simulator, n):
    """Time the processor, so that threads and other programs bend the factors less."""
    began = time.process_time()
    verb(simulator, n)
    return time.process_time() - began


def growth(make, verb, n, has_series):
    def took(steps=100, series=1, n=n):
        simulator = make(steps, series)
        # This may compile.
        verb(simulator, WARMING_PATHS)
        return min(processor_seconds(verb, simulator, n) for _ in range(REPEATS))

    times = {"trajectories": took(n=10 * n), "steps": took(steps=1000)}
    if has_series:
        times["series"] = took(series=10)
    return pd.Series(times) / took()


def report():
    """Print the factors, and return a line for each that is too large."""
    table = pd.DataFrame({name: growth(*job) for name, job in JOBS.items()})
    print("Cost of ten times the", table.round(1), sep="\n")
    return [
        f"{name}: ten times the {what} cost {factor:.1f} times the time"
        for (what, name), factor in table.stack().items()
        if factor > MOST_GROWTH
    ]


if __name__ == "__main__":
    sys.exit("\n".join(report()) or None)
