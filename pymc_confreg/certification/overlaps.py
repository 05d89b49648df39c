"""Paths that are declared independent, but are windows of one series."""

import numpy as np
import pandas as pd

from pymc_confreg.arrays import Array
from pymc_confreg.errors import NotCertifiableError
from pymc_confreg.layout.cells import Layout

# Overlaps show among this many paths, in the first few series of each.
MOST_PATHS = 2000
_MOST_SERIES = 3
# An odd multiplier, for hashes of stretches that can be shifted.
_BASE = np.uint64(0x9E3779B97F4A7C15)
# Matches that are let pass: a few, and a multiple of those that chance gives.
_FEW_MATCHES = 5
_TIMES_CHANCE = 3


def refuse_windows(layout: Layout, values: Array) -> None:
    """Refuse paths, (cell, path), that often end as others begin."""
    for track in range(min(_MOST_SERIES, layout.track.max() + 1)):
        series = values[layout.track == track, :MOST_PATHS].T
        # Steps overlap even if each window was moved to start at 0.
        with np.errstate(all="ignore"):
            shift = _overlapping_shift(series) or _overlapping_shift(np.diff(series))
        if shift:
            raise NotCertifiableError(
                f"These paths are windows of one series, {shift} apart, so they are not "
                "independent. Pass trajectories that share no time point. For rolling forecasts, "
                "give cr.check the list of results."
            )


def _overlapping_shift(paths: Array) -> int:
    """Find a shift by which many paths go on where others began; 0 if there is none."""
    rounded = np.ascontiguousarray(paths, dtype=np.float32) + 0.0
    length = paths.shape[1]
    if length < 2:
        return 0
    # A path can go on as another began only from a value with which one begins.
    is_a_start = pd.Series(rounded.ravel()).isin(rounded[:, 0]).to_numpy().reshape(paths.shape)
    shifts = 1 + np.flatnonzero(is_a_start[:, 1:].sum(axis=0) > _FEW_MATCHES)
    if not len(shifts):
        return 0
    paths = np.unique(rounded, axis=0)
    entries = pd.util.hash_array(paths.ravel(), categorize=False).reshape(paths.shape)
    powers = np.cumprod(np.full(length, _BASE))
    beginnings = np.cumsum(entries * powers, axis=1)
    for shift in shifts.tolist():
        heads = beginnings[:, length - shift - 1] * powers[shift - 1]
        tails = beginnings[:, -1] - beginnings[:, shift - 1]
        distinct_heads, distinct_tails = pd.unique(heads), pd.unique(tails[tails != heads])
        matches = len(np.intersect1d(distinct_heads, distinct_tails, assume_unique=True))
        # Heads and tails meet by chance about as often as they meet their own kind.
        by_chance = 2 * len(paths) - len(distinct_heads) - len(pd.unique(tails))
        if matches > _FEW_MATCHES + _TIMES_CHANCE * by_chance:
            return shift
    return 0
