"""How often certificates overclaim, where the true coverage is known. Run: python -m benchmarks.validity

The true posterior is θ ~ N(0, 1), and by default the chains are AR(1) processes with that law. A trajectory is
θ times a ramp plus independent noise, so the coverage of a band is a one-dimensional integral.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy import signal, special

import pymc_confreg as cr

RAMP = np.linspace(0.2, 1, 5)
THETA = special.ndtri((np.arange(4000) + 0.5) / 4000)
DIVERGES_ABOVE = special.ndtri(0.98)
QUIET = {"cores": 1, "progressbar": False}


def autoregressive(rng, shape, rho):
    shocks = rng.normal(size=shape)
    shocks[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks)


def resampled(rng, shape, rho, distinct=300):
    """Draw from a few particles with equal weights, as the last stage of SMC does."""
    return rng.choice(rng.normal(size=distinct), shape)


def importance_resampled(rng, shape, rho):
    """Draw from 1,000 points of a wider proposal by their weights, as Pathfinder does."""
    points = rng.normal(0.5, 2, 1000)
    weights = np.exp((points - 0.5) ** 2 / 8 - points**2 / 2)
    return rng.choice(points, shape, p=weights / weights.sum())


def duplicated(rng, shape, rho):
    """Give all chains one seed."""
    return np.tile(autoregressive(rng, (1, shape[1]), rho), (shape[0], 1))


def metropolis(rng, shape, rho, scale=2.4):
    """Run random-walk Metropolis, which repeats its draw at each rejection."""
    theta, now = np.empty(shape), rng.normal(size=shape[0])
    steps, thresholds = scale * rng.normal(size=shape), 2 * rng.exponential(size=shape)
    for i in range(shape[1]):
        proposal = now + steps[:, i]
        theta[:, i] = now = np.where(proposal**2 - now**2 < thresholds[:, i], proposal, now)
    return theta


@dataclass(frozen=True)
class Chains:
    """A posterior scenario."""

    chains: int = 4
    draws: int = 1000
    rho: float = 0.0
    noise: float = 1.0
    stored: bool = False
    ties: bool = False
    diverging: bool = False
    fixed: bool = False
    fresh: bool = False
    sampler: Callable = autoregressive

    def trajectories(self, theta, rng):
        """Simulate one trajectory for each θ."""
        y = theta[..., None] * RAMP + self.noise * rng.normal(size=(*theta.shape, len(RAMP)))
        y = np.round(y) if self.ties else y
        return np.where(self.diverging & (theta[..., None] > DIVERGES_ABOVE), np.nan, y)

    def miss_rate(self, lower, upper):
        """Integrate the probability of leaving a band."""
        if self.ties:
            lower, upper = np.ceil(lower) - 0.5, np.floor(upper) + 0.5
        if not self.noise:
            top = min((upper / RAMP).min(), DIVERGES_ABOVE if self.diverging else np.inf)
            return 1 - special.ndtr(top) + special.ndtr((lower / RAMP).max())
        mean = THETA[:, None] * RAMP
        inside = (
            special.ndtr((upper - mean) / self.noise) - special.ndtr((lower - mean) / self.noise)
        ).prod(1)
        return 1 - np.mean(inside * ~(self.diverging & (THETA > DIVERGES_ABOVE)))

    def __call__(self, seed):
        """Return the true miss rate and the certified one."""
        rng = np.random.default_rng(seed)
        theta = self.sampler(rng, (self.chains, self.draws), self.rho)
        posterior = xr.Dataset({"theta": (("chain", "draw"), theta)})
        if self.fresh:
            posterior["unused"] = (("chain", "draw"), rng.normal(size=theta.shape))
        if self.stored:
            stored = xr.Dataset({"y": (("chain", "draw", "time"), self.trajectories(theta, rng))})
            simulator = cr.from_paths(
                xr.DataTree.from_dict({"posterior": posterior, "predictions": stored})
            )
        else:
            simulator = cr.from_function(
                posterior, lambda p, rng, size: self.trajectories(p["theta"], rng)
            )
        if self.fixed:
            edge = 2.2 * np.hypot(RAMP, self.noise)
            result = cr.certify(simulator, cr.Band(-edge, edge), random_seed=seed, **QUIET)
        else:
            result = cr.confidence_region(simulator, random_seed=seed, **QUIET)
        return self.miss_rate(result.lower["y"].values, result.upper["y"].values), result.delta


def branching(params, rng, size):
    side = rng.choice([-3.0, 3.0], (size, 1, 1)) * RAMP[:3, None]
    return side + rng.normal(size=(size, 3, 2)).cumsum(axis=1) @ [[0.3, 0.2], [0, 0.2]]


@functools.cache
def reference():
    return branching(None, np.random.default_rng(2**40), 200_000)


def shape_scenario(shape, seed):
    """Calibrate on few trajectories, so that the error of the large reference sample is negligible."""
    result = cr.confidence_region(
        cr.from_function(None, branching), shape=shape, n_samples=500, random_seed=seed, **QUIET
    )
    return 1 - float(result.contains(reference()).mean()), result.delta


def normal_miss_rate(result):
    """Return the probability that independent standard normals leave a band."""
    return 1 - np.prod(
        special.ndtr(result.upper["y"].values) - special.ndtr(result.lower["y"].values)
    )


def ten_normals(seed):
    """Take the draw itself as the path, so that a region can overfit the draws that shape it."""
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(300, 10))[rng.integers(300, size=(4, 1000))]
    posterior = xr.Dataset({"x": (("chain", "draw", "time"), draws)})
    simulator = cr.from_function(posterior, lambda p, rng, size: p["x"])
    result = cr.confidence_region(simulator, random_seed=seed, **QUIET)
    return normal_miss_rate(result), result.delta


@functools.cache
def too_narrow():
    simulator = cr.from_function(None, lambda p, rng, size: rng.normal(0, 0.5, (size, 10)))
    return cr.confidence_region(simulator, random_seed=0, **QUIET)


def repeated_real_paths(seed):
    rng = np.random.default_rng(seed)
    result = cr.recalibrate(too_narrow(), rng.normal(size=(200, 10))[rng.integers(200, size=2000)])
    return normal_miss_rate(result), result.delta


SCENARIOS = {
    "4 chains, independent, noisy": Chains(),
    "4 chains, independent, deterministic": Chains(noise=0),
    "4 chains, ESS 400, noisy": Chains(rho=0.82),
    "4 chains, ESS 400, deterministic": Chains(rho=0.82, noise=0),
    "4 chains, ESS 200, little noise": Chains(rho=0.9, noise=0.2),
    "2 chains, ESS 670, little noise": Chains(2, rho=0.5, noise=0.2),
    "1 chain, ESS 400, deterministic": Chains(1, 2000, rho=0.67, noise=0),
    "1 chain, independent, noisy": Chains(1),
    "stored paths, independent": Chains(stored=True),
    "stored paths, ESS 400": Chains(rho=0.82, noise=0.3, stored=True),
    "ties": Chains(rho=0.5, ties=True),
    "2% diverging, independent": Chains(diverging=True),
    "2% diverging, ESS 700": Chains(rho=0.7, diverging=True),
    "fixed band, ESS 400, deterministic": Chains(rho=0.82, noise=0, fixed=True),
    "fixed band, ESS 1,300, noisy": Chains(rho=0.5, fixed=True),
    "300 draws resampled, deterministic": Chains(noise=0, sampler=resampled),
    "300 draws resampled, noisy": Chains(sampler=resampled),
    "300 draws resampled, stored paths": Chains(noise=0.2, stored=True, sampler=resampled),
    "300 draws resampled, fixed band": Chains(noise=0, fixed=True, sampler=resampled),
    "300 draws of ten normals resampled": ten_normals,
    "importance resampled, deterministic": Chains(noise=0, sampler=importance_resampled),
    "4 equal chains, independent": Chains(noise=0, sampler=duplicated),
    "4 equal chains, ESS 330, little noise": Chains(rho=0.5, noise=0.2, sampler=duplicated),
    "Metropolis, deterministic": Chains(noise=0, sampler=metropolis),
    "Metropolis, 2 chains, noisy": Chains(2, 2000, sampler=metropolis),
    "recalibrated on 200 paths resampled": repeated_real_paths,
    **{
        f"shape {shape}": functools.partial(shape_scenario, shape)
        for shape in (
            "band",
            "ellipsoid",
            "union",
            "smallest",
            "sup-t",
            "rank",
            "bonferroni",
            "envelope",
        )
    },
    "300 draws resampled, and a fresh variable": Chains(noise=0, sampler=resampled, fresh=True),
    "4 equal chains, and a fresh variable": Chains(noise=0, sampler=duplicated, fresh=True),
    "Metropolis, and a fresh variable": Chains(noise=0, sampler=metropolis, fresh=True),
}


def study(scenario, repetitions, first_seed=0):
    outcomes = []
    for seed in range(first_seed, first_seed + repetitions):
        try:
            outcomes.append(scenario(seed))
        except cr.NotCertifiableError:
            continue
    true, certified = np.reshape(outcomes, (-1, 2)).T
    return {
        "overclaims": int((true > certified).sum()),
        "refusals": repetitions - len(true),
        "mean miss rate": true.mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=1000)
    parser.add_argument("--only", default="", help="run the scenarios whose name has this text")
    arguments = parser.parse_args()
    rows = {}
    for number, (name, scenario) in enumerate(SCENARIOS.items()):
        if arguments.only in name:
            rows[name] = study(scenario, arguments.repetitions, number * 10**6)
            print(name, rows[name], flush=True)
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(
        table,
        f"\noverclaims in {table['overclaims'].sum() / len(table) / arguments.repetitions:.2%} of "
        "all runs",
    )
