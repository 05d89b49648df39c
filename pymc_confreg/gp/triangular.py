"""Forward substitution for many right-hand sides. numba has none, and SciPy's holds the GIL."""

import numpy as np

from pymc_confreg.arrays import Array, kernel

_ROWS = 48


@kernel
def row_blocks(factor: Array) -> Array:
    """Pack a lower factor as bands of rows: the part left of the diagonal block, then that block."""
    n = len(factor)
    packed, at = np.empty(n * (n + _ROWS) // 2 + _ROWS**2), 0
    for start in range(0, n, _ROWS):
        stop = min(start + _ROWS, n)
        for first, last in ((0, start), (start, stop)):
            for i in range(start, stop):
                for j in range(first, last):
                    packed[at] = factor[i, j]
                    at += 1
    return packed[:at]


@kernel(fastmath={"contract"})
def solve_lower(packed: Array, values: Array) -> int:
    """Replace ``values``, (row, column), by L⁻¹ values, and count the entries of L that were read.

    BLAS does all but the diagonal blocks.
    """
    (n, columns), at = values.shape, 0
    known = np.zeros((min(_ROWS, n), columns))
    for start in range(0, n, _ROWS):
        count = min(_ROWS, n - start)
        if start:
            np.dot(
                packed[at : at + count * start].reshape(count, start), values[:start], known[:count]
            )
        at += count * start
        for i in range(count):
            total = known[i]
            for k in range(i):
                weight, earlier = packed[at + i * count + k], values[start + k]
                for j in range(columns):
                    total[j] += weight * earlier[j]
            row, inverse = values[start + i], 1 / packed[at + i * count + i]
            for j in range(columns):
                row[j] = (row[j] - total[j]) * inverse
        at += count * count
    return at
