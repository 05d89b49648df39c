"""Catching users' code whose randomness does not come from the generator that it is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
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

    def run(seed: int) -> Array:
        generator = np.random.Generator(np.random.SFC64(seed))
        return _some_cells(simulator.sample(np.zeros(n, dtype=int), generator), n)

    with one_blas_thread():
        first, again, other = run(0), run(0), run(1)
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


def _some_cells(block: Mapping[str, Array], n: int) -> Array:
    tables = [np.asarray(paths, dtype=float).reshape(n, -1) for paths in block.values()]
    return np.hstack([table[:, :: 1 + table.shape[1] // _CELLS] for table in tables])


def _agreement(first: Array, second: Array) -> float:
    """Measure, in standard errors, how far two runs are high and low in the same trajectories."""
    centred = []
    for run in (first, second):
        finite = np.nan_to_num(run, posinf=0, neginf=0)
        # Rounding may depend on a trajectory's place in a block.
        distance = finite - np.median(finite, axis=0)
        sides = np.sign(distance) * (np.abs(distance) > 1e-9 * np.abs(finite).max(axis=0))
        centred.append(sides - sides.mean(axis=0))
    terms = (centred[0] * centred[1]).sum(axis=1)
    return terms.sum() / np.sqrt(np.square(terms).sum()) if terms.any() else 0.0
