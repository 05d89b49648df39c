"""Holding the filter against finer Runge–Kutta solves at a few draws, and refining it."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.errors import LimitError, ModelError
from pymc_confreg.ode.control import NEGLIGIBLE, Failure
from pymc_confreg.ode.filtering import Filter
from pymc_confreg.ode.problem import describe_failure
from pymc_confreg.ode.schedule import SUBJECT
from pymc_confreg.ode.uncertain import Uncertain
from pymc_confreg.simulators.compiled import at_draws

# Of so many draws, those at the ends of each input's range are checked, and some others.
_CANDIDATES, _MOST_CHECKED, _FEWEST_CHECKED = 512, 64, 8
# The filter's time grows with the cube of its states. So many of them are checked at most draws.
_FEW_STATES = 4
_MOST_TIMES = 100
# The sizes of the states are read off at so many more times.
_SCANNED_TIMES = 200
# The filter's absolute tolerance is rtol times this share of each state's usual size.
_FLOOR = 1e-3
# The difference may be so many of the filter's own sds, and as much more as cannot matter: a share
# of the spread between draws, and a multiple of the tolerance.
_SDS, _OF_SPREAD, _OF_TOLERANCE = 3, 1e-3, 10
_REFINEMENTS, _FINEST_RTOL = 4, 1e-11
# Later solves get room for this multiple of the steps that the checked ones took.
_SPARE_ROOM = 1.25


@dataclass(frozen=True)
class Verdict:
    """A filter, and how it fared.

    Attributes
    ----------
    steps : float
        The mean number of steps that it took.
    error : float
        Its largest difference, as a share of that state's peak.
    fault : str or None
        Where its error bars do not cover the difference, if anywhere.
    """

    filter: Filter
    n_checked: int
    steps: float
    error: float
    fault: str | None


def verify(uncertain: Uncertain, n_draws: int) -> Verdict:
    """Check the filter. Where its steps adapt, refine them until it passes."""
    inputs = _telling_draws(uncertain, n_draws)
    whole = uncertain.filter
    rows = np.unique(np.linspace(0, len(whole.times) - 1, _MOST_TIMES).astype(int))
    exact, peaks = _reference(whole, inputs, whole.times[rows])
    problem, rtol = whole.problem, whole.problem.control.rtol
    sizes = np.array([_usual_size(own) for own in peaks])
    if problem.control.depth:
        problem = replace(problem, atol=np.maximum(rtol * _FLOOR * sizes, NEGLIGIBLE))
    tolerance = _OF_TOLERANCE * (rtol * (np.abs(exact) + _FLOOR * peaks) + problem.atol[:, None])
    spread = np.ma.median(np.ma.masked_invalid(np.abs(exact - _median(exact))), axis=-1)
    allowance = tolerance + _OF_SPREAD * spread.filled(0)[..., None]

    for _ in range(1 + _REFINEMENTS):
        tried = replace(whole, problem=problem)
        sparse = replace(tried, times=whole.times[rows])
        mean, covariance, steps = sparse.moments(len(peaks.T), *inputs)
        _refuse_long_runs(whole, steps, np.isnan(mean) & ~np.isnan(exact))
        tried = replace(
            tried, room=int(min(_SPARE_ROOM * steps.max() + 2, problem.control.max_steps))
        )
        sd = np.sqrt(np.einsum("taal->tal", covariance).clip(min=0))
        with np.errstate(all="ignore"):
            difference = np.abs(mean - exact)
            is_wrong = ~(difference <= _SDS * sd + allowance) & ~(np.isnan(mean) & np.isnan(exact))
            error = np.fmax.reduce(difference / peaks, axis=None, initial=0)
        if not is_wrong.any():
            return Verdict(tried, len(peaks.T), steps.mean(), float(error), None)
        control = problem.control._replace(rtol=problem.control.rtol / 10)
        if whole.method.dt or control.rtol < _FINEST_RTOL:
            break
        problem = replace(problem, control=control, atol=np.maximum(problem.atol / 1e3, NEGLIGIBLE))

    worst = np.where(is_wrong, np.nan_to_num(difference / (_SDS * sd + allowance), nan=np.inf), 0)
    at = np.unravel_index(worst.argmax(), worst.shape)
    fault = (
        f"At t = {whole.times[rows][at[0]]:g}, the filter gives {mean[at]:.6g} ± {sd[at]:.2g} for "
        f"state {list(uncertain.labels['state'])[at[1]]!r}, and a finer solve by another method "
        f"{exact[at]:.6g}."
    )
    return Verdict(tried, len(peaks.T), steps.mean(), float(error), fault)


def _refuse_long_runs(whole: Filter, steps: Array, is_lost: Array) -> None:
    most = whole.problem.control.max_steps
    if is_lost.any() and steps.max() >= most:
        raise LimitError(
            f"With {whole.problem.task.d} states at order {whole.method.order}, the filter takes up "
            f"to {most:,.0f} steps, and this problem needs more. Raise rtol or atol, or put "
            "cr.ode.solve in a PyMC model and use cr.from_pymc, which is quicker and has no such limit."
        )


def _median(values: Array) -> Array:
    return np.ma.median(np.ma.masked_invalid(values), axis=-1).filled(np.nan)[..., None]


def _usual_size(peaks: Array) -> float:
    """Take a low quantile of a state's peaks, but not of those that are as good as 0."""
    seen = peaks[peaks > 0]
    return max(np.quantile(seen, 0.1), 1e-6 * np.quantile(seen, 0.9)) if len(seen) else 0.0


