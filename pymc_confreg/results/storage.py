"""Results as DataTree groups and netCDF files. Only numbers and text are stored, never code."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.ellipsoids import Ellipsoids
from pymc_confreg.regions.intervals import Intervals
from pymc_confreg.regions.questions import Verdicts
from pymc_confreg.regions.states import StateSets, WithStates
from pymc_confreg.regions.support import Support
from pymc_confreg.results.certificate import Certificate
from pymc_confreg.results.fitted import FittedRegion
from pymc_confreg.results.preview import Preview

FORMAT = 1
GROUP = "confidence_region"
# The names of these classes and of their fields are the format: renaming one needs a migration.
_RECORDS = {
    kind.__name__: kind
    for kind in (
        Intervals,
        Ellipsoids,
        StateSets,
        WithStates,
        Verdicts,
        Support,
        Certificate,
        Preview,
    )
}


def to_datatree(region: FittedRegion, certificate: Certificate, preview: Preview) -> xr.DataTree:
    """Lay a result out as groups. ``edges`` and ``center`` are for people; the rest is for :func:`read`."""
    layout = region.layout
    edges = xr.concat([region.lower, region.upper], pd.Index(["lower", "upper"], name="ci_bound"))
    groups = {
        "edges": _plain_labels(edges),
        "center": _plain_labels(layout.dataset(preview.center)),
    }
    content = {"outputs": layout.outputs, "geometry": region.geometry, "support": region.support}
    content |= {"evidence": dict(region.evidence), "certificate": certificate, "preview": preview}
    index = _pack(content | {"name": region.name, "by": layout.by}, "parts", groups)
    groups[""] = xr.Dataset(attrs={"format_version": FORMAT, "index": json.dumps(index)})
    return xr.DataTree.from_dict({f"{GROUP}/{name}": group for name, group in groups.items()})


def write(tree: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write beside ``path``, then move into place."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist.")
    if target.is_file() and target.stat().st_size and h5py.is_hdf5(target):
        with h5py.File(target) as existing:
            if set(existing) - {GROUP}:
                raise ConfregError(
                    f"{path} holds other data, which saving here would erase. Choose another "
                    "path, or add result.to_datatree() to the trace with idata.update and save "
                    "that."
                )
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".confreg-") as folder:
        draft = Path(folder, target.name)
        tree.to_netcdf(draft, engine="h5netcdf")
        draft.replace(target)


def read(source: str | os.PathLike[str] | xr.DataTree) -> tuple[FittedRegion, Certificate, Preview]:
    """Rebuild a result's parts."""
    if not isinstance(source, xr.DataTree):
        with xr.open_datatree(source, engine="h5netcdf") as opened:
            return read(opened)
    tree: Any = source.children.get(GROUP, source)
    if "format_version" not in tree.attrs:
        raise ConfregError(
            f"There is no saved result here (no group {GROUP!r}). Pass what to_netcdf wrote."
        )
    if tree.attrs["format_version"] > FORMAT:
        raise ConfregError(
            f"This result has format {tree.attrs['format_version']}, and this version of "
            f"pymc-confreg reads up to {FORMAT}. Upgrade pymc-confreg."
        )
    parts = _unpack(json.loads(tree.attrs["index"]), tree)
    layout = Layout(parts["outputs"], parts["by"])
    region = FittedRegion(
        parts["name"], layout, parts["geometry"], parts["support"], parts["evidence"]
    )
    return region, parts["certificate"], parts["preview"]


def _pack(item: Any, path: str, groups: dict[str, xr.Dataset]) -> Any:
    """Describe an item in JSON, moving its arrays into ``groups``."""
    if isinstance(item, np.ndarray):
        name = f"array_{len(groups.setdefault('arrays', xr.Dataset()))}"
        groups["arrays"][name] = (
            [f"{name}_axis_{i}" for i in range(item.ndim)],
            item.copy(),
            {"of": path},
        )
        return {"array": name}
    if isinstance(item, xr.Dataset):
        groups[path] = _plain_labels(item)
        return {"dataset": path, "order": list(item)}
    if isinstance(item, dict):
        return {
            "fields": {
                key: _pack(value, f"{path}_{key}".removeprefix("parts_"), groups)
                for key, value in item.items()
            }
        }
    if _RECORDS.get(type(item).__name__) is type(item):
        fields = {
            field.name: getattr(item, field.name)
            for field in dataclasses.fields(item)
            if field.name != "test"
        }
        return _pack(fields, path, groups) | {"record": type(item).__name__}
    if not isinstance(item, str | int | float | tuple | None):
        raise ConfregError(
            f"A region of type {type(item).__name__} cannot be saved. Save result.lower and "
            "result.upper."
        )
    return item


def _unpack(entry: Any, tree: Any) -> Any:
    if not isinstance(entry, dict):
        return tuple(entry) if isinstance(entry, list) else entry
    if "array" in entry:
        return np.array(tree["arrays"][entry["array"]].values)
    if "dataset" in entry:
        return _own_labels(
            tree[entry["dataset"]].to_dataset(inherit=False).compute()[entry["order"]]
        )
    fields = {key: _unpack(value, tree) for key, value in entry["fields"].items()}
    return _RECORDS[entry["record"]](**fields) if "record" in entry else fields


def _plain_labels(data: xr.Dataset) -> xr.Dataset:
    """Recode the labels that netCDF has no type for."""
    data = data.copy(deep=True)
    for dim, index in data.indexes.items():
        if isinstance(index, pd.PeriodIndex):
            data = data.assign_coords({dim: (dim, index.to_timestamp(), {"period": index.freqstr})})
        elif getattr(index, "tz", None):
            data = data.assign_coords(
                {dim: (dim, index.tz_convert(None), {"time_zone": str(index.tz)})}
            )
        elif index.dtype.kind == "O":
            is_text = all(isinstance(label, str) for label in index)
            texts = [
                label if is_text else json.dumps(label, default=_json_label) for label in index
            ]
            data = data.assign_coords({dim: (dim, np.array(texts), {} if is_text else {"json": 1})})
    return data


def _json_label(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic) else str(label)


def _own_labels(data: xr.Dataset) -> xr.Dataset:
    for dim, index in data.indexes.items():
        attrs = data[dim].attrs
        if "period" in attrs:
            data = data.assign_coords({dim: index.to_period(attrs["period"])})
        elif "time_zone" in attrs:
            data = data.assign_coords(
                {dim: index.tz_localize("UTC").tz_convert(attrs["time_zone"])}
            )
        elif "json" in attrs:
            labels = [
                tuple(label) if isinstance(label, list) else label
                for label in map(json.loads, index)
            ]
            data = data.assign_coords({dim: pd.Index(labels, tupleize_cols=False)})
    return data.drop_encoding()
