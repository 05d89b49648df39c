"""Results come back as they were saved, whichever release saved them."""

import dataclasses
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import pymc_confreg as cr
from pymc_confreg.results import records, storage
from tests.helpers import noise, posterior
from tests.results import released

DATA = Path(__file__).parents[1] / "data"
with tarfile.open(DATA / "format_1.tar.xz") as archive:
    RELEASED = [name.removesuffix(".nc") for name in archive.getnames() if name.endswith(".nc")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(DATA / "format_1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def index(tree):
    """The stored names, and how they nest."""
    return json.loads(tree[storage.GROUP].attrs["index"])


@pytest.mark.parametrize("name", RELEASED)
def test_released_results_open_unchanged_and_are_saved_alike(name, folder):
    tree = xr.load_datatree(folder / f"{name}.nc", engine="h5netcdf")
    result = cr.load(tree)
    said = released.statements(result)
    expected = json.loads((folder / f"{name}.json").read_text())
    # Sizes are computed on opening, with functions whose last bit depends on the machine.
    np.testing.assert_allclose(said.pop("sizes"), expected.pop("sizes"), rtol=1e-13)
    np.testing.assert_equal(said, expected)
    again = result.to_datatree()
    assert again[storage.GROUP].attrs["format_version"] == 1
    assert index(again) == index(tree)


def test_a_released_result_still_knows_its_evidence(folder):
    with pytest.raises(cr.NotCertifiableError, match="never saw"):
        cr.check(cr.load(folder / "recalibrated.nc"), released.real_paths())


@pytest.mark.parametrize("record", records.RECORDS, ids=lambda record: record.name)
def test_every_field_is_stored(record):
    fields = {field.name for field in dataclasses.fields(record.kind)}
    assert set(record.fields.values()) == fields - {"test"}


def test_a_class_and_its_fields_can_be_renamed(folder, monkeypatch):
    @dataclasses.dataclass
    class Limits:
        least: np.ndarray
        most: np.ndarray

    record = records.Record("Support", Limits, {"low": "least", "high": "most"})
    monkeypatch.setitem(storage._BY_NAME, "Support", record)
    assert cr.load(folder / "support.nc").region.support.least.tolist() == [-1] * 3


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


def test_format_1_opens():
    result = cr.load(DATA / "format_1.nc")
    assert (result.delta, result.certificate.seed, str(result.lower.indexes["time"][0])) == (
        0.1,
        1,
        "1985Q1",
    )
    paths = {"state": [[0, 0, 0], [0, 0, 0], [2, 0, 0]], "y": [[0, 0, 0], [0, 9, 0], [0, 0, 0]]}
    assert result.contains(paths).values.tolist() == [True, False, False]


def test_newer_format_is_refused():
    tree = cr.confidence_region(noise()).to_datatree()
    tree["confidence_region"].attrs["format_version"] = storage.FORMAT + 1
    with pytest.raises(ValueError, match=f"format {storage.FORMAT + 1}.*Upgrade"):
        cr.load(tree)