def _telling_draws(uncertain: Uncertain, n_draws: int) -> list[Array]:
    """Return the filter's inputs at some draws, with the lanes last."""
    index = np.linspace(0, n_draws - 1, _CANDIDATES).astype(int)
    taylor, parameters, doses = at_draws(uncertain.inputs, index, np.random.default_rng(0))
    table = np.hstack([taylor[:, 0], parameters, doses.reshape(_CANDIDATES, -1)])
    table = np.nan_to_num(table[:, (table != table[0]).any(axis=0)])
    d = taylor.shape[2]
    count = max(_FEWEST_CHECKED, _MOST_CHECKED * _FEW_STATES**2 // max(d, _FEW_STATES) ** 2)
    ends = np.column_stack([table.argmin(axis=0), table.argmax(axis=0)]).ravel()
    others = np.linspace(0, _CANDIDATES - 1, count).astype(int)
    chosen = list(dict.fromkeys([*list(dict.fromkeys(ends))[: count // 2], *others]))[:count]
    chosen = chosen if table.size else [0]
    return [np.moveaxis(x[chosen], 0, -1) for x in (taylor, parameters, doses)]


def _reference(whole: Filter, inputs: list[Array], times: Array) -> tuple[Array, Array]:
    """Return the solutions (time, state, draw), and the peak of each state in each draw."""
    taylor, parameters, doses = inputs
    control = whole.problem.control
    # Near the start too, where a stiff problem has its peaks.
    shares = np.append(np.linspace(0, 1, _SCANNED_TIMES), np.geomspace(1e-12, 1, _SCANNED_TIMES))
    scanned = np.minimum(control.t0 + np.sort(shares) * (control.end - control.t0), control.end)
    everywhere = np.append(times, scanned)
    given = np.vstack([taylor[0], parameters]).T[:, None]
    regimens = np.moveaxis(doses, -1, 0).copy()
    regimens[..., SUBJECT] = 0
    subjects = np.zeros((1, len(everywhere)))
    solved = whole.problem.finer().solve(given, everywhere[None], subjects, regimens)
    for report in solved.reports:
        if report[0] in (Failure.CHATTERS, Failure.TOO_MANY_STEPS) or solved.reports[:, 0].all():
            raise ModelError(f"A solve fails {describe_failure(report)}")
    values = np.moveaxis(solved.values[..., 0], 0, -1)
    return values[: len(times)], np.abs(values[len(times) :]).max(axis=0)
