"""Series in which each observation feeds the next."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import collect_default_updates
from scipy import signal, stats

import pymc_confreg as cr
from benchmarks.gallery.example import Example


def vector_autoregression(rng):
    """A VAR(2) written with slices of a DataFrame's values, and correlated noise."""
    n, steps, lags = 80, 8, 2
    values = np.zeros((n, 2))
    for t in range(lags, n):
        mean = [[0.6, 0.3], [-0.2, 0.7]] @ values[t - 1] - 0.1 * values[t - 2] + 1
        values[t] = rng.multivariate_normal(mean, [[1, 0.5], [0.5, 1]])
    quarters = pd.date_range("2000-01-01", periods=n, freq="QS")
    table = pd.DataFrame(values, index=quarters, columns=["gdp", "consumption"])
    coords = {
        "lag": [1, 2],
        "equation": table.columns,
        "cross": table.columns,
        "time": table.index[lags:],
    }

    with pm.Model(coords=coords) as model:
        coefs = pm.Normal("coefs", 0, 0.5, dims=("equation", "lag", "cross"))
        alpha = pm.Normal("alpha", 0, 1, dims="equation")
        observed = pm.Data("observed", table.values[lags:], dims=("time", "equation"))
        equations = []
        for j in range(2):
            terms = [
                pm.math.sum(coefs[j, i] * table.values[lags - (i + 1) : -(i + 1)], axis=-1)
                for i in range(lags)
            ]
            equations.append(pm.math.sum(terms, axis=0))
        mean = alpha + pm.math.stack(equations, axis=-1)
        chol, _, _ = pm.LKJCholeskyCov("packed", eta=1, n=2, sd_dist=pm.HalfNormal.dist(2))
        pm.MvNormal("y", mu=mean, chol=chol, observed=observed, dims=("time", "equation"))

    def by_hand(draws, rng):
        size = len(draws["alpha"])
        chol = np.zeros((size, 2, 2))
        chol[:, [0, 1, 1], [0, 0, 1]] = draws["packed"]
        path = [np.tile(row, (size, 1)) for row in values[-lags:]]
        for _ in range(steps):
            recent = np.stack([path[-1], path[-2]], axis=1)
            mean = draws["alpha"] + np.einsum("delc,dlc->de", draws["coefs"], recent)
            path.append(mean + np.einsum("dij,dj->di", chol, rng.normal(size=(size, 2))))
        return np.stack(path[lags:], axis=1)

    return Example(model, "y", {"steps": steps}, by_hand)


def generative_ar(rng):
    """An AR(2) as a scan of random variables inside a CustomDist."""
    n, steps, lags = 80, 8, 2
    y = signal.lfilter([1], [1, -1.1, 0.4], rng.normal(0, 0.5, n))

    def ar_dist(ar_init, rho, sigma, size):
        def ar_step(x_tm2, x_tm1, rho, sigma):
            x = x_tm1 * rho[0] + x_tm2 * rho[1] + pm.Normal.dist(sigma=sigma)
            return x, collect_default_updates([x])

        series, _ = pytensor.scan(
            fn=ar_step,
            outputs_info=[{"initial": ar_init, "taps": range(-lags, 0)}],
            non_sequences=[rho, sigma],
            n_steps=n - lags,
            strict=True,
        )
        return series

    with pm.Model(coords={"lag": range(-lags, 0), "step": range(n - lags)}) as model:
        rho = pm.Normal("rho", 0, 1, dims="lag")
        sigma = pm.HalfNormal("sigma", 1)
        ar_init = pm.Normal("ar_init", 0, 1, observed=y[:lags], dims="lag")
        pm.CustomDist("y", ar_init, rho, sigma, dist=ar_dist, observed=y[lags:], dims="step")

    def by_hand(draws, rng):
        first, second = draws["rho"].T
        path = list(y[-lags:])
        for _ in range(steps):
            path.append(rng.normal(first * path[-1] + second * path[-2], draws["sigma"]))
        return np.stack(path[lags:], axis=1)

    return Example(model, "y", {"steps": steps}, by_hand)


def arma(rng):
    """An ARMA(1, 1) whose scan runs over the data and carries the last residual."""
    n, steps = 80, 8
    y = 2 + signal.lfilter([1, 0.5], [1, -0.7], rng.normal(0, 0.5, n))

    def residual(previous, current, error, mu, phi, theta):
        return current - (mu + phi * previous + theta * error)

    with pm.Model(coords={"time": range(1, n)}) as model:
        data = pm.Data("data", y)
        mu = pm.Normal("mu", 0, 2)
        phi = pm.Uniform("phi", -1, 1)
        theta = pm.Uniform("theta", -1, 1)
        errors = pytensor.scan(
            residual,
            sequences=[{"input": data, "taps": [-1, 0]}],
            outputs_info=[pt.zeros(())],
            non_sequences=[mu, phi, theta],
            return_updates=False,
        )
        previous_errors = pt.concatenate([pt.zeros(1), errors[:-1]])
        mean = mu + phi * data[:-1] + theta * previous_errors
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=data[1:], dims="time")

    def by_hand(draws, rng):
        mu = draws["mu"]
        phi = draws["phi"]
        theta = draws["theta"]
        error = 0.0
        for t in range(1, n):
            error = y[t] - mu - phi * y[t - 1] - theta * error
        path = [y[-1]]
        for _ in range(steps):
            mean = mu + phi * path[-1] + theta * error
            error = rng.normal(0, draws["sigma"])
            path.append(mean + error)
        return np.stack(path[1:], axis=1)

    return Example(model, "y", {"steps": steps}, by_hand)


