"""Saving loses nothing that was on the disk."""

import errno
import gc
import os
import stat

import pytest
import xarray as xr

import pymc_confreg as cr
from tests.helpers import noise


@pytest.fixture(scope="module")
def results():
    return cr.confidence_region(noise(3), prob=[0.8, 0.9], n_samples=1000, random_seed=0)


OTHER = xr.Dataset({"a": ("x", [1.0])})
FOREIGN = {
    "csv": lambda: b"week,sales\n1,2\n",
    "netcdf 3": lambda: OTHER.to_netcdf(engine="scipy"),
    "netcdf 4": lambda: OTHER.to_netcdf(engine="h5netcdf"),
    "damaged": lambda: OTHER.to_netcdf(engine="h5netcdf")[:200],
    "group of our name": lambda: OTHER.to_netcdf(engine="h5netcdf", group="confidence_region"),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_only_a_result_is_replaced(kind, results, tmp_path):
    path = tmp_path / "data.nc"
    content = bytes(FOREIGN[kind]())
    path.write_bytes(content)
    with pytest.raises(cr.ConfregError, match="would erase"):
        results[0].to_netcdf(path)
    assert path.read_bytes() == content


def test_permissions_and_links_are_kept(results, tmp_path):
    path, link = tmp_path / "result.nc", tmp_path / "latest.nc"
    path.touch(0o600)
    link.symlink_to(path)
    for result in results:
        result.to_netcdf(link)
        assert cr.load(path).delta == result.delta
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert link.is_symlink()


def test_a_new_file_has_the_usual_permissions(results, tmp_path):
    (tmp_path / "usual").touch()
    results[0].to_netcdf(tmp_path / "result.nc")
    assert (tmp_path / "result.nc").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("name", ["result.nc", "new.nc"])
def test_no_room_to_write(name, results, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "result.nc"
    results[0].to_netcdf(path)
    before = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(cr.ConfregError, match=f"not saved to .*{name}") as caught:
            results[1].to_netcdf(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, OSError)
    assert caught.value.errno == errno.EFBIG
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_save_holds_no_buffer(results, tmp_path, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(cr.ConfregError) as caught:
        results[0].to_netcdf(tmp_path / "result.nc")
    caught.value.cycle = caught.value
    del caught
    gc.collect()
