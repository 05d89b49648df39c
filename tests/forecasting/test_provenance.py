"""A trace must hold draws of this model's posterior, for this data."""

import numpy as np
import nutpie
import pymc as pm
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_dims_and_data

import pymc_confreg as cr
from tests.compilation.running import PYTENSOR
from tests.helpers import posterior

TINY = 1e-9
X = np.array([1.0, 4, 2, 8, 5, 7])
Y = np.array([2.3, 7.6, 4.4, 15.1, 10.8, 13.9])
NEW_X = X[::-1] + 10
TIME = {"t": range(6)}


def assert_forecast(expected, trace, model, name="y", **options):
    simulator = cr.from_pymc(trace, model, name, **options)
    ours = cr.simulate(simulator, 10, random_seed=0)[name]
    np.testing.assert_allclose(ours, [expected] * 10, atol=1e-6)


def draws_along_time(**variables):
    dims = {name: ["t"] for name, value in variables.items() if np.ndim(value)}
    return posterior(dims=dims, coords=TIME, **variables)


def whole_trace(draws, **constants):
    """The groups that pm.sample writes."""
    groups = {"posterior": draws, "observed_data": xr.Dataset({"y": ("t", Y)}, TIME)}
    if constants:
        stored = {name: ("t", values) for name, values in constants.items()}
        groups["constant_data"] = xr.Dataset(stored, TIME)
    return xr.DataTree.from_dict(groups)


def local_level(observed):
    with pm.Model(coords=TIME) as model:
        level = pm.GaussianRandomWalk("level", 1, TINY, init_dist=pm.Normal.dist(), dims="t")
        pm.Normal("y", level, TINY, observed=observed(), dims="t")
    return model


def test_observations_that_were_rolled_on():
    model = local_level(lambda: pm.Data("record", Y, dims="t"))
    trace = whole_trace(draws_along_time(level=Y))
    assert_forecast([14.9, 15.9], trace, model, steps=2)
    pm.set_data({"record": np.r_[Y[2:], 30.0, 31.0]}, model)
    with pytest.raises(cr.ModelError):
        cr.from_pymc(trace, model, steps=2)


def test_a_model_that_was_built_on_other_observations():
    with pytest.raises(cr.ModelError):
        cr.from_pymc(whole_trace(draws_along_time(level=Y)), local_level(lambda: Y + 5), steps=2)


def nuts_trace(model):
    """Draws with the density that NUTS stores, by PyMC's own compiled function."""
    draws = posterior(
        chains=2, draws=5, dims={"level": ["t"]}, coords=TIME, level=(Y, 1.0), sd=(2.0, 0.1)
    )
    density = model.compile_logp(mode=PYTENSOR)
    points = zip(draws["level"].values.reshape(-1, 6), draws["sd"].values.ravel(), strict=True)
    stored = [density({"level": level, "sd_log__": np.log(sd)}) for level, sd in points]
    trace = whole_trace(draws)
    trace["sample_stats"] = xr.Dataset({"lp": draws["sd"].copy(data=np.reshape(stored, (2, 5)))})
    return trace


@pytest.mark.parametrize("thinned", [False, True])
def test_predictions_do_not_hide_other_observations(thinned):
    with pm.Model(coords=TIME) as model:
        level = pm.GaussianRandomWalk("level", init_dist=pm.Normal.dist(), dims="t")
        record = pm.Data("record", Y, dims="t")
        pm.Normal("y", level, pm.HalfNormal("sd"), observed=record, dims="t")
    trace = nuts_trace(model)
    if thinned:
        trace["posterior"] = trace["posterior"].isel(draw=[1, 3])

    def extend():
        options = {"compile_kwargs": {"mode": PYTENSOR}, "progressbar": False}
        pm.sample_posterior_predictive(trace, model, extend_inferencedata=True, **options)

    extend()
    assert "overwritten" not in " ".join(cr.from_pymc(trace, model, steps=2).assumptions)
    del trace["posterior_predictive"]
    pm.set_data({"record": Y + 0.1}, model)
    extend()
    with pytest.raises(cr.ModelError, match="fitted to other observations"):
        cr.from_pymc(trace, model, steps=2)
    del trace["sample_stats"]
    assert "overwritten" in " ".join(cr.from_pymc(trace, model, steps=2).assumptions)


def regression(feature=lambda x: x):
    with pm.Model(coords=TIME) as model:
        x = pm.Data("x", X, dims="t")
        mean = pm.Deterministic("mean", pm.Normal("a") + pm.Normal("b") * feature(x), dims="t")
        pm.Normal("y", mean, TINY, observed=pm.Data("record", Y, dims="t"), dims="t")
    return model


