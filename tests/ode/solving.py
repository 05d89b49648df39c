"""One problem through either solver."""

import numpy as np
import pytensor
import pytensor.tensor as pt

import pymc_confreg as cr
from tests.compilation.running import PYTENSOR


def by_solve(f, **options):
    return cr.ode.solve(f, **options).eval(mode=PYTENSOR)


def by_filter(f, **options):
    return cr.simulate(cr.from_ode(None, f, **options), 1, random_seed=0)["y"].values[0]


BOTH = [by_solve, by_filter]


def assert_gradient(solution, point, rtol=1e-4):
    """Hold the gradient of a weighted sum of ``solution(theta)`` against central differences."""
    point = np.array(point, dtype=float)
    theta = pt.vector(shape=point.shape)
    y = solution(theta)
    weights = np.random.default_rng(0).uniform(
        0.5, 1.5, y.eval({theta: point}, mode=PYTENSOR).shape
    )
    total = (weights * y).sum()
    function = pytensor.function([theta], [total, pytensor.grad(total, theta)], mode=PYTENSOR)
    steps = 1e-4 * np.abs(point)
    changes = [(function(point + h)[0] - function(point - h)[0]) / 2 for h in np.diag(steps)]
    largest = np.abs(changes).max()
    np.testing.assert_allclose(function(point)[1] * steps, changes, rtol=rtol, atol=rtol * largest)
