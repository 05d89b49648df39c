"""Series driven by a latent state."""

import numpy as np
import pandas as pd
import pymc as pm

from benchmarks.gallery.example import Example, fourier, walk_on


def structural_ar(rng):
    """A latent AR(1), a linear trend and Fourier seasons, with features held in pm.Data."""
    n, steps = 72, 12
    time = np.arange(n + steps)
    waves = fourier(time, 12, 2).T
    cycle = np.zeros(n)
    for t in range(1, n):
        cycle[t] = 0.7 * cycle[t - 1] + rng.normal()
    y = rng.normal(cycle + 0.1 * time[:n] + 3 * waves[0, :n], 0.7)

    with pm.Model(coords={"obs_id": time[:n], "feature": range(4)}) as model:
        t = pm.Data("t", time[:n], dims="obs_id")
        features = pm.Data("features", waves[:, :n], dims=("feature", "obs_id"))
        observed = pm.Data("y", y, dims="obs_id")
        coefs = pm.Normal("coefs", [0, 0.5], [0.2, 0.2], size=2)
        tau = pm.Gamma("tau", 10, 10)
        ar = pm.AR(
            "ar",
            coefs,
            sigma=tau,
            init_dist=pm.Normal.dist(0, 1, size=1),
            constant=True,
            steps=t.shape[0] - 1,
            dims="obs_id",
        )
        trend = pm.Normal("alpha", 0, 1) + pm.Normal("beta", 0, 0.3) * t
        trend = pm.Deterministic("trend", trend, dims="obs_id")
        beta_fourier = pm.Normal("beta_fourier", 0, 2, dims="feature")
        seasonality = pm.math.dot(beta_fourier, features)
        sigma = pm.Gamma("sigma", 10, 14)
        pm.Normal("likelihood", ar + trend + seasonality, sigma, observed=observed, dims="obs_id")

    def by_hand(draws, rng):
        constant, phi = draws["coefs"].T
        states = [draws["ar"][:, -1]]
        for _ in range(steps):
            states.append(rng.normal(constant + phi * states[-1], draws["tau"]))
        trend = draws["alpha"][:, None] + np.outer(draws["beta"], time[n:])
        mu = np.stack(states[1:], axis=1) + trend + draws["beta_fourier"] @ waves[:, n:]
        return rng.normal(mu, draws["sigma"][:, None])

    call = {"steps": steps, "data": {"t": time[n:], "features": waves[:, n:]}}
    return Example(model, "likelihood", call, by_hand)


def stochastic_volatility(rng):
    """Student-t returns on trading days, whose log volatility is a random walk."""
    n, steps = 100, 10
    days = pd.bdate_range("2023-02-01", periods=n + 1).delete(35)
    change = 0.01 * np.exp(rng.normal(0, 0.15, n).cumsum()) * rng.standard_t(8, n)
    returns = pd.DataFrame({"change": change}, index=days)

    with pm.Model(coords={"time": returns.index.values}) as model:
        step_size = pm.Exponential("step_size", 10)
        volatility = pm.GaussianRandomWalk(
            "volatility", sigma=step_size, init_dist=pm.Normal.dist(0, 100), dims="time"
        )
        nu = pm.Exponential("nu", 0.1)
        lam = np.exp(-2 * volatility)
        pm.StudentT("returns", nu=nu, lam=lam, observed=returns["change"], dims="time")

    def by_hand(draws, rng):
        volatility = walk_on(draws["volatility"][:, -1], draws["step_size"], steps, rng)
        return np.exp(volatility) * rng.standard_t(draws["nu"][:, None], volatility.shape)

    return Example(model, "returns", {"steps": steps}, by_hand)


def rolling_regression(rng):
    """An intercept and a slope that are random walks, on a standardised price, with gaps."""
    n, steps = 60, 6
    price = 50 + rng.normal(0, 5, n + steps)
    standard = (price - price[:n].mean()) / price[:n].std()
    y = rng.normal((1 + rng.normal(0, 0.15, n).cumsum()) * standard[:n], 0.3)
    y[[11, 30, n - 1]] = np.nan

    with pm.Model(coords={"time": pd.date_range("2022-03-01", periods=n)}) as model:
        x = pm.Data("price", price[:n], dims="time")
        sigma_alpha = pm.Gamma("sigma_alpha", 4, 40)
        sigma_beta = pm.Gamma("sigma_beta", 4, 30)
        alpha = pm.GaussianRandomWalk(
            "alpha", sigma=sigma_alpha, init_dist=pm.Normal.dist(0, 10), dims="time"
        )
        beta = pm.GaussianRandomWalk(
            "beta", sigma=sigma_beta, init_dist=pm.Normal.dist(0, 10), dims="time"
        )
        mu = alpha + beta * (x - x.mean()) / x.std()
        pm.Normal("y", mu, pm.HalfNormal("sigma", 0.5), observed=y, dims="time")

    def by_hand(draws, rng):
        alpha = walk_on(draws["alpha"][:, -1], draws["sigma_alpha"], steps, rng)
        beta = walk_on(draws["beta"][:, -1], draws["sigma_beta"], steps, rng)
        return rng.normal(alpha + beta * standard[n:], draws["sigma"][:, None])

    return Example(model, "y", {"steps": steps, "data": {"price": price[n:]}}, by_hand)


def correlated_walks(rng):
    """Two latent random walks with an LKJ prior on their steps, observed with noise."""
    n, steps = 40, 6
    shocks = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], n)
    y = rng.normal(shocks.cumsum(axis=0), 0.5)

    with pm.Model(coords={"time": range(n), "series": ["a", "b"]}) as model:
        chol, _, _ = pm.LKJCholeskyCov("packed", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2))
        level = pm.MvGaussianRandomWalk(
            "level",
            mu=np.zeros(2),
            chol=chol,
            init_dist=pm.MvNormal.dist(np.zeros(2), 4 * np.eye(2)),
            dims=("time", "series"),
        )
        pm.Normal("y", level, pm.Gamma("sigma", 10, 20), observed=y, dims=("time", "series"))

    def by_hand(draws, rng):
        chol = np.zeros((len(draws["packed"]), 2, 2))
        chol[:, [0, 1, 1], [0, 0, 1]] = draws["packed"]
        shocks = rng.normal(size=(len(chol), steps, 2)) @ chol.mT
        level = draws["level"][:, -1:] + shocks.cumsum(axis=1)
        return rng.normal(level, draws["sigma"][:, None, None])

    return Example(model, "y", {"steps": steps}, by_hand)


EXAMPLES = (structural_ar, stochastic_volatility, rolling_regression, correlated_walks)
