"""Does an identified system's region hold the true one? Run: python -m benchmarks.identification

Each machine gives one noisy record. The region for the next rows is then compared with 4,000 paths
of the true system from its true state, and with the same kind of region for those.
"""

import argparse
import time

import numpy as np
import pandas as pd

import pymc_confreg as cr
from models.machines import KINDS, draw_machine

QUIET = {"n_samples": 10_000, "random_seed": 0, "progressbar": False}


def width(result):
    """Return the mean width of each output's band."""
    return (result.upper["y"] - result.lower["y"]).values.mean(axis=0)


def study(seed, rows, steps):
    rng, kind = np.random.default_rng(seed), list(KINDS)[seed % len(KINDS)]
    machine, u = draw_machine(kind, rows + steps, rng)
    (y,), states = machine.run(np.full((machine.n_states, 1), 0.5), u[:rows], rng)

    def truth(params, rng, size):
        return machine.run(np.repeat(states[-1], size, axis=1), u[rows:], rng)[0]

    own = cr.confidence_region(cr.from_function(None, truth), **QUIET)
    began = time.perf_counter()
    system = cr.gp.identify(y, u[:rows] if u.size else None)
    seconds = time.perf_counter() - began
    simulator = cr.from_gp(system, steps=steps, inputs=u[rows:] if u.size else None)
    try:
        result = cr.confidence_region(simulator, **QUIET)
    except cr.NotCertifiableError:
        return {"kind": kind, "refused": 1.0}
    return {
        "kind": kind,
        "refused": 0.0,
        "held": float(result.contains(truth(None, rng, 4000)).mean()),
        "width": np.mean(width(result) / width(own)),
        "seconds": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    seeds = arguments.first_seed + np.arange(arguments.systems)
    table = pd.DataFrame([study(seed, arguments.rows, arguments.steps) for seed in seeds])
    print(table.groupby("kind").mean().round(3))
    print(table.drop(columns="kind").agg(["mean", "sem", "median", "min", "max"]).round(3))
