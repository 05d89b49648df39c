"""The other entry points, beside what a user would write by hand."""

import tempfile

import numpy as np
import xarray as xr

import pymc_confreg as cr
from benchmarks.harness import QUIET, case, numpy_peers


def walks(rng, size, steps=100):
    return rng.standard_normal((size, steps)).cumsum(axis=1)


@case("certify: from_function, 100 steps, 500,000 paths")
def function(n=500_000):
    ours = lambda: cr.certify(
        cr.from_function(None, lambda p, rng, size: walks(rng, size)),
        cr.Band(-30, 30),
        n_samples=n,
        **QUIET,
    )
    return {
        "ours": ours,
        **numpy_peers(lambda rng, size: (abs(walks(rng, size)) > 30).any(axis=1).sum(), n, 2000),
    }


@case("confidence_region: from_paths, 4,000 by 50", n=4000, steps=50)
@case("confidence_region: from_paths, 40,000 by 500", n=40_000, steps=500)
def stored(n, steps):
    paths = walks(np.random.default_rng(0), n, steps)

    def rank_envelope():
        from scipy.stats import rankdata

        ranks = rankdata(paths, axis=0)
        depth = int(np.quantile(np.minimum(ranks, n + 1 - ranks).min(axis=1), 0.05))
        return np.sort(paths, axis=0)[[depth, -1 - depth]]

    return {
        "ours": lambda: cr.confidence_region(cr.from_paths(paths, independent=True), **QUIET),
        "SciPy rank envelope": rank_envelope,
    }


@case("simulate: from_dynamics, 100 steps, 200,000 paths")
def simulate(n=200_000):
    import pymc as pm

    ours = lambda: cr.simulate(
        cr.from_dynamics(None, lambda x, p: pm.Normal.dist(x, 1), x0=0.0, steps=99), n, **QUIET
    )
    return {"ours": ours, "NumPy": lambda: walks(np.random.default_rng(0), n)}


def walk_and_band():
    simulator = cr.from_function(None, lambda p, rng, size: walks(rng, size))
    return simulator, cr.confidence_region(simulator, **QUIET)


@case("contains: 50,000 paths", n=50_000)
@case("contains: 100 paths", n=100)
def contains(n):
    (_, result), paths = walk_and_band(), walks(np.random.default_rng(0), n)
    labelled, lower, upper = (
        xr.DataArray(paths, dims=("sample", "time")),
        result.lower["y"],
        result.upper["y"],
    )
    return {
        "ours": lambda: result.contains(labelled),
        "xarray": lambda: ((labelled >= lower) & (labelled <= upper)).all("time"),
    }


@case("exit_times: from_dynamics, 100 steps, 500,000 paths")
def exits(n=500_000):
    import pymc as pm

    def block(rng, size):
        outside = abs(walks(rng, size)) > 15
        return np.bincount(
            np.where(outside.any(axis=1), outside.argmax(axis=1), 100), minlength=101
        )

    walk = lambda: cr.from_dynamics(None, lambda x, p: pm.Normal.dist(x, 1), x0=0.0, steps=100)
    return {
        "ours": lambda: cr.exit_times(walk(), cr.Band(-15, 15), n_samples=n, **QUIET),
        **numpy_peers(block, n, 2000),
    }


@case("recalibrate, check, summary, save, load and plot")
def reports():
    (_, result), paths = walk_and_band(), walks(np.random.default_rng(0), 5000)

    def everything():
        cr.summary(cr.recalibrate(result, paths))
        cr.check(result, paths)
        with tempfile.TemporaryDirectory() as folder:
            result.to_netcdf(f"{folder}/result.nc")
            cr.plot_region(cr.load(f"{folder}/result.nc")).savefig(f"{folder}/result.png")

    return {"ours": everything}
