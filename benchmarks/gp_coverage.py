"""Does the true trajectory lie in the 95% region? Run: python -m benchmarks.gp_coverage

Each system is x ← x + f(x) with f drawn from a GP prior, on a fine grid, by plain dense algebra.
For each training set, many systems are drawn that could have produced it, which measures its
coverage precisely.
"""

import argparse
import functools
import logging

import numpy as np
import pandas as pd

import pymc_confreg as cr

TRUE = {"amplitude": 0.3, "noise_sd": 0.05}
GRID, STEPS = np.linspace(-8, 8, 801), 15


@functools.cache
def prior(lengthscale):
    """Return the covariance on the grid, and a root of it."""
    covariance = TRUE["amplitude"] ** 2 * np.exp(
        -0.5 * (GRID[:, None] - GRID) ** 2 / lengthscale**2
    )
    variances, axes = np.linalg.eigh(covariance)
    return covariance, (axes * np.sqrt(variances.clip(0)))[:, -round(80 / lengthscale) :]


def problem(n_pairs, lengthscale, rng, n_systems=400):
    """Return training pairs, and the trajectories of systems drawn given them (Matheron's rule)."""
    covariance, root = prior(lengthscale)
    at = rng.integers(300, 501, n_pairs)
    functions = rng.normal(size=(n_systems + 1, root.shape[1])) @ root.T
    seen = rng.normal(functions[:, at], TRUE["noise_sd"])
    gain = np.linalg.solve(
        covariance[np.ix_(at, at)] + TRUE["noise_sd"] ** 2 * np.eye(n_pairs), covariance[at]
    )
    paths = np.zeros((n_systems, STEPS + 1))
    for path, f in zip(paths, (functions + (seen[0] - seen) @ gain)[1:], strict=True):
        for k in range(STEPS):
            path[k + 1] = path[k] + np.interp(path[k], GRID, f)
    return GRID[at], GRID[at] + seen[0], paths[..., None]


def redrawing(gp):
    """The wrong way: a new function at every step."""
    mean, sd = (values[:, 0] for values in gp.predict(GRID))

    def paths(params, rng, size):
        x = [np.zeros(size)]
        for _ in range(STEPS):
            x.append(rng.normal(np.interp(x[-1], GRID, mean), np.interp(x[-1], GRID, sd)))
        return np.stack(x, axis=1)[..., None]

    return cr.from_function(None, paths)


def coverage(method, n_pairs, seed, lengthscale=1.0):
    x, x_next, truths = problem(n_pairs, lengthscale, np.random.default_rng(seed))
    if method in ("ml", "mixture", "mcmc"):
        gp = cr.gp.fit(x, x_next, mean="identity", method=method, random_seed=seed)
    else:
        gp = cr.gp.GaussianProcess(x, x_next, mean="identity", lengthscale=lengthscale, **TRUE)
    simulator = (
        redrawing(gp)
        if method == "redrawn"
        else cr.from_gp(gp, x0=[0.0], steps=STEPS, process_sd=0)
    )
    try:
        result = cr.confidence_region(
            simulator, n_samples=10_000, random_seed=seed, progressbar=False
        )
    except cr.NotCertifiableError:
        return np.nan
    return float(result.contains(truths).mean())


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200, help="training sets for each row")
    parser.add_argument("--pairs", type=int, nargs="+", default=[20, 200])
    parser.add_argument(
        "--methods", nargs="+", default=["known", "redrawn", "ml", "mixture", "mcmc"]
    )
    parser.add_argument(
        "--lengthscale", type=float, default=1.0, help="the true one; inputs span 4"
    )
    arguments = parser.parse_args()
    for method in arguments.methods:
        for n_pairs in arguments.pairs:
            shares = pd.Series(
                [
                    coverage(method, n_pairs, seed, arguments.lengthscale)
                    for seed in range(arguments.sets)
                ]
            )
            print(
                f"{method:8}{n_pairs:4} pairs: {shares.mean():.3f} ± {shares.sem():.3f}, "
                f"{shares.isna().sum()} refused",
                flush=True,
            )
