"""Running totals of blocks of trajectories, at the speed of the simulation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array

# With fewer values in each step, a loop in Python costs more than it saves.
_FEWEST_PER_STEP = 256


class QuickSums(np.ndarray):  # type: ignore[type-arg]
    """An array whose sums are quick for xarray, which otherwise copies it to skip NaN.

    NumPy also makes running totals one series at a time; here all series take a step together.
    """

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any
    ) -> Any:
        axis = keywords.get("axis")
        has_options = any(value is not None for key, value in keywords.items() if key != "axis")
        is_plain = len(arguments) == 1 and isinstance(axis, int) and not has_options
        if function in (np.cumsum, np.nancumsum) and is_plain and self.dtype in (float, int):
            totals = _running_totals(np.asarray(self), axis)
            if totals is not None:
                return totals.view(QuickSums)
        return super().__array_function__(function, types, arguments, keywords)


def _running_totals(values: Array, axis: int) -> Array | None:
    """Add step by step; None if that is slow, or meets a NaN."""
    steps = np.moveaxis(values, axis, 0)
    if not len(steps) or math.prod(steps.shape[1:]) < _FEWEST_PER_STEP:
        return None
    totals = np.empty_like(steps)
    totals[0] = steps[0]
    for step in range(1, len(steps)):
        np.add(totals[step - 1], steps[step], out=totals[step])
    return None if np.isnan(totals[-1]).any() else np.moveaxis(totals, 0, axis)
