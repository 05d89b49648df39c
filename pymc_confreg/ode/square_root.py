"""One step of the ODE filter (EK0 and EK1), in square-root form, for eight solves in lock-step.

The state x stacks the solution and its q derivatives: n = (q + 1) d values, with x = mean + root ·
ξ for a standard normal ξ of m = n − d values. One step writes (residual, x without its first
derivative) as a matrix times (ξ, ω), with ω the step's noise, and makes that matrix triangular by
reflections. Its first d columns then give the update, and the next m the new root. The reflections
are kept: the backward pass only has to undo them, so it inverts nothing, and neither pass needs a
preconditioner.
"""

from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.ode.lanes import WIDTH, full, get, put, sqrt, where_positive


class Record(NamedTuple):
    """What the backward pass needs of each step. ``span`` is (start, length); the length is 0 where rejected."""

    span: Array
    mean: Array
    root: Array
    noise_sd: Array
    reflections: Array
    innovation: Array


@subroutine(allocates=True)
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


@subroutine(inline=True)
def reflect(row: Array, r: int, reflections: Array, i: int) -> None:
    """Apply reflection i, whose vector v has |v|² = 2, to row r."""
    along = full(0.0)
    for j in range(i, reflections.shape[1]):
        along += get(row, (r, j)) * get(reflections, (i, j))
    for j in range(i, reflections.shape[1]):
        put(row, (r, j), get(row, (r, j)) - along * get(reflections, (i, j)))


@subroutine
def triangulate(matrix: Array, diagonal: Array) -> None:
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


@subroutine
def predict(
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


@subroutine
def stack(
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


@subroutine
def local_error(
    matrix: Array,
    predicted: Array,
    rate: Array,
    tolerances: Array,
    diffusion: float,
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
        tolerance = get(tolerances, a)
        surprise += residual * residual / of_residual
        squared += residual * residual / of_residual * of_y / (tolerance * tolerance)
    put(error, 0, squared * ((m / d) ** 2 / d))
    scale = sqrt(surprise * (1 / d) + 1e-100) if diffusion == 0 else full(diffusion**0.5)
    for a in range(d):
        put(noise_sd, a, get(noise_sd, a) * scale)
    for r in range(n):
        for j in range(m, m + n):
            put(matrix, (r, j), get(matrix, (r, j)) * scale)


@subroutine
def update(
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


@subroutine(inline=True)
def copy(source: Array, target: Array) -> None:
    """Copy rows of lanes."""
    for i in range(len(source)):
        put(target, i, get(source, i))


@subroutine
def restart(mean: Array, root: Array, outputs: Array, d: int, is_ek1: bool, lane: int) -> None:
    """Give one lane the derivatives that the field has now: y′ = f, y″ = J f + ∂f/∂t, and 0 beyond.

    ``outputs`` are the field's. The error of y is kept, so the backward pass needs no other case.
    """
    for r in range(d, len(mean)):
        a, lower = r % d, r - r % d - d
        mean[r, lane] = outputs[a, lane] if r < 2 * d else 0.0
        for j in range(root.shape[1]):
            root[r, j, lane] = 0.0
        for b in range(d if r < 3 * d else 0):
            slope = outputs[d + b * d + a, lane]
            mean[r, lane] += slope * mean[d + b, lane] if r >= 2 * d else 0.0
            for j in range(d if is_ek1 else 0):
                root[r, j, lane] += slope * root[lower + b, j, lane]
        if 2 * d <= r < 3 * d:
            curvature = mean[r, lane] + outputs[d + d * d + a, lane]
            mean[r, lane] = curvature if np.isfinite(curvature) else 0.0
