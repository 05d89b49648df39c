"""One step of the explicit Dormand–Prince 5(4) method."""

import numpy as np
from scipy.integrate import RK45

from pymc_confreg.arrays import subroutine
from pymc_confreg.ode.lanes import full, get, put
from pymc_confreg.ode.workspace import (
    DEGREE,
    END,
    END_RATES,
    ERROR,
    PATH,
    RATES,
    START,
    Workspace,
    evaluate,
    slope,
)

# The error grows as this power of the step.
ERROR_POWER = 5
_STAGES = 7
_A = np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B])
_C, _E, _DENSE = np.append(RK45.C, 1.0), RK45.E.copy(), np.ascontiguousarray(RK45.P)


@subroutine
def explicit_step(space: Workspace, t: float, h: float) -> None:
    """From the start and its rates, find the end, its rates and its error."""
    lanes = space.lanes
    for stage in range(1, _STAGES):
        for i in range(lanes.shape[1]):
            total = full(0.0)
            for earlier in range(stage):
                total += _A[stage, earlier] * get(lanes, (RATES + earlier, i))
            put(lanes, (END, i), get(lanes, (START, i)) + h * total)
        evaluate(space, END, t + _C[stage] * h, RATES + stage)
    for i in range(lanes.shape[1]):
        total = full(0.0)
        for stage in range(_STAGES):
            total += _E[stage] * get(lanes, (RATES + stage, i))
        put(lanes, (ERROR, i), h * total)


@subroutine(inline=True)
def explicit_path(space: Workspace, h: float) -> None:
    """Write the polynomial along the last step."""
    for i in range(space.lanes.shape[1]):
        for power in range(DEGREE):
            total = full(0.0)
            for stage in range(_STAGES):
                total += _DENSE[stage, power] * get(space.lanes, (RATES + stage, i))
            put(space.lanes, (PATH + power, i), h * total)


@subroutine(inline=True)
def stiffness(space: Workspace, h: float) -> float:
    """Estimate h |λ| of the mode that makes the error, from the last two stages, which share a time."""
    table = space.table
    apart, stretched = 0.0, 0.0
    for a in range(table.shape[1]):
        image = 0.0
        for b in range(table.shape[1]):
            image += slope(space, a, b) * (table[END_RATES, b, 0] - table[END_RATES - 1, b, 0])
        apart += ((table[END_RATES, a, 0] - table[END_RATES - 1, a, 0]) / space.tolerances[a]) ** 2
        stretched += (image / space.tolerances[a]) ** 2
    return h * np.sqrt(stretched / apart)
