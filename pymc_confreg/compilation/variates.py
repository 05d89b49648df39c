"""The commonest variates, which are the limit on a rollout's speed. Invalid parameters give NaN.

Bits come from SFC64 streams that the generator seeds. They advance together, which vectorises. The
normal is the ziggurat of Marsaglia and Tsang (2000), with more layers than NumPy's and no branch
for the sign. Where two scenarios share their noise, gamma and Poisson variates all come from the
generator, which keeps them in step.
"""

import math

import numpy as np
import scipy

from pymc_confreg.arrays import WANTS_KERNELS, Array, kernel, read_only
from pymc_confreg.compilation import machine
from pymc_confreg.coupling import SharedNoise

_STREAMS = 64
# Below this many values, seeding the streams costs more than they save.
_FEWEST = 4096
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


def _streams(rng: np.random.Generator, size: int) -> tuple[Array, Array]:
    """Seed the streams, and make room for at least ``size`` values, a column for each stream."""
    return rng.integers(0, 1 << 64, 4 * _STREAMS, dtype=np.uint64), np.empty(
        (math.ceil(size / _STREAMS), _STREAMS)
    )


@kernel(inline="always")
def _advance(state: Array, bits: Array, uniforms: Array) -> None:
    """Take one step of every stream. The uniforms use the top 52 bits."""
    for j in range(_STREAMS):
        a, b, c, counter = (
            state[j],
            state[_STREAMS + j],
            state[2 * _STREAMS + j],
            state[3 * _STREAMS + j],
        )
        bits[j] = word = a + b + counter
        state[j] = b ^ (b >> 11)
        state[_STREAMS + j] = c + (c << 3)
        state[2 * _STREAMS + j] = ((c << 24) | (c >> 40)) + word
        state[3 * _STREAMS + j] = counter + np.uint64(1)
        uniforms[j] = machine.float_from_bits((word >> 12) | np.uint64(0x3FF << 52)) - 1


@kernel
def _fill_uniform(state: Array, values: Array) -> None:
    bits = np.empty(_STREAMS, np.uint64)
    for i in range(len(values)):
        _advance(state, bits, values[i])


def uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw an array of uniforms on [0, 1)."""
    size = math.prod(shape)
    if size < _FEWEST or not WANTS_KERNELS.get():
        return rng.random(shape)
    state, values = _streams(rng, size)
    _fill_uniform(state, values)
    return values.reshape(-1)[:size].reshape(shape)


def standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw an array of standard normals."""
    size = math.prod(shape)
    if size < _FEWEST or not WANTS_KERNELS.get():
        return rng.standard_normal(shape)
    state, values = _streams(rng, size)
    doubtful, layers = _place_in_layers(state, values, _EDGES)
    values = values.reshape(-1)
    x = values[doubtful]
    top, bottom = np.exp(-(_EDGES[layers + 1] ** 2) / 2), np.exp(-(_EDGES[layers] ** 2) / 2)
    under_curve = bottom + rng.random(len(x)) * (top - bottom) < np.exp(-(x**2) / 2)
    # A rejected point starts afresh, which is the same as taking a normal from anywhere else.
    redrawn = np.where(under_curve, x, rng.standard_normal(len(x)))
    in_tail = layers == 0
    tail_mass = scipy.special.ndtr(-_TAIL) * (1 - rng.random(in_tail.sum()))
    redrawn[in_tail] = np.copysign(scipy.special.ndtri(tail_mass), x[in_tail])
    values[doubtful] = redrawn
    return values[:size].reshape(shape)


@kernel
def _place_in_layers(state: Array, values: Array, edges: Array) -> tuple[Array, Array]:
    """Fill ``values`` with uniform points of the layers. Return those not surely under the curve."""
    # Arrays made here are known not to overlap, which the compiler needs to see.
    state, bits, uniforms = state.copy(), np.empty(_STREAMS, np.uint64), np.empty(_STREAMS)
    doubtful, count = np.empty(values.size, np.int64), 0
    for i in range(len(values)):
        row = values[i]
        _advance(state, bits, uniforms)
        for j in range(_STREAMS):
            layer = bits[j] & np.uint64(_LAYERS - 1)
            row[j] = x = (2 * uniforms[j] - (1 - 2.0**-52)) * edges[layer]
            if abs(x) >= edges[layer + np.uint64(1)]:
                doubtful[count] = (i * _STREAMS + j) * _LAYERS + np.int64(layer)
                count += 1
    return doubtful[:count] // _LAYERS, doubtful[:count] % _LAYERS


def _flat(parameter: Array, shape: tuple[int, ...]) -> Array:
    return read_only(
        parameter if np.shape(parameter) == shape else np.broadcast_to(parameter, shape)
    ).reshape(-1)


def standard_gamma(rng: np.random.Generator, shape: tuple[int, ...], alpha: Array) -> Array:
    """Draw gamma variates of scale 1: one try of Marsaglia and Tsang's method, and NumPy for the rest."""
    alpha = _flat(alpha, shape)
    if isinstance(rng, SharedNoise) or not WANTS_KERNELS.get():
        values = np.full(alpha.shape, -1.0)
    else:
        values = standard_normal(rng, alpha.shape)
        _try_gamma(alpha, values, uniform(rng, alpha.shape))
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
        accepted = uniforms[i] < 1 - 0.0331 * (z * z) ** 2 or np.log(
            uniforms[i]
        ) < z * z / 2 + d * (1 - v + np.log(v))
        values[i] = d * v if alpha[i] >= 1 and v > 0 and accepted else -1.0


def poisson(rng: np.random.Generator, shape: tuple[int, ...], mean: Array) -> Array:
    """Draw Poisson variates: by inversion for small means, and by NumPy for the rest."""
    mean = _flat(mean, shape)
    if isinstance(rng, SharedNoise) or not WANTS_KERNELS.get():
        values = np.full(mean.shape, -1.0)
    else:
        values = uniform(rng, mean.shape)
        _invert_poisson(mean, values)
    if len(left := np.flatnonzero(values < 0)):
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
        for k in range(1, 110, 4):
            going, inverses = 0, (1 / k, 1 / (k + 1), 1 / (k + 2), 1 / (k + 3))
            for i in range(len(count)):
                term, left, passed = mass[i], rest[i], count[i]
                for inverse in inverses:
                    passed += 1.0 if left > 0 else 0.0
                    term *= rate[i] * inverse
                    left -= term
                mass[i], rest[i], count[i] = term, left, passed
                going += left > 0
            if not going:
                break
