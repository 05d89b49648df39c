"""One step of the implicit Radau IIA method of order 5 (Hairer and Wanner 1996, section IV.8).

Newton's method solves for the three stages' changes Z = h A f(y + Z). The sensitivities obey linear
equations with the same matrix, so they ride along.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.ode.lanes import WIDTH, full, get, put, sqrt
from pymc_confreg.ode.workspace import (
    DEGREE,
    END,
    ERROR,
    PATH,
    RATES,
    START,
    Workspace,
    evaluate_anywhere,
    slope,
)

# The error's estimate grows as this power of the step.
ERROR_POWER = 4
_STAGES, _MOST_ITERATIONS = 3, 8
# The explicit method's slots hold the stages' rates and their changes.
_STAGE_RATES, _CHANGES = RATES + 1, RATES + 4
_ROOT = math.sqrt(6)
_C = np.array([(4 - _ROOT) / 10, (4 + _ROOT) / 10, 1])
_POWERS = np.arange(1, _STAGES + 1)
_TO_PATH = np.linalg.inv(_C[:, None] ** _POWERS)
_A = (_C[:, None] ** _POWERS / _POWERS) @ np.linalg.inv(_C[:, None] ** (_POWERS - 1))
_E = np.array([-13 - 7 * _ROOT, -13 + 7 * _ROOT, -1]) / 3
# The real eigenvalue of A⁻¹, and the peak of |θ (θ − c₁)(θ − c₂)(θ − 1)| within a step.
_GAMMA, _WORST_BETWEEN = 3 + 3 ** (2 / 3) - 3 ** (1 / 3), 0.0183


class Linear(NamedTuple):
    """Room for a linear system with several right-hand sides, (row, block, lane)."""

    matrix: Array
    sides: Array


@subroutine(allocates=True)
def new_linear(d: int, blocks: int) -> Linear:
    """Make room."""
    n = _STAGES * d
    return Linear(np.empty((n, n)), np.empty((n, blocks, WIDTH)))


@subroutine
def _solve(system: Linear, n: int) -> None:
    """Replace the first ``n`` sides by the solution, by elimination with partial pivoting."""
    matrix, sides = system
    for i in range(n):
        best = i
        for row in range(i + 1, n):
            best = row if abs(matrix[row, i]) > abs(matrix[best, i]) else best
        if best != i:
            for column in range(i, n):
                matrix[i, column], matrix[best, column] = matrix[best, column], matrix[i, column]
            for block in range(sides.shape[1]):
                own = get(sides, (i, block))
                put(sides, (i, block), get(sides, (best, block)))
                put(sides, (best, block), own)
        matrix[i, i] = 1 / matrix[i, i]
        for row in range(i + 1, n):
            factor = matrix[row, i] * matrix[i, i]
            if factor != 0:
                for column in range(i + 1, n):
                    matrix[row, column] -= factor * matrix[i, column]
                for block in range(sides.shape[1]):
                    left = get(sides, (row, block)) - factor * get(sides, (i, block))
                    put(sides, (row, block), left)
    for block in range(sides.shape[1]):
        for i in range(n - 1, -1, -1):
            total = get(sides, (i, block))
            for column in range(i + 1, n):
                total -= matrix[i, column] * get(sides, (column, block))
            put(sides, (i, block), total * matrix[i, i])


@subroutine
def _newton(space: Workspace, system: Linear, t: float, h: float) -> float:
    """Improve the changes once. Return the largest correction, in units of the tolerance.

    Each state's equations are divided by its tolerance, so that pivots do not depend on units.
    """
    lanes, units = space.lanes, space.tolerances
    d, blocks = len(units), system.sides.shape[1]
    for j in range(_STAGES):
        for i in range(d * blocks):
            put(lanes, (END, i), get(lanes, (START, i)) + get(lanes, (_CHANGES + j, i)))
        evaluate_anywhere(space, END, t + _C[j] * h, _STAGE_RATES + j)
        for a in range(d):
            for b in range(d):
                entry = h * slope(space, a, b) / units[a]
                for i in range(_STAGES):
                    is_diagonal = (a == b) & (i == j)
                    value = is_diagonal / units[a] - _A[i, j] * entry
                    system.matrix[a * _STAGES + i, b * _STAGES + j] = value
    for a in range(d):
        for block in range(blocks):
            for i in range(_STAGES):
                residual = 0.0 - get(lanes, (_CHANGES + i, a * blocks + block))
                for j in range(_STAGES):
                    residual += h * _A[i, j] * get(lanes, (_STAGE_RATES + j, a * blocks + block))
                put(system.sides, (a * _STAGES + i, block), residual / units[a])
    _solve(system, _STAGES * d)
    largest = 0.0
    for a in range(d):
        for i in range(_STAGES):
            for block in range(blocks):
                place = (_CHANGES + i, a * blocks + block)
                put(lanes, place, get(lanes, place) + get(system.sides, (a * _STAGES + i, block)))
            allowed = units[a] + space.rtol * abs(space.table[_CHANGES + i, a, 0])
            correction = abs(system.sides[a * _STAGES + i, 0, 0]) / allowed
            largest = largest if correction <= largest else correction + 0 * largest
    return largest


@subroutine
def implicit_step(space: Workspace, system: Linear, t: float, h: float, previous: float) -> None:
    """From the start and its rates, find the end and its error; NaN if Newton's method fails.

    ``previous`` is the length of the step whose polynomial leads here, or 0.
    """
    lanes, units = space.lanes, space.tolerances
    d, blocks = len(units), system.sides.shape[1]
    for a in range(d):
        units[a] = units[a] if units[a] < math.inf else space.rtol * space.peaks[a, 0] + 1e-66
    growth = h / previous if previous else 0.0
    for j in range(_STAGES):
        for i in range(d * blocks):
            guess = full(0.0)
            for power in range(_STAGES if previous else 0):
                guess += ((1 + _C[j] * growth) ** (power + 1) - 1) * get(lanes, (PATH + power, i))
            put(lanes, (_CHANGES + j, i), guess)
            put(lanes, (ERROR, i), guess)
    correction = math.inf
    for _ in range(_MOST_ITERATIONS):
        correction = _newton(space, system, t, h)
        if not correction > 1:
            break

    for a in range(d):
        for b in range(d):
            system.matrix[a, b] = ((a == b) * _GAMMA / h - slope(space, a, b)) / units[a]
        for block in range(blocks):
            total = get(lanes, (RATES, a * blocks + block))
            for j in range(_STAGES):
                total += _E[j] / h * get(lanes, (_CHANGES + j, a * blocks + block))
            put(system.sides, (a, block), total / units[a])
    _solve(system, d)
    # A stiff state is right at the stages however long the step. How far the last polynomial
    # missed this end shows how far this one is off in between.
    reach = 1 + growth
    between = _WORST_BETWEEN * growth**3 / (reach * (reach - _C[0]) * (reach - _C[1]))
    for a in range(d):
        for block in range(blocks):
            i = a * blocks + block
            change = get(lanes, (_CHANGES + _STAGES - 1, i))
            at_end, off = get(system.sides, (a, block)), between * (change - get(lanes, (ERROR, i)))
            put(lanes, (ERROR, i), sqrt(at_end * at_end + off * off))
            put(lanes, (END, i), get(lanes, (START, i)) + change)
    if not correction <= 1:
        space.table[ERROR, 0, 0] = math.nan


@subroutine
def implicit_path(space: Workspace) -> None:
    """Write the collocation polynomial of the last step."""
    for i in range(space.lanes.shape[1]):
        for power in range(DEGREE):
            total = full(0.0)
            for j in range(_STAGES if power < _STAGES else 0):
                total += _TO_PATH[power, j] * get(space.lanes, (_CHANGES + j, i))
            put(space.lanes, (PATH + power, i), total)
