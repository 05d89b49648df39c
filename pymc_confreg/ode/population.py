"""Runge–Kutta solves for the rows of a long table, one subject at a time."""

import math
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.ode.control import DEEPEST, Control, Failure, instant, until
from pymc_confreg.ode.events import new_watcher
from pymc_confreg.ode.integration import Outputs, Solver, integrate
from pymc_confreg.ode.jumps import Slopes
from pymc_confreg.ode.lanes import WIDTH
from pymc_confreg.ode.radau import new_linear
from pymc_confreg.ode.schedule import AMOUNT, DURATION, SUBJECT, insert, new_schedule, plan
from pymc_confreg.ode.workspace import DEGREE, INFLOW, N_SLOTS, START, Workspace

# The time, the amount and the duration of a dose can be fitted.
DOSE_INPUTS = 3


class Task(NamedTuple):
    """The sizes of a problem, and what is asked of its solves.

    The field has slopes by its first ``n_sloped`` parameters. Derivatives are made by the first
    ``by_start`` states of y0, the first ``by_parameters`` parameters, and those inputs of each dose
    whose bit is set in ``by_doses``.
    """

    d: int
    n_sloped: int
    by_start: int
    by_parameters: int
    by_doses: int
    shares_doses: int
    is_always_implicit: int


@subroutine(allocates=True)
def grouped(labels: Array) -> tuple[Array, Array]:
    """Order rows by their labels 0, 1, …. Return the rows, and where each label's begin."""
    n_groups = 1
    for label in labels:
        n_groups = max(n_groups, int(label) + 1)
    begins = np.zeros(n_groups + 2, np.int64)
    for label in labels:
        begins[int(label) + 2] += 1
    for group in range(n_groups):
        begins[group + 2] += begins[group + 1]
    rows = np.zeros(len(labels), np.int64)
    for row, label in enumerate(labels):
        rows[begins[int(label) + 1]] = row
        begins[int(label) + 1] += 1
    return rows, begins[:-1]


@subroutine(allocates=True)
def dose_columns(task: Task, doses: Array) -> tuple[Array, int]:
    """Give each fitted input of each dose its column, or 0. Also count all columns."""
    columns = np.zeros((len(doses), DOSE_INPUTS), np.int64)
    rows, begins = grouped(doses[:, SUBJECT])
    count = first = 1 + task.by_start + task.by_parameters
    for group in range(len(begins) - 1):
        column = first
        for row in rows[begins[group] : begins[group + 1]]:
            for which in range(DOSE_INPUTS):
                if task.by_doses >> which & 1:
                    columns[row, which] = column
                    column += 1
        count = max(count, column)
    return columns, count


@subroutine(allocates=True)
def _new_solver(
    code: tuple[int, int, int], task: Task, rtol: float, kinds: Array, doses: Array, n_given: int
) -> Solver:
    d = task.d
    columns, n_columns = dose_columns(task, doses)
    n_modes = new_watcher(code[1], d, 0, kinds, 0).n_modes
    n_inputs, n_outputs = n_given + 1 + n_modes, d + 2 + task.n_sloped
    blocks = (n_columns + WIDTH - 1) // WIDTH
    table = np.zeros((N_SLOTS, d, blocks * WIDTH))
    space = Workspace(
        code[0],
        rtol,
        n_inputs,
        n_columns,
        1 + task.by_start,
        task.by_parameters,
        np.zeros((n_inputs + d * n_outputs, 1)),
        table,
        table.reshape((N_SLOTS, d * blocks, WIDTH)),
        np.zeros((blocks, WIDTH)),
        np.zeros((d, 1)),
        np.zeros(d),
    )
    slope_work = np.zeros(n_inputs + n_modes * n_outputs)
    return Solver(
        space,
        new_watcher(code[1], d, n_inputs, kinds, 1),
        Slopes(code[2], slope_work, np.zeros(d), np.zeros(n_columns), np.zeros(n_modes), columns),
        new_schedule(doses, d),
        new_linear(d, blocks),
        np.zeros((1 + DEGREE, d)),
        np.zeros(d, np.int64),
    )


