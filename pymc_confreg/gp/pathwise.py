"""Approximate functions whose cost per step stays the same (Wilson et al. 2020).

A draw g of the prior is a sum of random waves. With the basis Z and the posterior's draw f(Z) there,
f(x) = g(x) + k(x, Z) k(Z, Z)⁻¹ (f(Z) − g(Z)). So only what the data leave open is approximated.
"""

import functools

import numpy as np
from scipy import linalg, stats

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.variates import standard_normal
from pymc_confreg.gp.functions import Functions
from pymc_confreg.gp.kernels import gram
from pymc_confreg.gp.process import GaussianProcess

N_FREQUENCIES = 512
# A Matérn kernel's spectrum is Student's t, with these degrees of freedom.
_SPECTRAL_FREEDOM = {"matern32": 3, "matern52": 5}
_TAIL_EMPHASIS = 3
# The multiplications that one cosine or exponential is worth.
_FUNCTION_COST = 20


@functools.cache
def _spectrum(kernel: str, n_inputs: int) -> tuple[Array, Array]:
    """Return the sizes of the frequencies, one from each stratum of the spectrum, and their heights.

    What the data leave open lies in the spectrum's tail, so its strata are finest there.
    """
    beyond = np.linspace(0, 1, N_FREQUENCIES + 1) ** _TAIL_EMPHASIS
    middles = (beyond[1:] + beyond[:-1]) / 2
    if freedom := _SPECTRAL_FREEDOM.get(kernel):
        radii = np.sqrt(n_inputs * stats.f.isf(middles, n_inputs, freedom))
    else:
        radii = stats.chi.isf(middles, n_inputs)
    return radii, np.sqrt(np.diff(beyond))


class PathwiseFunctions(Functions):
    """Functions that are drawn whole."""

    def __init__(
        self, gp: GaussianProcess, output: int, index: Array, rng: np.random.Generator
    ) -> None:
        super().__init__(gp, output, index, rng)
        radii, heights = _spectrum(gp.kernel, gp.n_inputs)
        # Directions that all trajectories shared would make an error that no sample averages out.
        directions = standard_normal(rng, (len(index), N_FREQUENCIES, gp.n_inputs))
        self.frequencies = directions * (radii / np.linalg.norm(directions, axis=2))[..., None]
        # A normal multiple of a cosine plus one of a sine is a single wave.
        cosines, sines = standard_normal(rng, (2, len(index), 1, N_FREQUENCIES))
        self.heights = heights * np.hypot(cosines, sines)
        self.phases = np.arctan2(sines, cosines).mT
        self.corrections = []
        for basis, lanes in self.groups():
            solve = functools.partial(linalg.solve_triangular, basis.factor, lower=True)
            prior = np.vstack([self._prior(basis.points, i) for i in range(len(index))[lanes]]).T
            unexplained = self.weights[: len(prior), lanes] - solve(prior)
            self.corrections.append(solve(unexplained, trans=1))

    @property
    def cost(self) -> float:
        """The multiplications of a lane's step."""
        return (N_FREQUENCIES + self.sizes.mean()) * (self.gp.n_inputs + _FUNCTION_COST)

    @property
    def n_values(self) -> int:
        """The number of a lane's coefficients."""
        return (self.gp.n_inputs + 2) * N_FREQUENCIES + int(self.sizes.max())

    def _prior(self, points: Array, lanes: int | slice) -> Array:
        """Evaluate some lanes' draws of the prior at points, (..., input, point)."""
        angles = self.frequencies[lanes] @ points - self.phases[lanes]
        return self.heights[lanes] @ np.cos(angles)

    def _at(self, scaled: Array, normals: Array) -> Array:
        values = self._prior(scaled.T[..., None], slice(None)).ravel()
        for (basis, lanes), correction in zip(self.groups(), self.corrections, strict=True):
            near = gram(self.gp.kind, scaled[:, lanes].copy(), basis.points)
            values[lanes] += np.einsum("lz,zl->l", near, correction)
        return values
