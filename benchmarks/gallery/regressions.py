"""Regressions on features of time, most of them computed in NumPy or pandas."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
from scipy.interpolate import BSpline

from benchmarks.gallery.example import Example, fourier, walk_on


def air_passengers(rng):
    """Prophet's piecewise linear trend, times yearly Fourier seasons."""
    n, steps = 96, 12
    months = pd.date_range("1949-01-01", periods=n + steps, freq="MS")
    growth = 0.3 + 0.6 * np.arange(n) / n
    summer = 1 + 0.15 * np.sin(2 * np.pi * np.arange(n) / 12)
    passengers = rng.normal(growth * summer, 0.02)
    fitted_days = (months[n - 1] - months[0]).days
    changepoints = np.linspace(0, 0.8, 6)[1:]

    def features(dates):
        t = (dates - dates[0]).days.to_numpy() / fitted_days
        return t, fourier(dates.dayofyear, 365.25, 3)

    def build(dates, observed):
        t, waves = features(dates)
        passed = (t[:, None] > changepoints) * 1.0
        with pm.Model(coords={"month": dates}) as model:
            k = pm.Normal("k", 0, 1)
            m = pm.Normal("m", 0, 1)
            delta = pm.Laplace("delta", 0, 0.1, shape=len(changepoints))
            slope = k + pt.dot(passed, delta)
            offset = m + pt.dot(passed, -changepoints * delta)
            trend = pm.Deterministic("trend", slope * t + offset, dims="month")
            seasonality = pt.dot(waves, pm.Normal("beta", 0, 0.1, shape=6))
            sigma = pm.HalfNormal("sigma", 0.1)
            mu = trend * (1 + seasonality)
            pm.Normal("passengers", mu, sigma, observed=observed, dims="month")
        return model

    def by_hand(draws, rng):
        t, waves = features(months)
        hinges = np.maximum(t[n:] - changepoints[:, None], 0)
        trend = draws["m"][:, None] + np.outer(draws["k"], t[n:]) + draws["delta"] @ hinges
        seasonality = draws["beta"] @ waves[n:].T
        return rng.normal(trend * (1 + seasonality), draws["sigma"][:, None])

    future = build(months, np.r_[passengers, np.zeros(steps)])
    return Example(build(months[:n], passengers), "passengers", {"future": future}, by_hand)


def weekday_counts(rng):
    """Negative binomial counts with a trend and an effect for each day of the week."""
    n, steps = 80, 10
    days = pd.date_range("2024-01-03", periods=n + steps)
    weekday = days.dayofweek.to_numpy()
    rate = np.exp(3 + 0.005 * np.arange(n) - 0.6 * (weekday[:n] >= 5))
    visits = rng.negative_binomial(20, 20 / (20 + rate))

    with pm.Model(coords={"date": days[:n], "weekday": range(7)}) as model:
        intercept = pm.Normal("intercept", 3, 1)
        slope = pm.Normal("slope", 0, 1)
        effect = pm.ZeroSumNormal("effect", 0.5, dims="weekday")
        mu = pm.math.exp(intercept + slope * (np.arange(n) / n) + effect[weekday[:n]])
        alpha = pm.Gamma("alpha", 4, 0.2)
        pm.NegativeBinomial("visits", mu=mu, alpha=alpha, observed=visits, dims="date")

    def by_hand(draws, rng):
        trend = np.outer(draws["slope"], np.arange(n, n + steps) / n)
        mu = np.exp(draws["intercept"][:, None] + trend + draws["effect"][:, weekday[n:]])
        alpha = draws["alpha"][:, None]
        return rng.negative_binomial(alpha, alpha / (alpha + mu))

    return Example(model, "visits", {"steps": steps}, by_hand)


