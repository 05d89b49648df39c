"""A statespace model of pymc-extras gives its own forecasts."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pymc_extras.statespace import BayesianSARIMAX

import pymc_confreg as cr
from tests.helpers import assert_same_law, posterior

# pymc-extras itself finds no frequency in the 15th of each month.
DATES = pd.date_range("2020-01-01", periods=23, freq="MS") + pd.Timedelta(days=14)
INPUTS = pd.DataFrame(np.random.default_rng(0).normal(size=(23, 2)), DATES, ["price", "heat"])
FUTURE = INPUTS[20:]
PHI = 0.8
SIGMA = 0.1
BETA = np.array([3.0, -1.0])
LAST_STATE = 5.9
N_DRAWS = 2000

pytestmark = pytest.mark.filterwarnings("ignore:.*(frequency|missing values)")


def fitted(with_inputs):
    """An AR(1) that ends at a known state and has a gap, with a trace of known parameters."""
    series = pd.DataFrame({"y": np.linspace(0, LAST_STATE, 20)}, DATES[:20])
    series.iloc[5] = np.nan
    names = list(INPUTS) if with_inputs else None
    statespace = BayesianSARIMAX(order=(1, 0, 0), exog_state_names=names, verbose=False)
    values = {"ar_params": [PHI], "sigma_state": SIGMA}
    with pm.Model(coords={**statespace.coords, "time": series.index}) as model:
        if with_inputs:
            values["beta_exog"] = BETA
            series["y"] += INPUTS[:20] @ BETA
            dims = statespace.data_info["exogenous_data"]["dims"]
            pm.Data("exogenous_data", INPUTS[:20], dims=dims)
        for name in values:
            pm.Flat(name, dims=statespace.param_dims.get(name))
        statespace.build_statespace_graph(series)

    def labelled(arrays):
        dims = model.named_vars_to_dims
        group = xr.Dataset({name: (dims[name], array) for name, array in arrays.items()})
        return group.assign_coords({dim: list(model.coords[dim]) for dim in group.dims})

    groups = {
        "posterior": posterior(dims=statespace.param_dims, **values),
        "observed_data": labelled(find_observations(model)),
        "constant_data": labelled(find_constants(model)),
    }
    return xr.DataTree.from_dict(groups), statespace, model


@pytest.fixture(scope="module")
def plain():
    return fitted(with_inputs=False)


@pytest.fixture(scope="module")
def regression():
    return fitted(with_inputs=True)


def autoregression(steps):
    rng = np.random.default_rng(1)
    states = [np.full(N_DRAWS, LAST_STATE)]
    for _ in range(steps):
        states.append(rng.normal(PHI * states[-1], SIGMA))
    return np.column_stack(states[1:])


def test_the_forecast_is_a_joint_path_from_the_last_observation(plain):
    idata, statespace, _ = plain
    before = idata.copy(deep=True)
    simulator = cr.from_pymc(idata, statespace, steps=3)
    ours = cr.simulate(simulator, N_DRAWS, random_seed=1)
    assert ours.get_index("time").equals(DATES[20:])
    assert_same_law(ours["forecast_observed"].values[..., 0], autoregression(3))
    history = simulator.history["forecast_observed"].values[:, 0]
    assert history[-1] == LAST_STATE
    assert np.isnan(history[5])
    xr.testing.assert_identical(idata, before)


def test_inputs_are_matched_by_column_name_and_date(regression):
    idata, statespace, _ = regression
    # The last date is not the one that would follow by itself.
    dates = DATES[20:] + pd.to_timedelta([0, 0, 1], "D")
    inputs = FUTURE[["heat", "price"]].set_axis(dates)
    simulator = cr.from_pymc(
        idata, statespace, data={"exogenous_data": inputs}, coords={"time": dates}
    )
    ours = cr.simulate(simulator, N_DRAWS)["forecast_observed"]
    assert ours.get_index("time").equals(dates)
    assert_same_law(ours.values[..., 0], autoregression(3) + FUTURE.to_numpy() @ BETA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass steps="),
        ({"steps": 3, "data": {"price": [1, 2, 3]}}, "data has 'price'"),
        ({"steps": 3, "data": FUTURE}, "leave data out"),
        ({"steps": 3, "coords": {"time": DATES[17:20]}}, "after the last fitted one"),
        ({"steps": 2, "coords": {"time": DATES[20:]}}, "2 steps"),
        ({"steps": 3, "coords": {"state": ["a"]}}, "coords has 'state'"),
        ({"steps": 3, "var_names": "obs"}, "Choose from 'forecast_observed'"),
        ({"steps": 3, "sample_vars": "sigma_state"}, "sample_vars"),
        ({"steps": 3, "future": pm.Model()}, "future="),
    ],
)
def test_what_cannot_be_honoured_is_refused(plain, options, message):
    with pytest.raises(cr.ModelError, match=message):
        cr.from_pymc(*plain[:2], **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs the future of 'exogenous_data'"),
        (INPUTS[17:20], "is dated"),
        (FUTURE[::-1], "in order"),
        (FUTURE[["price"]], "columns"),
        (np.ones((4, 2)), r"shape \(3, 2\)"),
        (np.full((3, 2), np.nan), "finite"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(regression, data, message):
    with pytest.raises(cr.ModelError, match=message):
        cr.from_pymc(*regression[:2], steps=3, data=data)


def test_the_trace_must_have_the_series_and_the_parameters(plain):
    idata, statespace, _ = plain
    with pytest.raises(cr.ModelError, match="all that pm.sample returns"):
        cr.from_pymc(idata["posterior"], statespace, steps=3)
    partial = idata.copy(deep=True)
    del partial["posterior"]["ar_params"]
    with pytest.raises(cr.ModelError, match="no 'ar_params'"):
        cr.from_pymc(partial, statespace, steps=3)


def test_the_pymc_model_is_neither_continued_nor_added_to(plain):
    idata, statespace, model = plain
    with pytest.raises(cr.ModelError, match="Pass the statespace model itself"):
        cr.from_pymc(idata, model, steps=3)
    with model, pytest.raises(cr.ModelError, match="outside the `with` block"):
        cr.from_pymc(idata, statespace, steps=3)
