"""Sets of discrete states, alone and jointly with a region for the other variables."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.protocol import Region, log_size


@dataclass(frozen=True, eq=False)
class StateSets(Region):
    """At each cell, the states whose ``rarity``, a (cell, state) table, is at most the threshold."""

    rarity: Array
    threshold: Array

    def scores(self, values: Array) -> Array:
        """Look up the rarity of each state; what is no state scores infinite."""
        scores = np.empty(values.shape)
        _look_up(values, self.rarity, scores)
        return scores

    def at(self, threshold: Array) -> StateSets:
        """Set the threshold."""
        return replace(self, threshold=threshold)

    def outside(self, values: Array) -> Array:
        """Compare rarities with the threshold."""
        return self.scores(values) > self.threshold[:, None]

    def pieces(self) -> tuple[Array, Array]:
        """Return each state of the set as an interval of no length."""
        states = np.where(
            self.rarity <= self.threshold[:, None], np.arange(self.rarity.shape[1]), np.nan
        )
        return states, states

    def widths(self) -> Array:
        """Count the states."""
        return (self.rarity <= self.threshold[:, None]).sum(axis=1).astype(float)


@kernel
def _look_up(values: Array, rarity: Array, scores: Array) -> None:
    for cell in range(len(values)):
        for j in range(values.shape[1]):
            x = values[cell, j]
            scores[cell, j] = (
                rarity[cell, int(x)] if 0 <= x < rarity.shape[1] and x == int(x) else np.inf
            )


def state_sets(design: Design) -> StateSets:
    """Order the (step, state) pairs by greedy removal: first those whose loss costs the fewest trajectories."""
    layout = design.layout
    n_states = int(layout.n_states.max())
    rarity = np.empty((layout.size, n_states))
    for group in range(layout.n_groups):
        cells = layout.group == group
        rarity[cells] = _removal_order(
            design.values[cells].astype(np.int64).clip(0, n_states - 1), n_states
        )
    rarity[np.arange(n_states) >= layout.n_states[:, None]] = np.inf
    return StateSets(rarity, np.zeros(layout.size))


@kernel
def _removal_order(states: Array, n_states: int) -> Array:
    """Return −log of the share of trajectories lost once each pair is removed; 0 for each cell's last state."""
    n_cells, n = states.shape
    held = np.zeros((n_cells, n_states))
    for cell in range(n_cells):
        for j in range(n):
            held[cell, states[cell, j]] += 1
    # Among pairs that cost as much, the one that was seen less goes first.
    held += 0.1 + 0.5 * held / n
    rarity = np.zeros(held.shape)
    choices = np.full(n_cells, n_states)
    alive = np.ones(n, np.bool_)
    lost = 0
    while True:
        cheapest, best_cell, best_state = np.inf, -1, -1
        for cell in range(n_cells):
            for state in range(n_states):
                if rarity[cell, state] > 0 or choices[cell] == 1:
                    continue
                if held[cell, state] < 1:
                    rarity[cell, state] = np.log((n + 2) / (lost + held[cell, state]))
                    choices[cell] -= 1
                elif held[cell, state] < cheapest:
                    cheapest, best_cell, best_state = held[cell, state], cell, state
        if best_cell < 0:
            return rarity
        for j in range(n):
            if alive[j] and states[best_cell, j] == best_state and choices[best_cell] > 1:
                alive[j] = False
                lost += 1
                for cell in range(n_cells):
                    held[cell, states[cell, j]] -= 1


