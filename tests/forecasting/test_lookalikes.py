"""NumPy arrays that look like something else: moved features, hidden lags, parts of a calendar."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_confreg as cr
from tests.helpers import posterior

TINY = 1e-9
Y = np.random.default_rng(1).normal(size=400)
X = np.random.default_rng(2).uniform(1, 2, 400)
DRAWS = posterior(b=1.0)


def build(feature, y, observed=lambda y: y, dates=None):
    """A regression on what `feature` makes of all observations, in NumPy."""
    with pm.Model(coords={} if dates is None else {"t": dates[: len(y)]}) as model:
        dims = None if dates is None else "t"
        pm.Normal("y", pm.Normal("b") * feature(y), TINY, observed=observed(y), dims=dims)
    return model


def by_future(feature, y, steps, observed=lambda y: y, placeholder=0.0):
    future = build(feature, np.r_[y, np.full(steps, placeholder)], observed)
    return cr.from_pymc(DRAWS, build(feature, y, observed), future=future)


def first_path(simulator):
    return cr.simulate(simulator, 1, random_seed=0)["y"].values[0]


@pytest.mark.parametrize("steps", [4, 5, 29, 30])
@pytest.mark.parametrize(
    "moved",
    [lambda t: t - t.mean(), lambda t: t - t.max(), lambda t: t / len(t), lambda t: t / t.max()],
    ids=["centred", "from the end", "by length", "by last"],
)
def test_time_that_moves_with_more_rows_is_not_matched_elsewhere(moved, steps):
    with pytest.raises(cr.ModelError, match="fitted ones change"):
        by_future(lambda y: moved(np.arange(len(y))), Y[:30], steps)


def fading(y):
    return pd.Series(y).ewm(alpha=0.1, adjust=False).mean().to_numpy()[:-1]


def after(rows):
    return lambda y: y[rows:]


HIDDEN_LAGS = {
    "of few binary values": (lambda y: y[:-1], after(1), (Y[:30] > 0) * 1.0, 4),
    "longer than the fit": (lambda y: y[:-12], after(12), Y[:24], 14),
    "in levels": (lambda y: y[:-1], np.diff, Y[:100], 4),
    "past a threshold": (lambda y: (y[:-1] > 0).astype(int), after(1), Y[:100], 4),
    "in a running sum": (lambda y: y.cumsum()[:-1], after(1), Y[:30], 4),
    "in a fading sum": (fading, after(1), Y[:30], 4),
    "in a long window": (
        lambda y: np.convolve(y, np.ones(28), "valid")[:-1],
        after(28),
        Y[:100],
        4,
    ),
}


@pytest.mark.parametrize("kind", HIDDEN_LAGS)
def test_placeholders_never_reach_the_forecast_through_a_lag(kind):
    feature, observed, y, steps = HIDDEN_LAGS[kind]
    with pytest.raises(cr.ModelError, match="one pm.Data"):
        by_future(feature, y, steps, observed)


@pytest.mark.filterwarnings("ignore:.*imputed")
def test_placeholders_of_nan_expose_any_feature():
    with pytest.raises(cr.ModelError, match="NaN"):
        by_future(lambda y: (y / X[: len(y)])[:-1], Y[:50], 4, after(1), np.nan)


POPULATION = np.linspace(1, 2, 400) + X / 100
MIXED_LAGS = {
    "a rate": lambda y: (y / POPULATION[: len(y)])[:-1],
    "a noisy rate": lambda y: (y / X[: len(y)])[:-1],
    "a logarithm": lambda y: (np.log1p(y) - POPULATION[: len(y)])[:-1],
    "a gap": lambda y: (y - X[: len(y)])[:-1],
    "a fading rate": lambda y: fading(y / POPULATION[: len(y)]),
}


@pytest.mark.parametrize("placeholder", [0, 7, 10])
@pytest.mark.parametrize("kind", MIXED_LAGS)
def test_a_lag_that_is_mixed_with_other_data_is_refused(kind, placeholder):
    with pytest.raises(cr.ModelError, match="one pm.Data"):
        by_future(MIXED_LAGS[kind], 7 + Y[:200], 4, after(1), placeholder)


@pytest.mark.parametrize("placeholder", [0, 1000])
def test_a_lag_that_other_data_drowns_shows_in_the_new_rows(placeholder):
    with pytest.raises(cr.ModelError, match="made from the placeholders"):
        by_future(MIXED_LAGS["a noisy rate"], 100 + Y[:50], 4, after(1), placeholder)


@pytest.mark.filterwarnings("ignore:.*imputed")
def test_filling_in_does_not_hide_placeholders_of_nan():
    with pytest.raises(cr.ModelError, match="made from the placeholders"):
        by_future(
            lambda y: np.nan_to_num(MIXED_LAGS["a noisy rate"](y)), Y[:50], 4, after(1), np.nan
        )


@pytest.mark.filterwarnings("ignore:.*imputed")
def test_placeholders_of_nan_clear_a_known_feature_that_follows_the_observations():
    known = MIXED_LAGS["a noisy rate"](Y)
    simulator = by_future(lambda y: known[: len(y) - 1], Y[:50], 4, after(1), np.nan)
    np.testing.assert_allclose(first_path(simulator), known[49:53], atol=1e-6)


def test_a_backtest_clears_that_feature_by_itself():
    table = pd.DataFrame({"y": Y[1:60], "x": MIXED_LAGS["a noisy rate"](Y[:60])})

    def regression(rows):
        with pm.Model(coords={"t": rows.index}) as model:
            pm.Normal("y", 0.1 * rows["x"].to_numpy(), observed=rows["y"], dims="t")
        return model

    assert not cr.backtest(regression, table, target="y", origins=[50], steps=4).refused


@pytest.mark.parametrize(
    "covariate",
    [X > 1.5, np.arange(400) % 7 > 4, np.arange(400) > 50, X.cumsum(), np.sqrt(np.arange(400)), X],
    ids=["promotions", "weekends", "a break", "a stock", "a curve", "a price"],
)
def test_a_covariate_with_a_strong_effect_is_no_lag(covariate):
    y = 50 * covariate[:100] + Y[:100]
    ours = first_path(by_future(lambda y: covariate[: len(y)], y, 4))
    np.testing.assert_allclose(ours, covariate[100:104], atol=1e-6)


@pytest.mark.parametrize(
    ("field", "start", "freq", "n"),
    [
        (lambda dates: dates.month - 1, "2021-01-04", "D", 25),
        (lambda dates: dates.year - 2020, "2021-01-01", "D", 362),
        (lambda dates: dates.day_of_week >= 5, "2021-03-01", "h", 117),
        (lambda dates: dates.days_in_month, "2021-01-01", "MS", 36),
    ],
    ids=["month", "year", "weekend", "leap year"],
)
def test_a_calendar_field_that_is_about_to_change(field, start, freq, n):
    dates = pd.date_range(start, periods=n, freq=freq)
    model = build(lambda y: np.asarray(field(dates)), Y[:n], dates=dates)
    with pytest.raises(cr.ModelError, match="dates'"):
        cr.from_pymc(DRAWS, model, steps=6)


def test_one_whole_season_is_not_time():
    model = build(lambda y: pm.Normal("s", shape=12)[np.arange(12) % 12], Y[:12])
    with pytest.raises(cr.ModelError, match="future="):
        cr.from_pymc(posterior(b=1.0, s=np.arange(12.0)), model, steps=4)


@pytest.mark.parametrize("wrap", [np.asarray, lambda t: pm.Data("t", t)], ids=["NumPy", "pm.Data"])
@pytest.mark.parametrize("kind", ["L", "c", "periodic"])
def test_an_hsgp_keeps_its_fitted_range_in_the_longer_model(kind, wrap):
    def feature(y):
        gp = pm.gp.HSGPPeriodic(m=3, scale=1.0, cov_func=pm.gp.cov.Periodic(1, period=7.3, ls=1.0))
        if kind != "periodic":
            boundary = {"L": [60.0]} if kind == "L" else {"c": 3.0}
            gp = pm.gp.HSGP(m=[5], cov_func=pm.gp.cov.ExpQuad(1, ls=5.0), **boundary)
        return gp.prior("f", X=wrap(np.arange(len(y))[:, None] * 1.0))

    draws = posterior(b=1.0, f_hsgp_coeffs=np.ones(5), f_hsgp_coeffs_=np.ones(5))
    model = build(feature, Y[:30])
    data = {"t": np.arange(30.0, 34)[:, None]} if "t" in model else None
    expected = first_path(cr.from_pymc(draws, model, steps=4, data=data))
    ours = first_path(cr.from_pymc(draws, model, future=build(feature, np.r_[Y[:30], np.zeros(4)])))
    np.testing.assert_allclose(ours, expected, atol=1e-6)
