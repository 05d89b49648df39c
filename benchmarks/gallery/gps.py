"""Gaussian processes over time."""

import numpy as np
import pymc as pm

from benchmarks.gallery.example import Example

# What pm.gp adds to the diagonal of a covariance matrix.
JITTER = 1e-6


def matern52(x, eta, ell):
    """One covariance matrix for each draw."""
    r = np.sqrt(5) * abs(x[:, None] - x) / ell[:, None, None]
    return eta[:, None, None] ** 2 * (1 + r + r**2 / 3) * np.exp(-r)


def draw_the_rest(covariance, known, rng):
    """Draw the last entries of a centred normal vector given the first, for each draw."""
    n = known.shape[1]
    weights = np.linalg.solve(covariance[:, :n, :n], covariance[:, :n, n:]).mT
    remaining = covariance[:, n:, n:] - weights @ covariance[:, :n, n:]
    noise = rng.normal(size=(*remaining.shape[:2], 1))
    return (weights @ known[..., None] + np.linalg.cholesky(remaining) @ noise)[..., 0]


def latent_gp(rng):
    """Poisson counts whose log rate is a GP, at uneven times."""
    n, steps = 30, 5
    x = rng.uniform(0.2, 0.6, n + steps).cumsum()
    counts = rng.poisson(np.exp(2 + np.sin(x[:n])))

    with pm.Model() as model:
        inputs = pm.Data("X", x[:n, None])
        eta = pm.HalfNormal("eta", 1)
        ell = pm.Gamma("ell", 8, 4)
        gp = pm.gp.Latent(cov_func=eta**2 * pm.gp.cov.Matern52(1, ell))
        f = gp.prior("f", X=inputs)
        pm.Poisson("counts", pm.math.exp(pm.Normal("base", 2, 0.5) + f), observed=counts)

    def by_hand(draws, rng):
        covariance = matern52(x, draws["eta"], draws["ell"]) + JITTER * np.eye(n + steps)
        f = draw_the_rest(covariance, draws["f"], rng)
        return rng.poisson(np.exp(draws["base"][:, None] + f))

    return Example(model, "counts", {"steps": steps, "data": {"X": x[n:, None]}}, by_hand)


def marginal_gp(rng):
    """A smooth trend plus a periodic part, on a NumPy grid, with the function summed out."""
    n, steps = 48, 8
    x = np.arange(n + steps) / 12
    y = rng.normal(np.sin(x[:n]) + 0.7 * np.sin(2 * np.pi * x[:n]), 0.2)

    with pm.Model() as model:
        trend = pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("ell", 8, 4))
        season = pm.HalfNormal("height", 1) ** 2 * pm.gp.cov.Periodic(1, period=1, ls=1)
        gp = pm.gp.Marginal(cov_func=trend) + pm.gp.Marginal(cov_func=season)
        gp.marginal_likelihood("y", X=x[:n, None], y=y, sigma=pm.HalfNormal("sigma", 0.5))

    def by_hand(draws, rng):
        periodic = np.exp(-0.5 * np.sin(np.pi * (x[:, None] - x)) ** 2)
        season = np.multiply.outer(draws["height"] ** 2, periodic)
        noise = np.multiply.outer(draws["sigma"] ** 2 + JITTER, np.eye(n + steps))
        covariance = matern52(x, draws["eta"], draws["ell"]) + season + noise
        return draw_the_rest(covariance, np.tile(y, (len(covariance), 1)), rng)

    return Example(model, "y", {"steps": steps}, by_hand)


def hilbert_gp(rng):
    """An HSGP whose boundary is far beyond the forecast."""
    n, steps, m, c = 60, 6, 40, 3.0
    x = np.arange(n + steps, dtype=float)
    y = rng.normal(np.sin(x[:n] / 6), 0.3)

    with pm.Model(coords={"time": range(n)}) as model:
        inputs = pm.Data("x", x[:n], dims="time")
        eta = pm.HalfNormal("eta", 1)
        ell = pm.Gamma("ell", 20, 2)
        gp = pm.gp.HSGP(m=[m], c=c, cov_func=eta**2 * pm.gp.cov.ExpQuad(1, ell))
        f = gp.prior("f", X=inputs[:, None], dims="time")
        pm.Normal("y", f, pm.HalfNormal("sigma", 0.5), observed=y, dims="time")

    def by_hand(draws, rng):
        center = x[n - 1] / 2
        boundary = c * center
        frequency = np.pi * np.arange(1, m + 1) / (2 * boundary)
        basis = np.sin(np.outer(frequency, x[n:] - center + boundary)) / np.sqrt(boundary)
        height = np.sqrt(2 * np.pi) * draws["eta"] ** 2 * draws["ell"]
        density = height[:, None] * np.exp(-0.5 * np.outer(draws["ell"], frequency) ** 2)
        f = (np.sqrt(density) * draws["f_hsgp_coeffs"]) @ basis
        return rng.normal(f, draws["sigma"][:, None])

    return Example(model, "y", {"steps": steps, "data": {"x": x[n:]}}, by_hand)


EXAMPLES = (latent_gp, marginal_gp, hilbert_gp)
