"""Spending the allowed misses where they save the most size.

Each scale is multiplied by a weight that is log-linear between a few knots in time. At the optimum,
a knot's share of the trajectories about to leave equals its share of the size; we step each weight
towards that.
"""

from collections.abc import Callable

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.regions.design import Design

_ROUNDS = 30
_OWN_WEIGHTS = 8


def tune(design: Design, reach: Array, cost: Callable[[Array, Array], Array]) -> Array:
    """Return the weights, (cell, side), that make a region smallest at the design's level.

    ``reach`` is each value's score, negative if it is below its centre.
    ``cost(weights, threshold)`` is the rise in log size for a rise in each log weight.
    """
    layout, tail = design.layout, design.tail
    n_knots = 6 if design.n * layout.n_groups >= 1000 else 3
    last = np.zeros(len(layout.names))
    np.maximum.at(last, layout.variable, layout.step)
    place = np.sqrt(layout.step / np.maximum(last, 1)[layout.variable]) * (n_knots - 1)
    left = np.minimum(place.astype(int), n_knots - 2)
    right_share = (place - left)[:, None]
    owner = layout.track if layout.track.max() < _OWN_WEIGHTS and not layout.by else layout.variable
    knot = (2 * owner[:, None] + [0, 1]) * n_knots + left[:, None]
    count = 2 * (owner.max() + 1) * n_knots

    def shares(by_cell: Array) -> Array:
        total = np.bincount(knot.ravel(), (by_cell * (1 - right_share)).ravel(), count)
        total += np.bincount(knot.ravel() + 1, (by_cell * right_share).ravel(), count)
        return total / max(total.sum(), 1e-300)

    # Nearness to the threshold goes by rank, since scores may have heavy tails.
    rank = (np.arange(min(design.n, int(2 * tail * design.n) + 2)) + 0.5) / design.n
    window = min(tail, 1 - tail) * np.clip(80 / (tail * design.n * layout.n_groups), 0.15, 0.5)
    nearness = np.exp(-0.5 * ((rank - tail) / window) ** 2)
    reach = reach.astype(np.float32)
    log_weights, strides, direction = np.zeros(count), np.full(count, 0.05), np.zeros(count)
    for _ in range(_ROUNDS):
        weights = np.exp(
            log_weights[knot] * (1 - right_share) + log_weights[knot + 1] * right_share
        )
        scores, where = _worst_cell(
            reach, (1 / weights).astype(np.float32), layout.group, layout.n_groups
        )
        worst = np.argsort(-scores, axis=1)[:, : len(nearness)]
        threshold = np.take_along_axis(scores, worst[:, int(tail * design.n), None], axis=1)[:, 0]
        leaving = nearness * (np.take_along_axis(scores, worst, axis=1) > 0)
        exits = np.bincount(
            np.take_along_axis(where, worst, axis=1).ravel(), leaving.ravel(), weights.size
        )
        exits = exits.reshape(weights.shape)
        costs = shares(cost(weights, threshold[layout.group, None]))
        wanted = np.sign(shares(exits) - costs)
        strides = np.minimum(strides * np.where(wanted * direction < 0, 0.5, 1.2), 0.15)
        log_weights, direction = log_weights + wanted * strides, wanted
        # Only ratios matter, so the weights are kept from drifting together into the bounds.
        log_weights = (log_weights - costs @ log_weights).clip(-2, 2)
    return weights


@kernel
def _worst_cell(reach: Array, shrink: Array, group: Array, n_groups: int) -> tuple[Array, Array]:
    """Return each trajectory's score, and the (cell, side) that sets it."""
    scores = np.zeros((n_groups, reach.shape[1]), np.float32)
    where = np.zeros((n_groups, reach.shape[1]), np.int32)
    for cell in range(len(reach)):
        row, best, at = reach[cell], scores[group[cell]], where[group[cell]]
        down, up = -shrink[cell, 0], shrink[cell, 1]
        for j in range(len(row)):
            score = row[j] * (up if row[j] > 0 else down)
            at[j] = np.int32(2 * cell + (row[j] > 0)) if score > best[j] else at[j]
            best[j] = score if score > best[j] else best[j]
    return scores, where
