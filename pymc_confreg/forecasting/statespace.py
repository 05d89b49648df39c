"""A statespace model of pymc-extras, simulated through its own ``forecast``."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.errors import ModelError, check_count, listing
from pymc_confreg.forecasting.foreign_calls import (
    check_dims,
    check_offered,
    follows,
    refuse_unused,
    seed_of,
)
from pymc_confreg.forecasting.request import Request
from pymc_confreg.layout.calendar import check_rising, continue_labels
from pymc_confreg.layout.cells import check_cells
from pymc_confreg.layout.labels import as_index, as_times, is_dated, positions
from pymc_confreg.simulators.paths import StoredPaths
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import Trace

_TIME = "time"
_FORECASTS = ("forecast_observed", "forecast_latent")


def from_statespace(trace: Trace, model: Any, request: Request) -> Simulator:
    """Simulate through the model's own forecast."""
    refuse_unused("a statespace model", request)
    if pm.Model.get_context(error_if_none=False) is not None:
        raise ModelError(
            "A statespace model's forecast would add its variables to the model in context. Make "
            "this call outside the `with` block."
        )
    names = request.var_names or [_FORECASTS[0]]
    check_offered("var_names", names, _FORECASTS)
    check_offered("coords", request.coords, [_TIME])
    posterior = _statespace_posterior(trace, model)
    past = as_index(trace.observed.get_index(_TIME))
    inputs = _named_inputs(model, request.data)
    labels = _future_labels(past, inputs, request)
    scenario = {
        name: _input_rows(name, values, trace.constant[name], labels)
        for name, values in inputs.items()
    }

    # Times are numbered for the library, which continues fewer kinds of labels than we do.
    numbers = {_TIME: np.arange(len(past))}
    groups = {
        "posterior": posterior[list(model.param_names)],
        "observed_data": trace.observed.assign_coords(numbers),
        "constant_data": trace.constant.assign_coords(numbers),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No time index found")
        forecast = model.forecast(
            xr.DataTree.from_dict(groups),
            periods=len(labels),
            scenario=scenario or None,
            # At the last observation the smoother, which is slow to compile, would add nothing.
            filter_output="filtered",
            random_seed=seed_of(groups["posterior"]),
            verbose=False,
            progressbar=False,
        )
    paths = forecast.to_dataset()[names].assign_coords({_TIME: labels})
    check_dims(request, paths)
    observed = trace.constant["data"]
    observed = observed.where(observed != model.missing_fill_value)
    note = "The trajectories are the statespace model's own forecasts, one for each draw."
    return StoredPaths(
        paths,
        posterior,
        independent=False,
        time_dim=request.time_dim or _TIME,
        assumptions=(note, *trace.assumptions),
        observed=observed.to_dataset(name=_FORECASTS[0]),
    )


def _statespace_posterior(trace: Trace, model: Any) -> xr.Dataset:
    """Return the draws, from a trace that has all that the Kalman filter needs."""
    has_data = all(name in trace.constant for name in ("data", *model.data_names))
    if trace.posterior is None or not has_data or _TIME not in trace.observed.dims:
        raise ModelError(
            "A statespace model reads the fitted series from the trace's observed_data and "
            "constant_data, and this trace lacks it. Pass all that pm.sample returns, for a PyMC "
            "model that was made with coords=model.coords."
        )
    if missing := [name for name in model.param_names if name not in trace.posterior]:
        raise ModelError(
            f"The trace has no {listing(missing)}, which the statespace model needs. Pass the "
            "trace of this model, in which each parameter is a random variable or a Deterministic."
        )
    return trace.posterior


def _named_inputs(model: Any, data: Any) -> Mapping[str, Any]:
    """Return the future of each exogenous input. A single one needs no name."""
    needed = list(model.data_names)
    if data is None:
        data = {}
    if not isinstance(data, Mapping):
        if len(needed) != 1:
            raise ModelError(
                f"data must map the model's exogenous inputs ({listing(needed)}) to their future "
                "values. If it has none, leave data out."
            )
        data = {needed[0]: data}
    check_offered("data", data, needed)
    if missing := [name for name in needed if name not in data]:
        raise ModelError(
            f"The forecast needs the future of {listing(missing)}. Pass "
            f"data={{{missing[0]!r}: <one row for each step>}}."
        )
    return data


def _future_labels(past: pd.Index, inputs: Mapping[str, Any], request: Request) -> pd.Index:
    """Label the steps. Without ``steps``, the labels of ``coords`` or of the inputs count them."""
    check_rising(past, _TIME)
    given = request.coords.get(_TIME)
    dated = [dates for dates in map(_dates, inputs.values()) if dates is not None]
    if request.steps is not None:
        steps = check_count("steps", request.steps)
    elif given is not None:
        steps = len(given)
    elif dated:
        steps = len(dated[0])
    else:
        raise ModelError(
            "A statespace model is forecast from its last observation. Pass steps=. For the "
            "fitted times, pass the result of its sample_conditional_posterior to from_paths."
        )
    check_cells(steps)
    if given is None:
        return continue_labels(past, steps, _TIME)
    given = as_times(given)
    check_rising(given, _TIME)
    if len(given) != steps or not given.is_unique or not follows(given, as_times(past)):
        raise ModelError(
            f"coords[{_TIME!r}] must be the labels of the {steps} steps after the last fitted one, "
            f"{past[-1]}; got {listing(given)}."
        )
    return given


def _dates(values: Any) -> pd.Index | None:
    """Return the dates that label an input's rows, if it has any."""
    if isinstance(values, xr.DataArray):
        values = values.to_pandas()
    if not isinstance(values, pd.Series | pd.DataFrame):
        return None
    labels = as_times(as_index(values.index))
    return labels if is_dated(labels) else None


def _input_rows(name: str, values: Any, fitted: xr.DataArray, labels: pd.Index) -> Array:
    """Arrange an input's future as its past is. The library itself would go by position."""
    dates = _dates(values)
    if dates is not None:
        found = positions(labels, dates, _TIME)
        if not np.array_equal(found, np.arange(len(dates))):
            raise ModelError(
                f"data[{name!r}] is dated {listing(dates, 3)}, but the forecast's {len(labels)} "
                f"steps are {listing(labels, 3)}. Give one row for each of those, in order."
            )
    if isinstance(values, xr.DataArray):
        values = values.to_pandas()
    if isinstance(values, pd.DataFrame) and fitted.ndim == 2:
        columns = list(fitted.get_index(fitted.dims[1]))
        if set(values.columns) != set(columns):
            raise ModelError(
                f"data[{name!r}] has the columns {listing(values.columns)}. Give those that were "
                f"fitted: {listing(columns)}."
            )
        values = values[columns]
    shape = (len(labels), *fitted.shape[1:])
    try:
        rows = as_floats(values)
    except (TypeError, ValueError) as error:
        raise ModelError(f"data[{name!r}] must be numbers of shape {shape} ({error}).") from error
    if rows.ndim == 1 and fitted.ndim == 2:
        rows = rows[:, None]
    if rows.shape != shape or not np.isfinite(rows).all():
        raise ModelError(
            f"data[{name!r}] must be finite numbers of shape {shape}, one row for each step; its "
            f"shape is {np.shape(values)}."
        )
    return rows
