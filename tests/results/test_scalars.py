"""An output with no time, such as a peak or a total."""

import numpy as np
import pytest
from scipy import stats

import pymc_confreg as cr
from tests.helpers import RISK, assert_share

N = 20_000


def total_and_path(params, rng, size):
    path = rng.normal(size=(size, 4))
    return {"total": path.sum(axis=1), "path": path}


SIMULATOR = cr.from_function(None, total_and_path)
TOTAL = stats.norm(0, 2)


@pytest.fixture(scope="module")
def result():
    return cr.confidence_region(SIMULATOR, var_names="total", n_samples=N, confidence=1 - RISK)


def test_edges_hold_the_exact_law(result):
    lower, upper = result.lower["total"], result.upper["total"]
    assert lower.dims == upper.dims == result.center["total"].dims == ()
    held = TOTAL.cdf(float(upper)) - TOTAL.cdf(float(lower))
    assert held >= 0.95
    assert_share(round(N * result.certificate.coverage), N, held)
    assert result.size == pytest.approx(float(upper - lower))
    assert result.contains([float(upper), float(upper) + 0.01]).values.tolist() == [True, False]


@pytest.mark.parametrize("var_names", ["total", ["total", "path"]])
def test_saving(var_names, tmp_path):
    result = cr.confidence_region(SIMULATOR, var_names=var_names, n_samples=1000)
    result.to_netcdf(tmp_path / "result.nc")
    loaded = cr.load(tmp_path / "result.nc")
    assert loaded.intervals.identical(result.intervals)
    assert cr.summary(loaded).equals(cr.summary(result))


def test_limits_and_real_values(result):
    limited = cr.certify(SIMULATOR, cr.Band(upper={"total": 2}), n_samples=N)
    assert_share(round(N * limited.certificate.coverage), N, TOTAL.cdf(2))
    real = np.random.default_rng(0).normal(0, 6, size=1000)
    assert cr.check(result, real).contradicted
    assert cr.recalibrate(result, real).contains(real).mean() > 0.95


def test_the_plot_shows_the_interval_and_its_center(result):
    (panel,) = cr.plot_region(result, observed=99.0).viz["figure"].item().axes
    heights = panel.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == (result.lower["total"], result.upper["total"])
    x, y = panel.lines[-1].get_data()
    assert np.ptp(x) > 0
    assert (y == float(result.center["total"])).all()


def test_questions_about_time_name_the_scalar():
    with pytest.raises(cr.ConfregError, match="'total' has no time"):
        cr.exit_times(SIMULATOR, cr.Band(upper={"path": 3}))
