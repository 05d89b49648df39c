"""Bands: the width-optimised one, and the well-known ones for comparison."""

from dataclasses import replace

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.intervals import Intervals
from pymc_confreg.regions.protocol import largest_by
from pymc_confreg.regions.tuning import tune


def optimised(design: Design) -> Intervals:
    """Start from the median and the 1% and 99% quantiles, and tune the widths."""
    median, share = design.quantile(0.5), max(0.01, min(10 / design.n, 0.1))

    def mean_distance(cells: slice) -> Array:
        return np.abs(design.values[cells] - median[cells, None]).mean(axis=1)

    spread = design.by_cells(mean_distance)
    sides = []
    for near, far in ((share, 0), (1 - share, 1)):
        distance = np.abs(design.quantile(near) - median)
        distance = np.where(distance > 0, distance, np.abs(design.quantile(far) - median))
        sides.append(_steadied(design, distance, spread))
    return narrowed(design, Intervals.around(design, median, *sides))


def _steadied(design: Design, distance: Array, spread: Array) -> Array:
    """Average a tail's ratio to the spread over nearby steps: a tail quantile is noisy, its shape slow."""
    layout, known = design.layout, distance > 0
    reach = min(round(4000 / design.n), 25)
    order = np.lexsort((layout.step, layout.track))
    log_ratio = np.log(np.divide(distance, spread, out=np.ones_like(spread), where=known))
    track, index = layout.track[order], np.arange(len(order))
    # The window stays centred, so it shrinks at the ends, where shapes change fastest.
    half = np.minimum(
        reach,
        np.minimum(
            index - np.searchsorted(track, track),
            np.searchsorted(track, track, "right") - 1 - index,
        )
        + 1,
    )
    start = np.maximum(index - half, np.searchsorted(track, track))
    stop = np.minimum(index + half + 1, np.searchsorted(track, track, "right"))
    sums, counts = (np.append(0, np.cumsum(x[order])) for x in (log_ratio, known))
    log_ratio[order] = (sums[stop] - sums[start]) / np.maximum(counts[stop] - counts[start], 1)
    return np.where(known, spread * np.exp(log_ratio), 0)


def _reach(region: Intervals, values: Array) -> Array:
    """Score values, with a minus sign for those below their nearest centre."""
    nearest = region.center
    if nearest.shape[1] > 1:
        gaps = np.abs(values[:, None] - region.center[:, :, None])
        nearest = np.take_along_axis(region.center, gaps.argmin(axis=1), axis=1)
    return np.copysign(region.scores(values), values - nearest)


def narrowed(design: Design, region: Intervals) -> Intervals:
    """Tune the scales to minimise the product of the series' mean widths, so that units do not matter."""
    free = replace(region, toll=0.0)
    distinct = np.diff(region.center, axis=1, prepend=-np.inf) != 0
    scales = np.stack([region.below, region.above], axis=1)
    scales = np.where(np.isfinite(scales) & distinct[:, None], scales, 0)
    room = np.stack(
        [region.center - region.floor[:, None], region.ceiling[:, None] - region.center], axis=1
    )
    track = design.layout.track

    n_whole = np.bincount(track, design.layout.integer)

    def reach(cells: slice) -> Array:
        return _reach(free.of_cells(cells), design.values[cells])

    def cost(weights: Array, threshold: Array) -> Array:
        extent = (weights * threshold)[..., None] * scales
        total = np.bincount(track, np.einsum("csi->c", np.minimum(extent, room))) + n_whole
        growing = np.einsum("csi,csi->cs", extent, extent < room)
        return growing / np.maximum(total, 1e-300).take(track)[:, None]

    weights = tune(design, reach, design.scores(free), cost)
    return replace(region, below=region.below * weights[:, :1], above=region.above * weights[:, 1:])


def sup_t(design: Design) -> Intervals:
    """Mean ± c · sd."""
    sd = np.where(design.quantile(0) < design.quantile(1), design.values.std(axis=1), 0)
    return Intervals.around(design, design.center, sd, sd)


def envelope(design: Design) -> Intervals:
    """Take the mean of 100 trajectories ± c times their largest deviation, as Lederer et al. (2020) do."""
    few = design.values[:, :100]
    center = np.where(np.ptp(few, axis=1) > 0, few.mean(axis=1), few[:, 0])
    deviation = np.abs(few - center[:, None]).max(axis=1)
    return Intervals.around(design, center, deviation, deviation)


def _through_quantiles(design: Design, share: float) -> Intervals:
    median = design.quantile(0.5)
    return Intervals.around(
        design, median, median - design.quantile(share), design.quantile(1 - share) - median
    )


def bonferroni(design: Design) -> Intervals:
    """Give each edge an equal share of δ. Calibration may widen it, but does not narrow it."""
    edges = design.layout.size // design.layout.n_groups * (2 if design.side == "both" else 1)
    return replace(_through_quantiles(design, min(design.delta / edges, 0.4)), least=1.0)


def rank_envelope(design: Design) -> Intervals:
    """Take the pointwise band whose level holds enough whole trajectories (Myllymäki et al. 2017)."""
    depth = np.zeros(design.values.shape)
    for cell, (ordered, values) in enumerate(zip(design.ordered, design.values, strict=True)):
        at_most = ordered.searchsorted(values, "right") if design.side != "upper" else design.n
        at_least = design.n - ordered.searchsorted(values) if design.side != "lower" else design.n
        depth[cell] = np.minimum(at_most, at_least)
    extremeness = largest_by(-depth, design.layout.group, design.layout.n_groups)
    return _through_quantiles(
        design, min((-np.quantile(extremeness, 1 - design.tail) - 1) / design.n, 0.4)
    )


def pointwise(design: Design, prob: float) -> Intervals:
    """Make the usual band, which holds each single value with probability ``prob``."""
    share = (1 - prob) / (2 if design.side == "both" else 1)
    open_side = np.full(design.layout.size, np.inf)
    lower = -open_side if design.side == "upper" else design.quantile(share)
    return Intervals.between(
        lower,
        open_side if design.side == "lower" else design.quantile(1 - share),
        design.layout.integer,
    )
