"""What the labels and values of new rows make them, and what is refused as ambiguous."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_confreg as cr
from tests.helpers import posterior

TINY = 1e-9
X = np.random.default_rng(0).uniform(1, 9, 20)
Y = np.random.default_rng(1).normal(size=12)
DRAWS = posterior(b=2.0)
WEEKS = pd.date_range("2024-01-01", periods=20, freq="W-MON")
QUARTERS = [f"{2020 + i // 4}Q{1 + i % 4}" for i in range(20)]


def build(feature, labels=range(12), x=X[:12], observed=Y):
    coords = {} if labels is None else {"t": labels}
    with pm.Model(coords=coords) as model:
        mean = pm.Normal("b") * feature(pm.Data("x", x, dims="t"))
        pm.Normal("y", mean, TINY, observed=pm.Data("record", observed, dims="t"), dims="t")
    return model


def trace(labels=range(12), draws=DRAWS, **constants):
    groups = {"posterior": draws, "observed_data": xr.Dataset({"y": ("t", Y)}, {"t": labels})}
    if constants:
        stored = {name: ("t", values) for name, values in constants.items()}
        groups["constant_data"] = xr.Dataset(stored, {"t": labels})
    return xr.DataTree.from_dict(groups)


def assert_gives(expected, draws, model, **options):
    ours = cr.simulate(cr.from_pymc(draws, model, "y", **options), 4, random_seed=0)["y"]
    np.testing.assert_allclose(ours, [expected] * 4, atol=1e-6)


def plain(x):
    return x


def trend(x):
    return x + pt.arange(x.shape[0])


def carried(x):
    return pt.signal.convolve1d(pt.concatenate([pt.zeros(1), x]), [1.0, 0.5], mode="valid")


WITH_MEMORY = {
    trend: X + np.arange(20),
    carried: np.convolve(X, [1, 0.5])[:20],
    pt.cumsum: X.cumsum(),
}
FEATURES = pytest.mark.parametrize("feature", WITH_MEMORY, ids=["trend", "carried", "cumsum"])


@FEATURES
@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (range(12), [10, 11, 12, 13]),
        (range(12), [12, 14, 16, 18]),
        (range(12), [15, 14, 13, 12]),
        (QUARTERS[:12], QUARTERS[12:16]),
        (WEEKS[:12], WEEKS[12:16].to_period("W")),
        (WEEKS[:12], WEEKS[11] + pd.to_timedelta([1, 2, 3, 4], "D")),
    ],
    ids=["a fitted tail", "holes", "newest first", "text", "periods", "days after weeks"],
)
def test_rows_that_may_be_in_time_never_restart_unasked(feature, fitted, new):
    options = {"data": {"x": X[12:16]}, "coords": {"t": new}}
    assert_gives(2 * X[12:16], DRAWS, build(plain, fitted), **options)
    with pytest.raises(cr.ModelError, match="steps="):
        cr.from_pymc(DRAWS, build(feature, fitted), **options)


@FEATURES
def test_the_remedies_for_text_labels_work(feature):
    model, options = build(feature, QUARTERS[:12]), {"coords": {"t": QUARTERS[12:16]}}
    expected = 2 * WITH_MEMORY[feature]
    assert_gives(expected[12:16], DRAWS, model, data={"x": X[12:16]}, steps=4, **options)
    assert_gives(expected[:4], DRAWS, model, data={"x": X[:4]}, sample_vars="y", **options)


@FEATURES
@pytest.mark.parametrize("labels", [range(17), WEEKS[:17]], ids=["numbers", "dates"])
def test_the_fitted_rows_and_those_that_follow(feature, labels):
    options = {"data": {"x": X[:17]}, "coords": {"t": labels}}
    assert_gives(2 * WITH_MEMORY[feature][:17], DRAWS, build(feature, labels[:12]), **options)


def test_the_remedy_counts_only_the_new_rows():
    with pytest.raises(cr.ModelError, match="steps=5 "):
        cr.from_pymc(DRAWS, build(trend), data={"x": X[:17]})
    model = build(lambda x: x + np.arange(12), WEEKS[:12])
    with pytest.raises(cr.ModelError, match="steps=5 "):
        cr.from_pymc(DRAWS, model, data={"x": X[:17]}, coords={"t": WEEKS[:17]})


@pytest.mark.parametrize("groups", [["b"], ["b", "a"]])
def test_a_forecast_never_carries_another_group_over(groups):
    with pm.Model(coords={"t": range(10), "group": ["a", "b"]}) as model:
        x = pm.Data("x", X.reshape(10, 2), dims=("t", "group"))
        pm.Normal("y", x.cumsum(0), observed=np.zeros((10, 2)), dims=("t", "group"))
    data = {"x": np.ones((2, len(groups)))}
    with pytest.raises(cr.ModelError, match="'group' must keep"):
        cr.from_pymc(None, model, data=data, coords={"t": [10, 11], "group": groups})


def test_a_dimension_without_labels():
    model = build(plain, labels=None)
    assert_gives(2 * X[:12], trace(x=X[:12]), model)
    pm.set_data({"x": X[12:], "record": np.zeros(8)}, model)
    assert_gives(2 * X[12:], trace(x=X[:12]), model)


def test_no_rows():
    with pytest.raises(cr.ConfregError, match="empty"):
        cr.from_pymc(DRAWS, build(plain), data={"x": []})


def test_a_small_change_of_large_numbers_is_a_change():
    seconds = 1.7e9 + 60 * np.arange(12)
    model = build(lambda x: x - x.mean(), x=seconds)
    assert_gives(2 * (seconds + 720 - seconds.mean()), DRAWS, model, data={"x": seconds + 720})


def test_the_number_of_rows_as_a_scale_could_be_read_both_ways():
    model = build(lambda x: x / x.shape[0])
    assert_gives(X[12:15] / 6, DRAWS, model, data={"x": X[12:15]}, steps=3)
    with pytest.raises(cr.ModelError, match="number of rows"):
        cr.from_pymc(DRAWS, model, data={"x": X[12:15]})


def test_a_median_is_named_as_the_cause():
    with pytest.raises(cr.ModelError, match="over all rows"):
        cr.from_pymc(DRAWS, build(lambda x: x - pt.median(x)), data={"x": X[12:15]})


def test_a_plain_array_beside_a_shuffled_series():
    model = build(lambda x: x * pm.Data("z", Y, dims="t"), WEEKS[:12])
    data = {"x": pd.Series(X[:12], WEEKS[:12])[::-1], "z": Y[::-1]}
    with pytest.raises(cr.ConfregError, match="order"):
        cr.from_pymc(DRAWS, model, data=data)
    assert_gives(2 * (X[:12] * Y)[::-1], DRAWS, model, data=data, coords={"t": WEEKS[:12][::-1]})


def observed_covariate(x):
    return pm.Normal("seen", 0, 5, observed=x, dims="t")


def measured_covariate(x):
    true = pm.Normal("true", 0, 5, dims="t")
    pm.Normal("seen", true, 0.1, observed=x, dims="t")
    return true


@pytest.mark.parametrize("feature", [observed_covariate, measured_covariate])
@pytest.mark.parametrize(
    "options", [{"steps": 3}, {"coords": {"t": [12, 13, 14]}}, {"coords": {"t": list("abc")}}]
)
@pytest.mark.parametrize("more", [{}, {"record": np.zeros(3)}])
def test_new_observations_of_a_covariate_are_not_ignored(feature, options, more):
    draws = posterior(b=2.0, true=X[:12], dims={"true": ["t"]}, coords={"t": range(12)})
    with pytest.raises(cr.ModelError, match="observations of 'seen'"):
        cr.from_pymc(draws, build(feature), "y", data={"x": X[12:15], **more}, **options)


def test_an_intervention_on_a_covariate_keeps_the_effects_of_the_rows():
    model = pm.do(build(lambda x: x + pm.Normal("e", dims="t").cumsum()), {"x": np.zeros(12)})
    draws = posterior(b=2.0, e=Y, dims={"e": ["t"]}, coords={"t": range(12)})
    assert_gives(2 * Y.cumsum(), trace(draws=draws, x=X[:12]), model)


def test_the_remedy_works_after_placeholders():
    model = build(trend)
    pm.set_data({"x": X[8:], "record": np.zeros(12)}, model)
    with pytest.raises(cr.ModelError, match="steps=12"):
        cr.from_pymc(trace(x=X[:12]), model)
    expected = 2 * (X[8:] + np.arange(12, 24))
    assert_gives(expected, trace(x=X[:12]), model, steps=12, data={"x": X[8:]})


def test_a_mean_is_lost_if_the_trace_has_only_the_observations():
    model = build(lambda x: x - x.mean())
    pm.set_data({"x": X[12:], "record": np.zeros(8)}, model, coords={"t": range(8)})
    with pytest.raises(cr.ModelError, match="not in the trace"):
        cr.from_pymc(trace(), model)


def test_a_trace_that_was_extended_with_predictions_at_other_rows():
    model = build(lambda x: pm.Deterministic("root", pt.sqrt(x), dims="t"))
    draws = posterior(
        draws=5, b=2.0, root=X[:12] ** 0.5, dims={"root": "t"}, coords={"t": range(12)}
    )
    extended = trace(draws=draws, x=X[:12])
    pm.set_data({"x": X[12:], "record": np.zeros(8)}, model, coords={"t": range(12, 20)})
    pm.sample_posterior_predictive(extended, model, extend_inferencedata=True, progressbar=False)
    assert_gives(2 * X[12:] ** 0.5, extended, model)


def test_an_index_past_the_groups_is_named_as_the_cause():
    model = build(lambda x: pt.as_tensor([1.0, 2, 3])[x], x=np.arange(12) % 3)
    with pytest.raises(cr.ModelError, match="(?i)index"):
        cr.from_pymc(DRAWS, model, data={"x": [0, 3]})


@pytest.mark.parametrize("options", [{}, {"coords": {"t": range(60, 63)}}])
def test_a_rolling_mean_of_the_outcome_is_no_known_covariate(options):
    observed = np.random.default_rng(2).normal(size=60)
    rolling = pd.Series(observed).shift().rolling(3).mean().fillna(0).to_numpy()
    with pytest.raises(cr.ModelError):
        cr.from_pymc(
            DRAWS, build(plain, range(60), rolling, observed), data={"x": X[:3]}, **options
        )
