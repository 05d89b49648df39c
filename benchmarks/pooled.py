"""Pooled recalibration of a wrong model, beside conformal bands. Run: python -m benchmarks.pooled

Each series is a random walk, on a scale of its own. The model takes its steps as normal, with no
trend. The true coverage of a rescaled region is measured on many more series.
"""

import argparse
import functools
import math

import numpy as np
import pandas as pd

import pymc_confreg as cr

STEPS, N_SERIES, DELTA = 12, 500, 0.05
SCALES = np.geomspace(0.01, 1000, 25)
N_REFERENCE = 200_000


def heavy_tails(rng, n):
    return (rng.standard_t(3, (n, STEPS)) / math.sqrt(3)).cumsum(axis=1)


def missed_trend(rng, n):
    return (rng.normal(size=(n, STEPS)) + rng.normal(0.2, 0.3, (n, 1))).cumsum(axis=1)


def both(rng, n):
    return heavy_tails(rng, n) + rng.normal(0.2, 0.3, (n, 1)) * np.arange(1, STEPS + 1)


@functools.cache
def forecast(kind):
    """Certify the model's forecast of a series with one of the scales."""
    walks = lambda p, rng, size: SCALES[kind] * rng.normal(size=(size, STEPS)).cumsum(axis=1)
    return cr.confidence_region(cr.from_function(None, walks), random_seed=kind)


def conformal_width(residuals):
    """Give each step its own conformal quantile, at Bonferroni's share of δ."""
    rank = math.ceil((len(residuals) + 1) * (1 - DELTA / STEPS))
    return 2 * np.sort(np.abs(residuals), axis=0)[rank - 1].mean()


def needed_factors(truth):
    """Find, in plain NumPy, the scaling that each of many new series would need."""
    rng, factors = np.random.default_rng(2**40), []
    for kind, scale in enumerate(SCALES):
        band, paths = forecast(kind).region.geometry, scale * truth(rng, N_REFERENCE // len(SCALES))
        center, lower, upper = (array.ravel() for array in (band.center, band.lower, band.upper))
        reach = np.where(paths > center, upper - center, lower - center)
        factors.append(((paths - center) / reach).max(axis=1))
    return np.concatenate(factors)


def study(truth, repetitions):
    needed, new, rows = needed_factors(truth), forecast(0), []
    for seed in range(repetitions):
        rng = np.random.default_rng(seed)
        kinds, residuals = rng.integers(len(SCALES), size=N_SERIES), truth(rng, N_SERIES)
        past = cr.check([*map(forecast, kinds.tolist())], SCALES[kinds, None] * residuals)
        rescaled = cr.recalibrate(new, past)
        missed = np.mean(needed > rescaled.size / new.size)
        width = rescaled.size / SCALES[0] / conformal_width(residuals)
        rows.append((past.coverage, 1 - missed, missed > rescaled.delta, width))
    columns = ["model's coverage", "rescaled", "overclaims", "width to conformal"]
    return pd.DataFrame(rows, columns=columns).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=1000)
    repetitions = parser.parse_args().repetitions
    truths = (heavy_tails, missed_trend, both)
    print(pd.DataFrame({truth.__name__: study(truth, repetitions) for truth in truths}).T.round(3))