def exponential_smoothing(rng):
    """Holt's level and trend, as a scan over a NumPy array of the observations."""
    n, steps = 60, 8
    slope = 0.3 + rng.normal(0, 0.1, n).cumsum()
    y = 10 + slope.cumsum() + rng.normal(0, 0.5, n)

    def smooth(value, level, trend, alpha, beta):
        new_level = alpha * value + (1 - alpha) * (level + trend)
        new_trend = beta * (new_level - level) + (1 - beta) * trend
        return new_level, new_trend

    with pm.Model(coords={"month": pd.date_range("2015-01-31", periods=n, freq="ME")}) as model:
        alpha = pm.Beta("alpha", 2, 2)
        beta = pm.Beta("beta", 2, 2)
        level0 = pm.Normal("level0", 10, 2)
        trend0 = pm.Normal("trend0", 0, 1)
        levels, trends = pytensor.scan(
            smooth,
            sequences=[pt.as_tensor_variable(y)],
            outputs_info=[level0, trend0],
            non_sequences=[alpha, beta],
            return_updates=False,
        )
        mean = pt.concatenate([[level0 + trend0], (levels + trends)[:-1]])
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y, dims="month")

    def by_hand(draws, rng):
        level = draws["level0"]
        trend = draws["trend0"]
        path = []
        for t in range(n + steps):
            value = y[t] if t < n else rng.normal(level + trend, draws["sigma"])
            error = value - level - trend
            level = level + trend + draws["alpha"] * error
            trend = trend + draws["alpha"] * draws["beta"] * error
            path.append(value)
        return np.stack(path[n:], axis=1)

    return Example(model, "y", {"steps": steps}, by_hand)


def garch(rng):
    """PyMC's own GARCH(1, 1), after a large last return."""
    n, steps = 150, 8
    returns = np.zeros(n)
    variance = 1.0
    for t in range(1, n):
        variance = 0.2 + 0.3 * returns[t - 1] ** 2 + 0.5 * variance
        returns[t] = rng.normal(0, np.sqrt(variance))
    returns[-1] = 3.0

    with pm.Model(coords={"day": pd.bdate_range("2023-01-02", periods=n)}) as model:
        omega = pm.HalfNormal("omega", 0.5)
        alpha = pm.Uniform("alpha", 0, 1)
        beta = pm.Deterministic("beta", (1 - alpha) * pm.Uniform("share", 0, 1))
        pm.GARCH11("returns", omega, alpha, beta, initial_vol=1.0, observed=returns, dims="day")

    def by_hand(draws, rng):
        variance = 1.0
        path = list(returns)
        for t in range(1, n + steps):
            variance = draws["omega"] + draws["alpha"] * path[t - 1] ** 2 + draws["beta"] * variance
            if t >= n:
                path.append(rng.normal(0, np.sqrt(variance)))
        return np.stack(path[n:], axis=1)

    return Example(model, "returns", {"steps": steps}, by_hand)


def switching_autoregression(rng):
    """Hamilton's model: an AR(1) whose intercept follows a hidden Markov chain."""
    n, steps = 120, 8
    regime = np.cumsum(rng.random(n) < 0.1) % 2
    y = signal.lfilter([1], [1, -0.6], rng.normal(2.0 * regime - 1, 0.5))

    with pm.Model(coords={"quarter": range(1, n)}) as model:
        transition = pm.Dirichlet("transition", np.array([[8.0, 1], [1, 8]]))
        intercept = pm.Normal("intercept", [-1, 1], 0.3)
        phi = pm.Normal("phi", 0.5, 0.3)
        emission = pm.Normal.dist(intercept + phi * y[:-1, None], pm.HalfNormal("sigma"))
        cr.HiddenMarkov("y", P=transition, emission=emission, observed=y[1:], dims="quarter")

    def by_hand(draws, rng):
        transition = draws["transition"]
        rows = np.arange(len(transition))
        belief = np.full((len(rows), 2), 0.5)
        for t in range(1, n):
            means = draws["intercept"] + draws["phi"][:, None] * y[t - 1]
            belief = belief * stats.norm.pdf(y[t], means, draws["sigma"][:, None])
            belief = belief / belief.sum(axis=1, keepdims=True)
            belief = np.einsum("di,dij->dj", belief, transition)
        path = [y[-1]]
        for _ in range(steps):
            state = rng.binomial(1, belief[:, 1])
            mean = draws["intercept"][rows, state] + draws["phi"] * path[-1]
            path.append(rng.normal(mean, draws["sigma"]))
            belief = transition[rows, state]
        return np.stack(path[1:], axis=1)

    return Example(model, "y", {"steps": steps}, by_hand)


EXAMPLES = (
    vector_autoregression,
    generative_ar,
    arma,
    exponential_smoothing,
    garch,
    switching_autoregression,
)
