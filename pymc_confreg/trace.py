"""A trace in any of the forms that users have, read once into one record."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.errors import ConfregError, ModelError, listing

SAMPLE_DIMS = ("chain", "draw")
# The attribute of a variable whose paths were made from draws with scattered copies.
FROM_COPIES = "from_repeated_draws"

type TraceLike = xr.DataTree | xr.Dataset | str | os.PathLike[str] | Trace | None


@dataclass(frozen=True, eq=False)
class Trace:
    """The groups of a trace. A known system has none.

    Attributes
    ----------
    groups : mapping of str to Dataset
    is_bare : bool
        Whether the draws came alone, so that nothing is known of how they were made.
    source : Trace, optional
        The record as the sampler left it, if the draws have been replaced.
    """

    groups: Mapping[str, xr.Dataset] = field(default_factory=dict)
    is_bare: bool = False
    source: Trace | None = None

    @cached_property
    def posterior(self) -> xr.Dataset | None:
        """The numeric draws, with ``chain`` and ``draw``; None for a known system."""
        if not self.groups:
            return None
        if "posterior" not in self.groups and not self.is_prior:
            raise ModelError(
                f"The trace has no posterior group (it has {listing(self.groups)}). "
                "Pass what pm.sample returns."
            )
        draws = unstack_draws(self.groups["prior" if self.is_prior else "posterior"])
        if not all(draws.sizes.get(dim) for dim in SAMPLE_DIMS):
            raise ModelError(
                "The draws need non-empty dimensions 'chain' and 'draw'; they have "
                f"{dict(draws.sizes)}. For a single chain use .expand_dims('chain')."
            )
        sampled = [name for name, variable in draws.items() if is_sampled(variable)]
        return draws[sampled] if sampled else draws

    def with_posterior(self, posterior: xr.Dataset) -> Trace:
        """Return this record with other draws, such as relabelled ones."""
        group = "prior" if self.is_prior else "posterior"
        return replace(self, groups={**self.groups, group: posterior}, source=self.source or self)

    @property
    def n_draws(self) -> int:
        """The number of draws in all chains; 1 for a known system."""
        if self.posterior is None:
            return 1
        return self.posterior.sizes["chain"] * self.posterior.sizes["draw"]

    @property
    def is_prior(self) -> bool:
        """Whether the draws are from the prior."""
        return "prior" in self.groups and "posterior" not in self.groups

    @property
    def is_extended(self) -> bool:
        """Whether predictions were added, which replaces the record of the data with the model's."""
        return "posterior_predictive" in self.groups

    @property
    def observed(self) -> xr.Dataset:
        """The observations that the draws were made for, as far as they are recorded."""
        return self.groups.get("observed_data", xr.Dataset())

    @property
    def constant(self) -> xr.Dataset:
        """The ``pm.Data`` that the draws were made for, as far as it is recorded."""
        return self.groups.get("constant_data", xr.Dataset())

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What a certificate takes as given about the way the draws were made."""
        if self.is_prior:
            return ("The draws are from the prior.",)
        if self.is_bare or "posterior" not in self.groups:
            return ()
        statistics = self.groups.get("sample_stats", xr.Dataset())
        if not statistics.data_vars:
            return (
                "The trace has no sampler statistics. If its draws come from a variational "
                "approximation, the claim is about that approximation.",
            )
        divergences = int(statistics["diverging"].sum()) if "diverging" in statistics else 0
        if divergences:
            return (
                "The draws represent the posterior, although the sampler diverged "
                f"{divergences} times.",
            )
        return ()


def read_trace(idata: TraceLike) -> Trace:
    """Read what ``pm.sample`` returns, its netCDF file, its draws alone, or None."""
    if idata is None:
        return Trace()
    if isinstance(idata, Trace):
        return idata
    if isinstance(idata, str | os.PathLike):
        idata = xr.load_datatree(idata, engine="h5netcdf")
    if isinstance(idata, xr.DataTree) and idata.children:
        return Trace({name: child.to_dataset() for name, child in idata.children.items()})
    if isinstance(idata, xr.DataTree):
        idata = idata.to_dataset()
    if not isinstance(idata, xr.Dataset):
        raise ModelError(
            "idata must be what pm.sample returns, a Dataset of draws with chain and draw, or "
            f"None for a known system; got {type(idata).__name__}."
        )
    return Trace({"posterior": idata}, is_bare=True)


def is_sampled(variable: xr.DataArray) -> bool:
    """Tell whether a variable holds numbers for each draw."""
    return {*SAMPLE_DIMS} <= {*variable.dims} and variable.dtype.kind in "biuf"


def check_tree_names(data: xr.Dataset) -> None:
    """Refuse the names that a DataTree and a netCDF file would read as paths."""
    if names := [name for name in {**data.sizes, **data.variables} if "/" in str(name)]:
        raise ConfregError(
            f"{listing(names)} cannot be stored, since a name in a DataTree may have no '/'. "
            "Choose another in the simulator, or rename it with cr.derive."
        )


def unstack_draws[T: (xr.Dataset, xr.DataArray)](data: T) -> T:
    """Undo a stacking of ``chain`` and ``draw``, such as ``az.extract`` makes."""
    if (
        not all(dim in data.coords and data[dim].ndim == 1 for dim in SAMPLE_DIMS)
        or "draw" in data.dims
    ):
        return data
    (stacked,) = data["draw"].dims
    pairs = pd.MultiIndex.from_arrays([data[dim].values for dim in SAMPLE_DIMS], names=SAMPLE_DIMS)
    if not pairs.is_unique:
        raise ConfregError(
            "Some (chain, draw) pairs occur more than once, so these are not one value per draw. "
            "Pass each draw once; to certify a simulator, pass the simulator itself."
        )
    # A random subset has ragged chains. Order within each is kept, and all are cut to the shortest.
    order = pd.Series(np.arange(len(pairs)), pairs).sort_index().groupby(level="chain")
    rows = np.array([chain.to_numpy()[: order.size().min()] for _, chain in order])
    labels = {"chain": data["chain"].values[rows[:, 0]], "draw": data["draw"].values[rows[0]]}
    bare = data.drop_vars([name for name, coord in data.coords.items() if stacked in coord.dims])
    return bare.isel({stacked: xr.DataArray(rows, dims=SAMPLE_DIMS)}).assign_coords(labels)
