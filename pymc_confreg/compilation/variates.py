"""The commonest variates, which are the limit on a rollout's speed. Invalid parameters give NaN.

The normal is the ziggurat of Marsaglia and Tsang (2000) on an SFC64 stream seeded by the generator. It beats
NumPy's by making the bits inline, by taking the sign without a branch, and by having more layers.
"""

import math

import numpy as np
from scipy import special

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.compilation import machine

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


def _flat(parameter: Array, shape: tuple[int, ...]) -> Array:
    return np.array(np.broadcast_to(parameter, shape), dtype=float, order="C").reshape(-1)


def standard_gamma(rng: np.random.Generator, shape: tuple[int, ...], alpha: Array) -> Array:
    """Draw gamma variates of scale 1: one try of Marsaglia and Tsang's method, and NumPy for the rest."""
    alpha = _flat(alpha, shape)
    values = standard_normal(rng, alpha.shape)
    _try_gamma(alpha, values, rng.random(len(alpha)))
    left = np.flatnonzero(values < 0)
    values[left] = rng.standard_gamma(np.where(alpha[left] > 0, alpha[left], np.nan))
    return values.reshape(shape)


@kernel
def _try_gamma(alpha: Array, values: Array, uniforms: Array) -> None:
    """Turn normals into gamma variates in place; −1 where the try is rejected."""
    for i in range(len(values)):
        d, z = alpha[i] - 1 / 3, values[i]
        root = 1 + z / np.sqrt(9 * d)
        v = root * root * root
        accepted = uniforms[i] < 1 - 0.0331 * (z * z) ** 2 or np.log(uniforms[i]) < z * z / 2 + d * (1 - v + np.log(v))
        values[i] = d * v if alpha[i] >= 1 and v > 0 and accepted else -1.0


def poisson(rng: np.random.Generator, shape: tuple[int, ...], mean: Array) -> Array:
    """Draw Poisson variates: by inversion for small means, and by NumPy for the rest."""
    mean = _flat(mean, shape)
    values = rng.random(len(mean))
    _invert_poisson(mean, values)
    left = np.flatnonzero(values < 0)
    valid = (mean[left] >= 0) & (mean[left] < 1e18)
    values[left] = np.where(valid, rng.poisson(np.where(valid, mean[left], 0)), np.nan)
    return values.reshape(shape)


@kernel
def _invert_poisson(mean: Array, values: Array) -> None:
    """Turn uniforms into counts in place; −1 where the mean is not small. A tile goes in step, so it vectorises."""
    mass, rest = np.empty(64), np.empty(64)
    for first in range(0, len(values), 64):
        rate, count = mean[first : first + 64], values[first : first + 64]
        for i in range(len(count)):
            small = (rate[i] >= 0) & (rate[i] < 30)
            mass[i] = machine.exp(-rate[i]) if small else 0.0
            rest[i], count[i] = count[i] - mass[i] if small else -1.0, 0.0 if small else -1.0
        for k in range(1, 110):
            going, inverse = 0, 1 / k
            for i in range(len(count)):
                going += rest[i] > 0
                count[i] += 1.0 if rest[i] > 0 else 0.0
                mass[i] *= rate[i] * inverse
                rest[i] -= mass[i]
            if not going:
                break