@dataclass(frozen=True, eq=False)
class WithStates(Region):
    """State sets for the cells marked ``is_state``, and ``rest`` for the others, with its scores times ``ratio``."""

    states: StateSets
    rest: Region
    is_state: Array
    ratio: float

    def _merge(self, for_states: Array, for_rest: Array) -> Array:
        merged = np.empty((len(self.is_state), *for_rest.shape[1:]), for_rest.dtype)
        merged[self.is_state], merged[~self.is_state] = for_states, for_rest
        return merged

    def scores(self, values: Array) -> Array:
        """Score both parts on one scale."""
        return self._merge(
            self.states.scores(values[self.is_state]),
            self.ratio * self.rest.scores(values[~self.is_state]),
        )

    def at(self, threshold: Array) -> WithStates:
        """Set both parts."""
        own = threshold[~self.is_state] / self.ratio * (1 + 1e-15)
        return replace(
            self, states=self.states.at(threshold[self.is_state]), rest=self.rest.at(own)
        )

    def level(self) -> Array:
        """Put both parts on one scale."""
        return self._merge(self.states.level(), self.ratio * self.rest.level())

    def outside(self, values: Array) -> Array:
        """Ask both parts."""
        return self._merge(
            self.states.outside(values[self.is_state]), self.rest.outside(values[~self.is_state])
        )

    def pieces(self) -> tuple[Array, Array]:
        """Join the pieces of both parts."""
        ends = [*self.states.pieces(), *self.rest.pieces()]
        most = max(end.shape[1] for end in ends)
        ends = [
            np.pad(end, ((0, 0), (0, most - end.shape[1])), constant_values=np.nan) for end in ends
        ]
        return self._merge(ends[0], ends[2]), self._merge(ends[1], ends[3])

    def widths(self) -> Array:
        """Join the widths of both parts."""
        return self._merge(self.states.widths(), self.rest.widths())


def with_states(design: Design, shape: Callable[[Design], Region]) -> Region:
    """Shape the states and the rest, and share δ between them for the least joint size."""
    layout = design.layout
    is_state = layout.n_states > 0
    if is_state.all():
        return state_sets(design)
    discrete, continuous = (
        replace(
            design,
            values=design.values[cells],
            layout=layout.select([n for n, rows in layout.rows.items() if cells[rows.start]]),
        )
        for cells in (is_state, ~is_state)
    )
    states = state_sets(discrete)
    state_scores = discrete.scores(states).ravel()
    levels = np.unique(states.rarity[np.isfinite(states.rarity)])
    # A threshold midway between two levels lets calibration move the rest without changing the
    # state sets.
    thresholds = (levels + np.append(levels[1:], levels[-1] + 2)) / 2
    lost = 1 - np.searchsorted(np.sort(state_scores), thresholds, "right") / len(state_scores)
    budget = design.tail - np.sqrt(design.tail * (1 - design.tail) / len(state_scores))
    affordable = (
        np.flatnonzero(lost < budget) if (lost < budget).any() else np.array([len(levels) - 1])
    )
    candidates = affordable[np.unique(np.geomspace(1, len(affordable), 25).astype(int)) - 1]

    def joined(rest: Region, rest_scores: Array, i: int) -> tuple[float, WithStates]:
        needed = np.where(state_scores > thresholds[i], np.inf, rest_scores)
        reach = min(np.quantile(needed, 1 - budget, method="higher"), rest_scores.max())
        region = WithStates(states, rest, is_state, thresholds[i] / max(reach, 1e-9))
        widths = region.at(np.full(layout.size, thresholds[i])).widths()
        return log_size(np.where(np.isinf(widths), reach, widths), layout).sum(), region

    rest = shape(continuous)
    scores = continuous.scores(rest).ravel()
    sizes = np.array([joined(rest, scores, i)[0] for i in candidates])
    # A state ruled out says more than a slightly narrower band, so near-ties go to the fewest
    # states.
    best = candidates[np.argmax(sizes <= sizes.min() + 0.15 * layout.n_groups)]
    if layout.by:
        return joined(rest, scores, best)[1]
    # Trajectories that the state sets miss are lost already, so the rest need not make room for
    # them.
    kept = np.ascontiguousarray(continuous.values[:, state_scores <= thresholds[best]])
    rest = shape(
        replace(
            continuous,
            values=kept,
            delta=max(design.delta - lost[best], 0.1 * design.delta) / (1 - lost[best]),
        )
    )
    return joined(rest, continuous.scores(rest).ravel(), best)[1]
