"""Models of libraries that are built on PyMC, simulated through their own predictions.

Their PyMC graphs do not say how to predict. Bambi's holds a centred design matrix, while its trace
holds the intercept of the uncentred one; a statespace model's has its states integrated out. So the
library predicts, one path for each draw. None of them is imported: whoever has such a model has
loaded its library.
"""

import gc
import hashlib
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.errors import ModelError, check_count, listing
from pymc_confreg.forecasting.request import Request
from pymc_confreg.layout.calendar import check_rising, continue_labels
from pymc_confreg.layout.cells import check_cells
from pymc_confreg.layout.labels import as_index, as_times, is_dated, positions
from pymc_confreg.simulators.paths import StoredPaths
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import SAMPLE_DIMS, Trace

_BAMBI = "bambi"
_BAMBI_ROWS = "__obs__"
# What Bambi and formulae raise for rows that they cannot use.
_BAD_ROWS = (KeyError, NameError, TypeError, ValueError)

_STATESPACE = "pymc_extras.statespace"
_TIME = "time"
_FORECASTS = ("forecast_observed", "forecast_latent")


def foreign_simulator(trace: Trace, model: object, request: Request) -> Simulator | None:
    """Simulate a Bambi or statespace model by its own predictions; None for any other model."""
    if isinstance(model, _loaded_class(_BAMBI, "Model")):
        return _from_bambi(trace, model, request)
    if isinstance(model, _loaded_class(f"{_STATESPACE}.core.statespace", "PyMCStateSpace")):
        return _from_statespace(trace, model, request)
    if not isinstance(model, pm.Model):
        return None
    if _BAMBI_ROWS in model.coords and _is_from_bambi(trace):
        return _from_bambi(trace, _bambi_owner(model), request)
    modules = [type(variable.owner.op).__module__ for variable in model.observed_RVs]
    if request.steps is not None and any(module.startswith(_STATESPACE) for module in modules):
        raise ModelError(
            "This PyMC model has the states of a statespace model integrated out, so it cannot be "
            "continued. Pass the statespace model itself, whose build_statespace_graph you called."
        )
    return None


def _loaded_class(module: str, name: str) -> type | tuple[()]:
    """Find a class without importing it. No object is an instance of the empty tuple."""
    return getattr(sys.modules.get(module), name, ())


def _seed(posterior: xr.Dataset) -> int:
    """Derive a seed from the draws.

    The same trace then gives the same paths. One seed for all traces would not do: a region that
    was shaped on one trace would be certified, on another, against the noise that it has seen.
    """
    digest = hashlib.sha256()
    for name in sorted(posterior.data_vars, key=str):
        digest.update(posterior[name].values.tobytes())
    return int.from_bytes(digest.digest()[:8])


def _refuse_unused(kind: str, request: Request) -> None:
    if request.future is not None:
        raise ModelError(
            f"future= is for PyMC models. Leave it out, and give {kind} its new rows as data=."
        )
    if request.sample_vars:
        raise ModelError(
            f"The predictions of {kind} read every parameter from the trace, so "
            f"{listing(request.sample_vars)} cannot be drawn afresh. Leave out sample_vars."
        )


def _check_offered(argument: str, given: Collection[Any], offered: Collection[Any]) -> None:
    if unknown := [name for name in given if name not in offered]:
        raise ModelError(
            f"{argument} has {listing(unknown)}, which this model's predictions do not have. "
            f"Choose from {listing(offered)}."
        )


def _check_dims(request: Request, paths: xr.Dataset) -> None:
    if request.time_dim is not None:
        dims = [dim for dim in paths.dims if dim not in SAMPLE_DIMS]
        _check_offered("time_dim", [request.time_dim], dims)


# Bambi


def _is_from_bambi(trace: Trace) -> bool:
    posterior = trace.groups.get("posterior", xr.Dataset())
    return posterior.attrs.get("modeling_interface") == _BAMBI


