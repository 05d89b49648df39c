"""Finding the models: many are fitted, and the mixture that runs free best is kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ModelError
from pymc_confreg.gp.identification import guesses
from pymc_confreg.gp.identification.filtering import Filtered, run_filter
from pymc_confreg.gp.identification.learning import autocorrelation_time, fit_model
from pymc_confreg.gp.identification.model import Model, Record
from pymc_confreg.gp.identification.posterior import Posterior
from pymc_confreg.gp.identification.trials import Runs, Trial, Windows, mixed, without_held_back
from pymc_confreg.threads import on_threads

MAX_STATES = 12
_MOST_LINEAR_STATES = 8
_USUAL_NONLINEAR_STATES = 4
# The search sees this many rows, in a few stretches. What it finds is then fitted to all.
_SEARCH_ROWS = 3000
_SEARCH_STRETCHES = 3
_LINEAR_ROUNDS = 30
_NONLINEAR_ROUNDS = 50
_FINAL_ROUNDS = 25
_RANDOM_FILTERS = 150
_FILTERS_KEPT = 3
# With its process noise cut by this factor, a filter leans on the model and is judged on long runs.
_LOW_GAIN = 1e-3
_ROWS_FOR_START = 30
# Scores that differ by less than this are alike.
_SCORE_MARGIN = 0.02
_FINALISTS = 8
_MOST_MEMBERS = 4


class Structure(NamedTuple):
    """What is settled before the search. ``n_states`` is None if the search is to choose it."""

    has_feedthrough: bool
    has_feedback: bool
    n_states: int | None


class Fit(NamedTuple):
    """A fitted model, and whether its noise was fitted with it."""

    filtered: Filtered
    has_noise: bool = True


@dataclass(frozen=True, eq=False)
class Candidate:
    """A fit on trial."""

    model: Model
    has_noise: bool
    posterior: Posterior
    runs: Runs
    score: float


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


def search(whole: Record, structure: Structure, seed: int) -> Findings:
    """Fit candidates to the early rows, choose a mixture of them, and fit that to all rows."""
    record = _shortened(whole)
    trial = Trial.of(record)
    candidates = _candidates(trial, structure, seed)
    linear = next((one for one in candidates if one.model.is_linear), None)
    if linear is None:
        raise ModelError(
            "No model could be fitted to this record. Look for outliers, and for outputs that "
            "grow without bound."
        )
    linear_rmse = trial.held_back_rmse(linear.runs)
    chosen = _best_mixture(candidates, linear, trial)
    runs = mixed([one.runs for one in chosen])

    distinct = list(dict.fromkeys(chosen))
    refitted = _on_threads([partial(_refit, one, whole, trial, seed) for one in distinct])
    final = dict(zip(distinct, refitted, strict=True))
    return Findings(
        [final[one] for one in chosen],
        _discrepancy(trial.windows[0], runs[0]),
        trial.held_back_rmse(runs),
        linear_rmse,
        trial.diverges(runs),
    )


def _on_threads[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run tasks in which overflow is to be expected: a model that suffers it just loses."""
    return list(on_threads(lambda task: np.errstate(all="ignore")(task)(), tasks))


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


def _candidates(trial: Trial, structure: Structure, seed: int) -> list[Candidate]:
    """Fit and try all candidates, and return them best first."""
    early = without_held_back(trial.record)
    orders = [structure.n_states] if structure.n_states else range(1, _MOST_LINEAR_STATES + 1)

    def fit_linear(n: int) -> Filtered:
        guess = guesses.subspace_model(early, n, structure.has_feedthrough)
        return fit_model(guess, early, _LINEAR_ROUNDS)

    linear = _on_threads([partial(fit_linear, n) for n in orders])
    linear = [fit for fit in linear if fit.loss < np.inf]
    best = min(linear, key=_information_criterion, default=None)
    most = max(_USUAL_NONLINEAR_STATES, 1 + trial.record.y.shape[1])
    lineages = [
        partial(_from_linear, fit, structure)
        for fit in reversed(linear)
        if fit is best or fit.model.n_states <= most
    ]
    if early.u.size and not structure.has_feedback:
        lineages.append(partial(_from_random_filters, early, structure))
    streams = np.random.default_rng(seed).spawn(len(lineages))
    families = _on_threads([partial(*pair) for pair in zip(lineages, streams, strict=True)])
    fits = [*map(Fit, linear), *(fit for family in families for fit in family)]
    tried = _on_threads([partial(_tried, fit, trial, seed) for fit in fits])
    return sorted(filter(None, tried), key=lambda one: one.score)


def _information_criterion(linear: Filtered) -> float:
    """Return half of BIC. A state brings a parameter for each input, and two for each output."""
    record = linear.record
    per_state = record.u.shape[1] + 2 * record.y.shape[1]
    return linear.loss + linear.model.n_states * per_state * np.log(len(record.y)) / 2


