"""Plots and HTML."""

import numpy as np
import pandas as pd
import pytest

import pymc_confreg as cr
from tests.helpers import walk


def axes(plot):
    return plot.viz["figure"].item().axes


def test_drawn_edges_are_the_tabulated_ones():
    counts = cr.from_function(
        None, lambda p, rng, size: rng.poisson(np.repeat([0, 50], 10), (size, 20))
    )
    result = cr.confidence_region(counts, random_seed=0)
    vertices = axes(cr.plot_region(result))[0].collections[0].get_paths()[0].vertices
    drawn = pd.Series(vertices[:, 1]).groupby(vertices[:, 0])
    np.testing.assert_array_equal(
        [drawn.min(), drawn.max()], [result.lower["y"], result.upper["y"]]
    )
    assert not drawn.max()[:9].any()


def test_quarters_label_the_axis():
    result = cr.confidence_region(
        walk(8, coords={"time": pd.period_range("1985Q1", periods=8, freq="Q")})
    )
    labels = [label.get_text() for label in axes(cr.plot_region(result))[0].get_xticklabels()]
    assert (labels[0], labels[-1]) == ("1985Q1", "1986Q4")


def test_drawn_ellipse_is_the_boundary():
    pair = cr.from_function(
        None, lambda p, rng, size: rng.normal(size=(size, 1, 2)) @ [[1, 2], [0, 1]]
    )
    result = cr.confidence_region(pair, shape="ellipsoid")
    outline = axes(cr.plot_phase(result))[0].lines[0].get_xydata()[:, None]
    center = result.center["y"].values
    assert result.contains(center + 0.999 * (outline - center)).all()
    assert not result.contains(center + 1.001 * (outline - center)).any()


def test_panels_follow_coords():
    panel = cr.from_function(
        None, lambda p, rng, size: rng.normal(size=(size, 3, 50)), dims=["time", "firm"]
    )
    result = cr.confidence_region(panel, by="firm", n_samples=1000)
    assert [ax.get_ylabel() for ax in axes(cr.plot_region(result, coords={"firm": [4, 2]}))] == [
        "y[4]",
        "y[2]",
    ]
    with pytest.raises(cr.LimitError, match="coords"):
        cr.plot_region(result)


def test_names_stay_text():
    name = "<b>cost $_$ \\frac{"
    result = cr.confidence_region(
        cr.from_function(None, lambda p, rng, size: {name: rng.normal(size=(size, 3))})
    )
    for page in (result._repr_html_(), cr.summary(result)._repr_html_()):
        assert "<b>cost" not in page and "&lt;b&gt;cost" in page
    cr.plot_region(result).viz["figure"].item().canvas.draw()
