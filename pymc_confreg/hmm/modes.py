"""Finding a posterior's modes, and jumping between them in proportion to their mass.

A jump is a Metropolis–Hastings step with the states summed out. It proposes from a mixture of the
parameters' laws given paths that were drawn in each mode (after Frühwirth-Schnatter 2004).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_confreg.arrays import Array
from pymc_confreg.hmm.conjugate import COLLAPSED, Parameters, Tallies
from pymc_confreg.hmm.gibbs import Gibbs, Step
from pymc_confreg.hmm.sweeps import Record

_STARTS = 24
# The sweeps from each start, of each candidate on all the data, and of a mode to learn its shape.
_SEARCH_SWEEPS, _SETTLING_SWEEPS, _LEARNING_SWEEPS = 30, 40, 40
# A long record is searched in stretches: the most unusual, and others that are spread over it.
_SEARCHED_VALUES, _STRETCH = 4000, 100
# Candidates this far below the best log-likelihood have no mass.
_MARGIN = 15.0
# Runs on stretches are too rough for a margin, so this many of the best are settled on all the data.
_MOST_ROUGH = 8
# Two runs are in different modes if some parameter differs by this many sds.
_APART = 5.0
# Half of the proposals have this share of the tallies, for heavier tails.
_WIDENING = 0.4

# Numbers the states of each chain.
type Key = Callable[[Parameters], Array]


def has_collapsed(now: Parameters) -> Array:
    """Mark the chains in which a state has no noise left."""
    return (now.scales > COLLAPSED).any(axis=1)


def features(now: Parameters) -> Array:
    """Describe each chain's emissions by one vector."""
    logs = np.log(now.scales)[..., None]
    return np.concatenate([now.coefficients, logs], axis=-1).reshape(len(logs), -1)