DRAWS = draws_along_time(a=1.0, b=2.0, mean=1 + 2 * X)
TRACE = whole_trace(DRAWS, x=X)
FORMS = pytest.mark.parametrize("trace", [TRACE, DRAWS], ids=["whole trace", "posterior alone"])


def test_stored_deterministics_show_that_the_model_is_another():
    with pytest.raises(cr.ModelError, match="mean"):
        cr.from_pymc(TRACE, regression(lambda x: x**2), steps=2, data={"x": [1.0, 2]})


def test_a_trace_in_single_precision_is_the_same_model():
    draws = draws_along_time(a=0.1, b=1 / 3, mean=0.1 + X / 3).astype("float32")
    trace = whole_trace(draws, x=X)
    assert_forecast([1.1, 2.1], trace, regression(), steps=2, data={"x": [3.0, 6]})


@FORMS
def test_predictions_after_set_data(trace):
    model = regression()
    pm.set_data({"x": NEW_X}, model)
    assert_forecast(1 + 2 * NEW_X, trace, model)


@FORMS
def test_predictions_after_set_data_with_placeholders(trace):
    model = regression()
    pm.set_data({"x": [20.0, 30], "record": [0.0, 0]}, model, coords={"t": [6, 7]})
    assert_forecast([41, 61], trace, model)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("intervention", "expected"),
    [({"b": 5.0}, 1 + 5 * X), ({"x": NEW_X}, 1 + 2 * NEW_X)],
    ids=["parameter", "covariate"],
)
def test_predictions_after_do(intervention, expected, shared):
    model = pm.do(regression(), intervention, make_interventions_shared=shared)
    assert_forecast(expected, TRACE, model)


@pytest.mark.parametrize("shared", [True, False])
def test_a_forecast_after_do(shared):
    model = pm.do(regression(), {"b": 5.0}, make_interventions_shared=shared)
    assert_forecast([16, 31], TRACE, model, steps=2, data={"x": [3.0, 6]})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1 + 2 * X),
        ({"data": {"x": NEW_X}}, 1 + 2 * NEW_X),
        ({"steps": 2, "data": {"x": [3.0, 6]}}, [7, 13]),
    ],
    ids=["as fitted", "data", "steps"],
)
def test_a_frozen_regression(options, expected):
    assert_forecast(expected, TRACE, freeze_dims_and_data(regression()), **options)


def test_a_frozen_walk():
    model = freeze_dims_and_data(local_level(lambda: pm.Data("record", Y, dims="t")))
    assert_forecast([14.9, 15.9], whole_trace(draws_along_time(level=Y)), model, steps=2)


@FORMS
@pytest.mark.parametrize("name", ["y", "y_next"])
def test_a_separate_forecast_model_shares_names(trace, name):
    with pm.Model() as model:
        mean = pm.Deterministic("mean", pm.Flat("a") + pm.Flat("b") * np.array([20.0, 30]))
        pm.Normal(name, mean, TINY)
    assert_forecast([41, 61], trace, model, name)


def latent_regression():
    with pm.Model(coords=TIME) as model:
        center = pm.Deterministic("center", pm.Normal("b") * pm.Data("x", X, dims="t"), dims="t")
        pm.Normal("y", pm.Normal("latent", center, dims="t"), observed=Y, dims="t")
    return model


@pytest.mark.parametrize(
    "trace",
    [
        whole_trace(draws_along_time(b=2.0, latent=Y), x=X),
        draws_along_time(b=2.0, latent=Y, center=2 * X),
    ],
    ids=["by its constant data", "by a stored deterministic"],
)
def test_the_trace_shows_that_the_parent_of_a_latent_variable_changed(trace):
    model = latent_regression()
    cr.from_pymc(trace, model)
    pm.set_data({"x": NEW_X}, model)
    with pytest.raises(cr.ModelError):
        cr.from_pymc(trace, model)


def test_a_trace_that_cannot_show_it_is_said_to_be_unchecked():
    draws = draws_along_time(b=2.0, latent=Y)
    bare = cr.from_pymc(draws, latent_regression())
    whole = cr.from_pymc(whole_trace(draws, x=X), latent_regression())
    assert "check" in " ".join(set(bare.assumptions) - set(whole.assumptions))


def test_a_trace_straight_from_nutpie():
    model = latent_regression()
    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(compiled, draws=50, tune=50, chains=2, seed=0, progress_bar=False)
    cr.from_pymc(trace, model)
    pm.set_data({"x": NEW_X}, model)
    with pytest.raises(cr.ModelError):
        cr.from_pymc(trace, model)
