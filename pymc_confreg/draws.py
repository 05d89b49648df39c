"""Reading a trace, and what a certificate needs to know about its draws."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg import diagnostics
from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, ModelError, listing

SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True, eq=False)
class Draws:
    """The posterior draws behind a simulator, numbered chain after chain.

    Parameters
    ----------
    chain, draw : ndarray
        The labels of the trace.
    values : mapping of str to ndarray
        What the simulator reads, each shaped (chains × draws, ...). ESS and R-hat come from these.
    stored : bool
        Whether each draw has one stored trajectory, and no more can be made.
    independent : bool
        Whether the draws are known to be independent.
    identity : mapping of str to ndarray
        Values by which a draw is recognised in another call, if not ``values``.

    Examples
    --------
    >>> posterior = xr.Dataset({"rate": (("chain", "draw"), np.arange(6.0).reshape(2, 3))})
    >>> cr.Draws.from_dataset(posterior).values["rate"]
    array([0., 1., 2., 3., 4., 5.])
    """

    chain: Array
    draw: Array
    values: Mapping[str, Array] = field(repr=False)
    stored: bool = False
    independent: bool = False
    identity: Mapping[str, Array] = field(default_factory=dict, repr=False)

    @classmethod
    def from_dataset(cls, posterior: xr.Dataset) -> "Draws":
        """Take every variable of a Dataset with ``chain`` and ``draw``."""
        values = {str(name): flat_draws(variable) for name, variable in posterior.items()}
        return cls(posterior["chain"].values, posterior["draw"].values, values)

    @property
    def grid(self) -> Array:
        """The number of each draw, shaped (chain, draw)."""
        return np.arange(len(self.chain) * len(self.draw)).reshape(len(self.chain), -1)

    @cached_property
    def exact(self) -> bool:
        """Whether no parameter varies, so that simulated trajectories are independent."""
        return not self.stored and not any(_varies(values).any() for values in self.values.values())

    @cached_property
    def worst_rhat(self) -> tuple[float, str]:
        """The largest R-hat, and its variable."""
        return max(
            ((diagnostics.rhat(x).max(), name) for name, x in self._pieces(self.grid)),
            default=(1, ""),
        )

    def smallest_ess(self, grid: Array) -> tuple[float, str]:
        """Find the smallest bulk or tail ESS on some draws, at most their number, and its variable."""
        sizes = ((diagnostics.smallest_ess(x).min(), name) for name, x in self._pieces(grid))
        size, name = min(sizes, default=(grid.size, ""))
        return min(float(size), grid.size), name

    def fingerprints(self) -> dict[str, Array]:
        """Hash each draw of each variable, in a way that survives float32 and other axis orders."""
        prints = {}
        for name, values in (self.identity or self.values).items():
            rows = values.reshape(len(values), -1)
            with np.errstate(over="ignore"):
                bits = [
                    piece.astype(np.float32).view(np.uint32) for piece in np.array_split(rows, 16)
                ]
            hashed = [pd.util.hash_array(b.ravel()).reshape(b.shape).sum(axis=1) for b in bits]
            prints[name] = np.concatenate(hashed)
        return prints

    def unseen(self, fingerprints: Mapping[str, Array]) -> Array:
        """Return the part of the grid that is new beside ``fingerprints``: whole chains, or their last stretch.

        Draws go by position, never singly by value: dropping the ones that repeat an old value,
        such as NaN or all zeros, would bias what is left.
        """
        seen = np.zeros(self.grid.shape, dtype=bool)
        for name, now in self.fingerprints().items():
            if name in fingerprints and np.ptp(now) > 0:
                seen |= _repeated(now.reshape(seen.shape), fingerprints[name])
        start = np.flatnonzero(seen.any(axis=0)).max(initial=-1) + 1
        return max(self.grid[~seen.any(axis=1)], self.grid[:, start:], key=np.size)

    def _pieces(self, grid: Array) -> Iterator[tuple[str, Array]]:
        """Yield the varying quantities as (quantity, chain, draw), a few at a time."""
        for name, values in self.values.items():
            table = values.reshape(len(values), -1)
            varying = np.flatnonzero(_varies(table))
            for start in range(0, len(varying), 64):
                yield (
                    name,
                    np.ascontiguousarray(
                        table[:, varying[start : start + 64]].T[:, grid], dtype=float
                    ),
                )


def _repeated(now: Array, before: Array) -> Array:
    """Mark the hashes, (chain, draw), that were seen before, in chains where that is more than chance."""
    if np.array_equal(np.sort(now, axis=None), np.sort(before)):
        return np.ones(now.shape, dtype=bool)
    # A sampler that rejects repeats its draw, so each run counts once.
    is_first = np.diff(now.ravel(), prepend=~now[0, 0]) != 0
    own, counts = np.unique(now.ravel()[is_first], return_counts=True)
    old, old_counts = np.unique(
        before[np.diff(before, prepend=~before[0]) != 0], return_counts=True
    )
    matches = np.isin(now, np.intersect1d(own[counts == 1], old[old_counts == 1]))
    # How often values pair up by chance within one set tells how often they do between two
    # (Good-Turing).
    chance = (2 * (counts == 2).sum() + 1) / counts.sum() * max(1, old_counts.sum() / counts.sum())
    return matches & (matches.sum(axis=1, keepdims=True) > 2 * chance * now.shape[1] + 3)


def _varies(values: Array) -> Array:
    return ((values != values[:1]) & ~(np.isnan(values) & np.isnan(values[:1]))).any(axis=0)


def flat_draws(variable: xr.DataArray) -> Array:
    """Shape a variable as (chains × draws, ...), read-only, with float32 widened."""
    values = variable.transpose(*SAMPLE_DIMS, ...).values
    values = values.astype(float, copy=False) if values.dtype.kind == "f" else values
    flat = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
    flat.flags.writeable = False
    return flat


def open_trace(idata: Any) -> Any:
    """Read ``idata`` from its netCDF file if it is a path."""
    if not isinstance(idata, str | os.PathLike):
        return idata
    return xr.load_datatree(idata, engine="h5netcdf")


def group(idata: Any, name: str) -> xr.Dataset | None:
    """Return a group of a trace, if it has one of that name."""
    return (
        idata[name].to_dataset()
        if isinstance(idata, xr.DataTree) and name in idata.children
        else None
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


def read_posterior(idata: Any) -> xr.Dataset | None:
    """Return the draws of a trace as a Dataset with ``chain`` and ``draw``; None for a known system."""
    if idata is None:
        return None
    if isinstance(idata, xr.DataTree):
        name = next((name for name in ("posterior", "prior") if name in idata.children), None)
        if name is None and not idata.data_vars:
            raise ModelError(
                f"The trace has no posterior group (it has {listing(idata.children)}). Pass what "
                "pm.sample returns."
            )
        idata = (idata[name] if name else idata).to_dataset()
    if not isinstance(idata, xr.Dataset):
        raise ModelError(
            "idata must be what pm.sample returns, a Dataset of draws with chain and draw, or "
            f"None for a known system; got {type(idata).__name__}."
        )
    posterior = unstack_draws(idata)
    if not all(posterior.sizes.get(dim) for dim in SAMPLE_DIMS):
        raise ModelError(
            "The draws need non-empty dimensions 'chain' and 'draw'; they have "
            f"{dict(posterior.sizes)}. For a single chain use .expand_dims('chain')."
        )
    sampled = [
        name
        for name, v in posterior.items()
        if {*SAMPLE_DIMS} <= {*v.dims} and v.dtype.kind in "biuf"
    ]
    return posterior[sampled] if sampled else posterior


def trace_assumptions(idata: Any) -> tuple[str, ...]:
    """Name what a certificate takes as given about the way the draws were made."""
    if not isinstance(idata, xr.DataTree) or not idata.children:
        return ()
    if "posterior" not in idata.children:
        return ("The draws are from the prior.",) if "prior" in idata.children else ()
    statistics = group(idata, "sample_stats")
    if statistics is None or not statistics.data_vars:
        return (
            "The trace has no sampler statistics. If its draws come from a variational "
            "approximation, the claim is about that approximation.",
        )
    divergences = int(statistics["diverging"].sum()) if "diverging" in statistics else 0
    if divergences:
        return (
            f"The draws represent the posterior, although the sampler diverged {divergences} "
            "times.",
        )
    return ()
