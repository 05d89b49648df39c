"""The q-times integrated Wiener process over one step, of length 1.

Its driving noise is expanded in orthonormal Legendre polynomials. The first q + 1 terms fix the
state at the end of the step; the later ones move only the path in between, which is how outputs
come free of the step grid.
"""

import functools

import numpy as np
from numpy.polynomial import legendre

from pymc_confreg.arrays import Array


@functools.cache
def noise_tables(order: int) -> tuple[Array, Array]:
    """Return each term's effect on each derivative at the end, and on the path, as a Legendre series in 2θ − 1."""
    # The terms left out carry under 1% of the variance between two grid points, and none of that at
    # them.
    n_terms = order + 1 + (12 if order == 1 else 6)
    terms = np.diag(np.sqrt(2 * np.arange(n_terms) + 1.0))
    integral = lambda times: legendre.legint(terms, times, lbnd=-1, scl=0.5)
    at_end = np.array([integral(order + 1 - i).sum(axis=0)[: order + 1] for i in range(order + 1)])
    at_end[np.add.outer(np.arange(order + 1), np.arange(order + 1)) > order] = 0
    return at_end, np.ascontiguousarray(integral(order + 1).T)
