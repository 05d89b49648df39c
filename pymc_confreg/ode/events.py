"""Locating a field's switches along a step, for both solvers.

Each watched quantity has bounds for the step, and the step ends where the first one is passed. A
*switch* then changes its mode, and the solver restarts. The other kinds only shorten the step.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.compilation.machine import call_step

_EPSILON, _SMALLEST = 2.0**-53, 5e-324
_SAMPLES = 4
# A step whose quantities are this restless is cut where the search has got to.
_MOST_PIECES = 400
# So many switches in a row, with next to no time between them, will never end.
_CHATTER = 200


class Kind(IntEnum):
    """What a watched quantity g is. The first two are switches."""

    ABOVE = 0  # The mode is g > 0.
    FLOOR = 1  # The mode is ⌊g⌋.
    EXPONENT = 2  # Of a function that is flat far from 0, so that a bump can hide there.
    DIVISOR = 3  # Where it is small, a rate such as y / (K + y) changes abruptly.
    PHASE = 4


class Watcher(NamedTuple):
    """The code that computes the watched quantities, and room for it in each lane.

    A row of ``work`` holds y, t, the modes and the parameters, and then the quantities. ``streaks``
    has the time of each lane's last switch, and how many came in a row.
    """

    code: int
    d: int
    n_modes: int
    kinds: Array
    work: Array
    samples: Array
    bounds: Array
    streaks: Array


@subroutine(allocates=True)
def new_watcher(code: int, d: int, n_inputs: int, kinds: Array, lanes: int) -> Watcher:
    """Make room."""
    n_modes = 0
    for kind in kinds:
        n_modes += kind <= Kind.FLOOR
    work = np.zeros((lanes, n_inputs + len(kinds)))
    samples, bounds = np.zeros((_SAMPLES, len(kinds))), np.zeros((2, len(kinds)))
    return Watcher(code, d, n_modes, kinds, work, samples, bounds, np.zeros((lanes, 2)))


@subroutine
def mode_of(kind: int, value: float) -> float:
    """Return the mode that a switch's quantity calls for."""
    return np.floor(value) if kind == Kind.FLOOR else 1.0 * (value > 0)


@subroutine
def settle(watcher: Watcher, lane: int, held: Array, holds: bool) -> bool:
    """Give each switch the mode of the lane's y and t, and tell whether any changed.

    If it ``holds``, those whose quantity is still as in ``held`` are left alone.
    """
    work = watcher.work[lane]
    first, has_changed = len(work) - len(watcher.kinds), False
    # A switch may be computed from others, so a change can take several rounds to spread.
    for _ in range(watcher.n_modes + 1):
        call_step(watcher.code, work)
        is_settled = True
        for k in range(watcher.n_modes):
            mode = mode_of(watcher.kinds[k], work[first + k])
            is_held = holds and work[first + k] == held[k]
            if mode != work[watcher.d + 1 + k] and mode == mode and not is_held:
                work[watcher.d + 1 + k] = mode
                is_settled, has_changed = False, True
        if is_settled:
            break
    return has_changed


@subroutine
def chatters(watcher: Watcher, lane: int, t: float, t0: float) -> bool:
    """Count a switch at ``t``, and tell whether the state is caught on it."""
    streak = watcher.streaks[lane]
    is_prompt = t - streak[0] <= 1e-9 * (t - t0) + 1e-12 * abs(t)
    streak[0], streak[1] = t, (streak[1] + 1) * is_prompt
    return streak[1] > _CHATTER


@subroutine
def _look(watcher: Watcher, lane: int, path: Array, t: float, h: float, at: float, i: int) -> None:
    """Take sample ``i`` at a share of the step. Row k of ``path`` multiplies that share's power k."""
    work = watcher.work[lane]
    for a in range(watcher.d):
        total = 0.0
        for power in range(len(path) - 1, -1, -1):
            total = total * at + path[power, a]
        work[a] = total
    work[watcher.d] = t + at * h
    call_step(watcher.code, work)
    first = len(work) - len(watcher.kinds)
    for k in range(len(watcher.kinds)):
        watcher.samples[i, k] = work[first + k]


