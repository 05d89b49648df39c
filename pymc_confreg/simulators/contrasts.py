"""The difference between two scenarios, on shared draws and noise."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.draws import Draws
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.layout.cells import Layout, output
from pymc_confreg.simulators.derived import Derived
from pymc_confreg.simulators.protocol import Block, Simulator, finite_paths, work_of
from pymc_confreg.simulators.randomness import checked_simulator

_TRIAL_PATHS = 64


class Contrast(Simulator):
    """The first simulator's trajectories minus the second's. See :func:`contrast`."""

    def __init__(self, first: Simulator, second: Simulator) -> None:
        self.scenarios = first, second
        self.outputs = _differences(first.outputs, second.outputs)
        self.draws = _shared_draws(first.draws, second.draws)
        self.joined = _origin(first).pair(_origin(second))
        self.block_size = self.joined.block_size
        self.cost = work_of(first) + work_of(second)
        self.fresh = tuple(dict.fromkeys([*first.fresh, *second.fresh]))
        notes = [self.joined.assumption, *first.assumptions, *second.assumptions]
        self.assumptions = tuple(dict.fromkeys(notes))
        n_draws = self.draws.grid.size if self.draws else 1
        index = np.linspace(0, n_draws - 1, min(_TRIAL_PATHS, self.block_size)).astype(int)
        self.sample(index, np.random.default_rng(0))

    def sample(self, index: Array, rng: np.random.Generator) -> Block:
        """Make one difference for each draw."""
        first, second = map(_derived, self.scenarios, self.joined.sample(index, rng), strict=True)
        is_broken = ~(finite_paths(first) & finite_paths(second))
        differences = {}
        for name in map(str, self.outputs):
            with np.errstate(all="ignore"):
                differences[name] = np.subtract(first[name], second[name], dtype=float)
            differences[name][is_broken] = np.nan
        return differences


def _origin(simulator: Simulator) -> Simulator:
    """Find the simulator that draws the noise."""
    if isinstance(simulator, Contrast):
        raise ConfregError(
            "A contrast cannot be part of another. Compute the inner difference in the model, as "
            "a Deterministic."
        )
    return _origin(simulator.source) if isinstance(simulator, Derived) else simulator


def _derived(simulator: Simulator, block: Block) -> Block:
    """Turn the trajectories of a simulator's origin into its own."""
    if isinstance(simulator, Derived):
        return simulator.transform(_derived(simulator.source, block))
    return block


def _differences(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """Describe the differences. Unordered states have none."""
    names = [
        str(name) for name in first if name in second and not first[name].attrs.get("n_states")
    ]
    if not names:
        raise ConfregError(
            f"The simulators share no variable that can be subtracted: they have {listing(first)} "
            f"and {listing(second)}. Give both the same var_names."
        )
    own, theirs = Layout(first), Layout(second)
    variables = {}
    for name in names:
        if not own.has_cells_of(theirs, name):
            raise ConfregError(
                f"The simulators differ in the dims or labels of {name!r}. Simulate the same "
                "points, in the same order."
            )
        is_whole = {first[name].dtype.kind, second[name].dtype.kind} <= set("biu")
        labels = {dim: own.labels(dim) for dim in own.dims(name)}
        dtype = int if is_whole else float
        variables[name] = output(
            own.shapes[name], own.dims(name), labels, dtype, **first[name].attrs
        )
    return xr.Dataset(variables)


def _shared_draws(first: Draws | None, second: Draws | None) -> Draws | None:
    """Describe the draws that both scenarios read, with all that either depends on."""
    if any(draws and draws.stored for draws in (first, second)):
        kinds = {(draws.stored, draws.independent) if draws else None for draws in (first, second)}
        if len(kinds) > 1:
            raise ConfregError(
                "Stored paths can be contrasted only with others of the same kind. Use from_paths "
                "alike for both, or simulate both."
            )
    if first is None or second is None:
        return first or second
    own, theirs = (draws.identity or draws.values for draws in (first, second))
    parameters = (own.keys() & theirs.keys()) - {*first.path_names, *second.path_names}
    is_alike = np.array_equal(first.chain, second.chain) and np.array_equal(first.draw, second.draw)
    if not (is_alike and all(_equal(own[name], theirs[name]) for name in parameters)):
        raise ConfregError(
            "The simulators read different posterior draws, so their trajectories do not pair up. "
            "Make both from one trace."
        )
    values = _merged(first.values, second.values)
    shared = replace(first, values=values, identity=_merged(own, theirs))
    if not shared.stored:
        return shared
    # Copies in one scenario are not made new by the paths of the other. A fixed baseline has none.
    repeats = [draws.repeats for draws in (first, second) if not draws.repeats.is_stuck]
    fewest = min([shared.repeats, *repeats], key=lambda one: one.worth(shared.grid))
    return replace(shared, trace_repeats=fewest)


def _equal(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=True)


def _merged(first: Mapping[str, Array], second: Mapping[str, Array]) -> dict[str, Array]:
    merged = dict(first)
    for name, values in second.items():
        is_other = name in first and not _equal(first[name], values)
        merged[f"{name} of the second scenario" if is_other else name] = values
    return merged


def contrast(treated: Simulator, untreated: Simulator) -> Simulator:
    """Simulate the effect of a change: one scenario minus another, with the same draws and luck.

    Each value of the noise lies at the same quantile of its law in both scenarios, and two GP
    rollouts follow one function. The certificate names this assumption: data cannot test it.

    Parameters
    ----------
    treated, untreated : Simulator
        Of one model and trace, at the same points. Stored paths are paired by draw, as they are.
        A function that needs more generators must make them by ``rng.spawn``: one that is seeded
        from ``rng`` is not kept in step.

    Returns
    -------
    Simulator
        The variables that both have, except for hidden states.

    Examples
    --------
    >>> def sales(price):
    ...     return cr.from_function(None, lambda p, rng, size: rng.normal(20 - price, 3, (size, 8)))
    >>> effect = cr.contrast(sales(price=7), sales(price=5))
    >>> cr.simulate(effect, 2)["y"].values[:, 0].round(9)
    array([-2., -2.])
    """
    return Contrast(checked_simulator(treated), checked_simulator(untreated))
