"""Choosing among the candidates: those that run free best are mixed."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ModelError
from pymc_confreg.gp.identification.candidates import (
    Fit,
    Structure,
    fit_candidates,
    quietly_on_threads,
    refit,
)
from pymc_confreg.gp.identification.learning import autocorrelation_time
from pymc_confreg.gp.identification.model import Record
from pymc_confreg.gp.identification.noise import NoiseShape, noise_shapes
from pymc_confreg.gp.identification.posterior import Posterior
from pymc_confreg.gp.identification.trials import (
    Runs,
    Trial,
    Windows,
    mixed,
    without_held_back,
)

# The search sees this many rows, in a few stretches. What it finds is then fitted to all.
_SEARCH_ROWS = 3000
_SEARCH_STRETCHES = 3
_ROWS_FOR_START = 30
# A score flatters a model on the rows that it was fitted to. The cost of one effective weight for
# each value makes up for that.
_COMPLEXITY_COST = 2.5
_FINALISTS = 10
_MOST_MEMBERS = 6
# A good member's score, over all rows or over the held-back ones, is within this of the best one's.
_MEMBER_MARGIN = 0.25
# Its band is at most this many times as wide as those of the few best.
_MOST_WIDTH = 2.0
_FEW_BEST = 3
# A member that fails either test outweighs this many that pass.
_POOR_MEMBER_COST = 2
# Scores that differ by less than this are alike.
_SCORE_NOISE = 0.02


@dataclass(frozen=True, eq=False)
class Candidate:
    """A fit on trial. Lower scores are better."""

    fit: Fit
    posterior: Posterior
    runs: Runs
    score: float
    held_back_score: float


class Discrepancy(NamedTuple):
    """For each output, the held-back error that the models' own spread does not explain, as an AR(1)."""

    sd: Array
    persistence: Array


class Findings(NamedTuple):
    """The members of the mixture, which are equally likely, and how it did on the held-back rows."""

    members: list[Posterior]
    discrepancy: Discrepancy
    rmse: Array
    linear_rmse: Array
    diverges: bool
    noise_shapes: list[NoiseShape]


def search(whole: Record, structure: Structure, seed: int) -> Findings:
    """Fit candidates to the early rows, fit the best to all rows, and choose a mixture of those."""
    trial = Trial.of(_shortened(whole))
    fits = fit_candidates(without_held_back(trial.record), structure, seed)
    tried = quietly_on_threads([partial(_tried, fit, trial, seed) for fit in fits])
    candidates = sorted(filter(None, tried), key=lambda one: one.score)
    linear = next((one for one in candidates if one.posterior.model.is_linear), None)
    if linear is None:
        raise ModelError(
            "No model could be fitted to this record. Look for outliers, and for outputs that "
            "grow without bound."
        )
    finalists = list(dict.fromkeys([*candidates[:_FINALISTS], linear]))
    refitted = quietly_on_threads(
        [partial(_refitted, one, whole, trial, seed) for one in finalists]
    )
    final = dict(zip(finalists, refitted, strict=True))
    widths = quietly_on_threads([partial(_band_width, one, trial, seed) for one in refitted])
    chosen = _best_mixture(_judged(final, dict(zip(finalists, widths, strict=True))), linear, trial)
    runs = mixed([one.runs for one in chosen])
    return Findings(
        [final[one].posterior for one in chosen],
        _discrepancy(trial.windows[0], runs[0]),
        trial.held_back_rmse(runs),
        trial.held_back_rmse(linear.runs),
        trial.diverges(mixed([final[one].runs for one in chosen])),
        noise_shapes(final[chosen[0]].fit.filtered),
    )