def _bambi_owner(model: pm.Model) -> Any:
    """Find the Bambi model whose ``backend.model`` is this very object.

    The graph keeps no reference to it, so it is looked for among the living objects.
    """
    bambi_model = _loaded_class(_BAMBI, "Model")
    for candidate in gc.get_objects():
        # By type, since isinstance would wake lazy proxies.
        if issubclass(type(candidate), bambi_model):
            backend = getattr(candidate, "backend", None)
            if backend is not None and backend.model is model:
                return candidate
    raise ModelError(
        "Bambi built this PyMC model, and changed its draws after sampling: it moves the intercept "
        "to undo its centring of the predictors. Together they would give shifted predictions. "
        "Pass the Bambi model itself, with any new rows as data=."
    )


def _from_bambi(trace: Trace, model: Any, request: Request) -> Simulator:
    _refuse_unused("a Bambi model", request)
    posterior = _bambi_posterior(trace, model)
    response = model.response_term.alias or model.response_term.name
    observed = trace.observed.get(response)
    _check_response(observed, model)
    fitted = _fitted_rows(model)
    rows = _new_rows(request)
    if rows is not None:
        _check_rowwise(model, posterior, fitted, rows)

    predicted = _predict(model, posterior, rows, "response")
    offered = predicted["posterior"].to_dataset()
    offered[response] = predicted["posterior_predictive"][response]
    if model.family.name == "categorical":
        offered[response].attrs["n_states"] = len(model.response_term.levels)
    names = request.var_names or [response]
    _check_offered("var_names", names, [response, *predicted["posterior"].data_vars])

    shown = fitted if rows is None else rows
    dim = _row_dim(shown.index, taken=[*offered.variables, "sample"])
    paths = _with_rows(offered[names], dim, shown.index)
    _check_dims(request, paths)
    history = xr.Dataset()
    if observed is not None and (rows is None or _follows(rows.index, fitted.index)):
        history = _with_rows(observed.to_dataset(), dim, fitted.index)
    note = "The trajectories are Bambi's own predictions, one for each draw."
    return StoredPaths(
        paths,
        posterior,
        independent=False,
        time_dim=request.time_dim,
        assumptions=(note, *trace.assumptions),
        observed=history,
    )


def _bambi_posterior(trace: Trace, model: Any) -> xr.Dataset:
    """Return the parameters' draws, without any predictions that were stored among them."""
    if trace.posterior is None or trace.is_prior:
        raise ModelError("Bambi predicts from a posterior alone. Pass what model.fit() returns.")
    is_from_sampler = "inference_library" in trace.groups["posterior"].attrs
    if is_from_sampler and not _is_from_bambi(trace) and model.center_predictors:
        raise ModelError(
            "These draws did not come from Bambi's fit, which moves the intercept to undo its "
            "centring of the predictors, so Bambi's predictions would be shifted. Pass what "
            "model.fit() returns or, if you sampled model.backend.model, pass that as the model."
        )
    return trace.posterior.drop_dims(_BAMBI_ROWS, errors="ignore")


def _check_response(observed: xr.DataArray | None, model: Any) -> None:
    """Refuse a trace of other data: terms such as ``scale(x)`` depend on the model's rows."""
    if observed is None:
        return
    own = np.asarray(model.response_term.data)
    is_same = len(own) == len(observed)
    if is_same and own.shape == observed.shape:
        is_same = np.allclose(own, observed, equal_nan=True)
    if not is_same:
        raise ModelError(
            f"The trace was fitted to other values of {observed.name!r} than this Bambi model has. "
            "Pass the model that was fitted, with any new rows as data=."
        )


def _fitted_rows(model: Any) -> pd.DataFrame:
    """Return the rows that Bambi kept; ``dropna=True`` leaves the incomplete ones out."""
    return model.parameters[model.family.likelihood.parent].design.data


def _new_rows(request: Request) -> pd.DataFrame | None:
    if request.coords:
        raise ModelError(
            "The rows of a Bambi model are labelled by their DataFrame's index. Leave out coords, "
            "and set the index of data=."
        )
    if request.data is None:
        if request.steps is not None:
            raise ModelError(
                "A Bambi model does not know which predictor is time, so steps= cannot continue "
                "it. Pass data=<a DataFrame with the predictors of the future rows>."
            )
        return None
    try:
        rows = pd.DataFrame(request.data, copy=True)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"For a Bambi model, data must be a DataFrame of the new rows ({error})."
        ) from error
    if not len(rows):
        raise ModelError(
            "data has no rows. Pass the new rows, or leave it out for the fitted ones."
        )
    if request.steps is not None and check_count("steps", request.steps) != len(rows):
        raise ModelError(
            f"steps={request.steps}, but data has {len(rows)} rows. Bambi predicts each row of "
            "data, so leave out steps."
        )
    check_cells(len(rows))
    return rows


