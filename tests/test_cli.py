"""The command line."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import pymc_confreg as cr
from pymc_confreg import cli
from tests.helpers import posterior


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
    assert cli.main(["band", str(Path(__file__).parent / "data" / "format_1.nc")]) == 2
    assert "no trace" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
@pytest.mark.parametrize(
    ("options", "status", "text"),
    [("", 0, "(delta = 0.05)"), ("--prob 0.99999", 1, "pymc-confreg:"), ("--var β", 2, r"\u03b2")],
)
def test_a_console_without_greek(encoding, options, status, text, trace, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(sys, "stderr", console)
    output = tmp_path / "result.nc"
    assert cli.main(["band", trace, "--output", str(output), *options.split()]) == status
    assert text in console.buffer.getvalue().decode(encoding)
    assert output.exists() == (status == 0)


def test_a_closed_console_loses_no_result(trace, tmp_path, monkeypatch):
    console = io.StringIO()
    console.close()
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(sys, "stderr", console)
    assert cli.main(["band", trace, "--output", str(tmp_path / "result.nc")]) == 3
    assert cr.load(tmp_path / "result.nc").delta == 0.05


@pytest.mark.parametrize("step", ["from_paths", "confidence_region", "summary"])
@pytest.mark.parametrize("failure", [RuntimeError, MemoryError])
def test_a_failure_is_no_verdict(step, failure, trace, monkeypatch, capsys):
    def fail(*arguments, **options):
        raise failure("unforeseen")

    monkeypatch.setattr(cr, step, fail)
    assert cli.main(["band", trace]) == 3
    assert "unforeseen" in capsys.readouterr().err
