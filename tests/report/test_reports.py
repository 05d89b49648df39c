"""Plots, HTML, files and the command line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_confreg as cr
from pymc_confreg import cli
from tests.helpers import noise, posterior, walk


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


def test_result_sits_beside_the_posterior(tmp_path):
    trace = xr.DataTree.from_dict({"posterior": posterior(a=1.0)})
    result = cr.confidence_region(noise(), random_seed=2**70)
    trace.update(result.to_datatree())
    trace.to_netcdf(tmp_path / "trace.nc", engine="h5netcdf")
    loaded = cr.load(tmp_path / "trace.nc")
    assert loaded.certificate.seed == 2**70 and "pymc" in loaded.certificate.versions
    np.testing.assert_array_equal(
        trace["confidence_region/edges"]["y"].sel(ci_bound="upper"), loaded.upper["y"]
    )
    with pytest.raises(ValueError, match="would erase"):
        result.to_netcdf(tmp_path / "trace.nc")


def test_failed_write_leaves_the_file_whole(tmp_path, monkeypatch):
    path, result = tmp_path / "result.nc", cr.confidence_region(noise())
    result.to_netcdf(path)
    before = path.read_bytes()

    def fail(self, target, **options):
        Path(target).write_bytes(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fail)
    with pytest.raises(OSError, match="disk full"):
        result.to_netcdf(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_format_1_opens():
    result = cr.load(Path(__file__).parents[1] / "data" / "format_1.nc")
    assert (result.delta, result.certificate.seed, str(result.lower.indexes["time"][0])) == (
        0.1,
        1,
        "1985Q1",
    )
    paths = {"state": [[0, 0, 0], [0, 0, 0], [2, 0, 0]], "y": [[0, 0, 0], [0, 9, 0], [0, 0, 0]]}
    assert result.contains(paths).values.tolist() == [True, False, False]


def test_newer_format_is_refused():
    tree = cr.confidence_region(noise()).to_datatree()
    tree["confidence_region"].attrs["format_version"] = 2
    with pytest.raises(ValueError, match="format 2.*Upgrade"):
        cr.load(tree)


@pytest.fixture
def trace(tmp_path):
    xr.DataTree.from_dict({"predictions": posterior(y=(np.zeros(5), 1))}).to_netcdf(
        tmp_path / "trace.nc", engine="h5netcdf"
    )
    return str(tmp_path / "trace.nc")


def test_command_needs_no_pymc(trace, tmp_path):
    arguments = [
        "band",
        trace,
        "--var",
        "y",
        "--json",
        "--output",
        str(tmp_path / "r.nc"),
        "--figure",
        str(tmp_path / "r.png"),
    ]
    program = f"import sys; from pymc_confreg import cli; cli.main({arguments}); assert 'pytensor' not in sys.modules"
    report = json.loads(
        subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    )
    assert (
        report["certified"]
        and report["summary"]["joint"]["delta"] == cr.load(tmp_path / "r.nc").delta
    )
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--lower -4 --upper 4", 0),
        ("--upper 1", 1),
        ("--upper 9 --prob 0.99999", 1),
        ("--upper 1 --var z", 2),
        ("", 2),
    ],
)
def test_exit_status(trace, options, status):
    assert cli.main(["certify", trace, *options.split()]) == status


def test_demo(tmp_path, capsys):
    assert cli.main(["demo", "--seed", "1", "--figure", str(tmp_path / "demo.png")]) == 0
    assert "at least 95%" in capsys.readouterr().out and (tmp_path / "demo.png").exists()


def test_a_saved_result_is_no_trace(capsys):
    assert cli.main(["band", str(Path(__file__).parents[1] / "data" / "format_1.nc")]) == 2
    assert "no trace" in capsys.readouterr().err


def test_series_in_long_form():
    labels = {"time": pd.period_range("2020", periods=4, freq="M"), "firm": ["b", "a"]}
    paths = xr.DataArray(
        np.random.default_rng(0).normal([0, 9], size=(500, 4, 2)), {"sample": range(500), **labels}
    )
    result, long = (
        cr.confidence_region(cr.from_paths(form, independent=True), random_seed=0)
        for form in (paths, paths.to_series())
    )
    xr.testing.assert_allclose(result.upper, long.upper.reindex_like(result.upper))
    xr.testing.assert_equal(result.contains(paths.to_series().swaplevel()), result.contains(paths))
    assert result.contains(result.center["y"].to_series().rename_axis([None, None]))
    with pytest.raises(cr.ConfregError, match="lacks 1 rows"):
        result.contains(paths.to_series().rename_axis([None, "time", "firm"])[1:])


def test_long_form_keeps_the_order_of_text_and_spares_tuple_labels():
    table = pd.DataFrame(np.zeros((2, 3)), columns=["Jan", "Feb", "Mar"]).rename_axis(
        columns="time"
    )
    assert list(cr.from_paths(table.stack(), independent=True).outputs["time"]) == [
        "Jan",
        "Feb",
        "Mar",
    ]
    groups = pd.MultiIndex.from_tuples([("a", 1), ("b", 2)])
    with pm.Model(coords={"time": range(4), "group": groups}) as model:
        pm.Normal("y", dims=("time", "group"))
    result = cr.certify(
        cr.from_pymc(None, model, "y"), cr.Band(upper=pd.Series([1.0, 4], groups)[::-1])
    )
    np.testing.assert_array_equal(result.upper["y"][0], [1, 4])
