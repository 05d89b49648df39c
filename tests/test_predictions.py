"""The draws of a forecast, in ArviZ's form."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_confreg as cr
from tests.helpers import noise, posterior

DRAWS = posterior(b=(2.0, 0.5)).assign_coords(chain=[3, 4, 5, 6], draw=np.arange(0, 1000, 2))
X = np.array([1.0, 2, 3])


def regression(weeks):
    with pm.Model(coords={"week": weeks}) as model:
        mean = pm.Normal("b") * pm.Data("x", X, dims="week")
        pm.Normal("y", mean, 1e-9, observed=X, dims="week")
        pm.Poisson("count", 5, observed=[1, 2, 3], dims="week")
    return model


def test_it_is_what_pymc_gives_for_a_forecast_model():
    ours = cr.forecast(DRAWS, regression([0, 1, 2]), steps=3, data={"x": X})
    theirs = pm.sample_posterior_predictive(
        DRAWS, regression([3, 4, 5]), predictions=True, progressbar=False
    )
    ours, theirs = (tree["predictions"].to_dataset() for tree in (ours, theirs))
    assert dict(ours.dtypes) == dict(theirs.dtypes)
    assert ours["y"].dims == theirs["y"].dims
    assert all(np.array_equal(ours[dim], theirs[dim]) for dim in theirs.dims)
    np.testing.assert_allclose(ours["y"], theirs["y"], atol=1e-6)


def test_arviz_takes_it_unchanged():
    tree = cr.forecast(DRAWS, regression([0, 1, 2]), "y", steps=2, data={"x": [1, 10]})
    table = az.summary(tree, group="predictions", round_to="none")
    np.testing.assert_allclose(table["mean"], float(DRAWS["b"].mean()) * np.array([1, 10]))
    assert az.plot_forest(tree, group="predictions").data["y"].sizes["week"] == 2


def test_any_simulator_will_do():
    total = lambda paths: paths["y"].sum("time")
    tree = cr.forecast(noise(4), derive=total, draws=4000, random_seed=0)
    assert dict(tree["predictions"].sizes) == {"chain": 1, "draw": 4000}
    assert float(tree["predictions"]["y"].std()) == pytest.approx(2, rel=0.07)


def test_bad_input():
    with pytest.raises(cr.ConfregError, match="steps"):
        cr.forecast(noise(), steps=3)
    with pytest.raises(cr.ConfregError, match="each posterior draw"):
        cr.forecast(DRAWS, regression([0, 1, 2]), draws=10)


def test_a_forecast_of_repeated_draws_is_certified_only_with_its_trace():
    copies = DRAWS.isel(draw=np.arange(500) % 25).assign_coords(draw=DRAWS["draw"])
    noisy = lambda p, rng, size: p["b"][:, None] + rng.normal(0, 0.01, (size, 3))
    tree = cr.forecast(cr.from_function(copies, noisy), random_seed=0)
    for alone in (tree, tree["predictions"]["y"]):
        with pytest.raises(cr.ConfregError, match="repeat one another.*idata.update"):
            cr.from_paths(alone)
    tree["posterior"] = copies
    assert cr.certify(cr.from_paths(tree), cr.Band(-50, 50)).certificate.n_effective <= 100


@pytest.mark.parametrize(("name", "dim"), [("chain", "store"), ("y", "chain"), ("draw", "store")])
@pytest.mark.parametrize("verb", [cr.forecast, lambda simulator: cr.simulate(simulator, 5)])
def test_names_that_label_the_draws_are_refused(name, dim, verb):
    paths = lambda p, rng, size: {name: p["b"][:, None] * X}
    with pytest.raises(cr.ConfregError, match="labels the draws"):
        verb(cr.from_function(DRAWS, paths, dims=[dim]))


@pytest.mark.parametrize("names", [{"y": "km/h"}, {"time": "day/night"}], ids=str)
def test_a_name_with_a_slash_is_refused_by_trees(names):
    simulator = cr.derive(noise(3), lambda paths: paths.rename(names))
    result = cr.confidence_region(simulator, n_samples=200)
    for call in (lambda: cr.forecast(simulator), result.to_datatree):
        with pytest.raises(cr.ConfregError, match="no '/'"):
            call()
