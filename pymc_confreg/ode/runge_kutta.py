"""The Dormand–Prince 5(4) method with dense output and forward sensitivities, specialised to one field."""

from typing import Any

import numba
import numpy as np
from scipy.integrate import RK45

from pymc_confreg.arrays import Array

_A = np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B])
_C, _E, _DENSE = np.append(RK45.C, 1.0), RK45.E.copy(), np.ascontiguousarray(RK45.P)
_jit = numba.njit(error_model="numpy", fastmath={"contract"})


def solver(field: Any, d: int, n_parameters: int, n_columns: int) -> Any:
    """Make ``solve(y0, parameters, t0, times, rtol, atol, max_steps, max_step)``, shaped (time, 1 + n_columns, d).

    Column 0 is the solution; the next are its derivatives by y0, then by the parameters. A failed
    solve is NaN.
    """
    n_in, size = d + 1 + n_parameters, (1 + n_columns) * d
    field = numba.njit(field, error_model="numpy", fastmath={"contract"}, forceinline=True)

    @_jit
    def rates(z: Array, t: float, work: Array, stages: Array, stage: int) -> None:
        for a in range(d):
            work[a] = z[a]
        work[d] = t
        field(work)
        for a in range(d):
            stages[stage, a] = work[n_in + a]
        for column in range(n_columns):
            for a in range(d):
                total = work[n_in + (1 + column) * d + a] if column >= d else 0.0
                for b in range(d):
                    total += work[n_in + (1 + b) * d + a] * z[(1 + column) * d + b]
                stages[stage, (1 + column) * d + a] = total

    @_jit
    def solve(
        y0: Array,
        parameters: Array,
        t0: float,
        times: Array,
        rtol: float,
        atol: float,
        max_steps: int,
        max_step: float,
    ) -> Array:
        solution, stages = np.empty((len(times), 1 + n_columns, d)), np.empty((7, size))
        work, z, trial = np.zeros(n_in + (1 + d + n_parameters) * d), np.zeros(size), np.empty(size)
        flat = solution.reshape(len(times), size)
        for a in range(d):
            z[a] = y0[a]
            if n_columns:
                z[(1 + a) * d + a] = 1.0
        for i in range(n_parameters):
            work[d + 1 + i] = parameters[i]
        rates(z, t0, work, stages, 0)
        # Of the output times, only the last affects the steps.
        t, end, waiting, previous = t0, times[-1], 0, 1e-4
        h = 1e-3 * (end - t0)
        for _ in range(max_steps + int((end - t0) / max_step) if times[0] >= t0 else 0):
            h = min(h, end - t, max_step)
            for stage in range(1, 7):
                for i in range(size):
                    total = 0.0
                    for earlier in range(stage):
                        total += _A[stage, earlier] * stages[earlier, i]
                    trial[i] = z[i] + h * total
                rates(trial, t + _C[stage] * h, work, stages, stage)
            of_y, of_gradient = 0.0, 0.0
            for i in range(size):
                total = 0.0
                for stage in range(7):
                    total += _E[stage] * stages[stage, i]
                squared = (h * total / (atol + rtol * max(abs(z[i]), abs(trial[i])))) ** 2
                of_y, of_gradient = of_y + (squared if i < d else 0.0), of_gradient + squared
            # The gradient only steers the sampler, so it may be a hundred times less accurate.
            error = np.sqrt(of_y / d + 1e-4 * of_gradient / size) + 1e-10
            # Across a jump in f no step is short enough for the tolerance, so very short ones get
            # slack.
            error *= 1e-4 if h < 1e-11 * (end - t0) else 1.0
            if not error <= 1:
                h *= max(0.1, 0.9 * error**-0.2) if error < np.inf else 0.1
                if not h > 1e-14 * max(abs(t), end - t0):
                    break
                continue
            is_last = h >= end - t
            while waiting < len(times) and (is_last or times[waiting] <= t + h):
                x = (times[waiting] - t) / h if h > 0 else 0.0
                for i in range(size):
                    flat[waiting, i] = z[i]
                for stage in range(7):
                    weight = (
                        h
                        * x
                        * (
                            _DENSE[stage, 0]
                            + x * (_DENSE[stage, 1] + x * (_DENSE[stage, 2] + x * _DENSE[stage, 3]))
                        )
                    )
                    for i in range(size):
                        flat[waiting, i] += weight * stages[stage, i]
                waiting += 1
            if is_last:
                return solution
            for i in range(size):
                z[i], stages[0, i] = trial[i], stages[6, i]
            t = t + h
            h = h * min(10.0, 0.9 * error**-0.17 * previous**0.04)
            previous = max(error, 1e-4)
        solution[:] = np.nan
        return solution

    return solve
