"""The ready-made models' parameters, and their laws given a path of states.

Values are centred on their midrange and divided by their range, so that the normal priors are
N(0, 1). Every array has the chains on its first axis.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_confreg.arrays import Array

# A precision is Gamma(2, b), and b is Gamma(0.2, 10) in units of the range.
PRECISION_SHAPE, B_SHAPE, B_RATE = 2.0, 0.2, 10.0
# A drawn probability or scale of exactly 0 would have no logarithm.
_SMALLEST = 1e-300
# A mean square residual is known no better than this. A state whose precision nears its inverse
# has collapsed onto values that repeat, where the likelihood has no bound.
_ROUNDING, COLLAPSED = 1e-14, 1e12


class Parameters(NamedTuple):
    """``coefficients`` is (chain, state, regressor); ``scales`` are precisions or Poisson rates."""

    P: Array
    coefficients: Array
    scales: Array
    b: Array

    def take(self, chains: Array) -> Parameters:
        """Pick some chains."""
        return Parameters(*(values[chains] for values in self))

    def sorted_by(self, key: Array) -> Parameters:
        """Put each chain's states in the order of a key."""
        order, chain = np.argsort(key, axis=1), np.arange(len(key))[:, None]
        P = self.P[chain[..., None], order[:, :, None], order[:, None]]
        return Parameters(P, self.coefficients[chain, order], self.scales[chain, order], self.b)

    @classmethod
    def join(cls, several: list[Parameters]) -> Parameters:
        """Put chains, or their successive draws, end to end."""
        return cls(*map(np.concatenate, zip(*several, strict=True)))


class Tallies(NamedTuple):
    """What :func:`sweeps.sweep` counts, with the products made symmetric."""

    moves: Array
    products: Array


@dataclass(frozen=True)
class Family:
    """A ready-made model. A Poisson rate's prior is exponential with ``prior_rate``."""

    n_states: int
    is_poisson: bool
    shares_sigma: bool
    prior_rate: float

    def normal_law(self, tallies: Tallies, scales: Array) -> tuple[Array, Array]:
        """Return the coefficients' mean, and the lower Cholesky factor of their precision."""
        weighted = scales[..., None, None] * tallies.products
        # The first term keeps a collapsed state's matrix positive, despite its rounding.
        prior = _ROUNDING * weighted[..., :1, :1] * weighted.shape[-1] + 1
        precision = weighted[..., :-1, :-1] + prior * np.eye(weighted.shape[-1] - 1)
        mean = np.linalg.solve(precision, weighted[..., :-1, -1:])[..., 0]
        return mean, np.linalg.cholesky(precision)

    def gamma_law(self, tallies: Tallies, coefficients: Array, b: Array) -> tuple[Array, Array]:
        """Return the shape and rate of the scales: of each state's, or of the one that all share."""
        products, count = tallies.products, tallies.products[..., 0, 0]
        if self.is_poisson:
            return 1 + products[..., -1, 0], self.prior_rate + count
        weights = np.concatenate([-coefficients, np.ones_like(coefficients[..., :1])], axis=-1)
        squares = np.einsum("...a,...ab,...b->...", weights, products, weights)
        squares = np.maximum(squares, _ROUNDING * count)
        if self.shares_sigma:
            count, squares = count.sum(-1, keepdims=True), squares.sum(-1, keepdims=True)
        return PRECISION_SHAPE + count / 2, b[..., None] + squares / 2

    def draw(self, tallies: Tallies, old: Parameters, rng: np.random.Generator) -> Parameters:
        """Draw P, the coefficients given the old scales, and then the scales. ``b`` is kept."""
        P = rng.standard_gamma(1 + tallies.moves) + _SMALLEST
        coefficients = old.coefficients
        if not self.is_poisson:
            mean, root = self.normal_law(tallies, old.scales)
            noise = rng.standard_normal((*mean.shape, 1))
            coefficients = mean + np.linalg.solve(root.swapaxes(-1, -2), noise)[..., 0]
        shape, rate = self.gamma_law(tallies, coefficients, old.b)
        scales = rng.standard_gamma(shape) / rate + np.full(old.scales.shape, _SMALLEST)
        return Parameters(P / P.sum(axis=-1, keepdims=True), coefficients, scales, old.b)

    def with_new_b(self, old: Parameters, rng: np.random.Generator) -> Parameters:
        """Draw the rate of the precisions' prior."""
        if self.is_poisson:
            return old
        scales = old.scales[:, :1] if self.shares_sigma else old.scales
        shape = B_SHAPE + PRECISION_SHAPE * scales.shape[1]
        return old._replace(b=rng.standard_gamma(shape, len(scales)) / (B_RATE + scales.sum(1)))

    def log_density(self, tallies: Tallies, old_scales: Array, new: Parameters) -> Array:
        """Return the log-density of what :meth:`draw` gives. With empty tallies it is the prior's.

        The arrays broadcast against each other, on the axes before the states'.
        """
        counts = 1 + tallies.moves
        total = (tallies.moves * np.log(new.P) - special.gammaln(counts)).sum(axis=(-1, -2))
        total = total + special.gammaln(counts.sum(axis=-1)).sum(axis=-1)
        if not self.is_poisson:
            mean, root = self.normal_law(tallies, old_scales)
            z = np.einsum("...ab,...a->...b", root, new.coefficients - mean)
            log_diagonal = np.log(np.diagonal(root, axis1=-1, axis2=-2))
            total = total + (log_diagonal - z**2 / 2).sum(axis=(-1, -2))
        shape, rate = self.gamma_law(tallies, new.coefficients, new.b)
        scales = new.scales[..., : shape.shape[-1]]
        log_gamma = shape * np.log(rate * scales) - rate * scales - special.gammaln(shape)
        return total + (log_gamma - np.log(scales)).sum(axis=-1)
