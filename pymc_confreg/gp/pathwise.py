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
    """Return frequencies and their heights. They are fixed: all trajectories are of one model.

    What the data leave open lies in the spectrum's tail, so its strata are finest there.
    """
    beyond = np.linspace(0, 1, N_FREQUENCIES + 1) ** _TAIL_EMPHASIS
    middles = (beyond[1:] + beyond[:-1]) / 2
    if freedom := _SPECTRAL_FREEDOM.get(kernel):
        radii = np.sqrt(n_inputs * stats.f.isf(middles, n_inputs, freedom))
    else:
        radii = stats.chi.isf(middles, n_inputs)
    directions = np.random.default_rng(0).normal(size=(N_FREQUENCIES, n_inputs))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return radii[:, None] * directions, np.sqrt(np.diff(beyond))[:, None]


class PathwiseFunctions(Functions):
    """Functions that are drawn whole."""

    def __init__(
        self, gp: GaussianProcess, output: int, index: Array, rng: np.random.Generator
    ) -> None:
        super().__init__(gp, output, index, rng)
        self.normals = standard_normal(rng, (2 * N_FREQUENCIES, len(index)))
        self.corrections = []
        for basis, lanes in self.groups():
            solve = functools.partial(linalg.solve_triangular, basis.factor, lower=True)
            prior = self._waves(basis.points).T @ self.normals[:, lanes]
            self.corrections.append(
                solve(self.weights[: len(prior), lanes] - solve(prior), trans=1)
            )

    @property
    def cost(self) -> float:
        """The multiplications of a lane's step."""
        return self.n_values * (self.gp.n_inputs + _FUNCTION_COST)

    @property
    def n_values(self) -> int:
        """The number of a lane's coefficients."""
        return 2 * N_FREQUENCIES + int(self.sizes.max())

    def _waves(self, scaled: Array) -> Array:
        frequencies, heights = _spectrum(self.gp.kernel, len(scaled))
        angles = frequencies @ scaled
        return np.vstack([heights * np.cos(angles), heights * np.sin(angles)])

    def _at(self, scaled: Array, normals: Array) -> Array:
        values = np.einsum("wl,wl->l", self._waves(scaled), self.normals)
        for (basis, lanes), correction in zip(self.groups(), self.corrections, strict=True):
            near = gram(self.gp.kind, scaled[:, lanes].copy(), basis.points)
            values[lanes] += np.einsum("lz,zl->l", near, correction)
        return values
