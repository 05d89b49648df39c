"""One Runge–Kutta solve from start to end: explicit steps, and implicit ones while it is stiff."""

import math
from typing import NamedTuple

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.ode import dormand_prince, radau
from pymc_confreg.ode.control import (
    Control,
    Failure,
    instant,
    is_stuck,
    is_sunk,
    longest_step,
    may_regrow,
    next_step,
)
from pymc_confreg.ode.dormand_prince import explicit_path, explicit_step, stiffness
from pymc_confreg.ode.events import Watcher, chatters, first_exit
from pymc_confreg.ode.jumps import Slopes, cross, dose, restart
from pymc_confreg.ode.lanes import get, put
from pymc_confreg.ode.radau import Linear, implicit_path, implicit_step
from pymc_confreg.ode.schedule import Schedule, next_time
from pymc_confreg.ode.workspace import (
    DEGREE,
    END,
    END_RATES,
    ERROR,
    PATH,
    RATES,
    START,
    Workspace,
    copy_slot,
    error_ratio,
    evaluate_anywhere,
    interpolate,
    slope,
)

# Implicit steps are tried after so many explicit ones. One near the limit of stability counts more.
_PATIENCE, _UNSTABLE, _UNSTABLE_WEIGHT, _TESTED_EVERY = 400, 1.5, 150, 3
# After so many implicit steps, they go on only while they are this much longer.
_TRIAL_STEPS, _WORTHWHILE = 10, 2.0
# ``max_steps`` holds between two events, and this multiple of it in all.
_MOST_STRETCHES = 100
# The stages of a careful approach to a switch, and the share by which the first stops short.
_FAR, _NEARING, _CROSSING = range(3)
_SHORT_OF = 0.01


class Solver(NamedTuple):
    """All that a solve works with. ``path`` is the solution's own polynomial along a step."""

    space: Workspace
    watcher: Watcher
    slopes: Slopes
    schedule: Schedule
    system: Linear
    path: Array
    sunk: Array


class Outputs(NamedTuple):
    """Rising ``times``, and the row of ``result`` that each goes to."""

    times: Array
    rows: Array
    result: Array


class Method(NamedTuple):
    """Which steps are taken, and the evidence for a change.

    ``strain`` counts the steps since the last change, and implicit ones are tried when it passes
    ``patience``; for good, if that is 0. ``explicit_length`` is that of the last explicit step.
    """

    is_implicit: bool
    strain: int
    patience: int
    explicit_length: float


@subroutine
def _first_step(space: Workspace, control: Control, h: float) -> float:
    for a in range(space.table.shape[1]):
        space.peaks[a, 0] = max(space.peaks[a, 0], abs(space.table[START, a, 0]))
        if 0.2 < h * abs(slope(space, a, a)) < math.inf:
            h = 0.2 / abs(slope(space, a, a))
    return h


@subroutine
def _exit_of_step(solver: Solver, t: float, h: float) -> tuple[float, bool]:
    table = solver.space.table
    for a in range(table.shape[1]):
        solver.path[0, a] = table[START, a, 0]
        for power in range(DEGREE):
            solver.path[1 + power, a] = table[PATH + power, a, 0]
    return first_exit(solver.watcher, 0, solver.path, t, h)


@subroutine
def _set_velocity(solver: Solver, share: float, h: float) -> None:
    """Differentiate the last step's polynomial."""
    for a in range(solver.path.shape[1]):
        total = 0.0
        for power in range(DEGREE, 0, -1):
            total = total * share + power * solver.path[power, a]
        solver.slopes.velocity[a] = total / h


@subroutine
def _straight_path(space: Workspace, h: float) -> None:
    """Make the step Euler's."""
    for i in range(space.lanes.shape[1]):
        put(space.lanes, (PATH, i), h * get(space.lanes, (RATES, i)))
        for power in range(1, DEGREE):
            put(space.lanes, (PATH + power, i), 0.0)


@subroutine(inline=True)
def _report(space: Workspace, slot: int, result: Array, row: int) -> None:
    for a in range(result.shape[1]):
        for column in range(result.shape[2]):
            result[row, a, column] = space.table[slot, a, column]


@subroutine(inline=True)
def _report_due(
    space: Workspace, outputs: Outputs, waiting: int, t: float, h: float, until: float
) -> int:
    """Write the outputs that fall in a step, and return the number of the next."""
    while waiting < len(outputs.times) and outputs.times[waiting] <= until:
        interpolate(space, min(outputs.times[waiting] - t, h) / h, ERROR)
        _report(space, ERROR, outputs.result, outputs.rows[waiting])
        waiting += 1
    return waiting


@subroutine(inline=True)
def _raise_peaks(solver: Solver, control: Control, atol: Array) -> bool:
    """Take in an accepted step, and tell whether any state is sunk."""
    space, is_any_sunk = solver.space, False
    for a in range(len(atol)):
        size = max(abs(space.table[START, a, 0]), abs(space.table[END, a, 0]))
        space.peaks[a, 0] = max(space.peaks[a, 0], size)
        solver.sunk[a] = is_sunk(control, atol[a], size, space.peaks[a, 0])
        is_any_sunk |= solver.sunk[a]
    return is_any_sunk


