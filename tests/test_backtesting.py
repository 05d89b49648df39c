"""Rolling origins, with conjugate fits."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_confreg as cr
from tests.helpers import posterior

WEEKS = pd.date_range("2023-01-02", periods=60, freq="W-MON")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"price": RNG.uniform(1, 2, 60)}, WEEKS)
TABLE["sales"] = 10 * TABLE["price"] + RNG.uniform(-1, 1, 60)
ORIGINS = list(WEEKS[[29, 39, 49]])


def regression(rows, feature=lambda rows: rows["price"], observed=lambda rows: rows["sales"]):
    with pm.Model(coords={"week": rows.index}) as model:
        mean = pm.Normal("b") * feature(rows).to_numpy()
        pm.Normal("y", mean, 1, observed=observed(rows).to_numpy(), dims="week")
    return model


def made_up(model, random_seed):
    return posterior(b=(10.0, 0.02), seed=random_seed)


def backtest(build=regression, table=TABLE, **options):
    defaults = {"target": "sales", "origins": ORIGINS, "steps": 4, "fit": made_up}
    return cr.backtest(build, table, random_seed=0, n_samples=3000, **defaults | options)


def spiked(week):
    table = TABLE.copy()
    table.loc[WEEKS[week], "sales"] += 30
    return table


def test_the_table_shows_where_a_window_was_left():
    past = backtest(table=spiked(42))
    table = past.to_dataframe()
    assert list(table.index) == ORIGINS
    assert table["inside"].tolist() == [True, False, True]
    assert table["first_exit"].fillna(0).tolist() == [0, 3, 0]
    np.testing.assert_allclose(table["width"], 2 * 2.49, rtol=0.1)
    np.testing.assert_allclose(past.results[0].center["y"], 10 * TABLE["price"][30:34], atol=0.2)
    assert (past.coverage, past.n_effective) == (pytest.approx(2 / 3), 3)
    assert "2 of 3" in repr(cr.summary(past))


def test_what_follows_an_origin_does_not_change_its_region():
    later = TABLE.copy()
    later.iloc[40:, 1] = -99.0
    first, second = (
        backtest(table=table, origins=origins, fit=None).results[-1]
        for table, origins in ((TABLE, [WEEKS[39]]), (later, ["2023-10-02"]))
    )
    assert first.lower.equals(second.lower)
    assert first.upper.equals(second.upper)


def test_a_lag_is_fed_back_and_never_read_from_the_table():
    def lagged(rows):
        table = rows.assign(lag=rows["sales"].shift())[1:]
        return regression(table, lambda rows: rows["lag"])

    halving = lambda model, random_seed: posterior(b=(0.5, 1e-4), seed=random_seed)
    center = backtest(lagged, fit=halving).results[0].center["y"]
    np.testing.assert_allclose(center, TABLE["sales"].iloc[29] / [2, 4, 8, 16], atol=0.15)


@pytest.mark.parametrize(
    "leak",
    [
        lambda rows: (rows["sales"].shift() / rows["price"]).fillna(0),
        lambda rows: rows["sales"].rolling(3).std().shift().fillna(0),
        lambda rows: rows["sales"].rolling(4, min_periods=1).mean().shift().fillna(0),
        lambda rows: rows["sales"] ** 2 / rows["price"],
    ],
    ids=["mixed with a covariate", "rolling sd", "rolling mean", "of the same week"],
)
def test_a_feature_of_the_target_is_refused(leak):
    with pytest.raises(cr.ModelError, match="one pm.Data"):
        backtest(lambda rows: regression(rows, leak))


@pytest.mark.parametrize(
    "leak",
    [
        lambda rows: rows["sales"].shift().fillna(0).cummax(),
        lambda rows: rows["sales"].shift() > 30,
    ],
    ids=["record", "threshold"],
)
def test_a_feature_that_only_new_extremes_move_is_refused(leak):
    with pytest.raises(cr.ModelError, match="one pm.Data"):
        backtest(lambda rows: regression(rows, leak), spiked(41), origins=[WEEKS[39]])


def test_outcomes_are_on_the_scale_of_the_model():
    build = lambda rows: regression(
        rows, observed=lambda rows: rows["sales"] / 2 + 5 * rows["price"]
    )
    total = lambda paths: paths["y"].sum("week")
    past = backtest(build, derive=total)
    expected = (TABLE["sales"] / 2 + 5 * TABLE["price"])[30:34].sum()
    assert past.outcomes[0].item() == pytest.approx(expected)
    assert past.coverage == 1


def test_a_target_that_is_standardised_by_later_rows():
    scaled = lambda rows: rows["sales"] - rows["sales"].mean()
    with pytest.raises(cr.ModelError, match="fixed numbers"):
        backtest(lambda rows: regression(rows, observed=scaled))


def test_refused_origins_are_reported():
    def stuck_at_first(model, random_seed):
        draws = made_up(model, random_seed)
        is_first = len(model.coords["week"]) == 30
        return draws + is_first * xr.DataArray(np.arange(4), dims="chain")

    table = TABLE.copy()
    table.iloc[51, 1] = np.nan
    past = backtest(table=table, fit=stuck_at_first)
    assert list(past.refused) == [ORIGINS[0], ORIGINS[2]]
    assert "not converged" in repr(past)
    assert past.to_dataframe()["refused"].notna().tolist() == [True, False, True]


def test_a_panel_in_long_form():
    long = pd.concat([TABLE.assign(store=0), TABLE.assign(store=1).add([1, 10, 0])]).sort_index(
        kind="stable"
    )
    past = backtest(
        lambda rows: regression(rows.reset_index(drop=True)), long, origins=WEEKS[[29, 31]]
    )
    np.testing.assert_array_equal(past.outcomes[0].ravel(), long["sales"][60:68])
    assert past.n_effective == 1


def test_workers_give_the_same_regions():
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        there = backtest(executor=executor)
    pd.testing.assert_frame_equal(there.to_dataframe(), backtest().to_dataframe())


@pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
def test_the_plot_has_each_window(backend):
    plot = cr.plot_backtest(backtest(table=spiked(42)), backend=backend)
    if backend == "matplotlib":
        lines = [line.get_ydata() for line in plot.viz["figure"].item().axes[0].lines]
        assert any(np.array_equal(line, spiked(42)["sales"][40:44]) for line in lines)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"origins": [30]}, "no label"),
        ({"origins": [WEEKS[58]]}, "1 times after"),
        ({"origins": ORIGINS * 2}, "once"),
        ({"target": "sale"}, "'sales'"),
        ({"table": TABLE[::-1]}, "sort_index"),
        ({"table": TABLE.to_numpy()}, "DataFrame"),
        ({"prob": 95}, "prob=0.95"),
        ({"porb": 0.9}, "no option"),
        ({"build": lambda rows: None}, "pm.Model"),
    ],
)
def test_bad_input_is_refused_before_any_fit(options, message):
    with pytest.raises(cr.ConfregError, match=message):
        backtest(fit=pytest.fail, **options)
