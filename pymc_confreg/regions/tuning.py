"""Spending the allowed misses where they save the most size.

Each scale is multiplied by a weight that is log-linear between a few knots in time. At the optimum,
a knot's share of the trajectories about to leave equals its share of the size; we step each weight
towards that.
"""

from collections.abc import Callable

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.regions.candidates import Candidates
from pymc_confreg.regions.design import Design

_ROUNDS = 30
_OWN_WEIGHTS = 8


def tune(
    design: Design,
    reach: Callable[[slice], Array],
    scores: Array,
    cost: Callable[[Array, Array], Array],
) -> Array:
    """Return the weights, (cell, side), that make a region smallest at the design's level.

    ``reach`` and ``scores`` are those of :class:`Candidates`.
    ``cost(weights, threshold)`` is the rise in log size for a rise in each log weight.
    """
    layout, tail = design.layout, design.tail
    n_knots = 6 if design.n * layout.n_groups >= 1000 else 3
    last = np.zeros(len(layout.names))
    np.maximum.at(last, layout.variable, layout.step)
    owner = layout.track if layout.track.max() < _OWN_WEIGHTS and not layout.by else layout.variable
    count = 2 * (owner.max() + 1) * n_knots
    # Cells of one kind, such as a step of a panel, have the same weights.
    keys = owner * (layout.step.max() + 1) + layout.step
    _, example, kind = np.unique(keys, return_index=True, return_inverse=True)
    place = np.sqrt(layout.step / np.maximum(last, 1)[layout.variable])[example] * (n_knots - 1)
    left = np.minimum(place.astype(int), n_knots - 2)
    right_share = (place - left)[:, None]
    knot = (2 * owner[example, None] + [0, 1]) * n_knots + left[:, None]
    edge_kinds: Array = (2 * kind[:, None] + [0, 1]).ravel()

    def shares(by_cell: Array) -> Array:
        by_kind = np.bincount(edge_kinds, by_cell.ravel()).reshape(-1, 2)
        total = np.bincount(knot.ravel(), (by_kind * (1 - right_share)).ravel(), count)
        total += np.bincount(knot.ravel() + 1, (by_kind * right_share).ravel(), count)
        return total / max(total.sum(), 1e-300)

    # Nearness to the threshold goes by rank, since scores may have heavy tails.
    rank = (np.arange(min(design.n, int(2 * tail * design.n) + 2)) + 0.5) / design.n
    window = min(tail, 1 - tail) * np.clip(80 / (tail * design.n * layout.n_groups), 0.15, 0.5)
    nearness = np.exp(-0.5 * ((rank - tail) / window) ** 2)
    candidates = Candidates(design, reach, scores, len(nearness))
    log_weights, strides, direction = np.zeros(count), np.full(count, 0.05), np.zeros(count)
    for _ in range(_ROUNDS):
        between = log_weights[knot] * (1 - right_share) + log_weights[knot + 1] * right_share
        weights = np.exp(between).take(kind, axis=0)
        falling, edges = candidates.worst(weights)
        threshold = falling[:, int(tail * design.n)]
        leaving = nearness * (falling > 0)
        exits = np.bincount(edges.ravel(), leaving.ravel(), weights.size)
        costs = shares(cost(weights, threshold[layout.group, None]))
        wanted = np.sign(shares(exits) - costs)
        strides = np.minimum(strides * np.where(wanted * direction < 0, 0.5, 1.2), 0.15)
        log_weights, direction = log_weights + wanted * strides, wanted
        # Only ratios matter, so the weights are kept from drifting together into the bounds.
        log_weights = (log_weights - costs @ log_weights).clip(-2, 2)
    return weights
