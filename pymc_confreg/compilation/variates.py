"""The commonest variates, which are the limit on a rollout's speed. Invalid parameters give NaN.

Bits come from SFC64 streams that the generator seeds. They advance together, which vectorises. The
normal is the ziggurat of Marsaglia and Tsang (2000), with more layers than NumPy's and no branch
for the sign. Where two scenarios share their noise, gamma, Poisson and truncated variates all come from the
generator, which keeps them in step.
"""

import math

import numpy as np
import scipy

from pymc_confreg.arrays import WANTS_KERNELS, Array, kernel, read_only, subroutine
from pymc_confreg.compilation import machine
from pymc_confreg.coupling import SharedNoise

_STREAMS = 64
# Kernels draw rows of this many values: two steps of a stream, while it is in registers.
ROW = 2 * _STREAMS
# Below this many values, seeding the streams costs more than they save.
_FEWEST = 4096
# A log-density that changes by less than this between two limits is flat.
_FLAT_TILT = 1e-12
_LAYERS = 1024
# So many normals take less time than one quantile of a truncated normal.
_TRUNCATION_TRIES = 8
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
_HEIGHTS = np.exp(-(_EDGES**2) / 2)


def new_streams(rng: np.random.Generator) -> Array:
    """Seed the streams: each of SFC64's four words, for all of them in turn."""
    return rng.integers(0, 1 << 64, 4 * _STREAMS, dtype=np.uint64)


def _rows(size: int) -> Array:
    """Make room for at least ``size`` values."""
    return machine.aligned(math.ceil(size / ROW) * ROW).reshape(-1, ROW)


@subroutine(inline=True)
def _next_word(streams: Array, j: int) -> int:
    """Take one step of one stream."""
    a = streams[j]
    b = streams[_STREAMS + j]
    c = streams[2 * _STREAMS + j]
    counter = streams[3 * _STREAMS + j]
    word = a + b + counter
    streams[j] = b ^ (b >> 11)
    streams[_STREAMS + j] = c + (c << 3)
    streams[2 * _STREAMS + j] = ((c << 24) | (c >> 40)) + word
    streams[3 * _STREAMS + j] = counter + np.uint64(1)
    return word


@subroutine(inline=True)
def _share(word: int) -> float:
    """Make a uniform on [0, 1) of the top 52 bits."""
    return machine.float_from_bits((word >> 12) | np.uint64(0x3FF << 52)) - 1


@subroutine(inline=True)
def _fill_words(streams: Array, words: Array) -> None:
    for j in range(_STREAMS):
        first = _next_word(streams, j)
        second = _next_word(streams, j)
        words[j] = first
        words[_STREAMS + j] = second


@kernel
def _fill_uniform(streams: Array, rows: Array) -> None:
    words = np.empty(ROW, np.uint64)
    for i in range(len(rows)):
        _fill_words(streams, words)
        for j in range(ROW):
            rows[i, j] = _share(words[j])


def uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw an array of uniforms on [0, 1)."""
    size = math.prod(shape)
    if size < _FEWEST or not WANTS_KERNELS.get():
        return rng.random(shape)
    rows = _rows(size)
    _fill_uniform(new_streams(rng), rows)
    return rows.reshape(-1)[:size].reshape(shape)


def standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw an array of standard normals."""
    size = math.prod(shape)
    if size < _FEWEST or not WANTS_KERNELS.get():
        return rng.standard_normal(shape)
    rows = _rows(size)
    _fill_normal(new_streams(rng), rows)
    return rows.reshape(-1)[:size].reshape(shape)


@kernel
def _fill_normal(streams: Array, rows: Array) -> None:
    words = np.empty(ROW, np.uint64)
    for i in range(len(rows)):
        fill_normal_row(streams, words, rows[i])


@subroutine
def fill_normal_row(streams: Array, words: Array, row: Array) -> None:
    """Draw ``ROW`` standard normals. ``words`` is room for as many words."""
    _fill_words(streams, words)
    for j in range(ROW):
        row[j] = _across(words[j])
    for first in range(0, ROW, 8):
        doubtful = machine.scale_four(row, words, first, _EDGES, _LAYERS - 1)
        doubtful |= machine.scale_four(row, words, first + 4, _EDGES, _LAYERS - 1) << 4
        if machine.is_rare(doubtful != 0):
            for j in range(first, first + 8):
                if doubtful >> (j - first) & 1:
                    row[j] = _settled(streams, _layer(words[j]), row[j])


