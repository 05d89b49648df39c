"""Labels, new data, and every way in which a forecast could silently leave the posterior."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_confreg as cr
from tests.helpers import posterior

START = lambda: pm.Normal.dist(0, 5)


def drifting(labels=(1, 2, 3)):
    with pm.Model(coords={"t": labels}) as model:
        observed = np.linspace(0, 10, len(labels))
        pm.GaussianRandomWalk(
            "y",
            pm.Normal("drift"),
            pm.HalfNormal("s"),
            init_dist=START(),
            observed=observed,
            dims="t",
        )
    return model


def first(simulator, name="y"):
    return cr.simulate(simulator, 1, random_seed=0)[name][0]


def test_forecast_starts_from_the_last_value():
    result = cr.posterior_to_confidence(
        posterior(drift=2.0, s=1e-9, other=(0, 1)), drifting(), "y", steps=3
    )
    np.testing.assert_allclose(
        [result.lower["y"], result.upper["y"]], [[12, 14, 16]] * 2, atol=1e-7
    )
    assert result.certificate.given == "model"


@pytest.mark.parametrize("variables", [{"dirft": 2.0, "s": 1.0}, {"drift_log__": 2.0, "s": 1.0}])
def test_parameter_missing_from_the_trace(variables):
    with pytest.raises(cr.ModelError, match="trace has no 'drift'"):
        cr.from_pymc(posterior(**variables), drifting(), "y", steps=3)


def test_latent_walk_goes_on_from_its_last_state():
    with pm.Model() as model:
        pm.GaussianRandomWalk("x", 0, 1, init_dist=START(), shape=200)
    x = cr.simulate(
        cr.from_pymc(posterior(x=np.linspace(0, 50, 200)), model, "x", steps=70),
        40_000,
        random_seed=0,
    )["x"]
    horizon = np.arange(1, 71)
    assert (abs(x.mean("sample") - 50) < 6 * np.sqrt(horizon / 40_000)).all()
    np.testing.assert_allclose(x.var("sample"), horizon, rtol=6 * np.sqrt(2 / 40_000))


@pytest.mark.parametrize(
    "labels",
    [
        pd.period_range("1983Q1", "1986Q4", freq="Q"),
        pd.date_range("2020-01-31", periods=16, freq="ME"),
        pd.date_range("2021-03-15", periods=16, freq="D", tz="Europe/Paris"),
        pd.bdate_range("2021-03-01", periods=16),
        pd.Index(np.arange(1900, 1980, 5)),
        pd.Index(np.arange(16) / 4),
    ],
)
def test_labels_are_continued_and_saved(labels, tmp_path):
    result = cr.posterior_to_confidence(
        posterior(drift=(0.0, 0.01), s=1.0), drifting(labels[:8]), steps=8, n_samples=500
    )
    result.to_netcdf(tmp_path / "result.nc")
    for one in (result, cr.load(tmp_path / "result.nc")):
        assert list(one.lower.indexes["t"]) == list(labels[8:])
        assert one.contains(pd.Series(10.0, labels))
        assert (
            pd.Index([one.first_exit(pd.Series([10.0] * 10 + [99] * 6, labels)).values[()]])[0]
            == labels[10]
        )
        cr.plot_region(one)


def test_uneven_labels_need_coords():
    model, draws = drifting([1, 2, 5]), posterior(drift=0.0, s=1.0)
    with pytest.raises(cr.ModelError, match="not evenly spaced.*coords="):
        cr.from_pymc(draws, model, steps=2)
    assert first(cr.from_pymc(draws, model, steps=2, coords={"t": [7, 8]}))[
        "t"
    ].values.tolist() == [7, 8]
    with pytest.raises(cr.ModelError, match="backwards"):
        cr.from_pymc(draws, drifting([3, 2, 1]), steps=2)


def regression():
    with pm.Model(coords={"point": range(3)}) as model:
        mean = pm.Deterministic(
            "mean", pm.Normal("b") * pm.Data("x", [1.0, 2, 3], dims="point"), dims="point"
        )
        pm.Normal("y", mean, 1e-9, observed=[0, 0, 0])
    return model


@pytest.mark.parametrize(
    "x", [[5, 6, 7], np.float32([5, 6, 7, 8]), pd.Series([5.0]), xr.DataArray([5, 6], dims="point")]
)
def test_deterministics_are_recomputed_at_new_data(x):
    simulator = cr.from_pymc(
        posterior(b=2.0, mean=[2.0, 4, 6]), regression(), ["mean", "y"], data={"x": x}
    )
    for name in ("mean", "y"):
        np.testing.assert_allclose(first(simulator, name), 2 * np.asarray(x))


def test_covariates_need_future_values():
    with pytest.raises(cr.ModelError, match="'x', which has no future values"):
        cr.from_pymc(posterior(b=2.0), regression(), "y", steps=2)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * np.array([0.0, 1, 5]), observed=[0, 0, 0])
    with pytest.raises(cr.ModelError, match="cannot continue 'y'.*pm.Data"):
        cr.from_pymc(posterior(b=2.0), model, steps=2)
    labelled = pd.Series([40.0, 30, 20], [4, 3, 2])
    np.testing.assert_allclose(
        first(
            cr.from_pymc(posterior(b=1.0), regression(), "mean", steps=2, data={"x": labelled}),
            "mean",
        ),
        [30, 40],
    )


def firms(names):
    with pm.Model(coords={"firm": names, "t": range(2)}) as model:
        effect = pm.Normal("effect", pm.Normal("mu"), 1e-9, dims="firm")
        pm.Normal(
            "y", effect[:, None], 1e-9, observed=np.zeros((len(names), 2)), dims=("firm", "t")
        )
    return model


FIRM_DRAWS = posterior(
    effect=[1.0, 2, 3], mu=7.0, dims={"effect": ["firm"]}, coords={"firm": list("abc")}
)


def test_groups_are_matched_by_label():
    np.testing.assert_allclose(first(cr.from_pymc(FIRM_DRAWS, firms(list("cab"))))[:, 0], [3, 1, 2])
    chosen = cr.from_pymc(FIRM_DRAWS, firms(list("abc")), coords={"firm": ["c", "a"]}, steps=3)
    np.testing.assert_allclose(first(chosen), [[3] * 3, [1] * 3])


def test_new_groups_need_sample_vars():
    with pytest.raises(cr.ModelError, match="no draws of 'effect' at firm = 'z'"):
        cr.from_pymc(FIRM_DRAWS, firms(list("abc")), coords={"firm": ["a", "z"]})
    simulator = cr.from_pymc(
        FIRM_DRAWS, firms(list("abc")), coords={"firm": ["z"]}, sample_vars="effect"
    )
    np.testing.assert_allclose(first(simulator), [[7, 7]])
    assert "'effect', 'y'" in str(cr.summary(cr.confidence_region(simulator, given="draws")))


def test_a_separate_forecast_model():
    with pm.Model() as forecast:
        shock = pm.Normal("shock", pm.Flat("mu"), 1e-9, shape=2)
        pm.Normal("future", shock.cumsum(), 1e-9)
    with pytest.raises(cr.ModelError, match=r"sample_vars=\['shock'\]"):
        cr.from_pymc(FIRM_DRAWS, forecast, "future")
    np.testing.assert_allclose(
        first(cr.from_pymc(FIRM_DRAWS, forecast, "future", sample_vars=["shock"]), "future"),
        [7, 14],
    )


def test_prior_only_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 3), 4, shape=2)
    y = cr.simulate(cr.from_pymc(None, model, "y"), 50_000, random_seed=0)["y"]
    np.testing.assert_allclose(np.cov(y.T), [[25, 9], [9, 25]], atol=1)


def test_stale_latent_variable():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("latent", pm.Data("x", [1.0, 2])), observed=[0, 0])
    draws = posterior(latent=[1.0, 2])
    with pytest.raises(cr.ModelError, match="'latent' were made for other values of 'x'"):
        cr.from_pymc(draws, model, data={"x": [8, 9]})
    trace = xr.DataTree.from_dict(
        {"posterior": draws, "constant_data": xr.Dataset({"x": ("x_dim_0", [1.0, 2])})}
    )
    pm.set_data({"x": [8, 9]}, model)
    with pytest.raises(cr.ModelError, match="other values of 'x'"):
        cr.from_pymc(trace, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "would restart.*steps="),
        ({"var_names": "z", "steps": 2}, "'z', which is not in the model"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"steps": 10**9}, "limit"),
        ({"steps": 2, "data": {"x": [1]}}, "Only pm.Data"),
        ({"steps": 2, "var_names": "drift"}, "which axis"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        cr.from_pymc(posterior(drift=0.0, s=1.0), drifting(), **options)


def test_trace_that_does_not_fit():
    with pytest.raises(cr.ModelError, match=r"does not fit the model: 'drift' has shape \(2,\)"):
        cr.from_pymc(posterior(drift=[0.0, 1], s=1.0), drifting(), steps=2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda z: pm.Deterministic("y", z[::-1]), "the fitted ones change"),
        (lambda z: pm.Deterministic("y", pt.sort(z)), "no continuation"),
        (lambda z: pm.Deterministic("y", z - z.sum()), "over all of time"),
        (lambda z: pm.ZeroSumNormal("y", observed=[-1, 0, 1]), "share noise"),
        (
            lambda z: pm.MvNormal("y", z, np.eye(3) + 0.5, observed=np.zeros(3)),
            "time on two axes.*future=",
        ),
        (lambda z: pm.Deterministic("y", (z + pm.Normal.dist(shape=3)).cumsum()), "past noise"),
    ],
)
def test_what_cannot_be_continued(build, message):
    with pm.Model() as model:
        build(pm.Normal("z", shape=3))
    with pytest.raises(cr.ModelError, match=f"cannot continue 'y'.*{message}"):
        cr.from_pymc(posterior(z=np.zeros(3)), model, "y", steps=2)


def test_potential_on_a_fresh_variable():
    with pm.Model() as model:
        pm.Potential("tilt", pm.Normal("y", shape=2).sum())
    with pytest.raises(cr.ModelError, match="Potential 'tilt'"):
        cr.from_pymc(None, model, "y")


def test_model_and_trace_are_unchanged():
    model, draws = regression(), posterior(b=(2.0, 0.1))
    before = cloudpickle.dumps(model), draws.copy(deep=True)
    cr.posterior_to_confidence(
        draws, model, data={"x": [1, 2]}, coords={"point": [8, 9]}, n_samples=3000
    )
    with pytest.raises(ValueError, match="point"):
        cr.posterior_to_confidence(
            draws, model, "mean", data={"x": [1, 2]}, coords={"point": [7, 8, 9]}
        )
    assert cloudpickle.dumps(model) == before[0]
    assert draws.identical(before[1])
    assert draws["b"].values.flags.writeable


def test_forms_of_a_trace_agree(tmp_path):
    draws = posterior(drift=(1.0, 0.2), s=(1.0, 0.1)).astype("float32").astype(float)
    xr.DataTree.from_dict({"posterior": draws}).to_netcdf(tmp_path / "trace.nc", engine="h5netcdf")
    forms = [
        draws.astype("float32"),
        draws.transpose(),
        draws.stack(sample=["chain", "draw"]),
        tmp_path / "trace.nc",
    ]
    with drifting():
        upper = [
            cr.posterior_to_confidence(form, steps=3, random_seed=1).upper
            for form in [draws, *forms]
        ]
    assert all(other.identical(upper[0]) for other in upper[1:])


def test_invalid_parameters_count_as_outside():
    with pm.Model() as model:
        pm.Poisson("y", pm.Normal("rate"), shape=3)
    draws = posterior(rate=5.0)
    draws["rate"][:, ::50] = -1
    result = cr.certify(
        cr.from_pymc(draws, model, "y"), cr.Band(lower=0), given="draws", random_seed=1
    )
    assert result.certificate.delta_lower < 0.021 and result.delta > 0.019
    assert "NaN or infinite" in repr(result)


def test_a_scalar_scenario_reaches_a_compiled_loop():
    with pm.Model() as model:
        pm.GaussianRandomWalk(
            "y", 2 ** pm.Data("s", 1.0), 1e-9, init_dist=START(), observed=[0.0, 1.0]
        )
    np.testing.assert_allclose(first(cr.from_pymc(None, model, steps=2, data={"s": 3})), [9, 17])


def test_one_whole_cycle_of_seasons_is_repeated():
    with pm.Model() as model:
        pm.Deterministic("y", pm.Normal("season", shape=4)[pt.arange(4) % 4])
    np.testing.assert_allclose(
        first(cr.from_pymc(posterior(season=[0.0, 1, 2, 3]), model, "y", steps=2)), [0, 1]
    )


def test_new_data_on_a_dimension_without_labels():
    with pm.Model() as model:
        pm.Normal(
            "y",
            pm.Normal("b") * pm.Data("x", [1.0, 2], dims="row"),
            1e-9,
            observed=[0, 0],
            dims="row",
        )
    np.testing.assert_allclose(
        first(cr.from_pymc(posterior(b=2.0), model, data={"x": [3, 4, 5]})), [6, 8, 10]
    )


def test_an_index_past_the_groups_names_the_remedy():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", shape=3)[pm.Data("group", [0, 1])], observed=[0, 1])
    with pytest.raises(cr.ModelError, match="new group"):
        cr.from_pymc(posterior(effect=np.zeros(3)), model, data={"group": [0, 3]})
