"""Giving doses in the order of time, for both solvers."""

import math
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, subroutine

# The columns of a table of doses.
TIME, AMOUNT, DURATION, STATE, SUBJECT = range(5)


class Schedule(NamedTuple):
    """The starts and ends of some doses, closed by an infinite time.

    Event 2 i starts row i of ``doses``, and event 2 i + 1 ends it. ``running`` counts the infusions
    into each state, and ``position`` holds the number of the next event.
    """

    doses: Array
    times: Array
    events: Array
    running: Array
    position: Array


@subroutine(allocates=True)
def new_schedule(doses: Array, d: int) -> Schedule:
    """Make room for the events of some rows of a table."""
    room = 2 * len(doses) + 1
    counts = np.zeros(d, np.int64), np.zeros(1, np.int64)
    return Schedule(doses, np.zeros(room), np.zeros(room, np.int64), *counts)


@subroutine
def insert(keys: Array, items: Array, count: int, key: float, item: int) -> None:
    """Add to the first ``count`` items, keeping the order of their keys. Most come in order."""
    while count > 0 and keys[count - 1] > key:
        keys[count], items[count] = keys[count - 1], items[count - 1]
        count -= 1
    keys[count], items[count] = key, item


@subroutine
def plan(schedule: Schedule, rows: Array, earliest: float) -> bool:
    """Start afresh with some rows of the table. Tell whether all are valid."""
    count = 0
    for row in rows:
        dose = schedule.doses[row]
        is_finite = math.isfinite(dose[TIME] + dose[AMOUNT] + dose[DURATION])
        has_state = 0 <= dose[STATE] < len(schedule.running)
        if not (is_finite and has_state and dose[TIME] >= earliest and dose[DURATION] >= 0):
            return False
        insert(schedule.times, schedule.events, count, dose[TIME], 2 * row)
        count += 1
        if length_of(dose) > 0:
            insert(schedule.times, schedule.events, count, dose[TIME] + dose[DURATION], 2 * row + 1)
            count += 1
    schedule.times[count] = math.inf
    schedule.position[0] = 0
    for a in range(len(schedule.running)):
        schedule.running[a] = 0
    return True


@subroutine
def length_of(dose: Array) -> float:
    """Return a dose's duration as the clock rounds it; 0 for what is as good as a bolus."""
    length = (dose[TIME] + dose[DURATION]) - dose[TIME]
    return length if length > 1e-10 * abs(dose[TIME]) else 0.0


@subroutine
def next_time(schedule: Schedule) -> float:
    """Return the time of the next event."""
    return schedule.times[schedule.position[0]]


@subroutine
def give(schedule: Schedule, states: Array, inflow: Array, lane: int) -> int:
    """Apply the next event to one column of the states and their inflows, and return it."""
    event = schedule.events[schedule.position[0]]
    schedule.position[0] += 1
    dose = schedule.doses[event // 2]
    state = int(dose[STATE])
    if length_of(dose) == 0:
        states[state, lane] += dose[AMOUNT]
        return event
    sign = -1 if event % 2 else 1
    schedule.running[state] += sign
    rate = inflow[state, lane] + sign * dose[AMOUNT] / length_of(dose)
    # Rounding must not leave a trickle.
    inflow[state, lane] = rate if schedule.running[state] else 0.0
    return event
