"""Which axis of a user's table or array is time."""

import datetime as dt

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_confreg as cr

# Square, so that no shape gives the answer away. Each row is a path.
PATHS = np.arange(9.0).reshape(3, 3)


def named(name, labels=(1, 2, 3)):
    return pd.Index(labels, name=name)


def paths_of(table, **options):
    return cr.simulate(cr.from_paths(table, independent=True, **options), 3)["y"]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("times", "counter", "time_dim"),
    [
        (named("week"), None, None),
        (named("Week"), named("store"), None),
        (pd.date_range("2020", periods=3), None, None),
        (pd.to_timedelta([1, 2, 3], unit="h"), None, None),
        (pd.Index(["2020-01", "2020-02", "2020-03"]), None, None),
        (named("visit"), named("patient_id"), None),
        (named("Woche"), None, "Woche"),
        (named("day"), named("year"), "day"),
    ],
)
def test_time_goes_by_the_label(times, counter, time_dim, is_transposed):
    table = pd.DataFrame(PATHS, counter, times)
    paths = paths_of(table.T if is_transposed else table, time_dim=time_dim)
    np.testing.assert_array_equal(paths, PATHS)
    assert list(paths.indexes[paths.dims[1]]) == list(times)


@pytest.mark.parametrize("index", [None, list("abc"), named("run")])
def test_otherwise_each_row_is_a_path(index):
    np.testing.assert_array_equal(paths_of(pd.DataFrame(PATHS, index)), PATHS)


@pytest.mark.parametrize(
    ("index", "columns"),
    [
        (named("Woche"), None),
        (named("week_id"), None),
        (None, named("store")),
        (named("year"), named("month")),
        (pd.MultiIndex.from_product([[2020], [1, 2, 3]], names=["year", "week"]), None),
        ([0.0, 0.5, 1.0], None),
        ([dt.time(8), dt.time(9), dt.time(10)], None),
    ],
)
def test_doubt_is_refused(index, columns):
    with pytest.raises(cr.ConfregError, match="Cannot tell .* time_dim"):
        paths_of(pd.DataFrame(PATHS, index, columns))


@pytest.mark.parametrize(("time_dim", "first_exit"), [("depth", 20), ("site", 3)])
def test_time_dim_decides_when_a_path_leaves(time_dim, first_exit):
    labels = {"sample": range(50), "depth": [10, 20], "site": [1, 2, 3]}
    paths = xr.DataArray(np.random.default_rng(0).random((50, 2, 3)), labels)
    paths.loc[{"depth": 20, "site": 3}] += 5
    simulator = cr.from_paths(paths, independent=True, time_dim=time_dim)
    left = cr.exit_times(simulator, cr.Band(upper=2)).left
    assert left.dims == (time_dim,)
    np.testing.assert_array_equal(left, left[time_dim] == first_exit)
    loaded = cr.load(cr.certify(simulator, cr.Band(upper=2)).to_datatree())
    assert (loaded.first_exit(paths) == first_exit).all()


def test_an_unknown_time_dim_is_refused():
    with pytest.raises(cr.ConfregError, match="time_dim='week' is not among"):
        paths_of(pd.DataFrame(PATHS), time_dim="week")


def test_series_in_long_form():
    labels = {"time": pd.period_range("2020", periods=4, freq="M"), "firm": ["b", "a"]}
    paths = xr.DataArray(
        np.random.default_rng(0).normal([0, 9], size=(500, 4, 2)), {"sample": range(500), **labels}
    )
    result, long = (
        cr.confidence_region(cr.from_paths(form, independent=True), random_seed=0)
        for form in (paths, paths.to_series())
    )
    xr.testing.assert_allclose(result.upper, long.upper.reindex_like(result.upper))
    xr.testing.assert_equal(result.contains(paths.to_series().swaplevel()), result.contains(paths))
    assert result.contains(result.center["y"].to_series().rename_axis([None, None]))
    with pytest.raises(cr.ConfregError, match="lacks 1 rows"):
        result.contains(paths.to_series().rename_axis([None, "time", "firm"])[1:])


def test_long_form_keeps_the_order_of_text_and_spares_tuple_labels():
    table = pd.DataFrame(np.zeros((2, 3)), columns=["Jan", "Feb", "Mar"]).rename_axis(
        columns="time"
    )
    assert list(cr.from_paths(table.stack(), independent=True).outputs["time"]) == [
        "Jan",
        "Feb",
        "Mar",
    ]
    groups = pd.MultiIndex.from_tuples([("a", 1), ("b", 2)])
    with pm.Model(coords={"time": range(4), "group": groups}) as model:
        pm.Normal("y", dims=("time", "group"))
    result = cr.certify(
        cr.from_pymc(None, model, "y"), cr.Band(upper=pd.Series([1.0, 4], groups)[::-1])
    )
    np.testing.assert_array_equal(result.upper["y"][0], [1, 4])