@subroutine(inline=True)
def _layer(word: int) -> np.uint64:
    return word & np.uint64(_LAYERS - 1)


@subroutine(inline=True)
def _across(word: int) -> float:
    """Make a uniform that is symmetric about 0, of bits that do not choose the layer."""
    return 2 * _share(word) - (1 - 2.0**-52)


@subroutine(inline=True)
def _settled(streams: Array, layer: np.uint64, x: float) -> float:
    """Keep a point near the end of its layer if it is under the curve, or else draw afresh."""
    while True:
        if layer == 0:
            return math.copysign(_in_tail(streams), x)
        above = layer + np.uint64(1)
        rise = _share(_next_word(streams, 0)) * (_HEIGHTS[above] - _HEIGHTS[layer])
        if _HEIGHTS[layer] + rise < math.exp(-x * x / 2):
            return x
        word = _next_word(streams, 0)
        layer = _layer(word)
        x = _across(word) * _EDGES[layer]
        if abs(x) < _EDGES[layer + np.uint64(1)]:
            return x


@subroutine(inline=True)
def _in_tail(streams: Array) -> float:
    """Draw a normal beyond the lowest layer, as Marsaglia (1964) does."""
    while True:
        excess = -math.log(1 - _share(_next_word(streams, 0))) / _TAIL
        if -2 * math.log(1 - _share(_next_word(streams, 0))) > excess * excess:
            return _TAIL + excess


def _flat(parameter: Array, shape: tuple[int, ...]) -> Array:
    return read_only(
        parameter if np.shape(parameter) == shape else np.broadcast_to(parameter, shape)
    ).reshape(-1)


def truncated_normal(rng: np.random.Generator, shape: tuple[int, ...], *law: Array) -> Array:
    """Draw normals of a (mean, sd, lower, upper): a few plain tries, and inversion for the rest."""
    parameters = [_flat(parameter, shape) for parameter in law]
    if isinstance(rng, SharedNoise) or math.prod(shape) < _FEWEST or not WANTS_KERNELS.get():
        values = np.full(math.prod(shape), np.nan)
    else:
        values = _try_truncated(new_streams(rng), *parameters)
    left = np.flatnonzero(np.isnan(values))
    values[left] = _truncated_quantiles(rng.random(len(left)), *(one[left] for one in parameters))
    return values.reshape(shape)


def _truncated_quantiles(share: Array, mean: Array, sd: Array, lower: Array, upper: Array) -> Array:
    """Invert in logarithms, mirrored to the left of the mean, where far tails stay exact."""
    is_mirrored = lower - mean > mean - upper
    scale = np.where(is_mirrored, -sd, sd)
    from_lower = scipy.special.log_ndtr((lower - mean) / scale) + np.log1p(-share)
    from_upper = scipy.special.log_ndtr((upper - mean) / scale) + np.log(share)
    values = mean + scale * scipy.special.ndtri_exp(np.logaddexp(from_lower, from_upper))
    # Limits that are a sliver of the sd apart leave the inversion no digits, and the law is flat.
    with np.errstate(invalid="ignore"):
        tilt = (upper - lower) * np.maximum(upper - mean, mean - lower)
        values = np.where(tilt < _FLAT_TILT * sd**2, lower + share * (upper - lower), values)
    is_valid = (sd > 0) & np.isfinite(sd) & (lower < upper) & np.isfinite(values)
    return np.where(is_valid, values.clip(lower, upper), np.nan)


@kernel
def _try_truncated(streams: Array, mean: Array, sd: Array, lower: Array, upper: Array) -> Array:
    """Take the first normal that is within the limits; NaN if none of the tries is."""
    values = np.full(len(mean), np.nan)
    words, row = np.empty(ROW, np.uint64), np.empty(ROW)
    n_used = ROW
    for i in range(len(values)):
        for _ in range(_TRUNCATION_TRIES if sd[i] > 0 else 0):
            if n_used == ROW:
                fill_normal_row(streams, words, row)
                n_used = 0
            value = mean[i] + sd[i] * row[n_used]
            n_used += 1
            if lower[i] < value < upper[i]:
                values[i] = value
                break
    return values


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