@dataclass(frozen=True)
class Runs:
    """The last draws of some chains, with their states in order. Arrays are (draw, chain, ...)."""

    last: Parameters
    log_likelihood: Array
    features: Array

    @classmethod
    def of(cls, steps: list[Step], key: Key) -> Runs:
        """Keep the second half of some sweeps."""
        steps = steps[len(steps) // 2 :]
        draws = [step.parameters.sorted_by(key(step.parameters)) for step in steps]
        heights = np.mean([step.log_likelihood for step in steps], axis=0)
        return cls(
            draws[-1],
            np.where(has_collapsed(draws[-1]), -np.inf, heights),
            np.array([features(draw) for draw in draws]),
        )

    def distinct(self, margin: float) -> Array:
        """Pick the best chain in each mode that is within a margin of the best of all."""
        centers, sds = self.features.mean(axis=0), self.features.std(axis=0)
        kept: list[int] = []
        for chain in np.argsort(-self.log_likelihood):
            gaps = np.abs(centers[kept] - centers[chain]) > _APART * np.hypot(sds[kept], sds[chain])
            is_high = self.log_likelihood[chain] >= np.nanmax(self.log_likelihood) - margin
            if is_high and gaps.any(axis=1).all():
                kept.append(chain)
        return np.array(kept)


def _searched(record: Record) -> Record:
    if len(record.rows) <= _SEARCHED_VALUES:
        return record
    padding = np.zeros((-len(record.rows) % _STRETCH, record.rows.shape[1]))
    stretches = np.vstack([record.rows, padding]).reshape(-1, _STRETCH, record.rows.shape[1])
    stretches = stretches[stretches[..., 0].any(axis=1)]
    values = np.ma.masked_where(stretches[..., 0] == 0, stretches[..., -1])
    traits = (values.min(1), values.max(1), values.mean(1), values.std(1))
    unusual = [pick(trait) for trait in traits for pick in (np.ma.argmin, np.ma.argmax)]
    spread = np.linspace(0, len(stretches) - 1, _SEARCHED_VALUES // _STRETCH - len(unusual))
    chosen = stretches[np.union1d(unusual, spread.astype(int))]
    begins = _STRETCH * np.arange(len(chosen) + 1)
    return Record(np.concatenate(chosen), begins, record.is_poisson)


def _starts(gibbs: Gibbs) -> Parameters:
    """Spread the means as k-means++ does, or evenly; or leave them equal and spread the scales."""
    family, rng, k = gibbs.family, gibbs.rng, gibbs.family.n_states
    rows = gibbs.record.rows[gibbs.record.rows[:, 0] > 0]
    seen = rows[:, -1]
    middles = (np.arange(k) + 0.5) / k
    means = np.empty((_STARTS, k))
    means[:, 0] = rng.choice(seen, _STARTS)
    gaps = np.full((_STARTS, len(seen)), np.inf)
    for state in range(1, k):
        gaps = np.minimum(gaps, (seen - means[:, state - 1, None]) ** 2 + 1e-12 * seen.var())
        running = gaps.cumsum(axis=1)
        means[:, state] = seen[(running < rng.random((_STARTS, 1)) * running[:, -1:]).sum(axis=1)]
    means[:2] = np.quantile(seen, middles), seen.min() + np.ptp(seen) * middles
    stays = np.resize([0.0, 0.8], _STARTS)[:, None, None]
    P = stays * np.eye(k) + (1 - stays) / k
    coefficients = np.zeros((_STARTS, k, rows.shape[1] - 1))
    if family.is_poisson:
        return Parameters(P, coefficients, means + 0.5, np.ones(_STARTS))
    coefficients[..., 0] = means
    scales = np.full((_STARTS, k), k**2 / seen.var())
    if rows.shape[1] > 2 or not family.shares_sigma:
        # Half of the starts are one regression for all states, from which they then part.
        half = slice(_STARTS // 2, None)
        common = np.linalg.lstsq(rows[:, :-1], seen)[0]
        variance = np.mean((seen - rows[:, :-1] @ common) ** 2) + 1e-12
        coefficients[half] = common + 0.3 * variance**0.5 * rng.normal(
            size=coefficients[half].shape
        )
        spread = 1.0 if family.shares_sigma else rng.lognormal(0, 1.5, scales[half].shape)
        scales[half] = spread / variance
    return Parameters(P, coefficients, scales, 2 / scales.mean(axis=1))


def _telling_key(steps: list[Step], keys: dict[str, Key]) -> str:
    """Name the key whose sorted values overlap least, in the best chain."""
    steps = steps[len(steps) // 2 :]
    best = np.nanargmax(np.mean([step.log_likelihood for step in steps], axis=0))

    def separation(name: str) -> float:
        values = np.sort([keys[name](step.parameters)[best] for step in steps], axis=1)
        gaps = np.diff(values, axis=1)
        return float((gaps.mean(axis=0) / (gaps.std(axis=0) + 1e-300)).min())

    # The first key is the usual one, so it serves wherever it is clear.
    first = next(iter(keys))
    return first if separation(first) > _APART else max(keys, key=separation)


def find_modes(gibbs: Gibbs, keys: dict[str, Key]) -> tuple[Runs, str]:
    """Return a settled chain for each mode that may have mass, and the key to number states by."""
    search = replace(gibbs, record=_searched(gibbs.record))
    steps = list(search.run(_starts(search), _SEARCH_SWEEPS))
    found = Runs.of(steps, keys[_telling_key(steps, keys)])
    if search.record is gibbs.record:
        candidates = found.distinct(2 * _MARGIN)
    else:
        heights = np.where(
            has_collapsed(found.last), -np.inf, gibbs.states(found.last).log_likelihood
        )
        candidates = replace(found, log_likelihood=heights).distinct(np.inf)[:_MOST_ROUGH]
    steps = list(gibbs.run(found.last.take(candidates), _SETTLING_SWEEPS))
    name = _telling_key(steps, keys)
    runs = Runs.of(steps, keys[name])
    kept = runs.distinct(_MARGIN)
    return Runs(runs.last.take(kept), runs.log_likelihood[kept], runs.features[:, kept]), name


class Jumps:
    """Proposes draws in any mode. The target is the posterior with the states in order."""

    def __init__(self, gibbs: Gibbs, modes: Parameters, key: Key) -> None:
        self.gibbs, self.key = gibbs, key
        steps = []
        for _ in range(_LEARNING_SWEEPS):
            steps.append(gibbs.states(modes.sorted_by(key(modes))))
            modes = gibbs.parameters(steps[-1])
        self.sources = Parameters.join([step.parameters for step in steps])
        weights = np.repeat(np.resize([1.0, _WIDENING], len(steps)), len(modes.P))
        moves, products = map(np.concatenate, zip(*(step.tallies for step in steps), strict=True))
        self.tallies = Tallies(
            weights[:, None, None] * moves, weights[:, None, None, None] * products
        )

    def _log_ratio(self, now: Parameters) -> Array:
        """Return the log of the prior over the proposal, up to a constant."""
        family = self.gibbs.family
        empty = Tallies(*(np.zeros_like(tally[:1]) for tally in self.tallies))
        each = Parameters(*(values[:, None] for values in now))
        proposal = family.log_density(self.tallies, self.sources.scales, each)
        return family.log_density(empty, now.scales, now) - special.logsumexp(proposal, axis=1)

    def states(self, now: Parameters) -> Step:
        """Let each chain, whose states are in order, try a jump. Then draw its states."""
        gibbs, rng = self.gibbs, self.gibbs.rng
        chosen = rng.integers(len(self.sources.P), size=len(now.P))
        tallies = Tallies(*(tally[chosen] for tally in self.tallies))
        proposed = gibbs.family.draw(tallies, self.sources.take(chosen)._replace(b=now.b), rng)
        both = Parameters.join([now, proposed])
        # Paths are drawn for both at once, and the choice between them does not look at the paths.
        step = gibbs.states(both)
        old, new = np.split(step.log_likelihood + self._log_ratio(both), 2)
        is_in_order = (np.diff(self.key(proposed), axis=1) >= 0).all(axis=1)
        is_taken = is_in_order & (new - old > -rng.standard_exponential(len(old)))
        kept = np.arange(len(old)) + len(old) * is_taken
        tallies = Tallies(*(tally[kept] for tally in step.tallies))
        return Step(both.take(kept), step.log_likelihood[kept], tallies)


def nearest_modes(modes: Runs, draws: Parameters) -> Array:
    """Give each draw the number of the mode that it is fewest sds from."""
    centers, sds = modes.features.mean(axis=0), modes.features.std(axis=0)
    gaps = (features(draws)[:, None] - centers) / (sds.mean(axis=0) + 1e-12)
    return np.square(gaps).sum(axis=-1).argmin(axis=1)
