"""The PyMC model of a marketing mix is forecast with the last weeks' spend carried over."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

CHANNELS = ["tv", "radio"]
N_PAST = 30
STEPS = 6
N_DRAWS = 2000


def weeks():
    """A burst of spend just before the forecast, and little after it."""
    rng = np.random.default_rng(0)
    n = N_PAST + STEPS
    table = pd.DataFrame(rng.uniform(0.5, 1, size=(n, 3)), columns=[*CHANNELS, "price"])
    table.loc[N_PAST - 2 : N_PAST - 1, CHANNELS] *= 10
    return table.assign(date=pd.date_range("2023-01-02", periods=n, freq="W-MON"))


PAST = weeks()[:N_PAST]
FUTURE = weeks()[N_PAST:]
DATA = {
    "channel_data": FUTURE[CHANNELS].to_numpy(),
    "control_data": FUTURE[["price"]].to_numpy(),
    "dayofyear": FUTURE["date"].dt.day_of_year.to_numpy(),
}
COORDS = {"date": FUTURE["date"]}
CALLS = {
    "steps": {"steps": STEPS, "data": DATA, "coords": COORDS},
    "later dates": {"data": DATA, "coords": COORDS},
    # pm.set_data needs a placeholder for the target, so users are in the habit of giving one.
    "placeholder": {"data": {**DATA, "target_data": np.zeros(STEPS)}, "coords": COORDS},
}


@pytest.fixture(scope="module")
def mmm():
    mmm = MMM(
        date_column="date",
        channel_columns=CHANNELS,
        control_columns=["price"],
        yearly_seasonality=1,
        adstock=GeometricAdstock(l_max=4),
        saturation=LogisticSaturation(),
    )
    mmm.build_model(PAST, pd.Series(np.random.default_rng(1).uniform(4, 6, N_PAST), name="y"))
    dims = mmm.model.named_vars_to_dims
    draws = posterior(
        dims=dims,
        intercept_contribution=(0.3, 0.01),
        adstock_alpha=([0.7, 0.5], 0.02),
        saturation_lam=([3.0, 2.0], 0.1),
        saturation_beta=([0.5, 0.4], 0.02),
        gamma_control=([-0.2], 0.01),
        gamma_fourier=([0.1, -0.1], 0.01),
        y_sigma=(0.02, 0.001),
    )

    def dataset(arrays):
        return xr.Dataset({name: (dims[name], array) for name, array in arrays.items()})

    def labelled(group):
        known = [dim for dim in group.dims if dim in mmm.model.coords]
        return group.assign_coords({dim: list(mmm.model.coords[dim]) for dim in known})

    groups = {
        "posterior": labelled(draws),
        "observed_data": labelled(dataset(find_observations(mmm.model))),
        "constant_data": labelled(dataset(find_constants(mmm.model))),
    }
    mmm.idata = xr.DataTree.from_dict(groups)
    return mmm


@pytest.fixture(scope="module")
def theirs(mmm):
    return mmm.sample_posterior_predictive(
        FUTURE,
        extend_idata=False,
        combined=False,
        include_last_observations=True,
        var_names=["y", "channel_contribution"],
        progressbar=False,
    )


def test_the_carry_over_is_large_enough_to_show(theirs):
    means = theirs["channel_contribution"].sum("channel").mean(["chain", "draw"])
    assert means[0] - means[-1] > 5 * theirs["y"].isel(date=0).std()


@pytest.mark.parametrize("call", CALLS)
def test_the_forecast_is_the_mmms_own(mmm, theirs, call):
    simulator = cr.from_pymc(mmm.idata, mmm.model, "y", **CALLS[call])
    ours = cr.simulate(simulator, N_DRAWS)["y"]
    assert list(ours.get_index("date")) == list(FUTURE["date"])
    assert_same_law(ours.values, theirs["y"].values.reshape(-1, STEPS))


@pytest.mark.parametrize("call", CALLS)
def test_each_draw_carries_over_the_same_spend(mmm, theirs, call):
    simulator = cr.from_pymc(mmm.idata, mmm.model, "channel_contribution", **CALLS[call])
    ours = cr.simulate(simulator, 100)["channel_contribution"]
    expected = theirs["channel_contribution"].sel(chain=ours["chain"], draw=ours["draw"])
    np.testing.assert_allclose(ours, expected.transpose(*ours.dims), rtol=1e-8)