def _shortened(record: Record) -> Record:
    if len(record.y) <= _SEARCH_ROWS:
        return record
    length = _SEARCH_ROWS // _SEARCH_STRETCHES
    pieces = [
        range(piece[0], piece[-1] + 1)
        for span in record.spans
        for piece in np.array_split(span, -(-len(span) // length))
    ]
    count = _SEARCH_ROWS * len(pieces) // len(record.y)
    return record.take([pieces[i] for i in np.linspace(0, len(pieces) - 1, count).astype(int)])


def _tried(fit: Fit, trial: Trial, seed: int) -> Candidate | None:
    """Run a fit free over the trial's windows. A fit that has broken down is no candidate."""
    if fit.filtered.loss == np.inf:
        return None
    try:
        posterior = Posterior.around(fit.filtered, not fit.parent, np.random.default_rng(seed))
        runs = trial.run(_started(posterior, fit, trial.record), seed)
    except np.linalg.LinAlgError:
        return None
    held_back, seen = trial.scores(runs)
    complexity = posterior.freedom / np.count_nonzero(~np.isnan(fit.filtered.record.y))
    score = (held_back + seen) / 2 + _COMPLEXITY_COST * complexity
    return Candidate(fit, posterior, runs, score, held_back)


def _band_width(candidate: Candidate, trial: Trial, seed: int) -> float:
    return trial.band_width(_started(candidate.posterior, candidate.fit, trial.record), seed)


def _started(posterior: Posterior, fit: Fit, record: Record) -> Posterior:
    """Give a model the first state of each run of a record, which need not be the fitted one."""
    fitted = fit.filtered.record
    if np.array_equal(fitted.y[fitted.edges[:-1]], record.y[record.edges[:-1]], equal_nan=True):
        return posterior
    heads = [record.take([span[:_ROWS_FOR_START]]) for span in record.spans]
    starts = posterior.visited[[posterior.shares_of_visited(head).argmax() for head in heads]]
    return replace(posterior, model=posterior.model._replace(starts=starts))


def _refitted(candidate: Candidate, whole: Record, trial: Trial, seed: int) -> Candidate:
    """Fit a candidate to all rows. If it then runs free worse than before, it stays as it was."""
    starts = _started(candidate.posterior, candidate.fit, whole).model.starts
    refitted = _tried(refit(candidate.fit, whole, starts), trial, seed)
    return refitted if refitted and refitted.score < candidate.score + _SCORE_NOISE else candidate


def _judged(
    final: dict[Candidate, Candidate], widths: dict[Candidate, float]
) -> dict[Candidate, bool]:
    """Rank the finalists by their scores before and after the last fit, and say which are good."""
    scores = {one: (one.score + refitted.score) / 2 for one, refitted in final.items()}
    ranked = sorted(scores, key=scores.__getitem__)
    best = ranked[0]
    usual_width = np.median([widths[one] for one in ranked[:_FEW_BEST]])

    def is_good(one: Candidate) -> bool:
        shortfall = min(scores[one] - scores[best], one.held_back_score - best.held_back_score)
        return bool(shortfall < _MEMBER_MARGIN and widths[one] <= _MOST_WIDTH * usual_width)

    return {one: is_good(one) for one in ranked}


def _best_mixture(
    are_good: dict[Candidate, bool], linear: Candidate, trial: Trial
) -> list[Candidate]:
    """Take many good members and few others, with a held-back error of at most the linear model's."""
    errors = {one: trial.windows[0].errors(one.runs[0]) for one in are_good}

    def error(members: tuple[Candidate, ...]) -> float:
        mean = np.mean([errors[one] for one in members], axis=0)
        return np.nanmean(mean**2, axis=(0, 1)).sum()

    def merit(members: tuple[Candidate, ...]) -> int:
        return sum(1 if are_good[one] else -_POOR_MEMBER_COST for one in members)

    sizes = range(1, _MOST_MEMBERS + 1)
    mixtures = [members for size in sizes for members in combinations(are_good, size)]
    # The sort is stable, so of equal merits the better ranks come first.
    mixtures.sort(key=merit, reverse=True)
    limit = error((linear,))
    return list(next(members for members in mixtures if error(members) <= limit))


def _discrepancy(windows: Windows, paths: Array) -> Discrepancy:
    errors = windows.errors(paths)
    excess = np.nanmean(errors**2 - paths.var(axis=-1), axis=(0, 1))
    times = np.array([autocorrelation_time(one[~np.isnan(one)]) for one in errors.T])
    return Discrepancy(np.sqrt(np.fmax(excess, 0)), (times - 1) / (times + 1))
