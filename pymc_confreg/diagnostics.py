"""ESS and R-hat (Vehtari et al. 2021) for many quantities at once.

Arrays are (quantity, chain, draw). The tests hold these to ArviZ's, which loop over quantities in
Python: too slow for a panel, and importing them takes longer than a whole default call.
"""

import functools

import numpy as np
import scipy

from pymc_confreg.arrays import Array

FEWEST_DRAWS = 8
MAX_RHAT = 1.05


def mean_ess(x: Array) -> Array:
    """Effective size for a mean, by Geyer's initial monotone sequence on split chains."""
    x = _split(np.asarray(x, dtype=float))
    _, chains, n = x.shape
    means = x.mean(axis=2, keepdims=True)
    length = 1 << (2 * n - 1).bit_length()
    spectrum = np.fft.rfft(x - means, length)
    autocovariance = (
        np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), length)[:, :n] / n
    )
    within = autocovariance[:, :1] * n / (n - 1)
    total = autocovariance[:, :1] + means.var(axis=1, ddof=1)
    constant = np.ptp(x, axis=(1, 2)) == 0
    rho = 1 - (within - autocovariance) / np.where(constant[:, None], 1, total)
    rho[:, 0] = 1
    pairs = rho[:, : 2 * ((n - 1) // 2)].reshape(len(x), -1, 2).sum(axis=2)
    positive = np.logical_and.accumulate(pairs > 0, axis=1)
    positive[:, -1] = False
    next_even = rho[np.arange(len(x)), 2 * positive.sum(axis=1)]
    tau = (
        2 * (np.minimum.accumulate(pairs, axis=1) * positive).sum(axis=1)
        - 1
        + next_even.clip(min=0)
    )
    return chains * n / np.where(constant, 1, tau.clip(min=1 / np.log10(chains * n)))


def smallest_ess(x: Array) -> Array:
    """Return the smaller of bulk and tail ESS."""
    ranks = _ranks(x)
    low, high = np.quantile(ranks, [0.05, 0.95], axis=(1, 2), keepdims=True)
    return np.min(
        [mean_ess(_normal_scores(ranks)), mean_ess(ranks <= low), mean_ess(ranks < high)], axis=0
    )


def rhat(x: Array) -> Array:
    """Rank-normalised split R-hat, the larger of bulk and folded. One chain is compared half with half."""
    x = _split(np.nan_to_num(x, nan=1e300, posinf=1e300, neginf=-1e300))
    folded = np.abs(x - np.median(x, axis=(1, 2), keepdims=True))
    return np.maximum(*(_variance_ratio(_normal_scores(_ranks(part))) for part in (x, folded)))


def _variance_ratio(z: Array) -> Array:
    n = z.shape[2]
    within, between = z.var(axis=2, ddof=1).mean(axis=1), z.mean(axis=2).var(axis=1, ddof=1)
    return np.sqrt((n - 1) / n + between / np.maximum(within, 1e-12))


def _split(x: Array) -> Array:
    half = x.shape[2] // 2
    return np.concatenate([x[:, :, :half], x[:, :, -half:]], axis=1)


def _ranks(x: Array) -> Array:
    """Rank each quantity's values from 1. Ties share their mean rank, and NaN comes last."""
    rows = x.reshape(len(x), -1)
    n = rows.shape[1]
    order = np.argsort(rows, axis=1) + n * np.arange(len(rows))[:, None]
    rising = rows.take(order)
    is_new = np.ones(rows.shape, dtype=bool)
    is_new[:, 1:] = (rising[:, 1:] != rising[:, :-1]) & ~np.isnan(rising[:, :-1])
    starts = np.flatnonzero(is_new)
    lengths = np.diff(starts, append=rows.size)
    ranks = np.empty(rows.size)
    ranks[order.ravel()] = np.repeat(starts + (lengths + 1) / 2, lengths)
    return (ranks.reshape(rows.shape) - n * np.arange(len(rows))[:, None]).reshape(x.shape)


def _normal_scores(ranks: Array) -> Array:
    return _scores_of_half_ranks(ranks[0].size).take((2 * ranks).astype(int))


@functools.lru_cache(maxsize=4)
def _scores_of_half_ranks(n: int) -> Array:
    return scipy.special.ndtri((np.arange(2 * n + 1) / 2 - 0.375) / (n + 0.25))
