"""The ODE filter (EK0 and EK1), in square-root form, for eight solves in lock-step.

The state x stacks the solution and its q derivatives: n = (q + 1) d values, with x = mean + root ·
ξ for a standard normal ξ of m = n − d values. One step writes (residual, x without its first
derivative) as a matrix times (ξ, ω), with ω the step's noise, and makes that matrix triangular by
reflections. Its first d columns then give the update, and the next m the new root. The reflections
are kept: the backward pass only has to undo them, so it inverts nothing, and neither pass needs a
preconditioner.
"""

from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.compilation.machine import call_step
from pymc_confreg.ode.lanes import WIDTH, full, get, put, sqrt, where_positive


class Settings(NamedTuple):
    """``dt`` is 0 for adaptive steps; ``diffusion`` is 0 to calibrate it."""

    t0: float
    end: float
    dt: float
    rtol: float
    atol: float
    diffusion: float
    is_ek1: bool
    max_steps: int
    max_step: float


class Record(NamedTuple):
    """What the backward pass needs of each step. ``span`` is (start, length); the length is 0 where rejected."""

    span: Array
    mean: Array
    root: Array
    noise_sd: Array
    reflections: Array
    innovation: Array


@kernel
def new_record(steps: int, order: int, d: int) -> Record:
    """Make room for some steps."""
    n, m = (order + 1) * d, order * d
    return Record(
        np.empty((steps, 2, WIDTH)),
        np.empty((steps, n, WIDTH)),
        np.empty((steps, n, m, WIDTH)),
        np.empty((steps, d, WIDTH)),
        np.empty((steps, n, n + m, WIDTH)),
        np.empty((steps, d, WIDTH)),
    )


@kernel(inline="always")
def reflect(row: Array, r: int, reflections: Array, i: int) -> None:
    """Apply reflection i, whose vector v has |v|² = 2, to row r."""
    along = full(0.0)
    for j in range(i, reflections.shape[1]):
        along += get(row, (r, j)) * get(reflections, (i, j))
    for j in range(i, reflections.shape[1]):
        put(row, (r, j), get(row, (r, j)) - along * get(reflections, (i, j)))


@kernel
def _triangulate(matrix: Array, diagonal: Array) -> None:
    """Leave the lower factor below the diagonal and in ``diagonal``, and the reflections from the diagonal on."""
    for i in range(len(matrix)):
        squares = full(0.0)
        for j in range(i, matrix.shape[1]):
            squares += get(matrix, (i, j)) * get(matrix, (i, j))
        first, norm = get(matrix, (i, i)), sqrt(squares)
        signed = where_positive(first, norm, 0.0 - norm)
        scale = where_positive(squares, 1.0 / sqrt(squares + signed * first), 0.0)
        put(diagonal, i, 0.0 - signed)
        put(matrix, (i, i), first + signed)
        for j in range(i, matrix.shape[1]):
            put(matrix, (i, j), get(matrix, (i, j)) * scale)
        for r in range(i + 1, len(matrix)):
            reflect(matrix, r, matrix, i)


