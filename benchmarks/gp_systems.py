"""Coverage of ``gp.fit`` on systems that are no draw of its prior. Run: python -m benchmarks.gp_systems

It tests the power of the likelihood on other systems, kernels and sizes than those that set it.
Each row is the share of the true system's paths inside the 95% region, averaged over training sets.
"""

import argparse
import itertools

import numpy as np
import pandas as pd

import pymc_confreg as cr
from pymc_confreg.gp import hyperparameters
from pymc_confreg.gp.kernels import KERNELS

STEPS, NOISE_SD = 15, 0.05
# The number of states, and the map. Rows of x are points.
SYSTEMS = {
    "sine": (1, lambda x: 0.4 * x + 0.5 * np.sin(1.5 * x)),
    "two wells": (1, lambda x: 0.5 * x + 0.5 * np.tanh(2 * x)),
    "kink": (1, lambda x: 0.8 - 0.7 * np.abs(x)),
    "pendulum": (2, lambda x: 0.95 * x + 0.3 * np.stack([x[:, 1], -np.sin(x[:, 0])], axis=1)),
}


def coverage(system, kernel, n_pairs, seed):
    (d, f), rng = SYSTEMS[system], np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n_pairs, d))
    gp = cr.gp.fit(x, rng.normal(f(x), NOISE_SD), kernel=kernel, random_seed=seed)
    start = rng.uniform(-1, 1, d)
    truths = [np.tile(start, (2000, 1))]
    for _ in range(STEPS):
        truths.append(rng.normal(f(truths[-1]), NOISE_SD))
    simulator = cr.from_gp(gp, x0=start, steps=STEPS)
    result = cr.confidence_region(simulator, n_samples=4000, random_seed=seed, progressbar=False)
    return float(result.contains(np.stack(truths, axis=1)).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=10, help="training sets for each combination")
    parser.add_argument("--pairs", type=int, nargs="+", default=[15, 60, 250])
    parser.add_argument("--powers", type=float, nargs="+", default=[hyperparameters._POWER])
    arguments = parser.parse_args()
    cases = list(itertools.product(SYSTEMS, KERNELS, arguments.pairs)) * arguments.sets
    table = pd.DataFrame(cases, columns=["system", "kernel", "pairs"])
    for hyperparameters._POWER in arguments.powers:
        table["held"] = [coverage(*case, seed) for seed, case in enumerate(cases)]
        print(
            f"power {hyperparameters._POWER:.3g}: {table.held.mean():.3f} ± {table.held.sem():.3f}"
        )
        for column in ["system", "kernel", "pairs"]:
            print(table.groupby(column)["held"].agg(["mean", "sem"]).round(3), flush=True)
