"""Trajectories that already exist."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array, as_floats, as_names
from pymc_confreg.draws import Draws, flat_draws, repeats_in
from pymc_confreg.errors import ConfregError, ModelError, listing
from pymc_confreg.layout.cells import output
from pymc_confreg.layout.labels import as_index, from_long_form, is_time_like
from pymc_confreg.layout.tables import from_wide_form
from pymc_confreg.simulators.protocol import Pair, Simulator
from pymc_confreg.trace import (
    FROM_COPIES,
    SAMPLE_DIMS,
    Trace,
    is_sampled,
    read_trace,
    unstack_draws,
)

_STORED_GROUPS = ("predictions", "posterior_predictive", "posterior")


class StoredPaths(Simulator):
    """Hands out each stored path once. See :func:`from_paths`."""

    def __init__(
        self,
        paths: xr.Dataset,
        posterior: xr.Dataset | None,
        independent: bool,
        time_dim: str | None,
        assumptions: tuple[str, ...],
        observed: xr.Dataset,
    ) -> None:
        self.paths = {str(name): flat_draws(variable) for name, variable in paths.items()}
        variables = {}
        for name, values in self.paths.items():
            dims = [str(dim) for dim in paths[name].dims if dim not in SAMPLE_DIMS]
            attrs = {
                key: value
                for key, value in paths[name].attrs.items()
                if key in ("time_dim", "n_states")
            }
            attrs |= {"time_dim": time_dim} if time_dim in dims else {}
            variables[name] = output(
                values.shape[1:], dims, dict(paths.indexes), values.dtype, **attrs
            )
        self.outputs = xr.Dataset(variables)
        self.assumptions = assumptions
        alike = [
            name
            for name, variable in variables.items()
            if name in observed and {*observed[name].dims} == {*variable.dims}
        ]
        self.history = observed[alike] if alike else None
        # Noise hides the autocorrelation of paths, so the parameters are checked too where they are
        # known.
        watched = {name: _some_columns(values) for name, values in self.paths.items()}
        parameters = {} if posterior is None else Draws.from_dataset(posterior).values
        watched |= {name: _some_columns(values) for name, values in parameters.items()}
        self.draws = Draws(
            paths["chain"].values,
            paths["draw"].values,
            watched,
            True,
            independent,
            {**parameters, **self.paths},
            None if posterior is None else repeats_in(posterior),
            tuple(self.paths),
        )

    def sample(self, index: Array, rng: np.random.Generator) -> Mapping[str, Array]:
        """Look up the paths of some draws."""
        return {name: values[index] for name, values in self.paths.items()}

    def pair(self, other: Simulator) -> Pair:
        """Pair the paths by their draws."""
        assumption = (
            "The stored paths are paired in their order, and share only what they did when made."
        )
        return replace(super().pair(other), assumption=assumption)


def _some_columns(values: Array, most: int = 100) -> Array:
    table = values.reshape(len(values), -1)
    return table[:, np.linspace(0, table.shape[1] - 1, min(most, table.shape[1])).astype(int)]


def from_paths(
    paths: Any,
    var_names: str | Sequence[str] | None = None,
    *,
    independent: bool = False,
    time_dim: str | None = None,
) -> Simulator:
    """Use trajectories that already exist, each once.

    Parameters
    ----------
    paths : DataTree, Dataset, DataArray, array_like, mapping or path
        Of a trace, the first of the groups ``predictions``, ``posterior_predictive`` and
        ``posterior`` that has the variables. Paths with ``chain`` and ``draw``, stacked or not, are
        treated as MCMC draws. In a DataFrame, time runs along the axis that has dates, or a name
        such as "week" or ``time_dim``. If neither axis has dates or a name, each row is a path.
    var_names : str or sequence of str, optional
        The variables to use; all by default.
    independent : bool
        Declares that the paths are independent. They are then counted by a dimension named
        ``sample``, or else by the first axis that is not time.
    time_dim : str, optional
        The dimension along which a trajectory runs, if its name or labels do not show it.

    Returns
    -------
    Simulator

    Examples
    --------
    >>> paths = np.random.default_rng(1).normal(size=(2000, 12)).cumsum(axis=1)
    >>> cr.confidence_region(cr.from_paths(paths, independent=True), random_seed=1).delta
    0.05
    """
    names = as_names(var_names)
    is_trace = isinstance(paths, Trace | xr.DataTree | xr.Dataset | str | os.PathLike)
    trace = read_trace(paths if is_trace else _as_dataset(paths, names, time_dim))
    source, stored = _stored_group(trace, names)
    if missing := [name for name in names if name not in stored]:
        raise ModelError(
            f"The paths have no {listing(missing)}. Choose from {listing(stored.data_vars)}."
        )
    stored = stored[names] if names else stored
    if time_dim is not None and time_dim not in stored.dims:
        raise ConfregError(
            f"time_dim={time_dim!r} is not among the dimensions {listing(stored.dims)}."
        )
    if not (independent and "sample" in stored.dims):
        stored = unstack_draws(stored)
    if not {*SAMPLE_DIMS} <= {*stored.dims}:
        if not independent:
            raise ConfregError(
                "These paths have no 'chain' and 'draw', so their dependence is unknown. If they "
                "come from MCMC, label them with both; if they are independent, pass "
                "independent=True."
            )
        stored = _as_one_chain(stored, time_dim)
    for name, variable in stored.items():
        if not (is_sampled(variable) and variable.size):
            raise ConfregError(
                f"{name!r} does not hold numbers for each path. Leave it out with var_names."
            )
    posterior = None if source in (None, "posterior") else _matching(trace, stored)
    if posterior is None and any(FROM_COPIES in variable.attrs for variable in stored.values()):
        raise ConfregError(
            "These forecasts were made from draws that repeat one another, which their noise "
            "hides. Add them to their trace with idata.update and pass that, or certify the "
            "simulator itself."
        )
    notes = [f"The trajectories are those stored in the trace's {source} group."] if source else []
    if independent:
        notes.append("The stored paths are independent, as declared.")
    elif posterior is None and source != "posterior":
        notes.append(
            "Convergence and effective size are judged from the paths alone, without the "
            "parameters."
        )
    return StoredPaths(
        stored, posterior, independent, time_dim, (*notes, *trace.assumptions), trace.observed
    )


def _stored_group(trace: Trace, names: list[str]) -> tuple[str | None, xr.Dataset]:
    if trace.is_bare:
        return None, trace.groups["posterior"]
    groups = {name: trace.groups[name] for name in _STORED_GROUPS if name in trace.groups}
    for source, stored in groups.items():
        if all(name in stored for name in names) and (names or source != "posterior"):
            return source, stored
    if not groups:
        raise ModelError(
            f"This is no trace: its groups are {listing(trace.groups)}. Pass what pm.sample made."
        )
    held = "; ".join(
        f"{source} has {listing(stored.data_vars)}" for source, stored in groups.items()
    )
    raise ModelError(
        f"The trace stores no predictions{' of ' + listing(names) if names else ''} ({held}). "
        "Pass the model, or run pm.sample_posterior_predictive first."
    )


def _as_dataset(paths: Any, names: list[str], time_dim: str | None) -> xr.Dataset:
    if not isinstance(paths, Mapping):
        paths = {getattr(paths, "name", None) or (names[0] if len(names) == 1 else "y"): paths}
    return xr.Dataset({name: _labelled(name, values, time_dim) for name, values in paths.items()})


def _labelled(name: str, values: Any, time_dim: str | None) -> xr.DataArray:
    if isinstance(values, xr.DataArray):
        return values
    if isinstance(values, pd.Series) and values.index.nlevels > 1:
        return from_long_form(values)
    if isinstance(values, pd.DataFrame):
        return from_wide_form(values, time_dim)
    array = as_floats(values) if np.ma.isMaskedArray(values) else np.asarray(values)
    if array.ndim < 2:
        raise ConfregError(
            f"Paths need the shape (trajectories, time, ...); {name!r} has {array.shape}."
        )
    return xr.DataArray(
        array, dims=["sample", "time", *(f"{name}_dim_{i}" for i in range(array.ndim - 2))]
    )


def _as_one_chain(paths: xr.Dataset, time_dim: str | None) -> xr.Dataset:
    first = next(iter(paths.values()))
    free = [
        d
        for d in first.dims
        if d != time_dim and not is_time_like(str(d), as_index(paths.get_index(d)))
    ]
    counter = next(
        (dim for dim in ("sample", "draw") if dim in first.dims), (free or first.dims)[0]
    )
    bare = paths.drop_vars(
        [name for name, c in paths.coords.items() if counter in c.dims or name in SAMPLE_DIMS]
    )
    return (bare if counter == "draw" else bare.rename({counter: "draw"})).expand_dims("chain")


def _matching(trace: Trace, paths: xr.Dataset) -> xr.Dataset | None:
    """Return the parameter draws that the paths came from, if the trace has them."""
    posterior = trace.posterior if "posterior" in trace.groups else None
    if posterior is None or not all(
        np.isin(paths[dim], posterior[dim]).all() for dim in SAMPLE_DIMS
    ):
        return None
    return posterior.sel({dim: paths[dim].values for dim in SAMPLE_DIMS})