@subroutine
def _set_bounds(watcher: Watcher, lane: int) -> None:
    for k, kind in enumerate(watcher.kinds):
        start = watcher.samples[0, k]
        if kind == Kind.ABOVE:
            is_above = watcher.work[lane, watcher.d + 1 + k] > 0
            low, high = (_SMALLEST, math.inf) if is_above else (-math.inf, 0.0)
        elif kind == Kind.FLOOR:
            low = watcher.work[lane, watcher.d + 1 + k]
            high = np.nextafter(low + 1, low)
        elif kind == Kind.PHASE:
            low, high = start - 1.5, start + 1.5
        else:
            low, high = abs(start) / 4, math.inf
            if kind == Kind.EXPONENT:
                low, high = low - 2, 4 * abs(start) + 4
            if start == 0 and kind == Kind.DIVISOR:
                low = -math.inf
            low, high = (low, high) if start >= 0 else (-high, -low)
        watcher.bounds[0, k], watcher.bounds[1, k] = low, high


@subroutine
def _first_passed(watcher: Watcher, i: int) -> int:
    """Return the first quantity that sample ``i`` has out of bounds; −1 if there is none."""
    for k in range(len(watcher.kinds)):
        value = watcher.samples[i, k]
        if value < watcher.bounds[0, k] or value > watcher.bounds[1, k]:
            return k
    return -1


@subroutine
def _are_resolved(watcher: Watcher) -> bool:
    """Tell whether no quantity bends enough to pass a bound and return between the samples."""
    samples = watcher.samples
    for k in range(len(watcher.kinds)):
        first = samples[1, k] - samples[0, k]
        second = samples[2, k] - samples[1, k]
        third = samples[3, k] - samples[2, k]
        bend = max(abs(second - first), abs(third - second))
        is_monotone = 2 * bend <= min(abs(first), abs(second), abs(third))
        for i in range(0 if is_monotone else _SAMPLES):
            for side in range(2):
                if abs(samples[i, k] - watcher.bounds[side, k]) < bend:
                    return False
    return True


@subroutine
def first_exit(watcher: Watcher, lane: int, path: Array, t: float, h: float) -> tuple[float, bool]:
    """Return the share of a step that keeps within all bounds, and whether a switch ends it.

    A switch is located to rounding, on its far side, and the lane is left at that point.
    """
    _look(watcher, lane, path, t, h, 0.0, 0)
    _set_bounds(watcher, lane)
    finest = _EPSILON * max(abs(t) / h, 1.0)
    start, width = 0.0, 1.0
    for _ in range(_MOST_PIECES):
        width = min(width, 1 - start)
        spacing = width / (_SAMPLES - 1)
        for i in range(1, _SAMPLES):
            _look(watcher, lane, path, t, h, start + i * spacing, i)
        if spacing > finest and not _are_resolved(watcher):
            width /= 2
            continue
        for i in range(1, _SAMPLES):
            if _first_passed(watcher, i) >= 0:
                inside, outside = start + (i - 1) * spacing, start + i * spacing
                return _narrowed(watcher, lane, path, t, h, inside, outside, finest)
        start, width = start + width, 2 * width
        if start >= 1 - _EPSILON:
            return 1.0, False
        for k in range(len(watcher.kinds)):
            watcher.samples[0, k] = watcher.samples[_SAMPLES - 1, k]
    return start, False


@subroutine
def _narrowed(
    watcher: Watcher,
    lane: int,
    path: Array,
    t: float,
    h: float,
    inside: float,
    outside: float,
    finest: float,
) -> tuple[float, bool]:
    """Bisect: to rounding for a switch, and roughly for another bound."""
    _look(watcher, lane, path, t, h, outside, 1)
    passed = _first_passed(watcher, 1)
    while outside - inside > 2 * finest:
        if passed >= watcher.n_modes and outside < 1.25 * inside:
            return 0.9 * inside, False
        middle = (inside + outside) / 2
        _look(watcher, lane, path, t, h, middle, 1)
        if _first_passed(watcher, 1) < 0:
            inside = middle
        else:
            outside, passed = middle, _first_passed(watcher, 1)
    _look(watcher, lane, path, t, h, outside, 1)
    return outside, True