def mining_disasters(rng):
    """Poisson counts with a discrete changepoint, and two years missing."""
    steps = 8
    years = np.arange(1851, 1931)
    disasters = rng.poisson(np.where(years < 1890, 3.2, 0.9)).astype(float)
    disasters[[20, 63]] = np.nan

    with pm.Model(coords={"year": years}) as model:
        switchpoint = pm.DiscreteUniform("switchpoint", lower=years.min(), upper=years.max())
        early_rate = pm.Exponential("early_rate", 1.0)
        late_rate = pm.Exponential("late_rate", 1.0)
        rate = pm.math.switch(switchpoint >= years, early_rate, late_rate)
        pm.Poisson("disasters", rate, observed=disasters, dims="year")

    def by_hand(draws, rng):
        rate = draws["late_rate"][:, None]
        return rng.poisson(rate, size=(len(rate), steps))

    return Example(model, "disasters", {"steps": steps}, by_hand)


def cherry_blossoms(rng):
    """Cubic B-splines on unevenly spaced years, with knots that reach into the future."""
    n = 70
    years = np.sort(rng.choice(np.arange(1850, 2020), n, replace=False))
    years = np.r_[years, 2021, 2024, 2025, 2030]
    knots = np.r_[[1850.0] * 3, np.linspace(1850, 2035, 7), [2035.0] * 3]
    day = rng.normal(104 + 4 * np.sin(years[:n] / 25), 2)

    def basis(years):
        return BSpline.design_matrix(years, knots, 3).toarray()

    def build(years, observed):
        splines = basis(years)
        with pm.Model(coords={"year": years, "spline": range(splines.shape[1])}) as model:
            a = pm.Normal("a", 100, 5)
            w = pm.Normal("w", 0, 3, dims="spline")
            mu = pm.Deterministic("mu", a + pm.math.dot(np.asfortranarray(splines), w.T))
            pm.Normal("day", mu, pm.Exponential("sigma", 1), observed=observed, dims="year")
        return model

    def by_hand(draws, rng):
        mu = draws["a"][:, None] + draws["w"] @ basis(years[n:]).T
        return rng.normal(mu, draws["sigma"][:, None])

    future = build(years, np.r_[day, np.zeros(4)])
    return Example(build(years[:n], day), "day", {"future": future}, by_hand)


def store_panel(rng):
    """A long table, sorted by store: an effect for each store and a shared random walk."""
    n, steps = 24, 4
    weeks = pd.date_range("2024-01-07", periods=n + steps, freq="W")
    rows = pd.MultiIndex.from_product([["east", "north", "west"], weeks], names=["store", "week"])
    table = rows.to_frame(index=False)
    table["promotion"] = rng.binomial(1, 0.3, len(table))
    shared = np.tile(rng.normal(0, 0.3, n + steps).cumsum(), 3)
    own = np.repeat([4.0, 5.0, 7.0], n + steps)
    table["sales"] = rng.normal(own + shared + table["promotion"], 0.3)
    is_new = table["week"] > weeks[n - 1]
    table.loc[is_new, "sales"] = 0.0

    def build(table):
        store, stores = pd.factorize(table["store"], sort=True)
        week, weeks = pd.factorize(table["week"], sort=True)
        with pm.Model(coords={"store": stores, "week": weeks, "row": table.index}) as model:
            a = pm.Normal("a", pm.Normal("mu_a", 5, 3), pm.HalfNormal("sigma_a", 2), dims="store")
            tau = pm.HalfNormal("tau", 0.5)
            level = pm.GaussianRandomWalk(
                "level", sigma=tau, init_dist=pm.Normal.dist(0, 0.1), dims="week"
            )
            mu = a[store] + level[week] + pm.Normal("lift") * table["promotion"].to_numpy()
            sigma = pm.HalfNormal("sigma")
            pm.Normal("sales", mu, sigma, observed=table["sales"].to_numpy(), dims="row")
        return model

    def by_hand(draws, rng):
        level = walk_on(draws["level"][:, -1], draws["tau"], steps, rng)
        lift = np.outer(draws["lift"], table.loc[is_new, "promotion"])
        mu = np.repeat(draws["a"], steps, axis=1) + np.tile(level, 3) + lift
        return rng.normal(mu, draws["sigma"][:, None])

    past = table[~is_new]
    future = build(pd.concat([past, table[is_new]]))
    return Example(build(past), "sales", {"future": future}, by_hand)