@subroutine
def _set_unit(space: Workspace, column: int, size: float) -> None:
    space.per_unit[column // WIDTH, column % WIDTH] = 1 / abs(size) if size else 1.0


@subroutine
def _begin(solver: Solver, task: Task, given: Array, dose_rows: Array, span: float) -> None:
    """Put in y0 and the parameters, which ``given`` has in that order."""
    space, watcher, d = solver.space, solver.watcher, task.d
    for column in range(space.table.shape[2]):
        _set_unit(space, column, span)
        for a in range(d):
            is_own = column == 1 + a and a < task.by_start
            space.table[START, a, column] = 1.0 * is_own if column else given[a]
            space.table[INFLOW, a, column] = 0.0
    for a in range(task.by_start):
        _set_unit(space, 1 + a, given[a])
    for c in range(task.by_parameters):
        _set_unit(space, space.first_fitted + c, given[d + c])
    for row in dose_rows:
        for which in (AMOUNT, DURATION):
            fitted = solver.slopes.dose_columns[row, which]
            if fitted:
                _set_unit(space, fitted, solver.schedule.doses[row, which])
    for i in range(d, len(given)):
        space.work[1 + watcher.n_modes + i, 0] = given[i]
        watcher.work[0, 1 + watcher.n_modes + i] = given[i]
    for k in range(watcher.n_modes):
        watcher.work[0, d + 1 + k] = 0.0
    for a in range(d):
        space.peaks[a, 0] = 0.0
    watcher.streaks[0, 1] = 0.0


def solve_rows(
    code: tuple[int, int, int],
    task: Task,
    control: Control,
    kinds: Array,
    atol: Array,
    given: Array,
    times: Array,
    subjects: Array,
    doses: Array,
    result: Array,
    report: Array,
) -> None:
    """Fill ``result``, (row, state, column). A subject whose solve fails is NaN.

    ``code`` has the addresses of the field, the watched quantities and their slopes. ``given`` has
    y0 and the parameters for each row, or for all. The ``report`` gets the last failure, its time
    and its subject.
    """
    solver = _new_solver(code, task, control.rtol, kinds, doses, given.shape[1])
    rows, begins = grouped(subjects)
    all_doses, dose_begins = grouped(doses[:, SUBJECT])
    ordered, deepest = np.zeros(len(times)), np.zeros(task.d)
    for a in range(task.d):
        deepest[a] = DEEPEST
    for subject in range(len(begins) - 1):
        own = rows[begins[subject] : begins[subject + 1]]
        if not len(own):
            continue
        failure = Failure.REGROWS
        for i, row in enumerate(own):
            insert(ordered, own, i, times[row], row)
            failure = failure if control.t0 <= times[row] < math.inf else Failure.BAD_TIMES
        regimen = 0 if task.shares_doses else subject
        is_dosed = regimen < len(dose_begins) - 1
        first, last = (dose_begins[regimen], dose_begins[regimen + 1]) if is_dosed else (0, 0)
        own_control = until(control, ordered[len(own) - 1], control.depth)
        own_atol, reached = atol, control.t0
        earliest = control.t0 - instant(own_control, control.t0)
        while failure == Failure.REGROWS:
            if not plan(solver.schedule, all_doses[first:last], earliest):
                failure = Failure.BAD_DOSE
                break
            start = given[min(own[0], len(given) - 1)]
            _begin(solver, task, start, all_doses[first:last], own_control.end - control.t0)
            is_implicit = task.is_always_implicit > 0
            outputs = Outputs(ordered[: len(own)], own, result)
            failure, reached = integrate(solver, own_control, own_atol, is_implicit, outputs)
            own_control, own_atol = until(control, own_control.end, DEEPEST), deepest
        if failure != Failure.NONE:
            report[0], report[1], report[2] = failure.value, reached, subject
            for row in own:
                for a in range(task.d):
                    for column in range(result.shape[2]):
                        result[row, a, column] = math.nan
