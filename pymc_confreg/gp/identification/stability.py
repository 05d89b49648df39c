"""Keeping a GP transition stable far from its data.

There its steps are flat, and only its linear part acts. The data say little about that part, since
the steps can undo it where the data are. So a prior holds its poles where a linear model has them.
"""

import numpy as np
from scipy import linalg

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification.model import Model

# A pole that is this far past the limit costs half a nat.
_POLE_SD = 0.005
# Draws of a pole have at most the sd that leaves this many between it and the limit.
_SDS_TO_LIMIT = 3.0


def _linear_part(model: Model) -> Array:
    return model.transition.weights[:, 1 : 1 + model.n_states]


def largest_pole(model: Model) -> float:
    """Return the share of a deviation that the linear part keeps from row to row, in the long run."""
    return np.abs(np.linalg.eigvals(_linear_part(model))).max()


def pole_limit(linear: Model) -> float:
    """Allow poles half-way from a linear model's largest to 1. If that is unstable, allow any."""
    largest = largest_pole(linear)
    return float(1 + largest) / 2 if largest < 1 else np.inf


def _poles(model: Model) -> tuple[Array, Array]:
    """Return the poles' sizes, and their slopes by the weights, (pole, weight)."""
    poles, left, right = linalg.eig(_linear_part(model), left=True, check_finite=False)
    phase = np.exp(-1j * np.angle(poles)) / (left.conj() * right).sum(axis=0)
    slopes = np.zeros((len(model.weights), len(poles)))
    of_transition, _ = model.split(slopes)
    of_transition[:, 1 : 1 + len(poles)] = (phase * left.conj()[:, None] * right).real
    return np.abs(poles), slopes.T


def instability(model: Model) -> tuple[Array, Array]:
    """Return how many sds the poles are past the limit, and the slopes of those by the weights."""
    if largest_pole(model) <= model.pole_limit:
        return np.zeros(0), np.zeros((0, len(model.weights)))
    sizes, slopes = _poles(model)
    is_past = sizes > model.pole_limit
    return (sizes[is_past] - model.pole_limit) / _POLE_SD, slopes[is_past] / _POLE_SD


def stabilising_precision(model: Model) -> Array | float:
    """Return a precision of the weights that keeps their draws stable."""
    if model.pole_limit == np.inf:
        return 0.0
    sizes, slopes = _poles(model)
    sds = np.maximum((1 - sizes) / _SDS_TO_LIMIT, _POLE_SD)
    return (slopes.T / sds**2) @ slopes
