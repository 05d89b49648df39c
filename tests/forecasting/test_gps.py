"""Gaussian processes of pm.gp at new inputs, against the conditional normal law."""

import numpy as np
import pymc as pm
import pytest

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

N = 4000
T = 12
K = 3
LENGTH = 3.0
SIGMA = 0.1
JITTER = 1e-6
GRID = np.arange(T + K, dtype=float)
UNEVEN = GRID + np.random.default_rng(0).uniform(-0.3, 0.3, T + K)
VALUES = 2 * np.sin(np.arange(T) / 2.5)


def paths(draws, model, name="y", **options):
    simulator = cr.from_pymc(draws, model, name, **options)
    return cr.simulate(simulator, N, random_seed=0)[name].values


def kernel(x):
    """Matérn 3/2, with PyMC's jitter."""
    r = np.sqrt(3) * abs(x[:, None] - x) / LENGTH
    return (1 + r) * np.exp(-r) + JITTER * np.eye(len(x))


def given_the_past(covariance):
    weights = np.linalg.solve(covariance[:T, :T], covariance[:T, T:]).T
    remaining = covariance[T:, T:] - weights @ covariance[:T, T:]
    return np.random.default_rng(1).multivariate_normal(weights @ VALUES, remaining, N)


def matern():
    return pm.gp.cov.Matern32(1, pm.HalfNormal("length"))


def placeholders(n):
    return np.r_[VALUES, np.zeros(n - T)]


def latent(x, wrap, **options):
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=matern()).prior("f", X=wrap(x[:, None]), **options)
        pm.Normal("y", f, SIGMA, observed=placeholders(len(x)))
    return model


def centred_latent(x, wrap):
    return latent(x, wrap, reparameterize=False)


def marginal(x, wrap):
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=matern())
        gp.marginal_likelihood("y", X=wrap(x[:, None]), y=placeholders(len(x)), sigma=SIGMA)
    return model


def as_data(x):
    return pm.Data("X", x)


def draws_for(build, x):
    if build is marginal:
        return posterior(length=LENGTH)
    if build is centred_latent:
        return posterior(length=LENGTH, f=VALUES)
    rotated = np.linalg.solve(np.linalg.cholesky(kernel(x[:T])), VALUES)
    return posterior(length=LENGTH, f_rotated_=rotated)


def assert_conditional(build, x, model, **options):
    if build is marginal:
        expected = given_the_past(kernel(x) + SIGMA**2 * np.eye(len(x)))
    else:
        expected = np.random.default_rng(2).normal(given_the_past(kernel(x)), SIGMA)
    assert_same_law(paths(draws_for(build, x), model, **options), expected)


@pytest.mark.parametrize("build", [latent, centred_latent, marginal])
def test_steps_with_future_inputs(build):
    model = build(UNEVEN[:T], as_data)
    assert_conditional(build, UNEVEN, model, steps=K, data={"X": UNEVEN[T:, None]})


@pytest.mark.parametrize("build", [latent, marginal])
def test_steps_on_a_numpy_grid(build):
    assert_conditional(build, GRID, build(GRID[:T], np.asarray), steps=K)


@pytest.mark.parametrize("build", [latent, marginal])
def test_a_longer_model(build):
    model = build(UNEVEN[:T], np.asarray)
    assert_conditional(build, UNEVEN, model, future=build(UNEVEN, np.asarray))


@pytest.mark.parametrize("build", [latent, marginal])
@pytest.mark.parametrize("new", [[2.5, 7.2, 12.5], GRID[:T] + 4.5], ids=["three", "as many"])
def test_data_alone_conditions_on_the_fitted_points(build, new):
    x = np.r_[UNEVEN[:T], new]
    assert_conditional(build, x, build(x[:T], as_data), data={"X": x[T:, None]})


def test_the_users_own_conditional():
    with pm.Model() as model:
        gp = pm.gp.Latent(cov_func=matern())
        pm.Normal("y", gp.prior("f", X=GRID[:T, None]), SIGMA, observed=VALUES)
        gp.conditional("f_new", Xnew=GRID[T:, None])
    ours = paths(draws_for(latent, GRID), model, "f_new")
    assert_same_law(ours, given_the_past(kernel(GRID)))


COEFFICIENTS = np.random.default_rng(3).normal(size=10)


