"""Standard normal variates, the limit on every rollout's speed.

This is the ziggurat of Marsaglia and Tsang (2000) on an SFC64 stream seeded by the generator. It beats
NumPy's by making the bits inline, by taking the sign without a branch, and by having more layers.
"""

import math

import numpy as np
from scipy import special

from pymc_confreg.arrays import Array, kernel

_LAYERS = 1024
# Where the tail starts: the value at which the layers, of equal area, close exactly at the mode.
_TAIL = 4.038849846109505


def _layer_edges() -> Array:
    height = math.exp(-(_TAIL**2) / 2)
    area = _TAIL * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    edges = [area / height, _TAIL]
    for _ in range(_LAYERS - 2):
        height += area / edges[-1]
        edges.append(math.sqrt(-2 * math.log(height)))
    return np.array([*edges, 0.0])


_EDGES = _layer_edges()


def standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw an array of standard normals."""
    size = math.prod(shape)
    if size < 4096:
        return rng.standard_normal(shape)
    values = np.empty(size)
    doubtful, layers = _place_in_layers(rng.integers(0, 1 << 64, 4, dtype=np.uint64), values, _EDGES)
    x = values[doubtful]
    top, bottom = np.exp(-(_EDGES[layers + 1] ** 2) / 2), np.exp(-(_EDGES[layers] ** 2) / 2)
    under_curve = bottom + rng.random(len(x)) * (top - bottom) < np.exp(-(x**2) / 2)
    # A rejected point starts afresh, which is the same as taking a normal from anywhere else.
    redrawn = np.where(under_curve, x, rng.standard_normal(len(x)))
    in_tail = layers == 0
    tail_mass = special.ndtr(-_TAIL) * (1 - rng.random(in_tail.sum()))
    redrawn[in_tail] = np.copysign(special.ndtri(tail_mass), x[in_tail])
    values[doubtful] = redrawn
    return values.reshape(shape)


@kernel
def _place_in_layers(seed: Array, values: Array, edges: Array) -> tuple[Array, Array]:
    """Fill ``values`` with uniform points of the layers. Return those not surely under the curve."""
    a, b, c, counter = seed[0], seed[1], seed[2], seed[3]
    doubtful = np.empty(len(values), np.int64)
    count = 0
    for i in range(len(values)):
        bits = a + b + counter
        counter += np.uint64(1)
        a, b, c = b ^ (b >> 11), c + (c << 3), ((c << 24) | (c >> 40)) + bits
        layer = bits & np.uint64(_LAYERS - 1)
        x = ((np.int64(bits) >> 11) + 0.5) * 2.0**-52 * edges[layer]
        values[i] = x
        if abs(x) >= edges[layer + np.uint64(1)]:
            doubtful[count] = i * _LAYERS + np.int64(layer)
            count += 1
    return doubtful[:count] // _LAYERS, doubtful[:count] % _LAYERS
