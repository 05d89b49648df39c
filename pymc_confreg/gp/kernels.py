"""Stationary kernels of unit amplitude, on inputs that are already divided by their length scales."""

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.compilation import machine

KERNELS = ("se", "matern32", "matern52")
VECTORISED = {"contract", "reassoc"}
# The exponential's range reduction must not be reassociated.
IN_ORDER = {"contract"}
vectorised = kernel(fastmath=VECTORISED)
in_order = kernel(fastmath=IN_ORDER)


@in_order
def correlate(kind: int, values: Array) -> None:
    """Turn squared distances into correlations, in place."""
    if kind == 0:
        for i in range(len(values)):
            values[i] = machine.exp(-0.5 * values[i])
        return
    factor, curved = (3.0, 0.0) if kind == 1 else (5.0, 1 / 3)
    for i in range(len(values)):
        r = np.sqrt(factor * values[i])
        values[i] = (1 + r + curved * r * r) * machine.exp(-r)


@in_order
def slopes(kind: int, values: Array) -> None:
    """Turn squared distances s into −2 dk/ds, in place."""
    for i in range(len(values)):
        r = np.sqrt((3.0 if kind == 1 else 5.0) * values[i])
        decay = machine.exp(-0.5 * values[i] if kind == 0 else -r)
        values[i] = decay * (1.0 if kind == 0 else 3.0 if kind == 1 else 5 / 3 * (1 + r))


@kernel
def squared_distances(a: Array, b: Array) -> Array:
    """Compare the columns of two (input, point) arrays."""
    distances = np.zeros((a.shape[1], b.shape[1]))
    for i in range(a.shape[1]):
        row = distances[i]
        for axis in range(len(a)):
            here, others = a[axis, i], b[axis]
            for j in range(len(row)):
                row[j] += (here - others[j]) * (here - others[j])
    return distances


@kernel
def gram(kind: int, a: Array, b: Array) -> Array:
    """Return the correlations between the columns of two (input, point) arrays."""
    matrix = squared_distances(a, b)
    correlate(kind, matrix.reshape(-1))
    return matrix
