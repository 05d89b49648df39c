"""What a certificate needs to know about the draws behind a simulator."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg import diagnostics
from pymc_confreg.arrays import Array
from pymc_confreg.repeats import Repeats
from pymc_confreg.threads import on_threads
from pymc_confreg.trace import SAMPLE_DIMS

# So many quantities are diagnosed together, which keeps their arrays in the cache.
_AT_ONCE = 16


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
    path_names : tuple of str
        Those of ``identity`` that are stored paths, not parameters.
    trace_repeats : Repeats, optional
        Which draws are copies, by the whole trace. By default ``identity`` or ``values`` tells.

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
    trace_repeats: Repeats | None = field(default=None, repr=False)
    path_names: tuple[str, ...] = ()

    @classmethod
    def from_dataset(cls, posterior: xr.Dataset) -> Draws:
        """Take every variable of a Dataset with ``chain`` and ``draw``."""
        values = {str(name): flat_draws(variable) for name, variable in posterior.items()}
        return cls(posterior["chain"].values, posterior["draw"].values, values)

    @property
    def grid(self) -> Array:
        """The number of each draw, shaped (chain, draw)."""
        return np.arange(len(self.chain) * len(self.draw)).reshape(len(self.chain), -1)

    @cached_property
    def repeats(self) -> Repeats:
        """Which draws are copies of one another."""
        values = sorted((self.identity or self.values).values(), key=np.size)
        return self.trace_repeats or Repeats.of(values, self.grid, are_paths=self.stored)

    @cached_property
    def exact(self) -> bool:
        """Whether no parameter varies, so that simulated trajectories are independent."""
        return not self.stored and not any(_varies(values).any() for values in self.values.values())

    @cached_property
    def worst_rhat(self) -> tuple[float, str]:
        """The largest R-hat, and its variable."""
        rhats = self._measured(lambda x: diagnostics.rhat(x).max(), self.grid)
        return max(rhats, default=(1, ""))

    def smallest_ess(self, grid: Array) -> tuple[float, str]:
        """Find the smallest bulk or tail ESS on some draws, at most their number, and its variable."""
        sizes = self._measured(lambda x: diagnostics.smallest_ess(x).min(), grid)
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

    def _measured(self, measure: Callable[[Array], float], grid: Array) -> list[tuple[float, str]]:
        """Measure the varying quantities, as (quantity, chain, draw), a few at a time."""
        tables = {name: values.reshape(len(values), -1) for name, values in self.values.items()}
        pieces = [
            (name, np.array(columns))
            for name, table in tables.items()
            for columns in itertools.batched(np.flatnonzero(_varies(table)), _AT_ONCE, strict=False)
        ]

        def measured(piece: tuple[str, Array]) -> tuple[float, str]:
            name, columns = piece
            x = np.ascontiguousarray(tables[name][:, columns].T, dtype=float)
            return measure(x.take(grid, axis=1)), name

        is_large = sum(len(columns) for _, columns in pieces) > _AT_ONCE
        return list(on_threads(measured, pieces) if is_large else map(measured, pieces))


def repeats_in(posterior: xr.Dataset) -> Repeats:
    """Find the copies among the draws of a trace."""
    variables = sorted(posterior.data_vars.values(), key=lambda variable: variable.size)
    grid = np.arange(posterior.sizes["chain"] * posterior.sizes["draw"])
    return Repeats.of(map(flat_draws, variables), grid.reshape(posterior.sizes["chain"], -1))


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
