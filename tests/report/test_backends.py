"""Each backend draws the figures of the result."""

import numpy as np
import pandas as pd
import pytest

import pymc_confreg as cr
from tests.helpers import walk

pytestmark = pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
QUICK = {"n_samples": 2000, "random_seed": 0}


def marks(plot, backend):
    """Render the figure, and return the heights of each mark on it."""
    figure = plot.viz["figure"].item()
    if backend == "plotly":
        figure.to_json()
        return [np.asarray(trace.y, dtype=float) for trace in figure.data]
    if backend == "bokeh":
        from bokeh.embed import json_item
        from bokeh.models import GlyphRenderer

        json_item(figure)
        tables = [mark.data_source.data for mark in figure.select({"type": GlyphRenderer})]
        return [np.hstack([t[key] for key in ("y", "y1", "y2") if key in t]) for t in tables]
    figure.canvas.draw()
    found = []
    for panel in figure.axes:
        found += [line.get_ydata() for line in panel.lines]
        for mark in panel.collections:
            is_dots = hasattr(mark, "get_sizes") and len(mark.get_sizes())
            points = mark.get_offsets() if is_dots else mark.get_paths()[0].vertices
            found.append(np.ma.filled(points[:, 1], np.nan))
    return found


def has_mark(drawn, *heights):
    """Tell whether one mark has these heights, and no others."""
    wanted = set(np.hstack([np.ravel(height) for height in heights]))
    return any(set(mark[np.isfinite(mark)]) == wanted for mark in drawn)


@pytest.mark.parametrize("times", [range(4), pd.date_range("2020", periods=4), list("abcd")])
def test_region_with_a_real_path(backend, times):
    result = cr.confidence_region(walk(4, coords={"time": times}), **QUICK)
    observed = pd.Series([0.5, 99.0, 0.25], times[:3])[::-1]
    drawn = marks(cr.plot_region(result, observed=observed, backend=backend), backend)
    assert has_mark(drawn, result.lower["y"])
    assert has_mark(drawn, result.upper["y"])
    assert has_mark(drawn, result.center["y"])
    assert has_mark(drawn, observed)
    assert has_mark(drawn, 99.0), "only the point that is outside is ringed"


def test_a_floor_alone(backend):
    result = cr.confidence_region(walk(4), side="lower", **QUICK)
    drawn = marks(cr.plot_region(result, observed=[99.0, -99.0], backend=backend), backend)
    assert has_mark(drawn, result.lower["y"])
    assert has_mark(drawn, -99.0)
    assert not any(np.isinf(mark).any() for mark in drawn)


def test_a_scalar(backend):
    total = cr.from_function(None, lambda p, rng, size: rng.normal(size=size))
    result = cr.confidence_region(total, **QUICK)
    drawn = marks(cr.plot_region(result, backend=backend), backend)
    heights = set(np.hstack(drawn))
    assert {float(result.lower["y"]), float(result.upper["y"])} <= heights
    assert has_mark(drawn, result.center["y"])


def test_phase_plane(backend):
    pair = cr.from_function(None, lambda p, rng, size: rng.normal(size=(size, 3, 2)))
    result = cr.confidence_region(pair, **QUICK)
    drawn = marks(cr.plot_phase(result, backend=backend), backend)
    for step in range(3):
        assert has_mark(drawn, result.lower["y"][step, 1], result.upper["y"][step, 1])


def test_exits(backend):
    exits = cr.exit_times(walk(4), cr.Band(-2, 2), **QUICK)
    drawn = marks(cr.plot_exits(exits, backend=backend), backend)
    assert has_mark(drawn, exits.distribution["y"])
    assert has_mark(drawn, exits.left)
    assert set(exits.delta.values) <= set(np.hstack(drawn))
