"""A Bambi model, simulated through its own ``predict``."""

import gc
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_confreg.errors import ModelError, check_count
from pymc_confreg.forecasting.bambi_gps import check_bambi_boundaries
from pymc_confreg.forecasting.foreign_calls import (
    check_dims,
    check_offered,
    follows,
    loaded_class,
    refuse_unused,
    seed_of,
)
from pymc_confreg.forecasting.request import Request
from pymc_confreg.layout.cells import check_cells
from pymc_confreg.layout.labels import as_index
from pymc_confreg.simulators.paths import StoredPaths
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import Trace

BAMBI = "bambi"
BAMBI_ROWS = "__obs__"
# What Bambi and formulae raise for rows that they cannot use.
_BAD_ROWS = (KeyError, NameError, TypeError, ValueError)
_OWN_PREDICTIONS = "The trajectories are Bambi's own predictions, one for each draw."
# Bambi predicts these kinds of response without their limits. For each, how to put those back.
_LIMITS_LEFT_OUT = {
    "censored": "For readings that stop at a limit, pass support=(low, high).",
    "truncated": "For values within fixed limits, write constrained() in its place, and fit again.",
}
# These kinds of response have limits or weights beside their values.
_WITH_MORE_COLUMNS = ("censored", "truncated", "constrained", "weighted")


def is_from_bambi(trace: Trace) -> bool:
    """Tell whether Bambi made a trace."""
    posterior = trace.groups.get("posterior", xr.Dataset())
    return posterior.attrs.get("modeling_interface") == BAMBI


def bambi_owner(model: pm.Model) -> Any:
    """Find the Bambi model whose ``backend.model`` is this very object.

    The graph keeps no reference to it, so it is looked for among the living objects.
    """
    bambi_model = loaded_class(BAMBI, "Model")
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


def from_bambi(trace: Trace, model: Any, request: Request) -> Simulator:
    """Simulate through Bambi's own predictions."""
    refuse_unused("a Bambi model", request)
    posterior = _bambi_posterior(trace, model)
    response = model.response_term.alias or model.response_term.name
    observed = trace.observed.get(response)
    _check_response(observed, model)
    outcome, notes = _predicted_quantity(model, response, request)
    fitted = _fitted_rows(model)
    rows = _new_rows(request)
    if rows is not None:
        _check_rowwise(model, posterior, fitted, rows)
        check_bambi_boundaries(model, posterior, rows)

    predicted = _predict(model, posterior, rows, "response")
    offered = predicted["posterior"].to_dataset()
    offered[outcome] = predicted["posterior_predictive"][response]
    if model.family.name == "categorical":
        offered[outcome].attrs["n_states"] = len(model.response_term.levels)
    names = request.var_names or [outcome]
    check_offered("var_names", names, [outcome, *predicted["posterior"].data_vars])

    shown = fitted if rows is None else rows
    dim = _row_dim(shown.index, taken=[*offered.variables, "sample"])
    paths = _with_rows(offered[names], dim, shown.index)
    check_dims(request, paths)
    history = xr.Dataset()
    if observed is not None and (rows is None or follows(rows.index, fitted.index)):
        history = _with_rows(observed.to_dataset(), dim, fitted.index)
    return StoredPaths(
        paths,
        posterior,
        independent=False,
        time_dim=request.time_dim,
        assumptions=(_OWN_PREDICTIONS, *notes, *trace.assumptions),
        observed=history,
    )


def _predicted_quantity(model: Any, response: str, request: Request) -> tuple[str, list[str]]:
    """Name what Bambi predicts, with a note if that is not what was observed."""
    for kind, remedy in _LIMITS_LEFT_OUT.items():
        if not getattr(model.response_term, f"is_{kind}"):
            continue
        name = f"un{kind}"
        meaning = f"{name!r} is the quantity behind {response!r}, before it is {kind}."
        if response in request.var_names:
            raise ModelError(
                f"Bambi predicts {response!r} without its limits. Ask for {name!r}. {remedy}"
            )
        return name, [meaning]
    return response, []


def _bambi_posterior(trace: Trace, model: Any) -> xr.Dataset:
    """Return the parameters' draws, without any predictions that were stored among them."""
    if trace.posterior is None or trace.is_prior:
        raise ModelError("Bambi predicts from a posterior alone. Pass what model.fit() returns.")
    is_from_sampler = "inference_library" in trace.groups["posterior"].attrs
    if is_from_sampler and not is_from_bambi(trace) and model.center_predictors:
        raise ModelError(
            "These draws did not come from Bambi's fit, which moves the intercept to undo its "
            "centring of the predictors, so Bambi's predictions would be shifted. Pass what "
            "model.fit() returns or, if you sampled model.backend.model, pass that as the model."
        )
    return trace.posterior.drop_dims(BAMBI_ROWS, errors="ignore")


def _check_response(observed: xr.DataArray | None, model: Any) -> None:
    """Refuse a trace of other data: terms such as ``scale(x)`` depend on the model's rows."""
    if observed is None:
        return
    own = np.asarray(model.response_term.data)
    if any(getattr(model.response_term, f"is_{kind}") for kind in _WITH_MORE_COLUMNS):
        own = own[:, 0]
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
            idata, kind=kind, data=rows, inplace=False, random_seed=seed_of(posterior)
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
        if BAMBI_ROWS not in values.dims:
            continue
        last = together[str(name)].isel({BAMBI_ROWS: slice(len(fitted), None)})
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
    return BAMBI_ROWS


def _is_labelling(index: pd.Index) -> bool:
    return index.nlevels == 1 and index.is_unique


def _with_rows(values: xr.Dataset, dim: str, index: pd.Index) -> xr.Dataset:
    """Label rows by an index that tells them apart. Otherwise Bambi's numbers stay."""
    if BAMBI_ROWS not in values.dims or not _is_labelling(index):
        return values
    return values.assign_coords({BAMBI_ROWS: as_index(index)}).rename({BAMBI_ROWS: dim})
