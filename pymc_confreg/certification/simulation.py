"""Trajectories to look at."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.certification.plan import chosen_layout
from pymc_confreg.engine.batches import Batch
from pymc_confreg.engine.runner import Runner
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import ConfregError, LimitError, check_count, listing
from pymc_confreg.layout.cells import Layout
from pymc_confreg.seeds import Purpose, Seed, read_seed, stream
from pymc_confreg.simulators.protocol import REQUEST_ATTRS, Simulator
from pymc_confreg.trace import SAMPLE_DIMS

MAX_VALUES = 500_000_000


def simulate(
    simulator: Simulator,
    n_samples: int,
    *,
    var_names: str | Sequence[str] | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Make trajectories, using all posterior draws equally often, in a random order.

    Parameters
    ----------
    simulator : Simulator
    n_samples : int
        How many. Together they may have up to 500 million values (4 GB).
    var_names : str or sequence of str, optional
        By default all outputs, but for extras such as an ODE's ``y_max``.
    random_seed, cores, executor, progressbar
        As for :func:`confidence_region`.

    Returns
    -------
    Dataset
        With a leading ``sample`` dimension, labelled with each trajectory's ``chain`` and ``draw``.

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 20)))
    >>> dict(cr.simulate(noise, 100, random_seed=1).sizes)
    {'sample': 100, 'time': 20}
    """
    layout = chosen_layout(simulator, var_names, everything=True)
    n = check_count("n_samples", n_samples)
    seed, draws = read_seed(random_seed), simulator.draws
    if draws:
        check_free_for_draws(layout)
    pool = stream(seed, Purpose.ORDER).permutation(draws.grid.size if draws else 1)
    if draws and draws.stored:
        if n > len(pool):
            raise ConfregError(
                f"There are {len(pool):,} stored paths, and each is used once. Lower n_samples."
            )
        pool = np.sort(pool[:n])
    runner = Runner(cores, executor, progressbar)
    paths = labelled_paths(simulator, layout, pool, {"sample": n}, seed, runner)
    if draws is None:
        return paths
    chain, draw = np.divmod(pool[np.arange(n) % len(pool)], len(draws.draw))
    return paths.assign_coords(
        chain=("sample", draws.chain[chain]), draw=("sample", draws.draw[draw])
    )


def check_free_for_draws(layout: Layout) -> None:
    """Refuse the variables and dimensions that the labels of the draws would overwrite."""
    names = {*layout.outputs.variables, *layout.outputs.dims}
    if taken := [name for name in SAMPLE_DIMS if name in names]:
        raise ConfregError(
            f"{listing(taken)} labels the draws, so it cannot name a variable or dimension too. "
            "Choose another name in the simulator, or rename it with cr.derive."
        )


def labelled_paths(
    simulator: Simulator,
    layout: Layout,
    pool: Array,
    sizes: Mapping[str, int],
    seed: int,
    runner: Runner,
    is_brief: bool = False,
) -> xr.Dataset:
    """Simulate the draws of ``pool`` in turn, to fill some leading dimensions."""
    n = math.prod(sizes.values())
    if n * layout.size > MAX_VALUES:
        raise LimitError(
            f"{n:,} trajectories of {layout.size:,} values take {n * layout.size * 8e-9:.3g} GB; "
            "the limit is 4 GB. Ask for fewer. certify and confidence_region keep no "
            "trajectories, and take any number."
        )
    values = runner.collect(
        Batch(simulator, layout, seed, Purpose.SIMULATE, n, pool, is_brief=is_brief)
    )
    paths = layout.dataset(values.reshape(-1, *sizes.values()), *sizes)
    for name, declared in layout.outputs.items():
        paths[name].attrs = {
            key: v for key, v in declared.attrs.items() if key not in REQUEST_ATTRS
        }
        if declared.dtype.kind in "biu" and np.isfinite(paths[name]).all():
            paths[name] = paths[name].astype(int)
    return paths
