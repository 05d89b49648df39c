"""Timing beside peers. Every case runs in a process of its own, so that first calls and memory are real."""

import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import xarray as xr

CASES, NOTES = {}, []
QUIET = {"random_seed": 0, "progressbar": False}
logging.getLogger("pymc").addFilter(lambda record: False)


def case(name, **arguments):
    """Register a function that returns ``{"ours": call, peer: call, ...}``.

    A peer may be ``(call, factor)`` if it does 1/factor of the work, because all of it would take
    too long.
    """

    def register(build):
        CASES[name] = lambda: build(**arguments)
        return build

    return register


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def best(call, budget=1.5):
    times = [seconds(call)]
    while sum(times) < budget and len(times) < 7:
        times.append(seconds(call))
    return min(times)


def on_threads(block, n, size, threads):
    """Run ``block(rng, size)`` over n trajectories, as a careful NumPy user would."""
    with ThreadPoolExecutor(threads) as pool:
        return sum(
            pool.map(
                lambda i: block(np.random.Generator(np.random.SFC64(i)), size), range(n // size)
            )
        )


def numpy_peers(block, n, size=10_000):
    return {
        f"NumPy, {threads} thread(s)": lambda t=threads: on_threads(block, n, size, t)
        for threads in (1, 2)
    }


def draws(chains=4, length=1000, **variables):
    """Make up a posterior from (mean, sd) pairs."""
    rng = np.random.default_rng(0)
    return xr.Dataset(
        {
            name: (
                ("chain", "draw", *(f"{name}_dim_{i}" for i in range(np.ndim(mean)))),
                rng.normal(mean, sd, (chains, length, *np.shape(mean))),
            )
            for name, (mean, sd) in variables.items()
        },
        {"chain": range(chains), "draw": range(length)},
    )


def measure(name, first_only):
    warnings.simplefilter("ignore")
    calls = CASES[name]()
    ours = calls.pop("ours")
    row = {"first": seconds(ours)}
    if first_only:
        return row
    row |= {
        "warm": best(ours),
        "MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "peers": {},
    }
    for peer, entry in calls.items():
        call, factor = entry if isinstance(entry, tuple) else (entry, 1)
        first, warm = seconds(call), best(call)
        row["peers"][peer] = factor * warm
        row["peer's first"] = min(row.get("peer's first", np.inf), first + (factor - 1) * warm)
    return row | {"notes": "; ".join(NOTES)}


def in_new_process(name, *flags, **environment):
    command = [sys.executable, "-m", "benchmarks", "--child", name, *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def named(texts):
    """List the cases whose name has one of some texts. A text that none has is a mistake."""
    if unknown := [text for text in texts if not any(text in name for name in CASES)]:
        sys.exit(f"No case has {unknown} in its name. See them all with --list.")
    return [name for name in CASES if any(text in name for text in texts)]


def figures(name, with_cold):
    row = in_new_process(name)
    if with_cold:
        with tempfile.TemporaryDirectory() as empty:
            caches = {"NUMBA_CACHE_DIR": empty, "PYTENSOR_FLAGS": f"base_compiledir={empty}"}
            row["cold"] = in_new_process(name, "--first-only", **caches)["first"]
    peers = sorted(row.pop("peers").items(), key=lambda item: item[1])
    ratios = {peer: round(took / row["warm"], 1) for peer, took in peers}
    return row | {"ratio": min(ratios.values(), default=np.nan), "peers": ratios}


def run(names, with_cold):
    """Print a table of some cases, and return a line for each that failed."""
    rows, faults = {}, []
    for name in names:
        try:
            rows[name] = figures(name, with_cold)
        except RuntimeError as error:
            faults.append(f"{name} failed")
            print(f"{name} failed: {str(error)[-1500:]}", file=sys.stderr)
        else:
            print(name, rows[name], file=sys.stderr, flush=True)
    if rows:
        table = pd.DataFrame.from_dict(rows, orient="index").sort_values("ratio")
        print(table.to_string(float_format="{:.3g}".format))
    return faults


def one_core():
    """Pin this process before JAX starts, for comparisons per core."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def jax64():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def repeated(call, times):
    return lambda: [call() for _ in range(times)]


def note(text):
    """Report a figure that is not a time, such as an error."""
    NOTES.append(text)
