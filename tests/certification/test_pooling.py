"""Recalibration on many past forecasts, against order statistics worked out by hand."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymc_confreg as cr

N_SERIES = 300
SCALES = np.resize([0.01, 1, 500], N_SERIES)
REAL = np.random.default_rng(0).standard_t(4, (N_SERIES, 4, 2))
OUTCOMES = [scale * (path + 7) for scale, path in zip(SCALES, REAL, strict=True)]


@functools.cache
def forecast(scale, steps=4, start=0, **options):
    paths = lambda p, rng, size: scale * rng.normal(7, 1, (size, steps, 2))
    coords = {"time": range(start, start + steps)}
    simulator = cr.from_function(None, paths, dims=["time", "part"], coords=coords)
    return cr.confidence_region(simulator, n_samples=4000, random_seed=0, **options)


def past(n=N_SERIES, **options):
    return cr.check([forecast(scale, **options) for scale in SCALES[:n]], OUTCOMES[:n])


def allowed(n, risk=0.01):
    return int(np.flatnonzero(stats.binom.cdf(np.arange(n), n, 0.05) <= risk).max())


@pytest.mark.parametrize(
    "options",
    [{}, {"shape": "ellipsoid"}, {"side": "upper"}, {"side": "lower"}, {"shape": "union"}],
    ids=str,
)
def test_just_so_many_past_outcomes_miss_their_rescaled_regions(options):
    checked = past(**options)
    assert checked.contradicted
    rescaled = {s: cr.recalibrate(forecast(s, **options), checked) for s in np.unique(SCALES)}
    again = cr.check([rescaled[scale] for scale in SCALES], OUTCOMES)
    assert int((~again.inside).sum()) == allowed(N_SERIES)


def test_a_new_series_is_scaled_about_its_own_centre(tmp_path):
    new = forecast(30.0, shape="sup-t")
    lower, center, upper = (edge["y"].values / 30 for edge in (new.lower, new.center, new.upper))
    needed = np.sort((np.abs(REAL + 7 - center) / (upper - center)).max(axis=(1, 2)))
    factor = needed[-1 - allowed(N_SERIES)]
    ours = cr.recalibrate(new, past(shape="sup-t"))
    np.testing.assert_allclose(ours.lower["y"] / 30, center - factor * (center - lower))
    assert (ours.delta, ours.certificate.n_effective) == (0.05, N_SERIES)
    assert "series as independent" in repr(ours)
    assert "on average" in repr(ours)
    ours.to_netcdf(tmp_path / "result.nc")
    assert repr(cr.load(tmp_path / "result.nc")) == repr(ours)


def test_the_groups_of_one_panel_count_as_one():
    checked = past(by="part")
    assert (checked.inside.size, checked.n_effective) == (2 * N_SERIES, N_SERIES)
    with pytest.raises(cr.NotCertifiableError, match="one panel"):
        cr.recalibrate(forecast(1.0, by="part"), past(80, by="part"))


def test_windows_that_overlap_count_for_less():
    series = pd.DataFrame(np.random.default_rng(1).normal(7, 1, (12, 2)))
    series = series.rename_axis(index="time", columns="part")
    checked = cr.check([forecast(1.0, start=start) for start in (0, 2, 4, 6)], series)
    assert checked.n_effective == 2


def test_outcomes_that_repeat_or_slide_are_not_independent():
    results = [forecast(1.0)] * 200
    assert cr.check(results, OUTCOMES[:20] * 10).n_effective == 20
    series = np.random.default_rng(1).normal(7, 1, (204, 2))
    with pytest.raises(cr.NotCertifiableError, match="windows of one series"):
        cr.check(results, [series[i : i + 4] for i in range(200)])


@pytest.mark.parametrize("other", [{"steps": 5}, {"prob": 0.8}, {"side": "upper"}], ids=str)
def test_a_forecast_of_another_kind(other):
    with pytest.raises(cr.ConfregError, match="same steps, shape, side and prob"):
        cr.recalibrate(forecast(1.0, **other), past())


def test_lists_of_unequal_length():
    with pytest.raises(cr.ConfregError, match="3 forecasts and 2 outcomes"):
        cr.check([forecast(1.0)] * 3, OUTCOMES[:2])


def test_a_factor_is_not_passed_between_rescaled_regions_and_plain_ones():
    rescaled = cr.recalibrate(forecast(1.0), past())
    of_rescaled = cr.check([rescaled] * N_SERIES, list(REAL + 7))
    for result, checked in ((forecast(1.0), of_rescaled), (rescaled, past())):
        with pytest.raises(cr.ConfregError, match="recalibrated before"):
            cr.recalibrate(result, checked)
    with pytest.raises(cr.ConfregError, match="same steps, shape, side and prob"):
        cr.recalibrate(cr.recalibrate(forecast(1.0), past(), prob=0.5), of_rescaled)


def test_outcomes_that_were_clipped_do_not_vouch_for_a_region_that_is_not():
    with pytest.raises(cr.ConfregError, match="support="):
        cr.recalibrate(forecast(1.0), past(support=(0, None)))