@subroutine(inline=True)
def _next_method(space: Workspace, method: Method, length: float, h: float, steps: int) -> Method:
    """Choose the method after a step of some ``length``, where the next is to be ``h``."""
    is_implicit, strain, patience, explicit_length = method
    if is_implicit:
        if strain < _TRIAL_STEPS or h >= _WORTHWHILE * explicit_length or not patience:
            return Method(True, strain + 1, patience, explicit_length)
        was_wasted = strain < 3 * _TRIAL_STEPS
        return Method(False, 0, 2 * patience if was_wasted else _PATIENCE, 0.0)
    is_unstable = steps % _TESTED_EVERY == 0 and stiffness(space, length) > _UNSTABLE
    strain += _UNSTABLE_WEIGHT if is_unstable else 1
    return Method(strain > patience, 0 if strain > patience else strain, patience, length)


@subroutine
def integrate(
    solver: Solver,
    control: Control,
    atol: Array,
    is_always_implicit: bool,
    outputs: Outputs,
) -> tuple[Failure, float]:
    """Solve from the slot ``START``, and write the outputs.

    Return why it failed, if it did, and the time that it reached.
    """
    space, watcher, slopes, schedule, system = solver[:5]
    times, rows, result = outputs
    t, longest, waiting = control.t0, longest_step(control), 0
    while waiting < len(times) and times[waiting] <= t + instant(control, t):
        _report(space, START, result, rows[waiting])
        waiting += 1
    restart(space, watcher, t, slopes.held, False)
    h, memory, previous, time_sunk = 1e-3 * (control.end - t), 0.0, 0.0, 0.0
    is_fresh, method = True, Method(False, 0, 0 if is_always_implicit else _PATIENCE, 0.0)
    allowed_steps = control.max_steps + (control.end - t) / max(longest, 1e-300)
    steps, all_steps, approach = 0, 0, _FAR
    while waiting < len(times):
        while next_time(schedule) <= t + instant(control, t):
            dose(space, watcher, slopes, schedule, t)
            is_fresh = True
        if is_fresh:
            h = max(_first_step(space, control, h), instant(control, t))
            method = Method(False, 0, method.patience, 0.0)
            is_fresh, memory, steps = False, 0.0, 0
        steps, all_steps = steps + 1, all_steps + 1
        if steps > allowed_steps or all_steps > _MOST_STRETCHES * allowed_steps:
            return Failure.TOO_MANY_STEPS, t

        stop = min(control.end, next_time(schedule))
        length, is_implicit = min(h, longest), method.is_implicit
        is_to_stop = t + 1.01 * length >= stop
        length = stop - t if is_to_stop else length
        if is_implicit:
            implicit_step(space, system, t, length, previous)
        else:
            explicit_step(space, t, length)
        ratio = error_ratio(space, control, atol, t, length)
        power = radau.ERROR_POWER if is_implicit else dormand_prince.ERROR_POWER
        proposed, memory = next_step(length, ratio, memory, power)
        h = max(h, proposed) if is_to_stop and ratio <= 1 else proposed
        if not ratio <= 1 and not is_stuck(control, t, h):
            continue

        reached = stop if is_to_stop else t + length
        if not ratio <= 1:
            # The field may be undefined past a switch, so that no step can span it.
            h = length = 4 * instant(control, t)
            _straight_path(space, length)
        elif is_implicit:
            implicit_path(space)
        elif len(watcher.kinds) or times[waiting] <= reached + instant(control, reached):
            explicit_path(space, length)
        share, is_switch = _exit_of_step(solver, t, length) if len(watcher.kinds) else (1.0, False)
        if not (ratio <= 1 or is_switch):
            return Failure.NOT_FINITE, t
        if share < 1 and not is_switch:
            h, previous = share * length, 0.0
            continue
        # Between its stages a stiff state is off its slow path, and could cross a switch again on
        # the way back. So for a gradient, one step stops short of it, and a small one takes it.
        needs_care = is_switch and is_implicit and space.n_columns > 1 and approach != _CROSSING
        if needs_care and share > _SHORT_OF and share * length > 1e3 * instant(control, t):
            h, previous, approach = (1 - _SHORT_OF) * share * length, 0.0, _NEARING
            continue
        approach = _CROSSING if approach == _NEARING and not is_switch else _FAR
        h = 3 * _SHORT_OF * length if approach == _CROSSING else h
        if is_switch:
            reached = watcher.work[0, watcher.d]
            interpolate(space, share, END)
        due = reached + instant(control, reached)
        waiting = _report_due(space, outputs, waiting, t, length, due)
        if waiting == len(times):
            break

        time_sunk = time_sunk + reached - t if _raise_peaks(solver, control, atol) else 0.0
        jacobian = space.work[space.n_inputs + len(atol) :]
        if time_sunk and may_regrow(jacobian, 0, solver.sunk, time_sunk, system.matrix):
            return Failure.REGROWS, t

        copy_slot(space, END, START)
        t, previous = reached, length * is_implicit
        if is_switch:
            if chatters(watcher, 0, t, control.t0):
                return Failure.CHATTERS, t
            _set_velocity(solver, share, length)
            cross(space, watcher, slopes, t, is_implicit)
            is_fresh = True
            continue
        if approach == _FAR:
            method = _next_method(space, method, length, h, steps)
        if is_implicit:
            evaluate_anywhere(space, START, t, RATES)
        else:
            copy_slot(space, END_RATES, RATES)
    return Failure.NONE, t