def hilbert_paths(c, **options):
    """Forty points, centred on 19.5, so the boundary lies 19.5 c from there."""
    with pm.Model() as model:
        gp = pm.gp.HSGP(m=[10], c=c, cov_func=pm.gp.cov.ExpQuad(1, LENGTH))
        f = gp.prior("f", X=pm.Data("x", np.arange(40.0))[:, None])
        pm.Normal("y", f, 1e-9, observed=np.zeros(40))
    draws = posterior(f_hsgp_coeffs=COEFFICIENTS)
    return paths(draws, model, data={"x": np.arange(40.0, 52)}, **options)


@pytest.mark.parametrize("steps", [12, None])
def test_hsgp_inside_its_boundary(steps):
    boundary = 3 * 19.5
    frequency = np.pi * np.arange(1, 11) / (2 * boundary)
    basis = np.sin(np.outer(np.arange(40, 52) - 19.5 + boundary, frequency)) / np.sqrt(boundary)
    density = np.sqrt(2 * np.pi) * LENGTH * np.exp(-0.5 * (LENGTH * frequency) ** 2)
    expected = basis @ (np.sqrt(density) * COEFFICIENTS)
    np.testing.assert_allclose(hilbert_paths(3.0, steps=steps), [expected] * N, atol=1e-6)


@pytest.mark.parametrize("steps", [12, None])
def test_hsgp_past_its_boundary_is_refused(steps):
    with pytest.raises(cr.ModelError, match=r"\bc\b"):
        hilbert_paths(1.5, steps=steps)


def wide_kernel(n=48, c=2.0, way="prior", length=lambda: 12.0, **options):
    """With c=2 the variance at step k has lost about exp(−2 (23.5 − k)² / 12²) of itself."""
    with pm.Model() as model:
        x = pm.Data("x", np.arange(float(n))[:, None])
        kernel = pm.HalfCauchy("size", 1) ** 2 * pm.gp.cov.ExpQuad(1, length())
        gp = pm.gp.HSGP(m=[20], c=c, cov_func=kernel, **options)
        if way == "prior":
            f = gp.prior("f", X=x)
        else:
            phi, sd = gp.prior_linearized(x)
            weights = pm.Normal("weights", size=gp.n_basis_vectors)
            f = (phi * sd) @ weights if way == "scaled" else (phi * (sd * weights)).sum(axis=1)
        pm.Normal("y", f, observed=np.zeros(n))
    return model, gp


def ahead(steps):
    return np.arange(48.0, 48 + steps)[:, None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"parametrization": "centered"},
        {"way": "scaled"},
        {"way": "summed"},
        {"boundary": "neumann"},
        {"boundary": "dirichlet-neumann"},
        {"length": lambda: pm.Gamma("length", 48, 4)},
    ],
    ids=["plain", "centered", "scaled", "summed", "mirrored", "half mirrored", "uncertain"],
)
def test_hsgp_near_its_boundary_is_refused_until_it_has_room(options):
    def forecast(steps, c):
        model, _ = wide_kernel(c=c, **options)
        cr.from_pymc(None, model, steps=steps, data={"x": ahead(steps)})

    forecast(8, c=2.0)
    with pytest.raises(cr.ModelError, match="too near the boundary"):
        forecast(15, c=2.0)
    forecast(15, c=3.0)
    with pytest.raises(cr.ModelError, match="past the boundary"):
        forecast(30, c=2.0)


@pytest.mark.parametrize("route", ["data", "future", "conditional"])
def test_every_route_to_new_rows_minds_the_fitted_length_scale(route):
    def forecast(length):
        build = lambda n: wide_kernel(n, length=lambda: pm.HalfNormal("length", 10))
        model, gp = build(48)
        draws = posterior(size=1.0, length=length, f_hsgp_coeffs=np.eye(20)[3])
        if route == "conditional":
            with model:
                return cr.from_pymc(draws, model, gp.conditional("later", ahead(15)).name)
        options = {"data": {"x": ahead(15)}} if route == "data" else {"future": build(63)[0]}
        return cr.from_pymc(draws, model, **options)

    forecast(length=5.0)
    with pytest.raises(cr.ModelError, match="too near the boundary.* 6[0-9]% of"):
        forecast(length=12.0)
