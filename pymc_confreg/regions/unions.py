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
_GAP = 0.1
_TRIMS = (0.3, 0.6, 0)


def union(design: Design) -> Intervals:
    """Cut each cell's density at one level, and grow an interval from each peak that stands above it."""
    layout = design.layout
    if layout.size > MAX_CELLS:
        raise LimitError(
            f"Unions take up to {MAX_CELLS:,} values a trajectory, not {layout.size:,}. Use "
            "shape='band'."
        )
    # A density is high at its own points, so the level is set, and widths are tuned, on other ones.
    fit, judge = design.halves()
    low, high = design.quantile(0), design.quantile(1)
    width = np.where(high > low, (high - low) / (0.8 * _BINS), 1.0)[:, None]
    origin = low[:, None] - 0.1 * _BINS * width
    fit_bins, judge_bins = (((part.values - origin) / width).astype(int) for part in (fit, judge))
    # In units of its series' typical spread, so that the level does not depend on a variable's own.
    spread = design.quantile(0.95) - design.quantile(0.05)
    unit = (np.bincount(layout.track, spread) / np.bincount(layout.track))[layout.track]
    scale, bandwidth = np.where(unit > 0, unit, 1)[:, None] / width, _bandwidth(fit) / width[:, 0]

    def lowest(density: Array, bins: Array) -> Array:
        heights = np.where((high > low)[:, None], np.take_along_axis(density, bins, axis=1), np.inf)
        return -largest_by(-heights, layout.group, layout.n_groups)

    # A trajectory that will miss anyway should claim no room at any step, so the density is taken
    # without those.
    kept = np.ones((layout.n_groups, fit.n), dtype=bool)
    for share in _TRIMS:
        counts = np.array(
            [
                np.bincount(row, kept[g], _BINS)
                for row, g in zip(fit_bins, layout.group, strict=True)
            ]
        )
        density = _smooth(counts, bandwidth) * scale
        own = lowest(density, fit_bins)
        kept = own >= np.quantile(own, share * design.tail, axis=1, keepdims=True, method="lower")
    level = np.quantile(lowest(density, judge_bins), design.tail, axis=1, method="lower")[
        layout.group
    ]
    found = [
        _peaks(*row, fewest=max(3, fit.n * design.tail / 100))
        for row in zip(density, counts, level, strict=True)
    ]
    most = max(map(len, found))
    padded = np.array(
        [np.pad(peaks, ((0, most - len(peaks)), (0, 0)), mode="edge") for peaks in found]
    )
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
    # Wider kernels take over where values are sparse, which keeps tails from breaking into islands.
    kernel = sum(
        weight * np.exp(-0.5 * (scale * frequency) ** 2) for weight, scale in ((0.9, 1), (0.1, 4))
    )
    return np.fft.irfft(np.fft.rfft(counts) * kernel)


def _peaks(density: Array, counts: Array, level: float, fewest: float) -> Array:
    """Return (start, peak, end), in bins, of the weightiest runs above a level."""
    level = np.clip(level, 1e-4 * density.max(), 0.9 * density.max())
    runs = np.flatnonzero(np.diff(density >= level, prepend=False, append=False)).reshape(-1, 2)
    # Runs that nearly touch are one: across a gap that is short beside them, little is saved and
    # much is risked.
    while len(runs) > 1:
        lengths, gaps = np.diff(runs)[:, 0], runs[1:, 0] - runs[:-1, 1]
        closeness = gaps / np.maximum(lengths[1:], lengths[:-1])
        if closeness[i := closeness.argmin()] > _GAP:
            break
        runs[i, 1] = runs[i + 1, 1]
        runs = np.delete(runs, i + 1, axis=0)
    mass = np.diff(np.append(0, np.cumsum(counts))[runs])[:, 0]
    kept = np.sort(np.argsort(-mass)[: np.clip((mass >= fewest).sum(), 1, _MOST_PIECES)])
    peaks = []
    for start, end in runs[kept]:
        # The median of a run is steadier than its mode, and lies between modes that have not yet
        # parted.
        running = np.cumsum(density[start:end])
        peaks.append((start, start + np.searchsorted(running, running[-1] / 2) + 0.5, end))
    return np.array(peaks)
