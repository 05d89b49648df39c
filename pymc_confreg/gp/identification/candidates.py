"""The models that a search tries: linear ones of each order, and GP models grown from them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification import guesses
from pymc_confreg.gp.identification.filtering import Filtered, run_filter
from pymc_confreg.gp.identification.learning import fit_model
from pymc_confreg.gp.identification.model import Model, Record
from pymc_confreg.threads import on_threads

_MOST_LINEAR_STATES = 8
_USUAL_NONLINEAR_STATES = 4
_LINEAR_ROUNDS = 30
_NONLINEAR_ROUNDS = 50
_FINAL_ROUNDS = 25
_RANDOM_FILTERS = 150
_FILTERS_KEPT = 3
# With its process noise cut by this factor, a filter leans on the model, so the fit serves long runs.
_LOW_GAIN = 1e-3


class Structure(NamedTuple):
    """What is settled before the search. ``n_states`` is None if the search is to choose it."""

    has_feedthrough: bool
    has_feedback: bool
    n_states: int | None


class Fit(NamedTuple):
    """A fitted model. One that was fitted at a low gain has the ``parent`` that it was before."""

    filtered: Filtered
    parent: Model | None = None


def quietly_on_threads[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run tasks in which overflow is to be expected: a model that suffers it just loses."""
    return list(on_threads(lambda task: np.errstate(all="ignore")(task)(), tasks))


def fit_candidates(record: Record, structure: Structure, seed: int) -> list[Fit]:
    """Fit all the candidates."""
    orders = [structure.n_states] if structure.n_states else range(1, _MOST_LINEAR_STATES + 1)

    def fit_linear(n: int) -> Filtered:
        guess = guesses.subspace_model(record, n, structure.has_feedthrough)
        return fit_model(guess, record, _LINEAR_ROUNDS)

    linear = quietly_on_threads([partial(fit_linear, n) for n in orders])
    linear = [fit for fit in linear if fit.loss < np.inf]
    best = min(linear, key=_information_criterion, default=None)
    most = max(_USUAL_NONLINEAR_STATES, 1 + record.y.shape[1])
    lineages = [
        partial(_from_linear, fit, has_sensor_gp, structure)
        for fit in reversed(linear)
        for has_sensor_gp in (True, False)
        if fit is best or fit.model.n_states <= most
    ]
    if record.u.size and not structure.has_feedback:
        lineages.insert(0, partial(_from_random_filters, record, structure))
    streams = np.random.default_rng(seed).spawn(len(lineages))
    tasks = [partial(grow, rng) for grow, rng in zip(lineages, streams, strict=True)]
    families = quietly_on_threads(tasks)
    return [*map(Fit, linear), *(fit for family in families for fit in family)]


def refit(fit: Fit, record: Record, starts: Array) -> Fit:
    """Fit a candidate to more rows, whose runs begin at some first states."""
    model = fit.parent or fit.filtered.model
    filtered = fit_model(model._replace(starts=starts), record, _FINAL_ROUNDS)
    return _with_low_gain(filtered) if fit.parent else Fit(filtered)


def _information_criterion(linear: Filtered) -> float:
    """Return half of BIC. A state brings a parameter for each input, and two for each output."""
    record = linear.record
    per_state = record.u.shape[1] + 2 * record.y.shape[1]
    return linear.loss + linear.model.n_states * per_state * np.log(len(record.y)) / 2


def _with_low_gain(parent: Filtered) -> Fit:
    quiet = parent.model._replace(process_cov=_LOW_GAIN * parent.model.process_cov)
    return Fit(fit_model(quiet, parent.record, _NONLINEAR_ROUNDS, learns_noise=False), parent.model)


def _from_linear(
    linear: Filtered, has_sensor_gp: bool, structure: Structure, rng: np.random.Generator
) -> list[Fit]:
    """Grow a linear model into one with a GP transition."""
    record = linear.record
    model = guesses.with_transition_gp(run_filter(guesses.in_output_basis(linear), record), rng)
    if has_sensor_gp:
        model = guesses.with_sensor_gp(run_filter(model, record))
    grown = fit_model(model, record, _NONLINEAR_ROUNDS)
    # Under feedback, the inputs carry the noise, and only a fit that models the noise is unbiased.
    if structure.has_feedback or not record.u.size:
        return [Fit(grown)]
    return [Fit(grown), _with_low_gain(grown)]


def _from_random_filters(
    record: Record, structure: Structure, rng: np.random.Generator
) -> list[Fit]:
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
