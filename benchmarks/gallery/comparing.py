"""Whether two samples of paths follow the same law, to within their sampling error."""

import numpy as np
from scipy import stats

# The chance that a right forecast is called wrong.
RISK = 1e-6
QUANTILES = (0.025, 0.25, 0.5, 0.75, 0.975)
# Moments are taken of values clipped to these quantiles, so that heavy tails have moments too.
TAILS = (0.001, 0.999)


def statistics(paths, pooled):
    """Functions of one path, whose averages are compared. Time is the second axis."""
    low, high = np.quantile(pooled, TAILS, axis=0)
    clipped = pooled.clip(low, high)
    z = (paths.clip(low, high) - clipped.mean(axis=0)) / clipped.std(axis=0)
    found = {
        "mean": z,
        "sd": z**2,
        "step-to-step correlation": z[:, 1:] * z[:, :-1],
        "sd of a step": np.diff(z, axis=1) ** 2,
    }
    for level in QUANTILES:
        found[f"{level:.1%} quantile"] = paths <= np.quantile(pooled, level, axis=0)
    if paths.ndim == 3:
        found["correlation between series"] = z[..., 1:] * z[..., :-1]
    return found


def standard_errors_apart(first, second):
    """How far the averages are apart. Using all draws equally often only makes this cautious."""
    variance = first.var(axis=0) / len(first) + second.var(axis=0) / len(second)
    gap = abs(first.mean(axis=0) - second.mean(axis=0))
    return gap / np.sqrt(np.maximum(variance, np.finfo(float).tiny))


def compare(ours, by_hand):
    """Return "right" or "wrong", and the largest difference in words."""
    if ours.shape != by_hand.shape:
        return "wrong", f"shape {ours.shape[1:]}, but {by_hand.shape[1:]} by hand"
    if not np.isfinite(ours).all():
        return "wrong", "some values are not finite"
    pooled = np.concatenate([ours, by_hand])
    expected = statistics(by_hand, pooled)
    gaps = {
        name: standard_errors_apart(values, expected[name])
        for name, values in statistics(ours, pooled).items()
    }
    n_comparisons = sum(gap.size for gap in gaps.values())
    limit = stats.norm.isf(RISK / (2 * n_comparisons))
    worst = max(gaps, key=lambda name: gaps[name].max())
    largest = gaps[worst].max()
    verdict = "right" if largest < limit else "wrong"
    return verdict, f"{worst}: {largest:.1f} standard errors apart (limit {limit:.1f})"
