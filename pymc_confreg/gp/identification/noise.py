"""Sensor noise that is not as a Kalman filter takes it: heavy-tailed, or growing with the reading."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification.filtering import Filtered
from pymc_confreg.gp.identification.regression import ridge_regression

_SIGNIFICANCE = 1e-3
# Student's t has no variance at 2 degrees of freedom.
_LEAST_FREEDOM = 2.5
# Noise is never taken to be under this share of its usual size.
_LEAST_SCALE = 0.3


class NoiseShape(NamedTuple):
    """One output's noise: its ``scales`` at some rising ``levels``, and its degrees of freedom."""

    levels: Array
    scales: Array
    freedom: float

    def applied(self, noise: Array, readings: Array) -> Array:
        """Scale noise by the size that it has at some readings."""
        if not np.ptp(self.scales):
            return noise
        return noise * np.interp(readings, self.levels, self.scales)

    def with_tails(self, noise: Array, rng: np.random.Generator) -> Array:
        """Turn normal noise into Student's t, of the same variance."""
        if self.freedom == np.inf:
            return noise
        return noise * np.sqrt((self.freedom - 2) / rng.chisquare(self.freedom, noise.shape))


def noise_shapes(filtered: Filtered) -> list[NoiseShape]:
    """Read each output's shape off a filter's residuals. It is plain unless they clearly say not."""
    predicted = filtered.record.y - filtered.trail.errors
    return [
        _shape(residuals[~np.isnan(readings)], readings[~np.isnan(readings)])
        for residuals, readings in zip(filtered.residuals.T, predicted.T, strict=True)
    ]


def _shape(residuals: Array, readings: Array) -> NoiseShape:
    levels = np.linspace(readings.min(), readings.max())
    scales = np.ones_like(levels)
    sizes = np.abs(residuals)
    trends = (readings, np.abs(readings - np.median(readings)))
    if np.ptp(levels) and any(stats.spearmanr(x, sizes).pvalue < _SIGNIFICANCE for x in trends):
        (curve,), _ = ridge_regression(np.vander(readings, 3), sizes[:, None] / sizes.mean())
        scales = np.maximum(np.polyval(curve, levels), _LEAST_SCALE)
        scales /= np.sqrt(np.mean(np.interp(readings, levels, scales) ** 2))
    residuals = residuals / np.interp(readings, levels, scales)
    if not stats.kurtosistest(residuals, alternative="greater").pvalue < _SIGNIFICANCE:
        return NoiseShape(levels, scales, np.inf)
    freedom, _, _ = stats.t.fit(residuals, floc=0)
    return NoiseShape(levels, scales, max(freedom, _LEAST_FREEDOM))
