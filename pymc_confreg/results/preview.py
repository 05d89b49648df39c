"""What a result keeps of its trajectories, for plots."""

from dataclasses import dataclass

import xarray as xr

from pymc_confreg.arrays import Array


@dataclass(frozen=True, eq=False)
class Preview:
    """The centre, the pointwise band at level ``prob`` and a few trajectories, all by cell; and the observed past."""

    center: Array
    pointwise_lower: Array
    pointwise_upper: Array
    examples: Array
    prob: float
    history: xr.Dataset | None
