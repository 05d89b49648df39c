"""The state of a Runge–Kutta solve, with its sensitivities, and their rates.

Each slot holds a (state, column) table. Column 0 is the solution, and the others are its
derivatives: by y0, by the parameters and by the doses, as far as those are fitted. ``lanes`` is the
same memory, eight columns at a time.
"""

from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.compilation.machine import call_step
from pymc_confreg.ode.control import Control, tolerance, zero_small_negatives
from pymc_confreg.ode.lanes import WIDTH, full, get, put, where_positive

# The slots: at the step's start, at its end, its error, and what infusions add to the rates.
START, END, ERROR, INFLOW = range(4)
# The first of seven rates, and of the four coefficients of θ, θ², … along a step.
RATES, PATH, N_SLOTS = 4, 11, 15
END_RATES, DEGREE = RATES + 6, 4
# The gradient only steers the sampler, so it may be this many times less accurate.
_GRADIENT_SLACK = 100
# The share of the terms in a state's rate that is added to its size, for their rounding.
_COUPLING = 1e-6
_UNITS = np.eye(WIDTH)


class Workspace(NamedTuple):
    """Room for one solve at a time.

    ``work`` is the field's: ``n_inputs`` values, then the rates, and their slopes by y, by t and by
    the ``n_fitted`` parameters. Those parameters' columns start at ``first_fitted``. ``per_unit``
    is one over the size of the input behind each column.
    """

    field: int
    rtol: float
    n_inputs: int
    n_columns: int
    first_fitted: int
    n_fitted: int
    work: Array
    table: Array
    lanes: Array
    per_unit: Array
    peaks: Array
    tolerances: Array


@subroutine(inline=True)
def evaluate(space: Workspace, source: int, t: float, target: int) -> None:
    """Write the rates of one slot to another: f for the solution, and J S + ∂f/∂p for the rest."""
    work, table, lanes = space.work, space.table, space.lanes
    d, rates = table.shape[1], space.n_inputs
    for a in range(d):
        work[a, 0] = table[source, a, 0]
    work[d, 0] = t
    call_step(space.field, work)
    total = 0.0
    for a in range(d):
        total += work[rates + a, 0]
    if total != total and zero_small_negatives(work, space.peaks, 0, space.rtol):
        call_step(space.field, work)
    blocks = table.shape[2] // WIDTH
    # Whole rows of lanes are written at once: reading one after writing its parts stalls the CPU.
    for a in range(d):
        for block in range(blocks):
            inflow = get(lanes, (INFLOW, a * blocks + block))
            rate, first = inflow, space.first_fitted - block * WIDTH
            for c in range(max(0, -first), min(space.n_fitted, WIDTH - first)):
                rate += work[rates + (d + 2 + c) * d + a, 0] * get(_UNITS, first + c)
            for b in range(d if space.n_columns > 1 else 0):
                rate += work[rates + d + b * d + a, 0] * get(lanes, (source, b * blocks + block))
            if block == 0:
                rate = where_positive(get(_UNITS, 0), work[rates + a, 0] + inflow, rate)
            put(lanes, (target, a * blocks + block), rate)


@subroutine
def evaluate_anywhere(space: Workspace, source: int, t: float, target: int) -> None:
    """Do as :func:`evaluate`, without a copy of its code in the caller."""
    evaluate(space, source, t, target)


@subroutine(inline=True)
def slope(space: Workspace, a: int, b: int) -> float:
    """Return ∂fₐ / ∂y_b where the field was last evaluated."""
    d = space.table.shape[1]
    return space.work[space.n_inputs + d + b * d + a, 0]


@subroutine(inline=True)
def copy_slot(space: Workspace, source: int, target: int) -> None:
    """Copy one slot to another."""
    for i in range(space.lanes.shape[1]):
        put(space.lanes, (target, i), get(space.lanes, (source, i)))


@subroutine(inline=True)
def error_ratio(space: Workspace, control: Control, atol: Array, t: float, h: float) -> float:
    """Set each state's tolerance for a step, and return the root mean square error in those units."""
    table, lanes = space.table, space.lanes
    d, blocks = table.shape[1], table.shape[2] // WIDTH
    of_states, of_columns = 0.0, full(0.0)
    for a in range(d):
        terms = 0.0
        for b in range(d):
            term = abs(slope(space, a, b) * table[END, b, 0])
            terms += term if term < np.inf and a != b else 0.0
        own = slope(space, a, a)
        size = max(abs(table[START, a, 0]), abs(table[END, a, 0]))
        size += _COUPLING * terms * h / (1 + h * abs(own)) if own == own else 0.0
        allowed = tolerance(control, atol[a], size, space.peaks[a, 0], t, h, own)
        space.tolerances[a] = allowed
        of_states += (table[ERROR, a, 0] / allowed) ** 2 + 0 * table[END, a, 0]
        for block in range(blocks if space.n_columns > 1 else 0):
            i = a * blocks + block
            before, after = get(lanes, (START, i)), get(lanes, (END, i))
            least = allowed * get(space.per_unit, block)
            squared = control.rtol**2 * (before * before + after * after) + least * least
            of_columns += get(lanes, (ERROR, i)) * get(lanes, (ERROR, i)) / squared
    put(lanes, (ERROR, 0), of_columns)
    of_gradient = 0.0
    for lane in range(WIDTH):
        of_gradient += lanes[ERROR, 0, lane]
    # A gradient that is NaN stays so, and must not stop the solution.
    of_gradient = of_gradient if of_gradient < np.inf else 0.0
    return np.sqrt((of_states + of_gradient / (_GRADIENT_SLACK**2 * space.n_columns)) / d)


@subroutine(inline=True)
def interpolate(space: Workspace, share: float, target: int) -> None:
    """Write the values at a share of the step."""
    for i in range(space.lanes.shape[1]):
        change = full(0.0)
        for power in range(DEGREE - 1, -1, -1):
            change = (change + get(space.lanes, (PATH + power, i))) * share
        put(space.lanes, (target, i), get(space.lanes, (START, i)) + change)
