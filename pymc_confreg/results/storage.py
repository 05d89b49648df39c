"""Results as DataTree groups and netCDF files. Only numbers and text are stored, never code.

A result is marked with the first format that can hold it. So an earlier release either reads it
rightly, or refuses it.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.fixed import FixedCells
from pymc_confreg.results import files
from pymc_confreg.results.certificate import Certificate
from pymc_confreg.results.fitted import FittedRegion
from pymc_confreg.results.preview import Preview
from pymc_confreg.results.records import RECORDS
from pymc_confreg.results.stored_labels import format_needed, from_stored, to_stored
from pymc_confreg.trace import check_tree_names

FORMAT = 2
GROUP = "confidence_region"
_VERSION = "format_version"
_BY_KIND = {record.kind: record for record in RECORDS}
_BY_NAME = {record.name: record for record in RECORDS}


def to_datatree(region: FittedRegion, certificate: Certificate, preview: Preview) -> xr.DataTree:
    """Lay a result out as groups. ``edges`` and ``center`` are for people; the rest is for :func:`read`."""
    layout = region.layout
    edges = xr.concat([region.lower, region.upper], pd.Index(["lower", "upper"], name="ci_bound"))
    packer = _Packer()
    packer.add_dataset(edges, "edges")
    packer.add_dataset(layout.dataset(preview.center), "center")
    parts = {
        "outputs": layout.outputs,
        "geometry": region.geometry,
        "support": region.support,
        "evidence": dict(region.evidence),
        "certificate": certificate,
        "preview": preview,
        "name": region.name,
        "by": layout.by,
    }
    if fixed := region.fixed:
        # Plain arrays, which an earlier release passes over.
        parts["fixed"] = {"cells": fixed.cells, "value": fixed.value, "margin": fixed.margin}
    index = json.dumps(packer.pack(parts, "parts"))
    root = xr.Dataset(attrs={_VERSION: packer.format, "index": index})
    groups = packer.groups | {"arrays": xr.Dataset(packer.arrays), "": root}
    return xr.DataTree.from_dict({f"{GROUP}/{name}": group for name, group in groups.items()})


def write(tree: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Save a tree, in place of nothing but an earlier result."""
    target = Path(path).resolve()
    files.check_replaceable(target, GROUP, _VERSION)
    # In memory first: HDF5 crashes the process if a disk fills under it.
    # The view is released at once, or an error's traceback would keep it past its buffer.
    with tree.to_netcdf(engine="h5netcdf") as content:
        files.replace(target, content)


def read(source: str | os.PathLike[str] | xr.DataTree) -> tuple[FittedRegion, Certificate, Preview]:
    """Rebuild a result's parts."""
    if not isinstance(source, xr.DataTree):
        with xr.open_datatree(source, engine="h5netcdf") as opened:
            return read(opened)
    tree: Any = source.children.get(GROUP, source)
    if _VERSION not in tree.attrs:
        raise ConfregError(
            f"There is no saved result here (no group {GROUP!r}). Pass what to_netcdf wrote."
        )
    if tree.attrs[_VERSION] > FORMAT:
        raise ConfregError(
            f"This result has format {tree.attrs[_VERSION]}, and this version of "
            f"pymc-confreg reads up to {FORMAT}. Upgrade pymc-confreg."
        )
    parts = _unpack(json.loads(tree.attrs["index"]), tree)
    layout = Layout(parts["outputs"], parts["by"])
    if fixed := parts.get("fixed"):
        fixed = FixedCells(fixed["cells"], fixed["value"], fixed["margin"])
    region = FittedRegion(
        parts["name"], layout, parts["geometry"], parts["support"], parts["evidence"], fixed
    )
    return region, parts["certificate"], parts["preview"]


class _Packer:
    """Describes items in JSON, and gathers their arrays and datasets, and the format that they need."""

    def __init__(self) -> None:
        self.groups: dict[str, xr.Dataset] = {}
        self.arrays: dict[str, xr.Variable] = {}
        self.format = 1

    def pack(self, item: Any, path: str) -> Any:
        if isinstance(item, str | int | float | tuple | None):
            return item
        if isinstance(item, np.ndarray):
            return self.add_array(item, path)
        if isinstance(item, xr.Dataset):
            return self.add_dataset(item, path)
        if isinstance(item, dict):
            prefix = f"{path}_".removeprefix("parts_")
            return {"fields": {key: self.pack(item[key], f"{prefix}{key}") for key in item}}
        return self.add_record(item, path)

    def add_array(self, array: Array, path: str) -> dict[str, Any]:
        name = f"array_{len(self.arrays)}"
        dims = [f"{name}_axis_{i}" for i in range(array.ndim)]
        self.arrays[name] = xr.Variable(dims, array.copy(), {"of": path})
        return {"array": name}

    def add_dataset(self, data: xr.Dataset, path: str) -> dict[str, Any]:
        check_tree_names(data)
        self.groups[path] = to_stored(data)
        self.format = max(self.format, format_needed(self.groups[path]))
        return {"dataset": path, "order": list(data)}

    def add_record(self, item: Any, path: str) -> dict[str, Any]:
        record = _BY_KIND.get(type(item))
        if record is None:
            raise ConfregError(
                f"A region of type {type(item).__name__} cannot be saved. Save result.lower and "
                "result.upper."
            )
        fields = {stored: getattr(item, own) for stored, own in record.fields.items()}
        return self.pack(fields, path) | {"record": record.name}


def _unpack(entry: Any, tree: Any) -> Any:
    if not isinstance(entry, dict):
        return tuple(entry) if isinstance(entry, list) else entry
    if "array" in entry:
        return np.array(tree["arrays"][entry["array"]].values)
    if "dataset" in entry:
        stored = tree[entry["dataset"]].to_dataset(inherit=False).compute()
        return from_stored(stored[entry["order"]])
    fields = {key: _unpack(value, tree) for key, value in entry["fields"].items()}
    if "record" not in entry:
        return fields
    record = _BY_NAME[entry["record"]]
    return record.kind(**{record.fields[stored]: value for stored, value in fields.items()})
