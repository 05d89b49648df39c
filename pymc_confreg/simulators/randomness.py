"""Catching users' code that does not draw new noise for each trajectory, from its generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, ModelError
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.threads import one_blas_thread

_PATHS = 256
_FEWEST_PATHS = 64
_MOST_VALUES = 1 << 21
_CELLS = 256
# Independent runs agree this well less than once in ten billion.
_MOST_STANDARD_ERRORS = 7
_BLOCKS = 8
# So many blocks of independent trajectories differ by this much as seldom, even in rare events.
_MOST_KRUSKAL_WALLIS = 100


def checked_simulator(simulator: Any) -> Simulator:
    """Refuse what is no simulator, and audit a user's own class. Ours audit when they are made."""
    if not isinstance(getattr(simulator, "outputs", None), xr.Dataset):
        raise ConfregError(
            f"This takes a simulator, not {type(simulator).__name__}. Make one with cr.from_pymc, "
            "cr.from_paths or another cr.from_ function, or call cr.posterior_to_confidence."
        )
    if not type(simulator).__module__.startswith("pymc_confreg."):
        audit_generator(simulator)
    return simulator


def audit_generator(simulator: Simulator) -> None:
    """Refuse a simulator unless equal seeds give equal trajectories, and others independent ones."""
    if simulator.draws and simulator.draws.stored:
        return
    size = sum(variable.size for variable in simulator.outputs.values())
    n = min(max(_FEWEST_PATHS, min(_PATHS, _MOST_VALUES // size)), simulator.block_size)

    half = (n + 1) // 2

    def run(seed: int, n_paths: int = n) -> Array:
        generator = np.random.Generator(np.random.SFC64(seed))
        return _some_cells(simulator.sample(np.zeros(n_paths, dtype=int), generator), n_paths)

    with one_blas_thread():
        first, again, other = run(0), run(0), run(1)
        blocks = [first[:half], other[:half], *(run(seed, half) for seed in range(2, _BLOCKS))]
    if not np.allclose(first, again, rtol=1e-9, atol=0, equal_nan=True):
        raise ModelError(
            "The simulator gives other trajectories for the same generator, so some of its "
            "randomness comes from elsewhere, such as np.random or a generator of its own. Workers "
            "could then repeat each other. Draw all noise from the `rng` that it is given."
        )
    if _agreement(first, other) > _MOST_STANDARD_ERRORS:
        raise ModelError(
            "The simulator repeats its noise for another generator, as when it seeds its own, so "
            "all blocks of trajectories would be alike. Draw all noise from the `rng` that it is "
            "given."
        )
    if _difference_between(blocks) > _MOST_KRUSKAL_WALLIS:
        raise ModelError(
            "The trajectories of one call share some of their noise, so they are not independent "
            "and would be counted as too many. Draw each random number once for each trajectory: "
            "rng.normal(size=(size, 1)) in place of rng.normal()."
        )


def _some_cells(block: Mapping[str, Array], n: int) -> Array:
    tables = [np.asarray(paths, dtype=float).reshape(n, -1) for paths in block.values()]
    return np.hstack([table[:, :: 1 + table.shape[1] // _CELLS] for table in tables])


def _from_median(paths: Array) -> Array:
    finite = np.nan_to_num(paths, posinf=0, neginf=0)
    # Rounding may depend on a trajectory's place in a block.
    distance = finite - np.median(finite, axis=0)
    return distance * (np.abs(distance) > 1e-9 * np.abs(finite).max(axis=0))


def _agreement(first: Array, second: Array) -> float:
    """Measure, in standard errors, how far two runs are high and low in the same trajectories."""
    centred = []
    for run in (first, second):
        sides = np.sign(_from_median(run))
        centred.append(sides - sides.mean(axis=0))
    terms = (centred[0] * centred[1]).sum(axis=1)
    return terms.sum() / np.sqrt(np.square(terms).sum()) if terms.any() else 0.0


def _difference_between(blocks: Sequence[Array]) -> float:
    """Return the largest Kruskal-Wallis statistic: of a cell, or of a trajectory's level or spread."""
    cells = _centred_ranks(_from_median(np.vstack(blocks)))
    summaries = np.column_stack([cells.sum(axis=1), np.abs(cells).sum(axis=1)])
    ranks = np.hstack([cells, _centred_ranks(summaries)])
    ranks = ranks[:, ranks.any(axis=0)]
    block_means = np.array([block.mean(axis=0) for block in np.split(ranks, len(blocks))])
    explained = np.square(block_means).mean(axis=0) / np.square(ranks).mean(axis=0)
    return (len(ranks) - 1) * explained.max(initial=0)


def _centred_ranks(table: Array) -> Array:
    return pd.DataFrame(table).rank().to_numpy() - (len(table) + 1) / 2
