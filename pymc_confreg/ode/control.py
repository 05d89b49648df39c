"""The step control that the Runge–Kutta solver and the filter share.

By default each state is held to a share of its own present size, so units do not matter. As it
falls far below its peak so far, that share loosens, down to a *floor*. A state for which that has
gone far is *sunk*, which is harmless unless it grows again.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from pymc_confreg.arrays import Array, subroutine

# Absolute tolerances that stand for none: at first, and once a sunk state has grown again.
NEGLIGIBLE, DEEPEST = 1e-66, 1e-130
# Times that differ by less than this share of their size are one time.
_SAME_TIME = 1e-13
# Loosening starts at this many floors: 1% of the peak, by default. It goes as a square root.
_KNEE = 1e10
# It stops at this factor, so that a decay stays positive and its running total monotone.
_LOOSEST = 1e3
# A state is sunk once its tolerance has loosened this much.
_SUNK = 100
# A step of this share of the whole time is short enough to start a state from exactly 0.
_STARTING = 1e-6
_SAFETY, _MOST_SHRINKING = 0.9, 0.1


class Control(NamedTuple):
    """The time span and the accuracy of a solve.

    ``depth`` is the floor as a share of each state's peak; 0 if the user gave absolute tolerances.
    No step is longer than ``max_step``, or than the span over ``fewest_steps``.
    """

    t0: float
    end: float
    rtol: float
    depth: float
    max_step: float
    fewest_steps: float
    max_steps: float


class Failure(IntEnum):
    """Why a solve stopped early."""

    NONE = 0
    NOT_FINITE = 1
    TOO_MANY_STEPS = 2
    CHATTERS = 3
    BAD_DOSE = 4
    BAD_TIMES = 5
    REGROWS = 6


@subroutine
def until(control: Control, end: float, depth: float) -> Control:
    """Return the same control for another end and depth."""
    t0, _, rtol, _, max_step, fewest_steps, max_steps = control
    return Control(t0, end, rtol, depth, max_step, fewest_steps, max_steps)


@subroutine
def longest_step(control: Control) -> float:
    """Return the longest step that is allowed."""
    return min(control.max_step, (control.end - control.t0) / control.fewest_steps)


@subroutine
def instant(control: Control, t: float) -> float:
    """Return the longest stretch after ``t`` that is the same time, to rounding."""
    return _SAME_TIME * abs(t) + 1e-30 * (control.end - control.t0)


@subroutine
def is_stuck(control: Control, t: float, h: float) -> bool:
    """Tell whether a step is too short to move the clock reliably."""
    return not h > instant(control, t) / 32


@subroutine(inline=True)
def _slack(control: Control, size: float, peak: float) -> float:
    floor = control.depth * peak
    return floor + min(math.sqrt(_KNEE * floor * size), _LOOSEST * size)


@subroutine(inline=True)
def tolerance(
    control: Control, atol: float, size: float, peak: float, t: float, h: float, slope: float
) -> float:
    """Return the error that one state may take in a step. ``slope`` is its rate's, by itself."""
    # A state that rises from 0 as a power of time has the same relative error in any first step.
    is_short = h <= _STARTING * (control.end - control.t0) and h * abs(slope) <= 0.01
    if peak == 0 and atol <= NEGLIGIBLE and is_short:
        return math.inf
    # Where a rate has a root's corner, no step is short enough for a small state.
    slack = peak if h <= 100 * instant(control, t) else _slack(control, size, peak)
    return atol + control.rtol * (size + slack)


@subroutine
def next_step(h: float, ratio: float, memory: float, power: int) -> tuple[float, float]:
    """Propose the next length, by PI control of an error that grows as hᵖᵒʷᵉʳ.

    ``ratio`` is this step's error over its tolerance. ``memory`` is 0 at first, and is returned.
    """
    if not ratio < math.inf:
        return h * _MOST_SHRINKING, memory
    logarithm = math.log(ratio + 1e-10)
    if ratio > 1:
        return h * max(_MOST_SHRINKING, _SAFETY * math.exp(-logarithm / power)), memory
    growth = _SAFETY * math.exp((0.3 * memory - 0.8 * logarithm) / power)
    return h * min(growth, 1.0 + power), max(logarithm, -9.0)


@subroutine
def is_sunk(control: Control, atol: float, size: float, peak: float) -> bool:
    """Tell whether a default tolerance has stopped following a state down."""
    slack = atol / control.rtol + _slack(control, size, peak)
    return control.depth > DEEPEST and peak > 0 and _SUNK * size < slack


@subroutine
def may_regrow(slopes: Array, lane: int, sunk: Array, duration: float, scratch: Array) -> bool:
    """Tell whether sunk states feed their own growth, e-fold in the ``duration`` of their stay.

    They do if I / duration − J has a negative pivot. Row b d + a of ``slopes`` is ∂fₐ / ∂y_b.
    """
    d, n = len(sunk), 0
    for a in range(d):
        if sunk[a]:
            column = 0
            for b in range(d):
                if sunk[b]:
                    scratch[n, column] = (a == b) / duration - slopes[b * d + a, lane]
                    column += 1
            n += 1
    for i in range(n):
        if scratch[i, i] < 0:
            return True
        for row in range(i + 1, n):
            factor = scratch[row, i] / scratch[i, i]
            for column in range(i + 1, n if factor else 0):
                scratch[row, column] -= factor * scratch[i, column]
    return False


@subroutine
def zero_small_negatives(states: Array, peaks: Array, lane: int, rtol: float) -> bool:
    """Read states that only error has made negative as 0, as a root of them needs. Tell if any."""
    found = False
    for a in range(len(peaks)):
        if -10 * rtol * peaks[a, lane] < states[a, lane] < 0:
            states[a, lane] = 0.0
            found = True
    return found
