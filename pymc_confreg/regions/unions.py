"""Unions of intervals, for trajectories that branch."""

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.errors import LimitError
from pymc_confreg.regions.bands import narrowed
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.intervals import Intervals
from pymc_confreg.regions.protocol import largest_by

MAX_CELLS = 10_000
_BINS = 1024
_MOST_PIECES = 6


def union(design: Design) -> Intervals:
    """Cut each cell's density at one level, and grow an interval from each peak that stands above it."""
    layout = design.layout
    if layout.size > MAX_CELLS:
        raise LimitError(
            f"Unions take up to {MAX_CELLS:,} values a trajectory, not {layout.size:,}. Use shape='band'."
        )
    # A density is high at its own points, so the level is set, and widths are tuned, on other ones.
    fit, judge = design.halves()
    low, high = design.quantile(0), design.quantile(1)
    width = np.where(high > low, (high - low) / (0.8 * _BINS), 1.0)[:, None]
    origin = low[:, None] - 0.1 * _BINS * width
    bins = lambda part: ((part.values - origin) / width).astype(int)
    counts = np.array([np.bincount(row, minlength=_BINS) for row in bins(fit)])
    # In units of its series' typical spread, so that the level does not depend on a variable's own.
    spread = design.quantile(0.95) - design.quantile(0.05)
    unit = (np.bincount(layout.track, spread) / np.bincount(layout.track))[layout.track]
    density = _smooth(counts, _bandwidth(fit) / width[:, 0]) * np.where(unit > 0, unit, 1)[:, None] / width
    heights = np.where((high > low)[:, None], np.take_along_axis(density, bins(judge), axis=1), np.inf)
    lowest = -largest_by(-heights, layout.group, layout.n_groups)
    level = np.quantile(lowest, design.tail, axis=1, method="lower")[layout.group]
    found = [
        _peaks(*row, fewest=max(3, fit.n * design.tail / 100))
        for row in zip(density, counts, level, strict=True)
    ]
    most = max(map(len, found))
    padded = np.array([np.pad(peaks, ((0, most - len(peaks)), (0, 0)), mode="edge") for peaks in found])
    lower, center, upper = np.where(
        (high > low)[:, None], origin + np.moveaxis(padded, 2, 0) * width, low[:, None]
    )
    return narrowed(judge, Intervals.around(design, center, center - lower, upper - center))


def _bandwidth(design: Design) -> Array:
    """Silverman's rule, with the spread within a mode, read from the densest fifth of the values."""
    fifth = max(1, design.n // 5)
    shortest = (design.ordered[:, fifth:] - design.ordered[:, :-fifth]).min(axis=1)
    return np.maximum(1.06 * shortest / 0.507 * design.n**-0.2, 0.6 * design.layout.integer)


def _smooth(counts: Array, bandwidth: Array) -> Array:
    frequency = 2 * np.pi * np.fft.rfftfreq(_BINS) * np.maximum(bandwidth, 1.5)[:, None]
    return np.fft.irfft(np.fft.rfft(counts) * np.exp(-0.5 * frequency**2))


def _peaks(density: Array, counts: Array, level: float, fewest: float) -> Array:
    """Return (start, peak, end), in bins, of the weightiest runs above a level."""
    level = np.clip(level, 1e-4 * density.max(), 0.9 * density.max())
    runs = np.flatnonzero(np.diff(density >= level, prepend=False, append=False)).reshape(-1, 2)
    mass = np.diff(np.append(0, np.cumsum(counts))[runs])[:, 0]
    kept = np.sort(np.argsort(-mass)[: np.clip((mass >= fewest).sum(), 1, _MOST_PIECES)])
    peaks = []
    for start, end in runs[kept]:
        # The median of a run is steadier than its mode, and lies between modes that have not yet parted.
        running = np.cumsum(density[start:end])
        peaks.append((start, start + np.searchsorted(running, running[-1] / 2) + 0.5, end))
    return np.array(peaks)
