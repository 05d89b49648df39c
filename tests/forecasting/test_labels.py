"""Which axis is time, and what its next labels are."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

N = 4000
DAYS = pd.date_range("2024-03-01", periods=20)
OUT_OF_ORDER = {
    "newest first": DAYS[::-1],
    "shuffled": DAYS[np.random.default_rng(0).permutation(20)],
}


def walk(labels):
    with pm.Model(coords={"date": labels}) as model:
        observed = np.sqrt(np.arange(len(labels)))
        start = pm.Normal.dist()
        pm.GaussianRandomWalk(
            "y", pm.Normal("drift"), init_dist=start, observed=observed, dims="date"
        )
    return model


def next_dates(labels, steps):
    simulator = cr.from_pymc(posterior(drift=0.0), walk(labels), "y", steps=steps)
    index = cr.simulate(simulator, 1, random_seed=0).indexes["date"]
    return list(pd.to_datetime(index).strftime("%Y-%m-%d"))


@pytest.mark.parametrize("order", OUT_OF_ORDER)
@pytest.mark.parametrize("coords", [None, {"date": pd.date_range("2024-03-21", periods=2)}])
def test_dates_out_of_order_are_refused(order, coords):
    with pytest.raises(cr.ConfregError, match="[Ss]ort"):
        cr.from_pymc(posterior(drift=0.0), walk(OUT_OF_ORDER[order]), steps=2, coords=coords)


RECORDS = {
    "series": pd.Series,
    "dates as text": lambda values, dates: pd.Series(values, dates.strftime("%Y-%m-%d")),
    "data array": lambda values, dates: xr.DataArray(values, {"date": dates}),
}


@pytest.mark.parametrize("order", OUT_OF_ORDER)
@pytest.mark.parametrize("form", RECORDS)
def test_a_gp_is_not_fitted_to_dates_out_of_order(order, form):
    record = RECORDS[form](np.random.default_rng(0).normal(size=20), OUT_OF_ORDER[order])
    with pytest.raises(cr.ConfregError, match="[Ss]ort"):
        cr.gp.fit(record)


@pytest.mark.parametrize("first", ["2023-07-15", "2021-01-15"], ids=["3 months", "33 months"])
def test_the_middle_of_each_month(first):
    dates = pd.date_range(first, "2023-09-15", freq=pd.DateOffset(months=1))
    assert next_dates(list(dates), 3) == ["2023-10-15", "2023-11-15", "2023-12-15"]


def test_business_days_with_a_holiday():
    dates = pd.bdate_range("2024-06-17", "2024-07-18").drop(pd.Timestamp("2024-07-04"))
    assert next_dates(dates, 3) == ["2024-07-19", "2024-07-22", "2024-07-23"]


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (["2024-02-25", "2024-02-26", "2024-02-27", "2024-02-28"], ["2024-02-29", "2024-03-01"]),
        (["2024-09-01", "2024-10-01", "2024-11-01", "2024-12-01"], ["2025-01-01", "2025-02-01"]),
    ],
    ids=["days", "months"],
)
def test_dates_as_text(dates, expected):
    assert next_dates(dates, 2) == expected


def days_by_hours():
    with pm.Model(coords={"day": range(5), "hour": range(24)}) as model:
        level = pm.Normal("e", dims=("day", "hour")).cumsum(axis=0)
        pm.Normal("y", level, 1e-9, observed=np.zeros((5, 24)), dims=("day", "hour"))
    return model


def assert_three_more_days(**options):
    shocks = np.random.default_rng(0).normal(size=(5, 24))
    coords = {"day": range(5), "hour": range(24)}
    draws = posterior(e=shocks, dims={"e": ["day", "hour"]}, coords=coords)
    simulator = cr.from_pymc(draws, days_by_hours(), "y", steps=3, **options)
    ours = cr.simulate(simulator, N, random_seed=0)["y"]
    assert list(ours["day"].values) == [5, 6, 7]
    assert list(ours["hour"].values) == list(range(24))
    fresh = np.random.default_rng(1).normal(size=(N, 3, 24))
    assert_same_law(ours.values, shocks.sum(axis=0) + fresh.cumsum(axis=1))


def test_a_sum_over_days_does_not_get_more_hours():
    with suppress(cr.ConfregError):
        assert_three_more_days()


def test_time_dim_settles_which_axis_grows():
    assert_three_more_days(time_dim="day")
