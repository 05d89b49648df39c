"""Where trajectories miss a fixed region: from their values, or from a simulator that steps."""

from dataclasses import dataclass

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.layout.limits import Limits
from pymc_confreg.regions.protocol import any_by
from pymc_confreg.results.fitted import FittedRegion
from pymc_confreg.simulators.protocol import ExitFinder, Simulator


@dataclass(frozen=True, eq=False)
class Misses:
    """Finds the step of each trajectory's first miss, or ``n_steps``, in each (variable, group).

    With ``n_steps`` of 1, all cells count as one step.
    """

    region: FittedRegion
    n_steps: int = 1

    def first(self, values: Array, has_nan: bool) -> Array:
        """Judge screened trajectories."""
        layout = self.region.layout
        outside = self.region.outside(values, has_nan)
        if self.n_steps == 1:
            return ~any_by(outside, layout.part, layout.n_parts)
        return layout.first_steps(outside, layout.part, layout.n_parts)

    def exit_finder(self, simulator: Simulator) -> ExitFinder | None:
        """Ask a simulator for the same answers without the trajectories, if the region allows."""
        layout = self.region.layout
        edges = self.region.geometry.as_limits()
        if edges is None or layout.states or self.region.support.is_limited:
            return None
        step = layout.step if self.n_steps > 1 else np.zeros(layout.size, dtype=int)
        names = tuple(layout.names)
        limits = Limits(names, *edges, step, layout.part, self.n_steps, layout.n_parts)
        return simulator.narrowed(layout.sources).exit_finder(limits)

    def with_joint_rows(self, first: Array) -> Array:
        """Add a row for each group, of all its variables together."""
        by_variable = first.reshape(-1, self.region.layout.n_groups, first.shape[1])
        return np.concatenate([first, by_variable.min(axis=0)])
