"""Trajectories of an unmodified PyMC model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr

from pymc_confreg.arrays import as_names
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.binding.kinds import with_aligned_draws
from pymc_confreg.binding.provenance import Provenance
from pymc_confreg.errors import LimitError, ModelError, check_count, listing
from pymc_confreg.forecasting.answer import TIME, Answer
from pymc_confreg.forecasting.forecast import by_future, by_steps, fitted_past
from pymc_confreg.forecasting.foreign import foreign_simulator
from pymc_confreg.forecasting.horizon import NextRows
from pymc_confreg.forecasting.prediction import predict
from pymc_confreg.forecasting.request import Request
from pymc_confreg.layout.cells import check_cells
from pymc_confreg.layout.labels import as_index, positions
from pymc_confreg.simulators.compiled import GraphSimulator
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import Trace, TraceLike, read_trace


def from_pymc(
    idata: TraceLike,
    model: pm.Model | None = None,
    var_names: str | Sequence[str] | None = None,
    *,
    steps: int | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    sample_vars: str | Sequence[str] = (),
    time_dim: str | None = None,
    future: pm.Model | None = None,
) -> Simulator:
    """Simulate variables of a PyMC model, with its free variables read from a trace.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        The posterior. With None, every free variable is drawn from its prior.
    model : pm.Model, optional
        The fitted model, or a forecast model that shares its names. By default the one in context.
        A Bambi or pymc-extras statespace model is simulated through its own predictions.
    var_names : str or sequence of str, optional
        Random variables or Deterministics. By default the observed variables.
    steps : int, optional
        Forecast this many points: the same model on a longer time axis, given the fitted past.
    data, coords : mapping, optional
        As for ``pm.set_data``, but the model is left as it is. With ``steps``, they give the future
        values and labels. Without, labels that follow the fitted ones make a forecast, and the
        fitted ones a what-if. Labels of groups select those groups.
    sample_vars : str or sequence of str
        Free variables to draw afresh, such as the effects of new groups. Any other that the trace
        lacks is an error, unless it is in ``var_names``.
    time_dim : str, optional
        The dimension along which trajectories run, if the model does not show it.
    future : pm.Model, optional
        The same model built on the fitted rows and then the new ones, for features that are
        computed in NumPy. Its new observations are placeholders, and are never used.

    Returns
    -------
    Simulator

    Examples
    --------
    >>> with pm.Model(coords={"year": [2021, 2022, 2023]}) as model:
    ...     y = pm.GaussianRandomWalk("y", init_dist=pm.Normal.dist(), observed=[3.0, 4.0, 4.5], dims="year")
    >>> cr.simulate(cr.from_pymc(None, model, "y", steps=2), 100)["year"].values
    array([2024, 2025])
    """
    trace = read_trace(idata)
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if steps is not None:
        check_cells(steps := check_count("steps", steps))
    labels = {dim: as_index(given) for dim, given in (coords or {}).items()}
    request = Request(
        as_names(var_names), steps, data, labels, as_names(sample_vars), time_dim, future
    )
    return simulator_for(trace, model, request)


def simulator_for(trace: Trace, model: object, request: Request) -> Simulator:
    """Make the simulator that a request asks for."""
    if (simulator := foreign_simulator(trace, model, request)) is not None:
        return simulator
    if not isinstance(model, pm.Model):
        raise ModelError(
            f"model must be a pm.Model, given or in context; got {type(model).__name__}."
        )
    trace = with_aligned_draws(trace, model.basic_RVs, model)
    graph = ModelGraph(model)
    requested = request.var_names or default_names(graph)
    request = replace(request, data={} if request.data is None else dict(request.data))
    try:
        answer = _answer(Provenance(graph, trace), _model_names(model, requested, request), request)
    except RecursionError:
        raise LimitError(
            "The model's graph is too deep to forecast. Use a scan in place of a Python loop."
        ) from None
    _check_known("var_names", requested, answer.outputs)
    for name in answer.outputs.keys() - requested if request.var_names else ():
        answer.outputs[name].attrs["on_request"] = 1
    return GraphSimulator(
        answer.values,
        combine_outputs(answer.outputs),
        trace,
        notes=list(dict.fromkeys(answer.notes)),
        fresh=list(dict.fromkeys(answer.fresh)),
        history=xr.Dataset(answer.history) if answer.history else None,
    )


def _answer(provenance: Provenance, names: list[str], request: Request) -> Answer:
    # Labels that the model has are selected afterwards, so that its arrays stay in step.
    chosen = _chosen_labels(provenance.own.labels, request)
    coords = {dim: index for dim, index in request.coords.items() if dim not in chosen}
    request = replace(request, coords=coords)
    if request.future is not None:
        bound = fitted_past(provenance, names, request.sample_vars)
        answer = by_future(provenance, bound, names, request)
    elif request.steps is not None:
        bound = fitted_past(provenance, names, request.sample_vars)
        rows = NextRows(bound, request.steps, request.data, coords)
        answer = by_steps(provenance, rows, names, request.time_dim)
    else:
        answer = predict(provenance, names, request)
    answer.select(chosen)
    return answer


def _chosen_labels(own: Mapping[str, pd.Index], request: Request) -> dict[str, pd.Index]:
    """Find the labels in ``coords`` that pick among the model's own."""
    is_forecast = request.steps is not None or request.future is not None
    return {
        dim: index
        for dim, index in request.coords.items()
        if dim in own
        and (is_forecast or not (request.data or index.equals(own[dim])))
        and own[dim].is_unique
        and (positions(index, own[dim], dim) >= 0).all()
    }


def _model_names(model: pm.Model, requested: list[str], request: Request) -> list[str]:
    """Check the names in a call. Return the model's variables behind those that are requested."""
    names = [name if name in model else name.removesuffix("_state") for name in requested]
    drawable = [variable.name for variable in (*model.basic_RVs, *model.deterministics)]
    _check_known("var_names", names, model.named_vars)
    _check_known("sample_vars", request.sample_vars, drawable)
    _check_known("data", request.data, [v.name for v in model.data_vars if v.owner is None])
    _check_known("coords", request.coords, [*model.coords, TIME])
    _check_known("time_dim", as_names(request.time_dim), model.coords)
    return list(dict.fromkeys(names))


def default_names(graph: ModelGraph) -> list[str]:
    """List the observed variables, by the names that the user gave them."""
    split = {f"{variable.name}_observed" for variable in graph.gappy}
    names = [v.name for v in (*graph.model.observed_RVs, *graph.gappy) if v.name not in split]
    if not names:
        raise ModelError(
            "The model has no observed variable. Pass var_names, from "
            f"{listing(graph.model.named_vars)}."
        )
    return names


def _check_known(argument: str, given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        hint = " Only pm.Data can be replaced." * (argument == "data")
        raise ModelError(
            f"{argument} has {listing(unknown)}, which is not in the model. Choose from "
            f"{listing(known)}.{hint}"
        )