def media_mix(rng):
    """Geometric adstock and logistic saturation of two channels, scaled by their largest spend."""
    n, steps, memory = 80, 8, 6
    spend = rng.gamma(2, 50, size=(n + steps, 2))
    scaled = spend / spend[:n].max(axis=0)

    def response(alpha, lam, beta):
        weights = alpha[:, None, :] ** np.arange(memory)[:, None]
        weights = weights / weights.sum(axis=1, keepdims=True)
        padded = np.vstack([np.zeros((memory, 2)), scaled])
        lagged = np.stack([np.roll(padded, lag, axis=0)[memory:] for lag in range(memory)])
        adstock = np.einsum("dlc,ltc->dtc", weights, lagged)
        return np.einsum("dtc,dc->dt", np.tanh(lam[:, None] * adstock / 2), beta)

    truth = response(np.array([[0.7, 0.3]]), np.array([[4.0, 3.0]]), np.array([[3.0, 2.0]]))
    sales = rng.normal(2 + truth[0, :n], 0.1)

    def geometric_adstock(x, alpha):
        cycles = [pt.concatenate([pt.zeros(i), x[: x.shape[0] - i]]) for i in range(memory)]
        weights = pt.as_tensor_variable([pt.power(alpha, i) for i in range(memory)])
        return pt.dot(weights / pt.sum(weights), pt.stack(cycles))

    weeks = pd.date_range("2023-01-02", periods=n, freq="W-MON")
    with pm.Model(coords={"date": weeks, "channel": ["tv", "search"]}) as model:
        x = pm.Data("spend", spend[:n], dims=("date", "channel"))
        x = x / x.max(axis=0)
        alpha = pm.Beta("alpha", 2, 2, dims="channel")
        lam = pm.Gamma("lam", 3, 1, dims="channel")
        beta = pm.HalfNormal("beta", 3, dims="channel")
        adstock = pt.stack([geometric_adstock(x[:, i], alpha[i]) for i in range(2)], axis=1)
        saturated = (1 - pt.exp(-lam * adstock)) / (1 + pt.exp(-lam * adstock))
        contribution = pm.Deterministic("contribution", beta * saturated, dims=("date", "channel"))
        mu = pm.Normal("intercept", 2, 2) + contribution.sum(axis=-1)
        pm.Normal("sales", mu, pm.HalfNormal("sigma"), observed=sales, dims="date")

    def by_hand(draws, rng):
        media = response(draws["alpha"], draws["lam"], draws["beta"])[:, n:]
        return rng.normal(draws["intercept"][:, None] + media, draws["sigma"][:, None])

    return Example(model, "sales", {"steps": steps, "data": {"spend": spend[n:]}}, by_hand)


def named_dimensions(rng):
    """With pymc.dims: a level that wanders, and each region's response to temperature."""
    n, steps = 40, 6
    temperature = rng.normal(size=(n + steps, 2))
    wander = rng.normal(0, 0.3, n).cumsum()
    demand = rng.normal(wander[:, None] + temperature[:n] * [1.0, -0.5], 0.3)

    with pm.Model(coords={"day": range(n), "region": ["coast", "hills"]}) as model:
        x = pmd.Data("temperature", temperature[:n], dims=("day", "region"))
        tau = pmd.HalfNormal("tau", 0.5)
        level = (tau * pmd.Normal("z", 0, 1, dims="day")).cumsum("day")
        mu = level + pmd.Normal("slope", 0, 1, dims="region") * x
        observed = pmd.as_xtensor(demand, dims=("day", "region"))
        sigma = pmd.HalfNormal("sigma", 1)
        pmd.Normal("demand", mu, sigma, observed=observed, dims=("day", "region"))

    def by_hand(draws, rng):
        level = walk_on(draws["tau"] * draws["z"].sum(axis=1), draws["tau"], steps, rng)
        mu = level[:, :, None] + draws["slope"][:, None] * temperature[n:]
        return rng.normal(mu, draws["sigma"][:, None, None])

    call = {"steps": steps, "data": {"temperature": temperature[n:]}}
    return Example(model, "demand", call, by_hand)


EXAMPLES = (
    air_passengers,
    weekday_counts,
    mining_disasters,
    cherry_blossoms,
    store_panel,
    media_mix,
    named_dimensions,
)
