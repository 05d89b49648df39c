"""The draws of a forecast, as ArviZ takes them."""

from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_confreg.certification.plan import chosen_layout
from pymc_confreg.certification.simulation import check_free_for_draws, labelled_paths
from pymc_confreg.engine.runner import Runner
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import ConfregError, check_count, listing
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.simulators.derived import Derivation
from pymc_confreg.simulators.derived import derive as derived
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import FROM_COPIES, SAMPLE_DIMS, TraceLike, check_tree_names

if TYPE_CHECKING:
    import pymc as pm

_DRAWS_OF_A_KNOWN_SYSTEM = 1000
# NumPy makes this many values in less time than numba takes to load.
_BRIEF_VALUES = 1 << 22


def forecast(
    idata: TraceLike | Simulator,
    model: "pm.Model | None" = None,  # noqa: UP037 (PyMC is imported late, and help() reads this)
    var_names: str | Sequence[str] | None = None,
    *,
    steps: int | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    sample_vars: str | Sequence[str] = (),
    time_dim: str | None = None,
    future: "pm.Model | None" = None,  # noqa: UP037
    derive: Derivation | None = None,
    draws: int | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Draw one forecast for each posterior draw.

    Parameters
    ----------
    idata : DataTree, Dataset, path, None or Simulator
        What ``pm.sample`` returns, or any simulator in place of a trace and its model.
    model, var_names, steps, data, coords, sample_vars, time_dim, future
        As for :func:`from_pymc`.
    derive : callable, optional
        As for :func:`derive`.
    draws : int, optional
        For a known system, which has no posterior; 1,000 by default.
    random_seed, cores, executor, progressbar
        As for :func:`confidence_region`.

    Returns
    -------
    DataTree
        With the group ``predictions``, labelled by the trace's ``chain`` and ``draw``, as from
        ``pm.sample_posterior_predictive(predictions=True)``. ``idata.update`` adds it to a trace.

    Examples
    --------
    >>> with pm.Model(coords={"year": [2021, 2022, 2023]}) as model:
    ...     y = pm.GaussianRandomWalk("y", init_dist=pm.Normal.dist(), observed=[3.0, 4.0, 4.5], dims="year")
    >>> dict(cr.forecast(None, model, "y", steps=2).predictions.sizes)
    {'chain': 1, 'draw': 1000, 'year': 2}
    """
    request: dict[str, Any] = {
        "steps": steps,
        "data": data,
        "coords": coords,
        "time_dim": time_dim,
        "future": future,
        "sample_vars": sample_vars or None,
    }
    request = {name: value for name, value in request.items() if value is not None}
    simulator: Any = idata
    if not isinstance(idata, xr.DataTree | xr.Dataset) and hasattr(idata, "outputs"):
        if request or model is not None:
            raise ConfregError(f"A simulator has its own {listing(request or ['model'])}. Drop it.")
    else:
        from pymc_confreg.forecasting.entry import from_pymc

        simulator, var_names = from_pymc(simulator, model, var_names, **request), None
    if derive is not None:
        simulator = derived(simulator, derive)
    runner = Runner(cores, executor, progressbar)
    predictions = _by_draw(simulator, var_names, draws, read_seed(random_seed), runner)
    predictions.attrs = {
        "sample_dims": list(SAMPLE_DIMS),
        "inference_library": "pymc_confreg",
        "inference_library_version": metadata.version("pymc-confreg"),
        "assumptions": " ".join(simulator.assumptions),
    }
    return xr.DataTree.from_dict({"predictions": predictions})


def _by_draw(
    simulator: Simulator, var_names: Any, n_draws: int | None, seed: int, runner: Runner
) -> xr.Dataset:
    layout, draws = chosen_layout(simulator, var_names), simulator.draws
    check_tree_names(layout.outputs)
    check_free_for_draws(layout)
    if draws and n_draws is not None:
        raise ConfregError(
            "There is one forecast for each posterior draw. Drop draws=; cr.simulate makes any number."
        )
    if draws:
        labels, pool = {"chain": draws.chain, "draw": draws.draw}, draws.grid.ravel()
    else:
        count = check_count("draws", _DRAWS_OF_A_KNOWN_SYSTEM if n_draws is None else n_draws)
        labels, pool = {"chain": np.arange(1), "draw": np.arange(count)}, np.zeros(count, dtype=int)
    sizes = {dim: len(own) for dim, own in labels.items()}
    is_brief = len(pool) * layout.size <= _BRIEF_VALUES
    paths = labelled_paths(simulator, layout, pool, sizes, seed, runner, is_brief)
    if draws and draws.repeats.scatter(draws.grid) < 1:
        for variable in paths.values():
            variable.attrs[FROM_COPIES] = 1
    return paths.assign_coords(labels)
