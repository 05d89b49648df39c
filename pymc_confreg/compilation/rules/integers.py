"""Booleans and narrow integers, which are computed in a wider type and then brought back."""

import numpy as np
from pytensor.graph.basic import Apply

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.graph import Value, elementwise


def in_type(value: Value, node: Apply) -> Value:
    """Give the result of arithmetic the value that it has in the type of a node's output."""
    dtype = np.dtype(node.outputs[0].dtype)
    if dtype.kind == "b":
        return elementwise(np.not_equal, value, 0)
    if dtype.kind not in "iu" or dtype.itemsize == np.dtype(np.int64).itemsize:
        return value
    limits = np.iinfo(dtype)
    return elementwise(wrap, value, limits.min, limits.max - limits.min + 1)


def wrap(x: Array, lowest: Array, period: Array) -> Array:
    """Overflow as integers do. NaN stays NaN."""
    # Overflow is rare, and looking for it costs far less than dividing.
    if not (np.any(x < lowest) or np.any(x >= lowest + period)):
        return x
    return x - period * ((x - lowest) // period)
