"""A Gaussian process in weight space: a linear function plus a sum of smooth steps.

f(z) = W [z, tanh(Rz)], with fixed ridges R and independent normal priors on W. A row of steps along
one direction makes a GP on that coordinate, and steps in random directions make a GP on all of them
(Neal 1996). Far from the data the steps are flat, so f is as stable there as its linear part.
"""

from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.compilation import machine
from pymc_confreg.gp.kernels import IN_ORDER, VECTORISED

# States and data are standardised, so this says little about a linear coefficient.
LINEAR_SD = 3.0
_STEPS_PER_DIRECTION = 8
# A step in a random direction rises over about two sds of the data.
_JOINT_STEEPNESS = 0.9
_OUTERMOST_QUANTILE = 0.002


class Function(NamedTuple):
    """A function of z = (1, states, inputs). It reads as many of those as ``ridges`` has rows.

    ``weights`` and ``prior_sd`` are (result, feature). The features of one ``family`` share an
    amplitude for each result, which is learned from around ``usual_sd``; family 0 is linear.
    """

    ridges: Array
    weights: Array
    prior_sd: Array
    usual_sd: Array
    family: Array

    @classmethod
    def linear(cls, weights: Array) -> Function:
        """Make one that has no steps."""
        width = weights.shape[1]
        sd = np.full(weights.shape, LINEAR_SD)
        return cls(np.zeros((width, 0)), weights.copy(), sd, sd, np.zeros(width, dtype=int))

    @property
    def width(self) -> int:
        """The number of entries of z that it reads."""
        return len(self.ridges)

    @property
    def n_steps(self) -> int:
        """The number of its steps."""
        return self.ridges.shape[1]

    def with_steps(self, families: list[Array], amplitude: Array) -> Function:
        """Add families of ridges, (step, z). Their weights start at 0, so the function stays the same."""
        ridges = np.vstack([self.ridges.T, *families]).T.copy()
        n_new = ridges.shape[1] - self.n_steps
        sd = np.repeat(amplitude[:, None], n_new, axis=1)
        numbers = self.family.max() + 1 + np.arange(len(families))
        return Function(
            ridges,
            np.hstack([self.weights, np.zeros_like(sd)]),
            np.hstack([self.prior_sd, sd]),
            np.hstack([self.usual_sd, sd]),
            np.append(self.family, np.repeat(numbers, [len(family) for family in families])),
        )


def steps_along(direction: Array, points: Array) -> Array:
    """Space steps evenly over the range of ``points``, (point, z), in one direction."""
    along = points @ direction
    low, high = np.quantile(along, [_OUTERMOST_QUANTILE, 1 - _OUTERMOST_QUANTILE])
    # On two values, as of a switch, every function is linear.
    if len(np.unique(along)) <= 2 or low == high:
        return np.zeros((0, len(direction)))
    centres, spacing = np.linspace(low, high, _STEPS_PER_DIRECTION, retstep=True)
    ridges = np.tile(direction, (len(centres), 1))
    ridges[:, 0] -= centres
    return ridges / spacing


def steps_at_random(count: int, points: Array, rng: np.random.Generator) -> Array:
    """Put steps in random directions through random points, so that coordinates can interact."""
    ridges = rng.normal(size=(count, points.shape[1]))
    ridges[:, 0] = 0
    along = points @ ridges.T
    ridges[:, 0] = -along[rng.integers(len(points), size=count), np.arange(count)]
    return _JOINT_STEEPNESS * ridges / along.std(axis=0)[:, None]


@subroutine(fastmath=IN_ORDER)
def fill_features(ridges: Array, z: Array, features: Array) -> None:
    """Compute the features of one point."""
    width, n_steps = ridges.shape
    steps = features[width:]
    for i in range(width):
        features[i] = z[i]
    for j in range(n_steps):
        steps[j] = ridges[0, j]
    for i in range(1, width):
        for j in range(n_steps):
            steps[j] += ridges[i, j] * z[i]
    for j in range(n_steps):
        steps[j] = machine.tanh(steps[j])


@subroutine(fastmath=VECTORISED)
def linearise(ridges: Array, weights: Array, features: Array, values: Array, slopes: Array) -> None:
    """Compute the values at a point, and their slopes by the entries of z after the 1."""
    width, n_steps = ridges.shape
    steps = features[width:]
    for row in range(len(weights)):
        value = 0.0
        for j in range(len(features)):
            value += weights[row, j] * features[j]
        values[row] = value
        heights = weights[row, width:]
        for i in range(slopes.shape[1]):
            slope = weights[row, 1 + i]
            for j in range(n_steps):
                slope += heights[j] * (1 - steps[j] * steps[j]) * ridges[1 + i, j]
            slopes[row, i] = slope


@subroutine(fastmath=IN_ORDER)
def _add_values(ridges: Array, weights: Array, z: Array, step: Array, values: Array) -> None:
    """Add each lane's own function at its own point. Lanes are last; ``step`` is work space."""
    width, n_steps = ridges.shape
    lanes = len(step)
    for j in range(width + n_steps):
        if j < width:
            for lane in range(lanes):
                step[lane] = z[j, lane]
        else:
            for lane in range(lanes):
                step[lane] = ridges[0, j - width]
            for i in range(1, width):
                slope = ridges[i, j - width]
                if slope != 0:
                    for lane in range(lanes):
                        step[lane] += slope * z[i, lane]
            for lane in range(lanes):
                step[lane] = machine.tanh(step[lane])
        for row in range(len(values)):
            for lane in range(lanes):
                values[row, lane] += weights[row, j, lane] * step[lane]


@kernel
def add_along(ridges: Array, weights: Array, z: Array, values: Array) -> None:
    """Add f(z[k]) to ``values[k]`` for each k in turn. Both are (time, entry, lane)."""
    step = np.empty(z.shape[2])
    for k in range(len(values)):
        _add_values(ridges, weights, z[k], step, values[k])


@kernel
def iterate(ridges: Array, weights: Array, z: Array) -> None:
    """Add f(z[k]) to the states in ``z[k + 1]``, which hold their noise until then."""
    step = np.empty(z.shape[2])
    for k in range(len(z) - 1):
        _add_values(ridges, weights, z[k], step, z[k + 1, 1 : 1 + len(weights)])
