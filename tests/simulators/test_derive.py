"""Functions of trajectories, against closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_confreg as cr
from tests.helpers import assert_share, noise, posterior

DATES = pd.date_range("2024-03-01", periods=6)


def paths_of(simulator, n=1000):
    return cr.simulate(simulator, n, random_seed=0)


def panel(params, rng, size):
    return rng.normal(size=(size, 6, 3))


PANEL = cr.from_function(
    None, panel, dims=["date", "store"], coords={"date": DATES, "store": list("abc")}
)


@pytest.mark.parametrize(
    "fn",
    [
        lambda paths: np.exp(paths["y"]).cumsum("date"),
        lambda paths: paths.cumsum("date"),
        lambda paths: paths["y"].where(paths["y"] > 0).cumsum("date"),
        lambda paths: paths["y"].cumsum("store").transpose("store", "sample", "date"),
        lambda paths: paths["y"].sum("store"),
        lambda paths: paths["y"].diff("date"),
        lambda paths: (paths["y"] > 0).cumsum("date"),
        lambda paths: xr.Dataset({"y": paths["y"].max("date"), "at": paths["y"].argmax("date")}),
    ],
)
def test_it_is_the_function_of_the_same_trajectories(fn):
    ours, expected = paths_of(cr.derive(PANEL, fn)), fn(paths_of(PANEL))
    expected = expected if isinstance(expected, xr.Dataset) else expected.to_dataset()
    for name in expected:
        xr.testing.assert_allclose(ours[name], expected[name].transpose(*ours[name].dims))
        assert ours[name].dtype == expected[name].dtype


def test_the_ceiling_of_a_total_holds_as_certified():
    total = cr.derive(noise(9), lambda paths: paths["y"].sum("time").rename(None))
    result = cr.confidence_region(total, side="upper", random_seed=0)
    missed = stats.norm.sf(float(result.upper["derived"]), scale=3)
    assert 0.04 < missed < 0.053


def test_a_total_covers_the_horizon_alone():
    with pm.Model(coords={"week": range(5)}) as model:
        pm.Normal("y", pm.Normal("level"), 1e-3, observed=np.full(5, 2.0), dims="week")
    options = {"steps": 3, "derive": lambda paths: paths["y"].cumsum("week")}
    result = cr.posterior_to_confidence(posterior(level=(2.0, 1e-3)), model, **options)
    np.testing.assert_allclose(result.center["y"].sel(week=[5, 6, 7]), [2, 4, 6], atol=0.01)
    assert result.preview.history is None


def test_the_day_of_a_peak():
    day = cr.derive(PANEL, lambda paths: paths["y"].sum("store").idxmax("date").rename("day"))
    np.testing.assert_array_equal(
        paths_of(day)["day"], paths_of(PANEL)["y"].sum("store").argmax("date")
    )
    assert "days since 2024-03-01" in " ".join(day.assumptions)


@pytest.mark.parametrize("broken", [np.nan, np.inf])
@pytest.mark.parametrize("fn", [lambda p: p["y"].sum("time"), lambda p: p["y"].argmin("time")])
def test_a_trajectory_that_was_not_finite_stays_outside(fn, broken):
    def diverging(params, rng, size):
        return np.where(rng.random((size, 1)) < 0.1, broken, rng.normal(size=(size, 3)))

    derived = cr.derive(cr.from_function(None, diverging), fn)
    certificate = cr.certify(derived, cr.Band(-99, 99), random_seed=0).certificate
    assert_share(certificate.n_nonfinite, certificate.n_samples, 0.1)
    assert certificate.delta > 0.09


@pytest.mark.parametrize(
    "fn",
    [
        lambda paths: paths["y"] - paths["y"].mean(),
        lambda paths: paths["y"].mean("sample"),
        lambda paths: paths["y"].cumsum(),
        lambda paths: paths["y"] / paths["y"].max(),
        lambda paths: paths["y"].shift(sample=1),
        lambda paths: paths["y"] * (paths["y"] > 50).any(),
        lambda paths: paths["y"] / paths["y"].size,
        lambda paths: paths["y"] + np.random.default_rng().normal(),
    ],
)
def test_mixing_samples_is_refused(fn):
    with pytest.raises(cr.ConfregError, match="each 'sample' by itself"):
        cr.derive(noise(), fn)


@pytest.mark.parametrize(
    ("simulator", "fn", "message"),
    [
        (noise(), "sum", "function"),
        (noise(), lambda paths: paths["y"].values, "DataArray"),
        (noise(), lambda paths: paths["y"].astype(str), "numbers"),
        (np.ones((9, 3)), lambda paths: paths, "simulator"),
    ],
)
def test_bad_input(simulator, fn, message):
    with pytest.raises(cr.ConfregError, match=message):
        cr.derive(simulator, fn)


def test_stored_paths_keep_their_evidence():
    stored = cr.from_paths(np.random.default_rng(0).normal(size=(400, 5)), independent=True)
    certificate = cr.certify(
        cr.derive(stored, lambda p: p.cumsum("time")), cr.Band(-50, 50)
    ).certificate
    assert (certificate.given, certificate.n_samples) == ("paths", 400)


def test_stored_paths_that_repeat_the_observations_stay_refused():
    stored = xr.Dataset({"y": (("chain", "draw", "time"), np.ones((4, 500, 3)).cumsum(2))})
    trace = xr.DataTree.from_dict({"posterior": posterior(a=(0.0, 1)), "predictions": stored})
    total = cr.derive(cr.from_paths(trace), lambda paths: paths["y"].sum("time").rename("total"))
    with pytest.raises(cr.NotCertifiableError, match="same in every draw"):
        cr.confidence_region(total)
