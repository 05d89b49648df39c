"""A Bambi model gives its own predictions."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_confreg as cr
from tests.helpers import RISK, assert_same_law, assert_share, posterior

DATES = pd.date_range("2024-01-01", periods=44, name="date")
# Far from zero, so that Bambi's centring would shift a prediction by many standard deviations.
TABLE = pd.DataFrame({"x": 50 + np.arange(44.0), "shop": ["a", "b"] * 22}, DATES)
TABLE["y"] = 1 + 2 * TABLE["x"] + np.random.default_rng(0).normal(size=44)
PAST = TABLE[:40]
FUTURE = TABLE[40:].drop(columns="y")
N_DRAWS = 2000


@pytest.fixture(scope="module")
def fit():
    model = bmb.Model("y ~ x", PAST)
    idata = model.fit(draws=N_DRAWS // 2, tune=300, chains=2, cores=1, random_seed=1)
    return idata, model


def paths(idata, model, *names, **options):
    simulator = cr.from_pymc(idata, model, *names, **options)
    return cr.simulate(simulator, N_DRAWS, random_seed=1)


def line(**others):
    return posterior(Intercept=1.0, x=2.0, sigma=0.5, **others)


def assert_standard_normal(values):
    assert stats.kstest(np.ravel(values), "norm").pvalue > RISK


def test_new_rows_are_bambis_predictions_under_their_own_labels(fit):
    idata, model = fit
    ours = paths(idata, model, data=FUTURE)["y"]
    theirs = model.predict(idata, kind="response", data=FUTURE, inplace=False)
    assert ours.get_index("date").equals(FUTURE.index)
    assert_same_law(ours.values, theirs["posterior_predictive"]["y"].values.reshape(-1, 4))


@pytest.mark.parametrize("options", [{}, {"data": FUTURE}])
def test_the_backend_model_is_not_shifted_by_the_centring(fit, options):
    idata, model = fit
    ours = paths(idata, model.backend.model, ["mu", "y"], **options)
    draws = idata["posterior"].to_dataset().sel(chain=ours["chain"], draw=ours["draw"])
    x = options.get("data", PAST)["x"].to_xarray()
    np.testing.assert_allclose(ours["mu"], draws["Intercept"] + draws["x"] * x)
    assert_standard_normal((ours["y"] - ours["mu"]) / draws["sigma"])


def test_a_copy_of_the_backend_model_is_refused(fit):
    idata, model = fit
    with pytest.raises(cr.ModelError, match="Pass the Bambi model itself"):
        cr.from_pymc(idata, model.backend.model.copy())


def test_a_model_written_by_hand_may_read_bambis_trace(fit):
    idata, _ = fit
    with pm.Model() as model:
        pm.Deterministic("at", pm.Flat("Intercept") + pm.Flat("x") * np.array([0.0, 70.0]))
    np.testing.assert_allclose(paths(idata, model, "at")["at"][:, 1], 141, atol=2)


def test_draws_of_the_centred_model_are_not_given_to_bambi(fit):
    _, model = fit
    centred = line().assign_attrs(inference_library="pymc")
    with pytest.raises(cr.ModelError, match="did not come from Bambi's fit"):
        cr.from_pymc(centred, model)


def test_one_call_is_reproducible_and_changes_nothing(fit):
    idata, model = fit
    before = idata.copy(deep=True)
    rows = FUTURE.copy()
    first, second = (
        cr.posterior_to_confidence(idata, model, data=rows, prob=0.8, random_seed=1)
        for _ in range(2)
    )
    xr.testing.assert_identical(first.upper, second.upper)
    xr.testing.assert_identical(idata, before)
    pd.testing.assert_frame_equal(rows, FUTURE)
    np.testing.assert_array_equal(first.preview.history["y"], PAST["y"])


def test_other_draws_get_other_noise():
    model = bmb.Model("y ~ x", PAST)
    noises = []
    for seed in (1, 2):
        draws = posterior(seed=seed, Intercept=(1.0, 0.1), x=2.0, sigma=1.0)
        ours = paths(draws, model, ["mu", "y"], data=FUTURE)
        noises.append(ours["y"] - ours["mu"])
    assert_standard_normal((noises[0] - noises[1]) / np.sqrt(2))


def test_chains_that_disagree_are_refused_although_the_noise_hides_it():
    draws = posterior(Intercept=(1.0, 0.001), x=2.0, sigma=5.0)
    draws["Intercept"] = draws["Intercept"] + 0.01 * draws["chain"]
    with pytest.raises(cr.NotCertifiableError, match="Intercept"):
        cr.posterior_to_confidence(draws, bmb.Model("y ~ x", PAST), data=FUTURE)


def test_group_effects_and_transforms_keep_their_fitted_values():
    model = bmb.Model("y ~ center(x) + (1|shop)", PAST)
    draws = posterior(
        dims={"1|shop": ["shop__factor_dim"]},
        coords={"shop__factor_dim": ["a", "b"]},
        **{"Intercept": 1.0, "center(x)": 2.0, "1|shop": [10.0, 20.0], "sigma": 0.5},
    )
    mean = 1 + 2 * (FUTURE["x"].to_numpy() - PAST["x"].mean()) + [10, 20, 10, 20]
    assert_standard_normal((paths(draws, model, data=FUTURE)["y"] - mean) / 0.5)
    with pytest.raises(cr.ModelError, match="new groups"):
        cr.from_pymc(draws, model, data=FUTURE.assign(shop="c"))


def test_a_term_that_bambi_would_compute_from_the_new_rows_is_refused():
    model = bmb.Model("y ~ I(x - np.mean(x))", PAST)
    draws = line().rename(x="I(x - np.mean(x))")
    with pytest.raises(cr.ModelError, match="depends on the other rows"):
        cr.from_pymc(draws, model, data=FUTURE)


@pytest.mark.parametrize("options", ["c=2", "L=1, scale=True", "c=2, by=shop"])
def test_an_hsgp_is_refused_near_and_past_its_boundary(options):
    """The fitted rows end at 89, and the boundary lies at about 108."""
    term = f"hsgp(x, m=20, {options})"
    priors = {"sigma": bmb.Prior("HalfNormal"), "ell": bmb.Prior("HalfNormal")}
    model = bmb.Model(f"y ~ 0 + {term}", PAST, priors={term: priors})
    model.build()
    backend = model.backend.model
    dims = backend.named_vars_to_dims[f"{term}_weights"]
    fitted = {
        f"{term}_weights": np.ones([len(backend.coords[dim]) for dim in dims]),
        f"{term}_ell": 10 / 39 if "scale" in options else 10.0,
        f"{term}_sigma": 1.0,
    }
    draws = posterior(draws=10, dims={f"{term}_weights": dims}, sigma=1.0, **fitted)

    def at(x):
        cr.from_pymc(draws, model, data=pd.DataFrame({"x": [70, x], "shop": ["a", "b"]}))

    at(93)
    with pytest.raises(cr.ModelError, match="too near the boundary"):
        at(103)
    with pytest.raises(cr.ModelError, match="past the boundary"):
        at(150)


def limited(response, y=PAST["y"]):
    rows = PAST.assign(y=y.clip(upper=150), s=np.where(y > 150, "right", "none"))
    return bmb.Model(f"{response} ~ x", rows)


@pytest.mark.parametrize(
    ("response", "name"),
    [("censored(y, s)", "uncensored"), ("truncated(y, ub=151)", "untruncated")],
)
def test_a_response_without_its_limits_is_named_so(response, name):
    model = limited(response)
    ours = paths(line(), model, data=FUTURE)
    assert_standard_normal((ours[name] - 1 - 2 * FUTURE["x"].to_numpy()) / 0.5)
    with pytest.raises(cr.ModelError, match=f"Ask for '{name}'"):
        cr.from_pymc(line(), model, response, data=FUTURE)


def test_a_support_puts_the_censoring_back():
    options = {"data": FUTURE, "support": (-np.inf, 150), "prob": 0.8}
    result = cr.posterior_to_confidence(line(other=(0.0, 1)), limited("censored(y, s)"), **options)
    assert (result.upper["uncensored"] == 150).all()


def test_the_trace_of_other_censored_values_is_refused():
    observed = xr.Dataset({"censored(y, s)": ("__obs__", PAST["y"].clip(upper=150).to_numpy())})
    idata = xr.DataTree.from_dict({"posterior": line(), "observed_data": observed})
    cr.from_pymc(idata, limited("censored(y, s)"))
    with pytest.raises(cr.ModelError, match="fitted to other values"):
        cr.from_pymc(idata, limited("censored(y, s)", PAST["y"] + 1))


def test_dropped_rows_and_aliases():
    model = bmb.Model("y ~ x", PAST.assign(x=PAST["x"].mask(PAST["x"] == 53)), dropna=True)
    model.set_alias({"y": "sales"})
    assert paths(line(), model)["sales"].get_index("date").equals(PAST.index.delete(3))


def test_rows_whose_labels_repeat_are_numbered():
    ours = paths(line(), bmb.Model("y ~ x", PAST), data=FUTURE.set_index("shop"))
    assert list(ours["__obs__"]) == [0, 1, 2, 3]


def test_a_categorical_response_is_a_state():
    model = bmb.Model("y ~ 1", pd.DataFrame({"y": list("abcabc")}), family="categorical")
    draws = posterior(
        dims={"Intercept": ["y_reduced_dim"]},
        coords={"y_reduced_dim": ["b", "c"]},
        Intercept=np.log([1.0, 2.0]),
    )
    ours = paths(draws, model)["y"]
    assert ours.attrs["n_states"] == 3
    assert_share((ours == 2).sum(), ours.size, 0.5)


def test_the_trace_of_other_rows_is_refused(fit):
    with pytest.raises(cr.ModelError, match="fitted to other values"):
        cr.from_pymc(fit[0], bmb.Model("y ~ x", TABLE[4:]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 4}, "Pass data="),
        ({"steps": 3, "data": FUTURE}, "data has 4 rows"),
        ({"data": FUTURE[:0]}, "no rows"),
        ({"data": FUTURE[["shop"]]}, "every column"),
        ({"data": {"x": [1.0, np.nan]}}, "missing predictors"),
        ({"data": {"x": 1.0}}, "must be a DataFrame"),
        ({"coords": {"date": DATES[40:]}}, "index"),
        ({"sample_vars": "x"}, "sample_vars"),
        ({"future": pm.Model()}, "future="),
        ({"var_names": "sales"}, "Choose from 'y'"),
        ({"time_dim": "week"}, "Choose from 'date'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fit, options, message):
    with pytest.raises(cr.ModelError, match=message):
        cr.from_pymc(*fit, **options)


def test_there_are_no_predictions_without_a_posterior(fit):
    with pytest.raises(cr.ModelError, match=r"model\.fit\(\)"):
        cr.from_pymc(None, fit[1])
