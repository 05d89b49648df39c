"""Carrying the sensitivities across a switch or a dose.

If an event at time τ turns the rates from f⁻ to f⁺, the derivative by an input c gains
(f⁻ − f⁺) dτ/dc.
"""

from typing import NamedTuple

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.compilation.machine import call_step
from pymc_confreg.ode.events import Watcher, mode_of, settle
from pymc_confreg.ode.schedule import AMOUNT, DURATION, STATE, TIME, Schedule, give, length_of
from pymc_confreg.ode.workspace import (
    END_RATES,
    INFLOW,
    RATES,
    START,
    Workspace,
    copy_slot,
    evaluate_anywhere,
)


class Slopes(NamedTuple):
    """The code for the switches' quantities and their slopes, laid out as the field's, and room.

    ``velocity`` is y′ on the way into a switch. ``dose_columns`` has, for each dose, the columns of
    its time, amount and duration; 0 for none.
    """

    code: int
    work: Array
    velocity: Array
    delays: Array
    held: Array
    dose_columns: Array


@subroutine
def restart(space: Workspace, watcher: Watcher, t: float, held: Array, holds: bool) -> None:
    """Settle the modes at the start, and find its rates. The old ones go to ``END_RATES``."""
    d = watcher.d
    if watcher.n_modes:
        for a in range(d):
            watcher.work[0, a] = space.table[START, a, 0]
        watcher.work[0, d] = t
        settle(watcher, 0, held, holds)
        for k in range(watcher.n_modes):
            space.work[d + 1 + k, 0] = watcher.work[0, d + 1 + k]
    copy_slot(space, RATES, END_RATES)
    evaluate_anywhere(space, START, t, RATES)


@subroutine
def _delay(space: Workspace, column: int, delay: float) -> None:
    """Add the effect of an event that comes later by ``delay`` for each unit of a column's input."""
    for a in range(space.table.shape[1]):
        lost = space.table[END_RATES, a, 0] - space.table[RATES, a, 0]
        if lost != 0 and delay != 0:
            space.table[START, a, column] += lost * delay


@subroutine
def _find_delays(space: Workspace, watcher: Watcher, slopes: Slopes, k: int) -> None:
    """Differentiate g(y(τ), τ, p) = constant, for dτ by each column."""
    d, n = watcher.d, watcher.n_modes
    for i in range(space.n_inputs):
        slopes.work[i] = watcher.work[0, i]
    call_step(slopes.code, slopes.work)
    first = space.n_inputs + n + k
    speed = slopes.work[first + d * n]
    for b in range(d):
        speed += slopes.work[first + b * n] * slopes.velocity[b]
    for column in range(1, space.n_columns):
        parameter = column - space.first_fitted
        shift = 0.0
        if 0 <= parameter < space.n_fitted:
            shift = slopes.work[first + (d + 1 + parameter) * n]
        for b in range(d):
            shift += slopes.work[first + b * n] * space.table[START, b, column]
        slopes.delays[column] = -shift / speed if shift != 0 and speed != 0 else 0.0


@subroutine
def cross(space: Workspace, watcher: Watcher, slopes: Slopes, t: float, is_stiff: bool) -> None:
    """Change the modes where the watcher has found a switch, one switch at a time.

    If it ``is_stiff``, f magnifies the state's error, so the velocity is kept as it was given.
    """
    work, d = watcher.work[0], watcher.d
    first = space.n_inputs
    for a in range(d):
        space.table[START, a, 0] = work[a]
    evaluate_anywhere(space, START, t, RATES)
    for k in range(watcher.n_modes if space.n_columns > 1 else 0):
        mode = mode_of(watcher.kinds[k], work[first + k])
        if mode != work[d + 1 + k]:
            for a in range(0 if is_stiff else d):
                slopes.velocity[a] = space.table[RATES, a, 0]
            _find_delays(space, watcher, slopes, k)
            for j in range(watcher.n_modes):
                slopes.held[j] = work[first + j]
            work[d + 1 + k] = mode
            restart(space, watcher, t, slopes.held, True)
            for column in range(1, space.n_columns):
                _delay(space, column, slopes.delays[column])
    restart(space, watcher, t, slopes.held, False)


@subroutine
def dose(space: Workspace, watcher: Watcher, slopes: Slopes, schedule: Schedule, t: float) -> None:
    """Give the next dose, or end it."""
    table = space.table
    event = give(schedule, table[START], table[INFLOW], 0)
    restart(space, watcher, t, slopes.held, False)
    given, columns = schedule.doses[event // 2], slopes.dose_columns[event // 2]
    state, length, is_end = int(given[STATE]), length_of(given), event % 2 == 1
    if columns[TIME]:
        _delay(space, columns[TIME], 1.0)
    if columns[AMOUNT] and length == 0:
        table[START, state, columns[AMOUNT]] += 1
    if columns[AMOUNT] and length > 0:
        table[INFLOW, state, columns[AMOUNT]] = 0.0 if is_end else 1 / length
    if columns[DURATION] and length > 0:
        table[INFLOW, state, columns[DURATION]] = 0.0 if is_end else -given[AMOUNT] / length**2
        _delay(space, columns[DURATION], 1.0 * is_end)
    evaluate_anywhere(space, START, t, RATES)
