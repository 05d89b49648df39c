"""`data=` alone gives the fitted model at new rows; with `steps` it can set a scenario."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.ifelse import ifelse

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

N = 4000
TINY = 1e-9


def simulate(draws, model, **options):
    return cr.simulate(cr.from_pymc(draws, model, "y", **options), N, random_seed=0)["y"]


def assert_all_equal(ours, expected):
    np.testing.assert_allclose(ours, [expected] * N, atol=1e-6)


ROWS = list("abcd")
EFFECTS = np.array([10.0, -20, 30, -40])
NEW_X = np.array([5.0, 7, 6, 9])


def row_effects(**options):
    with pm.Model(coords={"row": ROWS}) as model:
        mean = pm.Data("x", [1.0, 3, 2, 4], dims="row") + pm.Normal("effect", dims="row")
        pm.Normal("y", mean, TINY, observed=np.zeros(4), dims="row")
    draws = posterior(effect=EFFECTS, dims={"effect": ["row"]}, coords={"row": ROWS})
    return simulate(draws, model, data={"x": NEW_X}, **options)


def test_unlabelled_rows_could_be_old_or_new():
    with pytest.raises(cr.ModelError, match="coords="):
        row_effects()


def test_new_labels_get_fresh_effects():
    ours = row_effects(coords={"row": list("wxyz")})
    assert list(ours["row"].values) == list("wxyz")
    assert_same_law(ours.values, np.random.default_rng(1).normal(NEW_X, 1, (N, 4)))


def test_the_fitted_labels_keep_their_effects():
    assert_all_equal(row_effects(coords={"row": ROWS}), NEW_X + EFFECTS)


def regression(feature):
    with pm.Model() as model:
        x = pm.Data("x", np.arange(1.0, 41))
        pm.Normal("y", feature(x, pm.Normal("b")), TINY, observed=np.zeros(40), shape=x.shape)
    return model


def standardised(x, b):
    return b * (x - x.mean()) / x.std()


def test_as_many_new_rows_as_old_need_no_labels_if_it_makes_no_difference():
    new = np.linspace(50, 60, 40)
    ours = simulate(posterior(b=2.0), regression(lambda x, b: b * x), data={"x": new})
    assert_all_equal(ours, 2 * new)


@pytest.mark.parametrize("new", [np.arange(41.0, 44), np.arange(41.0, 81)], ids=["3", "40"])
def test_the_mean_and_sd_of_data_keep_their_fitted_values(new):
    ours = simulate(posterior(b=10.0), regression(standardised), data={"x": new})
    assert_all_equal(ours, 10 * (new - 20.5) / np.sqrt((40**2 - 1) / 12))


def test_the_extremes_of_data_keep_their_fitted_values():
    model = regression(lambda x, b: b * (x - x.min()) / (x.max() - x.min()))
    assert_all_equal(simulate(posterior(b=39.0), model, data={"x": [41.0, 50]}), [40, 49])


def test_statistics_that_were_kept_are_listed():
    options = {"data": {"x": [41.0, 42, 43]}}
    kept = cr.from_pymc(posterior(b=10.0), regression(standardised), **options)
    plain = cr.from_pymc(posterior(b=10.0), regression(lambda x, b: b * x), **options)
    assert "mean" in " ".join(set(kept.assumptions) - set(plain.assumptions))


def test_a_share_of_the_total_could_be_read_both_ways():
    model = regression(lambda x, b: b * x / x.sum())
    with pytest.raises(cr.ModelError):
        cr.from_pymc(posterior(b=1.0), model, data={"x": [41.0, 42, 43]})


@pytest.mark.parametrize(
    "softmax",
    [lambda z: pt.special.softmax(z, axis=0), lambda z: pt.exp(z) / pt.exp(z).sum()],
    ids=["built in", "by hand"],
)
def test_a_softmax_over_the_rows_is_recomputed(softmax):
    model = regression(lambda x, b: softmax(b * x))
    ours = simulate(posterior(b=np.log(2)), model, data={"x": [1.0, 2, 3]})
    assert_all_equal(ours, np.array([1, 2, 4]) / 7)


WEEKS = pd.date_range("2024-01-01", periods=16, freq="W-MON")
SPEND = np.random.default_rng(0).uniform(1, 9, 16)
DECAY = posterior(decay=0.5)


def carry_over():
    with pm.Model(coords={"date": WEEKS[:12]}) as model:
        spend = pm.Data("spend", SPEND[:12], dims="date")
        weights = pm.Uniform("decay") ** pt.arange(3)
        padded = pt.concatenate([pt.zeros(2), spend])
        adstock = pt.signal.convolve1d(padded, weights, mode="valid")
        pm.Normal("y", adstock, TINY, observed=np.zeros(12), dims="date")
    return model


def adstock(spend):
    return np.convolve(spend, [1, 0.5, 0.25])[: len(spend)]


@pytest.mark.parametrize(
    "options",
    [
        {"data": {"spend": SPEND[12:]}, "coords": {"date": WEEKS[12:]}},
        {"data": {"spend": pd.Series(SPEND[12:], WEEKS[12:])}},
        {"data": {"spend": SPEND[12:]}, "steps": 4},
    ],
    ids=["coords", "labelled values", "steps"],
)
def test_later_dates_carry_the_last_spend_over(options):
    ours = simulate(DECAY, carry_over(), **options)
    assert list(ours.indexes["date"]) == list(WEEKS[12:])
    assert_all_equal(ours, adstock(SPEND)[12:])


def test_the_fitted_dates_declare_a_what_if():
    other = SPEND[:12][::-1]
    ours = simulate(DECAY, carry_over(), data={"spend": other}, coords={"date": WEEKS[:12]})
    assert_all_equal(ours, adstock(other))


def test_unlabelled_spend_could_be_a_forecast_or_a_what_if():
    with pytest.raises(cr.ModelError, match="steps=") as refusal:
        cr.from_pymc(DECAY, carry_over(), data={"spend": 2 * SPEND[:12]})
    refusal.match("coords=")


def test_later_dates_continue_a_latent_walk():
    with pm.Model(coords={"date": WEEKS[:12]}) as model:
        level = pm.GaussianRandomWalk("level", 1, TINY, init_dist=pm.Normal.dist(), dims="date")
        mean = level + pm.Data("spend", SPEND[:12], dims="date")
        pm.Normal("y", mean, TINY, observed=np.zeros(12), dims="date")
    draws = posterior(level=np.arange(12.0), dims={"level": ["date"]}, coords={"date": WEEKS[:12]})
    ours = simulate(draws, model, data={"spend": SPEND[12:]}, coords={"date": WEEKS[12:]})
    assert_all_equal(ours, np.arange(12, 16) + SPEND[12:])


# Each has the effect, then the fitted setting and the new one. The effect goes from 1 to 11.
SCENARIOS = {
    "ifelse": (lambda b, setting: ifelse(setting > 0, b[0] + b[1], b[0]), 0, 1),
    "mask": (lambda b, setting: b[setting > 0].sum(), [1, 0, 0], [1, 1, 0]),
    "end of a slice": (lambda b, setting: b[:setting].sum(), 1, 2),
}


@pytest.mark.parametrize("kind", SCENARIOS)
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_scenario_holds_from_the_first_new_step(kind, accumulates):
    effect, fitted, new = SCENARIOS[kind]
    with pm.Model() as model:
        setting = pm.Data("setting", np.array(fitted))
        mean = effect(pm.Normal("b", shape=3), setting) + pm.Normal("e", 0, TINY, shape=8)
        pm.Normal("y", mean.cumsum() if accumulates else mean, TINY, observed=np.zeros(8))
    draws = posterior(b=[1.0, 10, 100], e=np.zeros(8))
    ours = simulate(draws, model, steps=2, data={"setting": new})
    assert_all_equal(ours, [19, 30] if accumulates else [11, 11])
