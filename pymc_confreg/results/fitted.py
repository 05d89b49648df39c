"""A region together with the labels that it lives on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.draws import Draws
from pymc_confreg.errors import ConfregError, NotCertifiableError, listing
from pymc_confreg.layout.cells import Layout
from pymc_confreg.layout.reading import read_paths
from pymc_confreg.regions.fixed import FixedCells
from pymc_confreg.regions.protocol import Region, any_by, largest_by
from pymc_confreg.regions.support import Support


@dataclass(frozen=True, eq=False, repr=False)
class FittedRegion:
    """The ``region`` of a result. Pass it to :func:`certify` to test it against another simulator.

    Attributes
    ----------
    name : str
        Its shape, or the name of the user's constraint.
    geometry : Region
        The set itself.
    evidence : mapping
        Fingerprints of the draws or stored paths that shaped or calibrated it.
    fixed : FixedCells or None
        The cells that never varied, at which real trajectories may be off by a rounding error.
    """

    name: str
    layout: Layout
    geometry: Region
    support: Support
    evidence: Mapping[str, Array] = field(default_factory=dict)
    fixed: FixedCells | None = None

    def __repr__(self) -> str:
        return f"<Region {self.name!r} for {listing(self.layout.names)}>"

    def on(self, layout: Layout) -> FittedRegion:
        """Return this region for a simulator with the same cells."""
        for name in self.layout.names:
            if not self.layout.has_cells_of(layout, name):
                raise ConfregError(
                    f"The region and the simulator differ in the dims or labels of {name!r}. "
                    "Simulate the same points, in the same order."
                )
        return replace(self, layout=layout)

    @cached_property
    def pieces(self) -> tuple[Array, Array]:
        """The ends, (cell, piece), of the intervals within the support."""
        return self.support.clip(*self.geometry.pieces())

    @cached_property
    def widths(self) -> Array:
        """Each cell's length, or its number of whole values."""
        return self.geometry.reported_widths(self.support)

    @cached_property
    def thresholds(self) -> Array:
        """Each group's threshold, as a unit in which to compare the scores of different regions."""
        layout = self.layout
        levels = largest_by(self.geometry.level()[:, None], layout.group, layout.n_groups)[:, 0]
        if not (levels > 0).all():
            raise ConfregError("A region without width cannot be scaled. Leave that forecast out.")
        return levels

    @property
    def lower(self) -> xr.Dataset:
        """The outer lower edge."""
        return self.layout.dataset(np.fmin.reduce(self.pieces[0], axis=1))

    @property
    def upper(self) -> xr.Dataset:
        """The outer upper edge."""
        return self.layout.dataset(np.fmax.reduce(self.pieces[1], axis=1))

    @property
    def takes_any_order(self) -> bool:
        """Whether it only compares values, which is as fast whichever way they lie in memory."""
        return self.geometry.as_limits() is not None

    def outside(self, values: Array, has_nan: bool = True) -> Array:
        """Mark the cells at which screened trajectories are outside."""
        outside = self.geometry.outside(values)
        return outside | np.isnan(values) if has_nan else outside

    def exits(self, values: Array) -> Array:
        """Mark the cells at which real trajectories are outside."""
        screened, nonfinite, _ = self.support.screen(values)
        return self.outside(screened, nonfinite > 0)

    def read(
        self, paths: Any, partial: bool = False, any_order: bool = False
    ) -> tuple[Array, xr.DataArray]:
        """Return a user's trajectories as a matrix, and an array with the labels that count them."""
        values, counter = read_paths(self.layout, paths, partial, any_order)
        return self.fixed.unrounded(values) if self.fixed else values, counter

    def _exits(self, paths: Any, partial: bool) -> tuple[Array, xr.DataArray]:
        values, counter = self.read(paths, partial, self.takes_any_order)
        if partial and not self.geometry.judges_steps:
            raise ConfregError(
                "A Constraint cannot judge part of a trajectory. Pass whole ones, or use a Band."
            )
        outside = self.exits(values)
        return outside & ~np.isnan(values) if partial else outside, counter

    def read_real(self, paths: Any) -> tuple[Array, xr.DataArray]:
        """Read real trajectories as new evidence."""
        values, counter = self.read(paths)
        if "draw" in counter.coords or "draw" in counter.dims:
            raise ConfregError(
                "These paths have a 'draw', so they come from a posterior. Pass real trajectories."
            )
        if (np.nan_to_num(values[self.layout.integer], posinf=0, neginf=0) % 1).any():
            raise ConfregError(
                "The region is for whole numbers, but the real trajectories have fractions. "
                "Round them."
            )
        if self.evidence and self.as_draws(values).unseen(self.evidence).size < counter.size:
            raise NotCertifiableError(
                "Some of these trajectories shaped or calibrated the region. Pass ones that it "
                "never saw."
            )
        return values, counter

    def as_draws(self, values: Array) -> Draws:
        """Describe real trajectories so that they can be recognised in another call."""
        named = {name: values[rows].T for name, rows in self.layout.rows.items()}
        return Draws(np.zeros(1), np.arange(values.shape[1]), named)

    def label(self, values: Array, counter: xr.DataArray, name: str) -> xr.DataArray:
        """Label one value for each group and trajectory."""
        groups = self.layout.by_group(np.zeros(self.layout.n_groups))
        shaped = values.T.reshape(counter.shape + groups.shape)
        return xr.DataArray(
            shaped, {**counter.coords, **groups.coords}, counter.dims + groups.dims, name
        )

    def contains(self, paths: Any, partial: bool = False) -> xr.DataArray:
        """Tell whether each trajectory stays inside. See :meth:`CertifiedRegion.contains`."""
        outside, counter = self._exits(paths, partial)
        return self.label(
            ~any_by(outside, self.layout.group, self.layout.n_groups), counter, "inside"
        )

    def first_exit(self, paths: Any, partial: bool = False) -> xr.DataArray:
        """Find when each trajectory first leaves. See :meth:`CertifiedRegion.first_exit`."""
        times, (outside, counter) = self.layout.times(), self._exits(paths, partial)
        first = self.layout.first_steps(outside, self.layout.group, self.layout.n_groups)
        labels = pd.Series(times).reindex(first.ravel()).to_numpy()
        return self.label(labels.reshape(first.shape), counter, "first_exit")
