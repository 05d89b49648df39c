"""Small results of every kind, and what a release says about them.

``tests/data/format_1.tar.xz`` was made by running this file under version 0.1.0, with the archive's
path as its argument. It is never made again.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import pymc_confreg as cr

SHAPES = ["band", "ellipsoid", "union", "smallest", "sup-t", "rank", "bonferroni", "envelope"]
LABELS = {
    "integers": [2001, 2002, 2003],
    "floats": [0.1, 0.25, 1e9],
    "text": ["a", "β", "c d"],
    "mixed": ["a", 1, 2.5],
    "tuples": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "dates": pd.date_range("2020-02-28", periods=3),
    "zoned": pd.date_range("2021-03-27", periods=3, tz="Europe/Berlin"),
    "utc": pd.date_range("2021-03-27", periods=3, freq="h", tz="UTC"),
    "offset": pd.date_range("2021-03-27 00:00+05:30", periods=3),
    "quarters": pd.period_range("1985Q1", periods=3, freq="Q"),
    "weeks": pd.period_range("2020-01-06", periods=3, freq="W"),
    "durations": pd.to_timedelta([0, 90, 180], unit="min"),
}
QUICK = {"prob": 0.9, "n_samples": 2000, "random_seed": 1}


def walk(labels=range(3)):
    steps = lambda params, rng, size: rng.normal(size=(size, 3)).cumsum(1)
    return cr.from_function(None, steps, dims=["time"], coords={"time": labels})


def branching(params, rng, size):
    x = rng.normal(size=(size, 3, 2)).cumsum(1) + 9 * rng.choice([-1, 1], (size, 1, 1))
    x[:, 0] = 0.1
    return x


def switching(names):
    def paths(params, rng, size):
        state = (rng.random((size, 3)) < 0.1).cumsum(1) % 3
        both = {"state": state, "y": 5 * state + rng.normal(size=(size, 3))}
        return {name: both[name] for name in names}

    simulator = cr.from_function(None, paths)
    simulator.outputs["state"].attrs["n_states"] = 3
    return simulator


def stored():
    rng = np.random.default_rng(0)
    months = pd.date_range("2020-01-01", periods=7, freq="MS")
    future = {"chain": range(2), "draw": range(200), "time": months[4:]}
    predictions = xr.DataArray(rng.normal(size=(2, 200, 3)), future, name="y")
    past = xr.DataArray(rng.normal(size=4), {"time": months[:4]}, name="y")
    groups = {"predictions": predictions.to_dataset(), "observed_data": past.to_dataset()}
    return cr.from_paths(xr.DataTree.from_dict(groups))


def real_paths():
    return 2 * np.random.default_rng(0).normal(size=(200, 3))


def results():
    pair = cr.from_function(None, branching, dims=["time", "firm"], coords={"firm": ["b", "a"]})
    counts = cr.from_function(None, lambda params, rng, size: rng.poisson([0.2, 3, 9], (size, 3)))
    total = cr.Constraint(lambda paths: paths["y"].sum("time") < 5, "total")
    region = lambda simulator, **options: cr.confidence_region(simulator, **QUICK | options)
    return {
        **{f"shape_{shape}": region(pair, shape=shape) for shape in SHAPES},
        **{f"labels_{kind}": region(walk(labels)) for kind, labels in LABELS.items()},
        **{f"side_{side}": region(walk(), side=side) for side in ("lower", "upper")},
        "by": region(pair, by="firm"),
        "by_ellipsoid": region(pair, by="firm", shape="ellipsoid"),
        "counts": region(counts),
        "states": region(switching(["state"])),
        "states_and_band": region(switching(["state", "y"])),
        "states_and_ellipsoid": region(switching(["state", "y"]), shape="ellipsoid"),
        "support": region(walk(), support=(-1, None)),
        "history": region(stored(), prob=0.8, n_samples=None),
        "recalibrated": cr.recalibrate(region(walk()), real_paths()),
        "limits": cr.certify(walk(), cr.Band(-4, [3, 4, 5]), n_samples=2000, random_seed=1),
        "limits_by": cr.certify(pair, cr.Band(upper=12), by="firm", **QUICK),
        "sequential": cr.certify(walk(), cr.Band(upper=5), prob=0.9, random_seed=2**70),
        "constraint": cr.certify(walk(), total, n_samples=2000, random_seed=1),
        "eventually": cr.certify(walk(), cr.eventually(cr.Band(upper=0)), **QUICK),
    }


def plain(data):
    labels = {dim: [str(label) for label in index] for dim, index in data.indexes.items()}
    kinds = {dim: index.inferred_type for dim, index in data.indexes.items()}
    values = {name: [variable.dims, variable.values.tolist()] for name, variable in data.items()}
    return {"labels": labels, "kinds": kinds, "values": values}


def inside(result):
    """Judge the result's own examples, stretched so that some leave."""
    examples = result.preview.examples
    paths = result.region.layout.dataset(np.hstack([examples, 2 * examples]), "sample")
    try:
        return result.contains(paths).values.tolist()
    except cr.ConfregError:
        return None


def statements(result):
    """All that can be asked of a result, as JSON gives it back."""
    certificate, preview = result.certificate, result.preview
    fields = ["confidence", "given", "method", "n_samples", "n_nonfinite", "n_clipped", "prob"]
    fields += ["stopped", "assumptions", "fresh", "seed", "versions"]
    said = {name: getattr(certificate, name) for name in fields} | {
        "sentence": result.describe()[0],
        "verdict": np.ravel(result.verdict).tolist(),
        "joint": plain(certificate.joint),
        "variables": plain(certificate.variables),
        "intervals": plain(result.intervals),
        "center": plain(result.center),
        "history": preview.history and plain(preview.history),
        "pointwise": [preview.pointwise_lower.tolist(), preview.pointwise_upper.tolist()],
        "inside": inside(result),
        "evidence": {name: prints.tolist() for name, prints in result.region.evidence.items()},
        "sizes": [*np.ravel(result.size), *cr.summary(result).get("mean_width", ())],
    }
    return json.loads(json.dumps(said))


def archive(path):
    with tempfile.TemporaryDirectory() as folder, tarfile.open(path, "w:xz") as packed:
        for name, result in results().items():
            saved, said = Path(folder, f"{name}.nc"), Path(folder, f"{name}.json")
            result.to_netcdf(saved)
            said.write_text(json.dumps(statements(cr.load(saved))))
            packed.add(saved, saved.name)
            packed.add(said, said.name)


if __name__ == "__main__":
    archive(sys.argv[1])
