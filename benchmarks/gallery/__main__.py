"""Compare forecasts with those by hand. Run: python -m benchmarks.gallery [name ...] [--cache DIR]

The exit status is 1 unless every forecast is right.
"""

import argparse
import logging
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pymc as pm
import xarray as xr

import pymc_confreg as cr
from benchmarks.gallery import EXAMPLES
from benchmarks.gallery.comparing import compare

CHAINS = 2
DRAWS = 500
PATHS_PER_DRAW = 40


def fit(model):
    return pm.sample(
        DRAWS, tune=DRAWS, chains=CHAINS, cores=1, random_seed=0, progressbar=False, model=model
    )


def cached_fit(model, name, cache):
    if cache is None:
        return fit(model)
    path = cache / f"{name}.nc"
    if path.exists():
        return xr.load_datatree(path, engine="h5netcdf")
    idata = fit(model)
    cache.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    idata.to_netcdf(unfinished, engine="h5netcdf")
    unfinished.replace(path)
    return idata


def forecast_by_hand(example, idata):
    draws = {
        name: variable.values.reshape(-1, *variable.shape[2:])
        for name, variable in idata["posterior"].data_vars.items()
    }
    rng = np.random.default_rng(1)
    return np.concatenate([example.by_hand(draws, rng) for _ in range(PATHS_PER_DRAW)])


def judge(example, idata):
    """Return the verdict, and the reason for it."""
    by_hand = forecast_by_hand(example, idata)
    try:
        simulator = cr.from_pymc(idata, example.model, example.target, **example.call)
        paths = cr.simulate(simulator, len(by_hand), random_seed=2, progressbar=False)
    except cr.ConfregError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    return compare(paths[example.target].values, by_hand)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(EXAMPLES))
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="DIR",
        help="keep the traces here; delete one after changing its model",
    )
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in EXAMPLES:
            parser.error(f"there is no model {name!r}; choose from {', '.join(EXAMPLES)}")
    return arguments


def main():
    arguments = parse_arguments()
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore", pm.exceptions.ImputationWarning)
    verdicts = Counter()
    print(f"{'model':26}{'call':15}{'verdict':9}reason")
    for name in arguments.names or EXAMPLES:
        example = EXAMPLES[name](np.random.default_rng(0))
        idata = cached_fit(example.model, name, arguments.cache)
        verdict, reason = judge(example, idata)
        verdicts[verdict] += 1
        call = ", ".join(f"{keyword}=" for keyword in example.call)
        print(f"{name:26}{call:15}{verdict:9}{reason}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return int(verdicts["right"] < verdicts.total())


if __name__ == "__main__":
    sys.exit(main())
