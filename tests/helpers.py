"""Made-up posteriors, and statistical comparisons whose tolerance comes from the sample size."""

import numpy as np
import xarray as xr
from scipy import stats

import pymc_confreg as cr

# The chance that one comparison fails by bad luck.
RISK = 1e-7


def posterior(chains=4, draws=500, seed=0, dims=None, coords=None, **variables):
    """Independent draws. Each variable is a constant, or a (mean, sd) tuple."""
    rng, data = np.random.default_rng(seed), {}
    for name, spec in variables.items():
        mean, sd = spec if isinstance(spec, tuple) else (spec, 0)
        values = np.asarray(mean) + sd * rng.normal(size=(chains, draws, *np.shape(mean)))
        own = (dims or {}).get(name, [f"{name}_dim_{i}" for i in range(np.ndim(mean))])
        data[name] = (("chain", "draw", *own), values)
    return xr.Dataset(data, {"chain": range(chains), "draw": range(draws), **(coords or {})})


def resampled(draws, n, rng):
    index = rng.integers(draws.sizes["chain"] * draws.sizes["draw"], size=n)
    return {name: v.values.reshape(-1, *v.shape[2:])[index] for name, v in draws.items()}


def assert_same_law(ours, theirs):
    """Compare joint laws through single values, differences, random projections and products."""
    assert ours.shape[1:] == theirs.shape[1:]
    ours, theirs = (np.asarray(x, dtype=float).reshape(len(x), -1) for x in (ours, theirs))
    assert np.isfinite(ours).all()
    center, scale = np.median(theirs, axis=0), np.maximum(theirs.std(axis=0), 1e-3)
    directions = np.random.default_rng(0).normal(size=(ours.shape[1], 6))

    def views(x):
        z = (x - center) / scale
        return np.column_stack(
            [z[:, [0, -1]], z[:, -1] - z[:, -2], z[:, -1] * z[:, -2], z @ directions]
        ).round(7)

    for a, b in zip(views(ours).T, views(theirs).T, strict=True):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > RISK


def assert_share(count, n, probability):
    assert stats.binomtest(int(count), n, probability).pvalue > RISK


def noise(steps=20):
    return cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, steps)))


def walk(steps=20, **options):
    return cr.from_function(
        None, lambda params, rng, size: rng.normal(size=(size, steps)).cumsum(1), **options
    )
