"""NumPy arrays along time: the patterns that continue, and `future=` for all others."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

N = 4000
T = 24
K = 5
TINY = 1e-9
TIME = np.arange(T + K)
FEATURE = np.random.default_rng(0).normal(size=T + K)
DATES = pd.date_range("2024-01-01", periods=T + K)
SLOPE = posterior(b=2.0)


def simulate(draws, model, **options):
    return cr.simulate(cr.from_pymc(draws, model, "y", **options), N, random_seed=0)["y"]


def assert_all_equal(ours, expected):
    np.testing.assert_allclose(ours, [expected] * N, atol=1e-6)


def regression(feature, n=T, labels=None, placeholder=0.0):
    observed = np.r_[np.cos(np.arange(T) ** 2), np.full(n - T, placeholder)]
    with pm.Model(coords={"date": range(n) if labels is None else labels[:n]}) as model:
        pm.Normal("y", pm.Normal("b") * feature[:n], TINY, observed=observed, dims="date")
    return model


PATTERNS = {
    "count": TIME,
    "line with rounding": (1990 + TIME / 12 - 1991.3) / 0.7,
    "falling line": 10 - 0.1 * TIME,
    "repeat": np.array([4.0, 1, 1, 7, 0, 2, 5])[TIME % 7],
    "repeat seen just three times": FEATURE[TIME % 8],
    "wave with rounding": np.sin(2 * np.pi * TIME / 6),
}


@pytest.mark.parametrize("kind", PATTERNS)
def test_lines_and_repeats_continue(kind):
    feature = PATTERNS[kind]
    assert_all_equal(simulate(SLOPE, regression(feature), steps=K), 2 * feature[T:])


@pytest.mark.parametrize("kind", ["count", "repeat"])
def test_a_continued_array_is_listed(kind):
    guessed = cr.from_pymc(SLOPE, regression(PATTERNS[kind]), steps=K)
    derived = cr.from_pymc(SLOPE, regression(pt.arange(T)), steps=K)
    assert set(guessed.assumptions) - set(derived.assumptions)


def test_a_trend_and_monthly_effects():
    dates = pd.date_range("2015-01-01", periods=72, freq="MS")
    with pm.Model(coords={"date": dates}) as model:
        month = dates.month.to_numpy() - 1
        mean = pm.Normal("b") * np.arange(72) + pm.Normal("s", shape=12)[month]
        pm.Normal("y", mean, TINY, observed=np.zeros(72), dims="date")
    season = FEATURE[:12]
    ours = simulate(posterior(b=0.5, s=season), model, steps=14)
    assert_all_equal(ours, 0.5 * np.arange(72, 86) + season[np.arange(14) % 12])


LOOSER = {
    "noise": FEATURE,
    "parabola": TIME**2.0,
    "nearly a line": TIME + 1e-4 * FEATURE,
    "line with a kink": np.maximum(TIME - 6.0, 0),
    "step": 1.0 * (TIME > 5),
    "repeat seen less than three times": FEATURE[TIME % 9],
    "repeat with an exception": FEATURE[TIME % 4] + (TIME == 2),
}


@pytest.mark.parametrize("kind", LOOSER)
def test_no_looser_pattern_continues(kind):
    with pytest.raises(cr.ModelError, match="future="):
        cr.from_pymc(SLOPE, regression(LOOSER[kind]), steps=K)


@pytest.mark.parametrize("field", ["day_of_year", "day", "month"])
def test_a_calendar_field_that_only_looks_like_a_line(field):
    dates = pd.date_range("2023-12-06", periods=T + K)
    model = regression(getattr(dates, field).to_numpy(), labels=dates)
    with pytest.raises(cr.ModelError, match="future="):
        cr.from_pymc(SLOPE, model, steps=K)


def test_a_calendar_field_whose_future_is_the_line():
    model = regression(DATES.day_of_year.to_numpy(), labels=DATES)
    assert_all_equal(simulate(SLOPE, model, steps=K), 2 * (TIME[T:] + 1))


@pytest.mark.parametrize("placeholder", [0.0, 1e6])
def test_future_gives_the_new_rows_and_their_labels(placeholder):
    future = regression(FEATURE, T + K, DATES, placeholder)
    ours = simulate(SLOPE, regression(FEATURE, T, DATES), future=future)
    assert_all_equal(ours, 2 * FEATURE[T:])
    assert list(ours.indexes["date"]) == list(DATES[T:])


def test_future_outranks_a_pattern():
    capped = np.minimum(TIME, T + 1)
    ours = simulate(SLOPE, regression(capped), future=regression(capped, T + K))
    assert_all_equal(ours, 2 * capped[T:])


def test_the_certificate_says_that_new_features_were_taken_as_known():
    result = cr.posterior_to_confidence(
        posterior(b=(2.0, 0.1)),
        regression(FEATURE),
        "y",
        future=regression(FEATURE, T + K),
        n_samples=2000,
        random_seed=0,
    )
    assert "known" in " ".join(result.certificate.assumptions)


def test_future_with_changepoints_and_fourier_terms():
    def features(n):
        t = np.arange(n) / T
        hinges = np.maximum(t[:, None] - [0.0, 0.3, 0.6], 0)
        angles = 2 * np.pi * np.outer(DATES.day_of_year[:n], [1, 2]) / 365.25
        return hinges, np.hstack([np.sin(angles), np.cos(angles)])

    def build(n):
        hinges, waves = features(n)
        with pm.Model() as model:
            trend = pt.dot(hinges, pm.Normal("delta", shape=3))
            season = pt.dot(waves, pm.Normal("beta", shape=4))
            pm.Normal("y", trend * (1 + season), TINY, observed=np.zeros(n))
        return model

    delta = FEATURE[:3]
    beta = FEATURE[3:7]
    hinges, waves = features(T + K)
    expected = (hinges @ delta) * (1 + waves @ beta)
    ours = simulate(posterior(delta=delta, beta=beta), build(T), future=build(T + K))
    assert_all_equal(ours, expected[T:])


def test_future_continues_latent_shocks():
    def build(n):
        with pm.Model() as model:
            level = pm.Normal("e", shape=n).cumsum()
            pm.Normal("y", level + FEATURE[:n], TINY, observed=np.zeros(n))
        return model

    ours = simulate(posterior(e=np.ones(T)), build(T), future=build(T + K))
    fresh = np.random.default_rng(1).normal(size=(N, K))
    assert_same_law(ours.values, T + fresh.cumsum(axis=1) + FEATURE[T:])


def test_a_longer_model_with_another_past_is_refused():
    fitted = regression(np.linspace(0, 1, T))
    rescaled = regression(np.linspace(0, 1, T + K), T + K)
    with pytest.raises(cr.ModelError):
        cr.from_pymc(SLOPE, fitted, future=rescaled)


def test_future_without_new_rows_is_refused():
    with pytest.raises(cr.ConfregError):
        cr.from_pymc(SLOPE, regression(FEATURE), future=regression(FEATURE))


def test_steps_that_contradict_future_are_refused():
    with pytest.raises(cr.ConfregError):
        cr.from_pymc(SLOPE, regression(FEATURE), future=regression(FEATURE, T + K), steps=K + 1)


def panel(table):
    store, stores = pd.factorize(table["store"], sort=True)
    date, dates = pd.factorize(table["date"], sort=True)
    with pm.Model(coords={"store": stores, "date": dates, "row": table.index}) as model:
        a = pm.Normal("a", dims="store")
        level = pm.GaussianRandomWalk("level", 0, 0.5, init_dist=pm.Normal.dist(), dims="date")
        pm.Normal("y", a[store] + level[date], 0.1, observed=table["sales"].values, dims="row")
    return model


@pytest.mark.parametrize("order", ["by date", "by store", "appended in any order"])
def test_a_long_panel_gives_its_new_rows(order):
    rows = pd.MultiIndex.from_product([DATES[: T + 2], range(3)], names=["date", "store"])
    table = rows.to_frame(index=False)
    table["sales"] = np.random.default_rng(0).normal(size=len(table))
    if order == "by store":
        table = table.sort_values(["store", "date"], ignore_index=True)
    if order == "appended in any order":
        shuffled = 3 * T + np.array([4, 0, 5, 2, 1, 3])
        table = table.iloc[np.r_[: 3 * T, shuffled]].reset_index(drop=True)
    is_new = table["date"] >= DATES[T]
    effects = np.array([10.0, 20, 40])
    draws = posterior(
        a=effects,
        level=np.linspace(0, 7, T),
        dims={"a": ["store"], "level": ["date"]},
        coords={"store": range(3), "date": DATES[:T]},
    )
    ours = simulate(draws, panel(table[~is_new]), future=panel(table))

    new = table[is_new]
    rng = np.random.default_rng(1)
    level = 7 + rng.normal(0, 0.5, (N, 2)).cumsum(axis=1)
    mean = effects[new["store"]] + level[:, DATES[T:].get_indexer(new["date"])]
    assert list(ours["row"].values) == list(new.index)
    assert_same_law(ours.values, rng.normal(mean, 0.1))
