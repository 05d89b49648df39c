"""Choosing among the candidates: those that run free best are mixed."""

from dataclasses import dataclass, replace
from functools import partial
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
    spread,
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
# A member's score, over all rows or over the held-back ones, is within this of the best one's.
_MEMBER_MARGIN = 0.25
# Its paths spread at most this many times as far as those of the few best: strays would set the band.
_MOST_SPREAD = 2.0
_FEW_BEST = 3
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
    chosen = _no_worse_than(linear, _near_the_best(final), trial)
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
        model = posterior.model._replace(starts=_starts(posterior, fit, trial.record))
        runs = trial.run(replace(posterior, model=model), seed)
    except np.linalg.LinAlgError:
        return None
    held_back, seen = trial.scores(runs)
    complexity = posterior.freedom / np.count_nonzero(~np.isnan(fit.filtered.record.y))
    score = (held_back + seen) / 2 + _COMPLEXITY_COST * complexity
    return Candidate(fit, posterior, runs, score, held_back)


def _starts(posterior: Posterior, fit: Fit, record: Record) -> Array:
    """Return the first state of each run of a record, which need not be the fitted one."""
    fitted = fit.filtered.record
    if np.array_equal(fitted.y[fitted.edges[:-1]], record.y[record.edges[:-1]], equal_nan=True):
        return posterior.model.starts
    heads = [record.take([span[:_ROWS_FOR_START]]) for span in record.spans]
    return posterior.visited[[posterior.shares_of_visited(head).argmax() for head in heads]]


def _refitted(candidate: Candidate, whole: Record, trial: Trial, seed: int) -> Candidate:
    """Fit a candidate to all rows. If it then runs free worse than before, it stays as it was."""
    starts = _starts(candidate.posterior, candidate.fit, whole)
    refitted = _tried(refit(candidate.fit, whole, starts), trial, seed)
    return refitted if refitted and refitted.score < candidate.score + _SCORE_NOISE else candidate


def _near_the_best(final: dict[Candidate, Candidate]) -> list[Candidate]:
    """Rank the candidates by their scores before and after the last fit, and take the good ones."""
    scores = {one: (one.score + refitted.score) / 2 for one, refitted in final.items()}
    ranked = sorted(scores, key=scores.__getitem__)
    best = ranked[0]
    usual_spread = np.median([spread(final[one].runs) for one in ranked[:_FEW_BEST]])

    def is_good(one: Candidate) -> bool:
        shortfall = min(scores[one] - scores[best], one.held_back_score - best.held_back_score)
        return shortfall < _MEMBER_MARGIN and spread(final[one].runs) <= _MOST_SPREAD * usual_spread

    return list(filter(is_good, ranked))[:_MOST_MEMBERS] or [best]


def _no_worse_than(linear: Candidate, members: list[Candidate], trial: Trial) -> list[Candidate]:
    """Drop the worst members until the mixture's held-back error is at most the linear model's."""

    def error(*mixture: Candidate) -> float:
        return np.sum(trial.held_back_rmse(mixed([one.runs for one in mixture])) ** 2)

    while members and error(*members) > error(linear):
        worst = max(members, key=error)
        members = [one for one in members if one is not worst]
    return members or [linear]


def _discrepancy(windows: Windows, paths: Array) -> Discrepancy:
    errors = windows.errors(paths)
    excess = np.nanmean(errors**2 - paths.var(axis=-1), axis=(0, 1))
    times = np.array([autocorrelation_time(one[~np.isnan(one)]) for one in errors.T])
    return Discrepancy(np.sqrt(np.fmax(excess, 0)), (times - 1) / (times + 1))
