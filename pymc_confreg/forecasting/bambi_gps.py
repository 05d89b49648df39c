"""The boundaries of Bambi's ``hsgp()`` terms. Its graph holds their bases only as numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.forecasting.boundaries import check_variance, past_boundary, spectrum_of


def check_bambi_boundaries(model: Any, posterior: xr.Dataset, rows: pd.DataFrame) -> None:
    """Refuse new rows near or past the boundary of any ``hsgp()``."""
    for gp, fitted, new in _inputs(model, rows):
        middle = (fitted.max(axis=0) + fitted.min(axis=0)) / 2
        if (np.abs(new - middle) >= Reference()(gp.L)).any():
            raise past_boundary()
        basis, sds = gp.prior_linearized(np.vstack([fitted, new]))
        before, after = np.split(Reference()(basis), [len(fitted)])
        bound = BoundModel.as_fitted(model.backend.model, posterior)
        check_variance(before, after, spectrum_of(bound, [bound.graph.flat(sds)], before.shape[1]))


def _inputs(model: Any, rows: pd.DataFrame) -> Iterator[tuple[Any, Array, Array]]:
    """Yield each ``pm.gp.HSGP`` that has new rows, with its fitted inputs and its new ones."""
    for parameter in model.parameters.values():
        for name, term in getattr(parameter, "hsgp_terms", {}).items():
            common = parameter.design.common
            table = common.evaluate_new_data(rows).design_matrix[:, common.slices[name]]
            scale = term.maximum_distance if term.scale_predictors else 1
            fitted = term.data_centered / scale
            if term.by_levels is None:
                yield term.hsgp, fitted, (table - term.mean) / scale
                continue
            # The last column has the number of each row's group.
            for group in np.unique(table[:, -1]).astype(int):
                new = (table[table[:, -1] == group, :-1] - term.mean[group]) / scale
                yield term.hsgp[term.by_levels[group]], fitted[term.by == group], new
