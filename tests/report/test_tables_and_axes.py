"""Results as tables, plots on the user's axes, and states by name."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymc_confreg as cr
from tests.helpers import assert_share, walk

DATES = pd.date_range("2024-01-01", periods=3, tz="Europe/Oslo")
EPIDEMIC = cr.from_function(
    None,
    lambda p, rng, size: rng.normal([100, 0], 1, (size, 3, 2)),
    dims=["time", "state"],
    coords={"state": ["S", "I"], "time": DATES},
)


def test_the_long_form_has_each_edge_by_its_labels():
    result = cr.confidence_region(EPIDEMIC, random_seed=0)
    table = result.to_dataframe()
    assert list(table) == ["time", "state", "variable", "lower", "center", "upper"]
    assert len(table) == 6
    for row in table.itertuples():
        at = {"time": row.time, "state": row.state}
        edges = [float(edge["y"].sel(at)) for edge in (result.lower, result.center, result.upper)]
        assert edges == [row.lower, row.center, row.upper]


def test_a_scalar_beside_a_series():
    both = cr.derive(walk(2), lambda paths: paths.assign(peak=paths["y"].max("time")))
    table = cr.confidence_region(both).to_dataframe()
    assert table["variable"].tolist() == ["y", "y", "peak"]
    assert table["time"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    "options",
    [
        {"region": cr.Band(upper={"I": 1})},
        {"region": cr.Band(upper={"I": [1, 1, 1], "y": 200})},
        {"region": cr.Band(upper=1), "var_names": "I"},
    ],
)
def test_limits_on_one_state(options):
    certificate = cr.certify(EPIDEMIC, **options, random_seed=0).certificate
    inside = round(certificate.coverage * certificate.n_samples)
    assert_share(inside, certificate.n_samples, stats.norm.cdf(1) ** 3)


def test_a_region_for_one_state():
    result = cr.confidence_region(EPIDEMIC, var_names="I", random_seed=0)
    np.testing.assert_allclose(result.upper["I"], 2.39, atol=0.2)
    assert float(result.contains(cr.simulate(EPIDEMIC, 4000)).mean()) > 0.92
    assert cr.certify(EPIDEMIC, cr.load(result.to_datatree())).delta < 0.06
    with pytest.raises(cr.ConfregError, match="'S', 'I'"):
        cr.confidence_region(EPIDEMIC, var_names="R")


def test_plots_on_the_axes_that_are_given():
    figure, axes = plt.subplots(1, 3)
    axes[0].plot(DATES.tz_localize(None), [0, 0, 0], label="mine")
    figures = plt.get_fignums()
    result = cr.confidence_region(EPIDEMIC, random_seed=0)
    plot = cr.plot_region(result, var_names="I", ax=axes[0])
    cr.plot_phase(result, ax=axes[1])
    exits = cr.exit_times(EPIDEMIC, cr.Band(upper={"I": 1}))
    cr.plot_exits(exits, ax=axes[2])
    assert plt.get_fignums() == figures
    assert plot.viz["figure"].item() is figure
    upper = result.upper["y"].sel(state="I")
    assert any(np.array_equal(line.get_ydata(), upper) for line in axes[0].lines)
    assert "mine" in [text.get_text() for text in axes[0].get_legend().get_texts()]
    assert axes[1].get_xlabel() == "y[S]"
    np.testing.assert_array_equal(axes[2].lines[0].get_ydata(), exits.left)
    with pytest.raises(cr.ConfregError, match="one axes for each"):
        cr.plot_region(result, ax=axes[0])