def _with_low_gain(model: Model, record: Record, rounds: int) -> Fit:
    quiet = model._replace(process_cov=_LOW_GAIN * model.process_cov)
    return Fit(fit_model(quiet, record, rounds, learns_noise=False), has_noise=False)


def _from_linear(linear: Filtered, structure: Structure, rng: np.random.Generator) -> list[Fit]:
    """Grow a linear model into ones with a GP transition, without a GP sensor and with one."""
    record = linear.record
    based = run_filter(guesses.in_output_basis(linear), record)
    plain = guesses.with_transition_gp(based, rng)
    full = guesses.with_sensor_gp(run_filter(guesses.with_transition_gp(based, rng), record))
    fits = [Fit(fit_model(model, record, _NONLINEAR_ROUNDS)) for model in (plain, full)]
    # Under feedback, the inputs carry the noise, and only a fit that models the noise is unbiased.
    if record.u.size and not structure.has_feedback:
        fits.append(_with_low_gain(fits[-1].filtered.model, record, _NONLINEAR_ROUNDS))
    return fits


def _from_random_filters(record: Record, structure: Structure, rng: np.random.Generator) -> list[Fit]:
    """Grow the best of many random filters into models with a GP sensor, and then a GP transition."""
    filters = [
        guesses.random_filter(record, structure.has_feedthrough, rng)
        for _ in range(_RANDOM_FILTERS)
    ]
    filters = [model for model in filters if structure.n_states in (None, model.n_states)]
    filters.sort(key=lambda model: np.log(model.sensor_variance).sum())
    fits = []
    for model in filters[:_FILTERS_KEPT]:
        quiet = fit_model(model, record, _LINEAR_ROUNDS, learns_noise=False)
        fits.append(Fit(fit_model(quiet.model, record, _LINEAR_ROUNDS)))
    best = min((fit.filtered for fit in fits), key=lambda one: one.loss, default=None)
    if best and best.loss < np.inf:
        grown = guesses.with_transition_gp(best, rng)
        fits.append(Fit(fit_model(grown, record, _NONLINEAR_ROUNDS)))
    return fits


def _tried(fit: Fit, trial: Trial, seed: int, keeps_starts: bool = True) -> Candidate | None:
    """Run a fit free over the trial's windows. A fit that has broken down is no candidate."""
    if fit.filtered.loss == np.inf:
        return None
    try:
        posterior = Posterior.around(fit.filtered, fit.has_noise)
        on_trial = posterior if keeps_starts else _started(posterior, trial.record)
        runs = trial.run(on_trial, seed)
    except np.linalg.LinAlgError:
        return None
    return Candidate(fit.filtered.model, fit.has_noise, posterior, runs, trial.score(runs))


def _started(posterior: Posterior, record: Record) -> Posterior:
    """Find the first state of each run of another record."""
    heads = [record.take([span[:_ROWS_FOR_START]]) for span in record.spans]
    likeliest = [posterior.shares_of_visited(head).argmax() for head in heads]
    return replace(posterior, model=posterior.model._replace(starts=posterior.visited[likeliest]))


def _best_mixture(candidates: list[Candidate], linear: Candidate, trial: Trial) -> list[Candidate]:
    """Add members while that helps (Caruana et al. 2004), and never do worse than the linear model."""

    def error(members: list[Candidate]) -> float:
        return np.nansum(trial.held_back_rmse(mixed([one.runs for one in members])) ** 2)

    limit = error([linear])
    chosen = [next(one for one in candidates if error([one]) <= limit)]
    score = chosen[0].score
    while len(chosen) < _MOST_MEMBERS:
        options = [[*chosen, one] for one in candidates[:_FINALISTS] if one not in chosen]
        options = [members for members in options if error(members) <= limit]
        scores = [trial.score(mixed([one.runs for one in members])) for members in options]
        if min(scores, default=np.inf) >= score:
            break
        chosen, score = options[np.argmin(scores)], min(scores)
    return chosen


def _refit(candidate: Candidate, whole: Record, trial: Trial, seed: int) -> Posterior:
    """Fit a member to all rows. If it then runs free worse than before, it stays as it was."""
    is_shortened = whole is not trial.record
    model = candidate.model
    if is_shortened:
        model = model._replace(starts=_started(candidate.posterior, whole).model.starts)
    fit = Fit(fit_model(model, whole, _FINAL_ROUNDS, candidate.has_noise), candidate.has_noise)
    refitted = _tried(fit, trial, seed, keeps_starts=not is_shortened)
    is_better = refitted is not None and refitted.score < candidate.score + _SCORE_MARGIN
    return refitted.posterior if refitted and is_better else candidate.posterior


def _discrepancy(windows: Windows, paths: Array) -> Discrepancy:
    errors = windows.errors(paths)
    excess = np.nanmean(errors**2 - paths.var(axis=-1), axis=(0, 1))
    times = np.array([autocorrelation_time(one[~np.isnan(one)]) for one in errors.T])
    return Discrepancy(np.sqrt(np.fmax(excess, 0)), (times - 1) / (times + 1))
