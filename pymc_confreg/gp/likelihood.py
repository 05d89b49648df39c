"""The marginal likelihood and its gradient (Rasmussen and Williams 2006, equations 2.45 and 5.9)."""

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.gp.kernels import correlate, slopes, squared_distances, vectorised
from pymc_confreg.gp.triangular import row_blocks, solve_lower

# A floor on the noise variance, relative to the amplitude's, at which the factorisation still
# works.
_FLOOR = 1e-12


@kernel
def log_marginal(theta: Array, kind: int, x: Array, y: Array, trend: Array) -> tuple[float, Array]:
    """Evaluate at ``theta``, the logs of the length scales, amplitude and noise sd. ``x`` is (input, point)."""
    d, n = x.shape
    gradient, scaled = np.zeros(d + 2), x / np.exp(theta[:d]).reshape(d, 1)
    signal, noise = np.exp(2 * theta[d]), np.exp(2 * theta[d + 1])
    steepness = squared_distances(scaled, scaled)
    covariance = steepness.copy()
    correlate(kind, covariance.reshape(-1))
    slopes(kind, steepness.reshape(-1))
    for i in range(n):
        covariance[i, i] += _FLOOR + noise / signal
    try:
        whitening, log_det = _whitening(covariance)
        precision = np.dot(whitening.T, whitening)
        if len(trend):
            # A flat prior on the trend projects it out.
            along = np.dot(trend, precision)
            of_trend, trend_log_det = _whitening(np.dot(along, trend.T))
            explained = np.dot(of_trend, along)
            precision -= np.dot(explained.T, explained)
            log_det += trend_log_det
    except Exception:
        return -np.inf, gradient
    weights, free = precision @ y, n - len(trend)
    fit = np.dot(y, weights) / signal
    gradient[d + 1] = noise / signal * (np.dot(weights, weights) / signal - np.trace(precision))
    gradient[d] = fit - free - gradient[d + 1]
    _length_gradients(scaled, weights / np.sqrt(signal), precision, steepness, gradient)
    value = -0.5 * (fit + log_det + free * np.log(2 * np.pi * signal))
    return (value if np.isfinite(value) else -np.inf), gradient


@kernel
def _whitening(matrix: Array) -> tuple[Array, float]:
    """Return the inverse of a matrix's Cholesky factor, and the matrix's log determinant."""
    factor, inverse, log_det = np.linalg.cholesky(matrix), np.zeros(matrix.shape), 0.0
    for i in range(len(matrix)):
        inverse[i, i] = 1.0
        log_det += 2 * np.log(factor[i, i])
    solve_lower(row_blocks(factor), inverse)
    return inverse, log_det


@vectorised
def _length_gradients(
    scaled: Array, weights: Array, precision: Array, steepness: Array, gradient: Array
) -> None:
    for i in range(len(weights)):
        for axis in range(len(scaled)):
            total, x = 0.0, scaled[axis]
            for j in range(i):
                total += (
                    (weights[i] * weights[j] - precision[i, j])
                    * steepness[i, j]
                    * (x[i] - x[j])
                    * (x[i] - x[j])
                )
            gradient[axis] += total