def _predict(
    model: Any, posterior: xr.Dataset, rows: pd.DataFrame | None, kind: str
) -> xr.DataTree:
    idata = xr.DataTree.from_dict({"posterior": posterior})
    try:
        return model.predict(
            idata, kind=kind, data=rows, inplace=False, random_seed=_seed(posterior)
        )
    except _BAD_ROWS as error:
        raise ModelError(
            f"Bambi cannot predict these rows from this trace ({type(error).__name__}: {error}). "
            "Pass the model's own trace, and rows that have every column of its formula. For new "
            "groups, call model.predict yourself and pass its result to from_paths."
        ) from error


def _check_rowwise(
    model: Any, posterior: xr.Dataset, fitted: pd.DataFrame, rows: pd.DataFrame
) -> None:
    """Refuse new rows that are predicted differently once the fitted rows come before them.

    Bambi evaluates a term such as ``I(x - x.mean())`` on the new rows alone.
    """
    draw = posterior.isel(chain=[0], draw=[0])
    alone = _predict(model, draw, rows, "response_params")["posterior"]
    both = pd.concat([fitted, rows], join="inner", ignore_index=True)
    together = _predict(model, draw, both, "response_params")["posterior"]
    for name, values in alone.data_vars.items():
        if _BAMBI_ROWS not in values.dims:
            continue
        last = together[str(name)].isel({_BAMBI_ROWS: slice(len(fitted), None)})
        if not np.allclose(values, last, equal_nan=True):
            raise ModelError(
                f"In this formula, {name!r} at one row depends on the other rows, and Bambi would "
                "compute it from the new rows alone. Use center(x) or scale(x), which keep their "
                "fitted values, or compute the term as a column, and fit again."
            )
        if np.isnan(values).any():
            raise ModelError(
                f"Some new rows give no value of {name!r}. Fill in the missing predictors in data, "
                "or leave those rows out."
            )


def _row_dim(index: pd.Index, taken: Collection[Any]) -> str:
    if isinstance(index.name, str) and index.name not in taken and _is_labelling(index):
        return index.name
    return _BAMBI_ROWS


def _is_labelling(index: pd.Index) -> bool:
    return index.nlevels == 1 and index.is_unique


def _with_rows(values: xr.Dataset, dim: str, index: pd.Index) -> xr.Dataset:
    """Label rows by an index that tells them apart. Otherwise Bambi's numbers stay."""
    if _BAMBI_ROWS not in values.dims or not _is_labelling(index):
        return values
    return values.assign_coords({_BAMBI_ROWS: as_index(index)}).rename({_BAMBI_ROWS: dim})


def _follows(new: pd.Index, past: pd.Index) -> bool:
    """Tell whether labels are numbers or dates that all come after the past ones."""
    try:
        return bool(new.min() > past.max())
    except TypeError:
        return False


# pymc-extras


def _from_statespace(trace: Trace, model: Any, request: Request) -> Simulator:
    _refuse_unused("a statespace model", request)
    if pm.Model.get_context(error_if_none=False) is not None:
        raise ModelError(
            "A statespace model's forecast would add its variables to the model in context. Make "
            "this call outside the `with` block."
        )
    names = request.var_names or [_FORECASTS[0]]
    _check_offered("var_names", names, _FORECASTS)
    _check_offered("coords", request.coords, [_TIME])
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
            random_seed=_seed(groups["posterior"]),
            verbose=False,
            progressbar=False,
        )
    paths = forecast.to_dataset()[names].assign_coords({_TIME: labels})
    _check_dims(request, paths)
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
    _check_offered("data", data, needed)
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
    if len(given) != steps or not given.is_unique or not _follows(given, as_times(past)):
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
