"""An initial value problem as both solvers take it, and what is said when a solve of it fails."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.errors import ConfregError
from pymc_confreg.ode import linking
from pymc_confreg.ode.code import Code, size_of
from pymc_confreg.ode.control import NEGLIGIBLE, Control, Failure
from pymc_confreg.ode.field import Field
from pymc_confreg.ode.population import Task
from pymc_confreg.ode.reading import check_positive

MAX_STEPS = 100_000
# By default a state is followed down to this share of its peak.
_DEPTH = 1e-12
# Where the rates change smoothly with time, a last guard against what no rule foresees.
_FEWEST_FORCED_STEPS = 256
# A solve that checks another is this much finer, as far as rounding allows.
_FINER, _FINEST_RTOL = 1e-3, 1e-12

_CAUSES = {
    Failure.NOT_FINITE: (
        "the solution blows up, or f is NaN there. Check f for a division by 0, or a root or "
        "logarithm of a state that is not positive"
    ),
    Failure.TOO_MANY_STEPS: (
        "it needs too many steps. Raise max_steps or rtol, shorten the time, or pass atol if a "
        "state is mere rounding error"
    ),
    Failure.CHATTERS: (
        "the state is caught on a switch in f that pushes it back from both sides, so there is no "
        "next event to locate. Smooth that switch, as with y / (y + small) for y > 0"
    ),
    Failure.BAD_DOSE: "a dose is before t0, is not finite, or has a negative duration",
    Failure.BAD_TIMES: "a time is before t0, or is not finite",
}


def describe_failure(report: Array) -> str:
    """Say when and why a solve stopped."""
    return f"at t = {report[1]:.6g}: {_CAUSES[Failure(int(report[0]))]}."


class Solutions(NamedTuple):
    """``values`` is (solve, row, state, column). See :func:`population.solve_rows`."""

    values: Array
    reports: Array
    dose_columns: Array


@dataclass(frozen=True, eq=False)
class Problem:
    """A field as code, with its events, and the accuracy that is asked for. It pickles.

    Attributes
    ----------
    codes : tuple
        For the rates; the watched quantities, if any; and the switches' slopes, if needed.
    atol : ndarray
        The absolute tolerance of each state.
    """

    codes: tuple[Code, Code | None, Code | None]
    kinds: Array
    task: Task
    control: Control
    atol: Array

    @classmethod
    def of(
        cls,
        field: Field,
        span: tuple[float, float],
        rtol: float,
        atol: Any,
        max_step: float | None,
        max_steps: int = MAX_STEPS,
        has_gradient: bool = False,
    ) -> Problem:
        """Generate a field's code, and check the user's tolerances."""
        check_positive(rtol=rtol, max_step=max_step)
        is_guarded = field.is_forced and max_step is None
        limits = (max_step or math.inf, _FEWEST_FORCED_STEPS if is_guarded else 1, max_steps)
        control = Control(*map(float, (*span, rtol, _DEPTH if atol is None else 0, *limits)))
        slopes = field.switch_code() if has_gradient else None
        codes = (field.rate_code(1), field.watch_code(), slopes)
        task = Task(field.d, size_of(field.fitted), 0, 0, 0, 1, 0)
        return cls(codes, field.kinds, task, control, _read_atol(atol, field.d))

    @property
    def addresses(self) -> tuple[int, ...]:
        """Of the solver and the codes. The rates' stands in for one that is never called."""
        codes = [code or self.codes[0] for code in self.codes]
        return (linking.solver().address, *(code.address for code in codes))

    def without_gradient(self) -> Problem:
        """Ask for the solution alone."""
        return replace(self, task=self.task._replace(by_start=0, by_parameters=0, by_doses=0))

    def finer(self, factor: float = _FINER) -> Problem:
        """Ask for more accuracy, with tolerances that follow each state's own size."""
        rtol = max(factor * min(self.control.rtol, 1e-6), _FINEST_RTOL)
        control = self.control._replace(rtol=rtol, depth=_DEPTH, max_steps=10.0 * MAX_STEPS)
        atol = np.full(self.task.d, NEGLIGIBLE) if self.control.depth else factor * self.atol
        return replace(self, control=control, atol=atol)

    def solve(self, given: Array, times: Array, subjects: Array, doses: Array) -> Solutions:
        """Solve by Runge–Kutta, once for each entry along the first axis of ``given``."""
        inputs = [
            np.array(np.broadcast_to(array, (len(given), *array.shape[1:])), float, order="C")
            for array in (given, times, subjects, doses)
        ]
        settings = (self.task, self.control, self.kinds.copy(), self.atol.copy())
        return Solutions(*linking.solve_each(self.addresses, *settings, *inputs))


def _read_atol(atol: Any, d: int) -> Array:
    if atol is None:
        return np.full(d, NEGLIGIBLE)
    is_numeric = np.asarray(atol).dtype.kind in "iuf" and np.shape(atol) in ((), (d,))
    if not (is_numeric and np.all((as_floats(atol) > 0) & np.isfinite(atol))):
        raise ConfregError(f"atol must be a positive number, or one for each state; got {atol!r}.")
    return np.full(d, as_floats(atol))