@kernel
def _predict(
    mean: Array, root: Array, powers: Array, d: int, predicted: Array, moved: Array
) -> None:
    """Extrapolate the mean and the root by Taylor's formula; ``powers`` holds hᵏ / k!."""
    n, m = root.shape[:2]
    for r in range(n):
        total = get(mean, r)
        for k in range(1, (n - 1 - r) // d + 1):
            total += get(powers, k) * get(mean, r + k * d)
        put(predicted, r, total)
        for j in range(m):
            put(moved, (r, j), get(root, (r, j)))
        for k in range(1, (n - 1 - r) // d + 1):
            weight = get(powers, k)
            for j in range(m):
                put(moved, (r, j), get(moved, (r, j)) + weight * get(root, (r + k * d, j)))


@kernel
def _stack(
    moved: Array, jacobian: Array, at_end: Array, h: Array, noise_sd: Array, matrix: Array
) -> None:
    """Write the rows (residual, y, y″, ...) in terms of (ξ, ω). The residual is y′ − J y."""
    (n, m), d, order = moved.shape[:2], len(noise_sd), len(at_end) - 1
    reach = sqrt(get(h, 0))
    for i in range(order, -1, -1):
        for a in range(d):
            r = (1 - i if i < 2 else i) * d + a
            for j in range(m):
                put(matrix, (r, j), get(moved, (i * d + a, j)))
            for j in range(m, m + n):
                put(matrix, (r, j), 0.0)
            for term in range(order + 1 - i):
                put(matrix, (r, m + term * d + a), at_end[i, term] * reach * get(noise_sd, a))
        reach *= get(h, 0)
    for a in range(d):
        for b in range(d):
            slope = get(jacobian, b * d + a)
            for j in range(m):
                put(matrix, (a, j), get(matrix, (a, j)) - slope * get(matrix, (d + b, j)))
            for j in range(m + b, m + n, d):
                put(matrix, (a, j), get(matrix, (a, j)) - slope * get(matrix, (d + b, j)))


@kernel
def _local_error(
    matrix: Array,
    predicted: Array,
    rate: Array,
    mean: Array,
    settings: Settings,
    noise_sd: Array,
    error: Array,
) -> None:
    """Find the squared error in units of the tolerance, and rescale this step's noise to explain its residual."""
    n, d = len(matrix), len(noise_sd)
    m, surprise, squared = n - d, full(0.0), full(0.0)
    for a in range(d):
        of_residual, of_y, residual = full(0.0), full(0.0), get(predicted, d + a) - get(rate, a)
        for j in range(m, m + n):
            of_residual += get(matrix, (a, j)) * get(matrix, (a, j))
            of_y += get(matrix, (d + a, j)) * get(matrix, (d + a, j))
        before, after = get(mean, a) * get(mean, a), get(predicted, a) * get(predicted, a)
        tolerance = settings.atol + settings.rtol * sqrt(
            where_positive(after - before, after, before)
        )
        surprise += residual * residual / of_residual
        squared += residual * residual / of_residual * of_y / (tolerance * tolerance)
    put(error, 0, squared * ((m / d) ** 2 / d))
    scale = (
        sqrt(surprise * (1 / d) + 1e-100)
        if settings.diffusion == 0
        else settings.diffusion**0.5 + full(0.0)
    )
    for a in range(d):
        put(noise_sd, a, get(noise_sd, a) * scale)
    for r in range(n):
        for j in range(m, m + n):
            put(matrix, (r, j), get(matrix, (r, j)) * scale)


@kernel
def _update(
    matrix: Array,
    diagonal: Array,
    predicted: Array,
    rate: Array,
    jacobian: Array,
    span: Array,
    innovation: Array,
    mean: Array,
    root: Array,
) -> None:
    """Condition on a zero residual, in the lanes whose step is accepted."""
    n, d, accepted = len(root), len(innovation), get(span, 1)
    for a in range(d):
        total = get(rate, a) - get(predicted, d + a)
        for b in range(a):
            total -= get(matrix, (a, b)) * get(innovation, b)
        put(innovation, a, total / get(diagonal, a))
    for r in range(d, n):
        target = r - d if r < 2 * d else r
        total = get(predicted, target)
        for b in range(d):
            total += get(matrix, (r, b)) * get(innovation, b)
        put(mean, target, where_positive(accepted, total, get(mean, target)))
        for j in range(r - d + 1):
            entry = get(matrix, (r, d + j)) if d + j < r else get(diagonal, r)
            put(root, (target, j), where_positive(accepted, entry, get(root, (target, j))))
    for a in range(d):
        total = get(rate, a)
        for b in range(d):
            total += get(jacobian, b * d + a) * (get(mean, b) - get(predicted, b))
        put(mean, d + a, where_positive(accepted, total, get(mean, d + a)))
        for j in range(d):
            total = full(0.0)
            for b in range(j, d):
                total += get(jacobian, b * d + a) * get(root, (b, j))
            put(root, (d + a, j), where_positive(accepted, total, get(root, (d + a, j))))


@kernel(inline="always")
def copy(source: Array, target: Array) -> None:
    """Copy between contiguous arrays of lanes."""
    rows, into = source.reshape(-1, WIDTH), target.reshape(-1, WIDTH)
    for i in range(len(rows)):
        put(into, i, get(rows, i))


@kernel
def _first_step(mean: Array, d: int, settings: Settings, lane: int) -> float:
    """Take a step over which no Taylor term is large beside the tolerance."""
    h, order = 0.01 * (settings.end - settings.t0), len(mean) // d - 1
    for a in range(d):
        top = abs(mean[order * d + a, lane])
        h = min(
            h,
            0.5 * ((settings.atol + settings.rtol * abs(mean[a, lane])) / top) ** (1 / (order + 1)),
        )
    return max(h, 1e-9 * (settings.end - settings.t0))


@kernel
def run_filter(
    field: int, taylor: Array, parameters: Array, at_end: Array, settings: Settings, record: Record
) -> tuple[int, Array]:
    """Return the steps recorded (−1 if they do not fit), and each lane's sd factor (NaN if it failed)."""
    order, n = len(at_end) - 1, len(taylor)
    d = n // (order + 1)
    n_in, duration = d + 1 + len(parameters), settings.end - settings.t0
    work = np.zeros((n_in + d + d * d, WIDTH))
    copy(parameters, work[d + 1 : n_in])
    rate = work[n_in : n_in + d]
    jacobian = work[n_in + d :] if settings.is_ek1 else np.zeros((d * d, WIDTH))
    mean, root, moved = taylor.copy(), np.zeros((n, n - d, WIDTH)), np.empty((n, n - d, WIDTH))
    predicted = np.empty((n, WIDTH))
    diagonal = np.empty((n, WIDTH))
    powers = np.ones((order + 1, WIDTH))
    t, wanted, h = np.full(WIDTH, settings.t0), np.full(WIDTH, settings.dt), np.ones((1, WIDTH))
    error = np.zeros((1, WIDTH))
    previous = np.ones(WIDTH)
    surprise = np.zeros(WIDTH)
    going = np.full(WIDTH, duration > 0)
    is_adaptive = settings.dt == 0
    # Each state's noise is in proportion to its largest size so far, so that units do not matter.
    is_scaled, largest = is_adaptive and settings.diffusion == 0, np.zeros((d, WIDTH))
    for lane in range(WIDTH if is_adaptive else 0):
        wanted[lane] = _first_step(mean, d, settings, lane)
    k = 0
    while going.any():
        if k == len(record.span):
            return -1, surprise
        span = record.span[k]
        noise_sd = record.noise_sd[k]
        matrix = record.reflections[k]
        innovation = record.innovation[k]
        for lane in range(WIDTH):
            wanted[lane] = min(wanted[lane], settings.max_step) if is_adaptive else settings.dt
            reached = t[lane] + wanted[lane] if is_adaptive else settings.t0 + (k + 1) * settings.dt
            reached = (
                settings.end
                if settings.end - reached < (0.1 if is_adaptive else 1e-6) * wanted[lane]
                else reached
            )
            work[d, lane], h[0, lane] = reached, reached - t[lane] if going[lane] else duration
            span[0, lane], span[1, lane] = t[lane], h[0, lane] * going[lane]
        for i in range(1, order + 1):
            put(powers, i, get(powers, i - 1) * get(h, 0) * (1 / i))
        copy(mean, record.mean[k])
        copy(root, record.root[k])
        _predict(mean, root, powers, d, predicted, moved)
        for a in range(d):
            put(work, a, get(predicted, a))
            size = sqrt(get(predicted, a) * get(predicted, a))
            size = where_positive(size - get(largest, a), size, get(largest, a))
            put(noise_sd, a, size + settings.atol / settings.rtol if is_scaled else full(1.0))
        call_step(field, work)
        _stack(moved, jacobian, at_end, h, noise_sd, matrix)
        if is_adaptive:
            _local_error(matrix, predicted, rate, mean, settings, noise_sd, error)
        for lane in range(WIDTH):
            if going[lane] and is_adaptive:
                ratio = np.sqrt(error[0, lane]) + 1e-10 if error[0, lane] < np.inf else 1e10
                # Across a jump in f no step is short enough for the tolerance, so very short ones
                # get slack.
                ratio *= 1e-4 if h[0, lane] < 1e-11 * duration else 1.0
                if ratio <= 1:
                    growth = (previous[lane] ** 0.4 / ratio**0.7) ** (1 / (order + 1))
                    previous[lane] = max(ratio, 1e-4)
                else:
                    growth, span[1, lane] = ratio ** (-1 / (order + 1)), 0.0
                wanted[lane] = h[0, lane] * min(5.0, max(0.1, 0.9 * growth))
        _triangulate(matrix, diagonal)
        _update(matrix, diagonal, predicted, rate, jacobian, span, innovation, mean, root)
        k += 1
        for lane in range(WIDTH):
            if span[1, lane] > 0:
                t[lane], going[lane] = work[d, lane], work[d, lane] < settings.end
                for a in range(d):
                    surprise[lane] += innovation[a, lane] ** 2
                    largest[a, lane] = max(largest[a, lane], abs(mean[a, lane]))
            is_stuck = wanted[lane] < 1e-14 * max(duration, abs(t[lane])) or k >= settings.max_steps
            if not surprise[lane] < np.inf or (going[lane] and is_stuck):
                going[lane], surprise[lane] = False, np.nan
    if is_adaptive:
        return k, 1 + 0 * surprise
    # On a fixed grid one diffusion serves all steps, and its maximum-likelihood value just rescales
    # the sds.
    return k, np.sqrt(
        surprise / max(k * d, 1) if settings.diffusion == 0 else settings.diffusion + 0 * surprise
    )
