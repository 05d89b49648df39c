"""Trajectories of an unmodified PyMC model."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors as graph_ancestors

from pymc_confreg.arrays import as_names
from pymc_confreg.compilation.graph import Value, Varies
from pymc_confreg.draws import group, open_trace, read_posterior, trace_assumptions
from pymc_confreg.errors import ConfregError, ModelError, check_count, listing
from pymc_confreg.layout.cells import check_cells, output
from pymc_confreg.layout.labels import as_index, positions
from pymc_confreg.simulators.binding import BoundModel
from pymc_confreg.simulators.compiled import GraphSimulator, Parameter
from pymc_confreg.simulators.forecast import Forecast
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.simulators.series import aligned_draws, time_axis


def from_pymc(
    idata: Any,
    model: pm.Model | None = None,
    var_names: str | Sequence[str] | None = None,
    *,
    steps: int | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    sample_vars: str | Sequence[str] = (),
    time_dim: str | None = None,
) -> Simulator:
    """Simulate variables of a PyMC model, with its free variables read from a trace.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        The posterior. With None, every free variable is drawn from its prior.
    model : pm.Model, optional
        The fitted model, or a forecast model that shares its names. By default the one in context.
    var_names : str or sequence of str, optional
        Random variables or Deterministics. By default the observed variables.
    steps : int, optional
        Continue the model's time series by this many points, from each draw's last state.
    data, coords : mapping, optional
        As for ``pm.set_data``, but the model is left as it is. With ``steps``, they give the future
        values and labels. Labels that the model already has select those entries.
    sample_vars : str or sequence of str
        Free variables to draw afresh, such as the effects of new groups. Any other that the trace
        lacks is an error, unless it is in ``var_names``.
    time_dim : str, optional
        The dimension along which trajectories run, if the model does not show it.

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
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not isinstance(model, pm.Model):
        raise ModelError(
            f"model must be a pm.Model, given or in context; got {type(model).__name__}."
        )
    idata = open_trace(idata)
    data = {} if data is None else dict(data)
    sample_vars = as_names(sample_vars)
    labels = {dim: as_index(given) for dim, given in (coords or {}).items()}
    posterior = read_posterior(idata)
    for variable in model.basic_RVs:
        posterior = posterior and aligned_draws(variable.owner.op, variable, model, posterior)
    bound = BoundModel(model, posterior, sample_vars, keep_observed=steps is not None)
    requested = as_names(var_names) or _default_names(bound)
    names = list(
        dict.fromkeys(name if name in model else name.removesuffix("_state") for name in requested)
    )
    _check_known("var_names", names, model.named_vars)
    _check_known(
        "sample_vars", sample_vars, [v.name for v in (*model.basic_RVs, *model.deterministics)]
    )
    _check_known("data", data, [variable.name for variable in model.data_vars])
    _check_known("coords", labels, [*model.coords, *["time"] * (steps is not None)])
    _check_known("time_dim", as_names(time_dim), model.coords)
    # Labels that the model has are selected afterwards, so that its arrays and indices stay in
    # step.
    chosen = {
        dim: labels.pop(dim)
        for dim in list(labels)
        if dim in bound.labels
        and (steps or not data)
        and (positions(labels[dim], bound.labels[dim], dim) >= 0).all()
    }
    history: dict[str, xr.DataArray] = {}
    if steps is None:
        bound.targets = names
        bound.set_data(data, labels)
        values = {name: bound.lower(model[name]) for name in names}
        variables = {name: _describe(bound, name, values[name], time_dim) for name in names}
        continued = []
    else:
        check_cells(check_count("steps", steps))
        forecast = Forecast(bound, int(steps), data, labels, time_dim)
        values, continued = forecast.futures(names), forecast.continued
        variables, history = _describe_forecast(forecast, names, values)
        if unused := labels.keys() - {
            variable.attrs["time_dim"] for variable in variables.values()
        }:
            raise ConfregError(
                f"With steps=, coords can add labels to time alone, not to {listing(unused)}."
            )
    _check_known("var_names", requested, variables)
    for name in variables.keys() - requested if var_names is not None else ():
        variables[name].attrs["on_request"] = 1
    _check_sources(
        bound,
        idata,
        list(values.values()),
        {*names, *sample_vars},
        sample_vars,
        is_forecast=steps is not None,
    )
    for name, variable in variables.items():
        for dim in chosen.keys() & set(variable.dims):
            found = positions(chosen[dim], as_index(variable.get_index(dim)), dim)
            if (found < 0).any():
                raise ConfregError(
                    f"With steps=, coords[{dim!r}] must be the future labels; these are in the "
                    "past."
                )
            values[name] = values[name].take(found, variable.dims.index(dim))
            variables[name] = variables[name].isel({dim: found})
    simulator = GraphSimulator(values, combine_outputs(variables), posterior)
    simulator.fresh = tuple(
        dict.fromkeys([v.name for v in bound.drawn(list(values.values()))] + continued)
    )
    simulator.assumptions = trace_assumptions(idata)
    simulator.history = xr.Dataset(history) if history else None
    return simulator


def _default_names(bound: BoundModel) -> list[str]:
    split = {f"{variable.name}_observed" for variable in bound.gappy}
    names = [v.name for v in (*bound.model.observed_RVs, *bound.gappy) if v.name not in split]
    if not names:
        raise ModelError(
            "The model has no observed variable. Pass var_names, from "
            f"{listing(bound.model.named_vars)}."
        )
    return names


def _check_known(argument: str, given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        hint = " Only pm.Data can be replaced." * (argument == "data")
        raise ModelError(
            f"{argument} has {listing(unknown)}, which is not in the model. Choose from "
            f"{listing(known)}.{hint}"
        )


def _dims(bound: BoundModel, name: str, axis: int | None) -> list[str]:
    dims = bound.dims(name)
    return [dim or ("time" if i == axis else f"{name}_dim_{i}") for i, dim in enumerate(dims)]


def _describe(bound: BoundModel, name: str, value: Value, time_dim: str | None) -> xr.DataArray:
    variable = bound.distribution(bound.model[name])
    axis = time_axis(variable.owner.op, variable) if variable.owner else None
    dims = _dims(bound, name, axis)
    time_dim = time_dim or (None if axis is None else dims[axis])
    return output(
        value.shape,
        dims,
        bound.labels,
        variable.dtype,
        **({"time_dim": time_dim} if time_dim else {}),
    )


def _describe_forecast(
    forecast: Forecast, names: list[str], values: Mapping[str, Value]
) -> tuple[dict[str, xr.DataArray], dict[str, xr.DataArray]]:
    """Label the future of each variable, and its observed past."""
    bound, variables, history = forecast.bound, {}, {}
    for name in names:
        variable, axis = bound.model[name], forecast.axis(name)
        dims, past = _dims(bound, name, axis), bound.lower(variable)
        labels: dict[str, pd.Index] = bound.labels | {
            dims[axis]: forecast.labels(bound.dims(name)[axis], past.shape[axis])
        }
        variables[name] = output(
            values[name].shape,
            dims,
            labels,
            forecast.dtypes.get(name) or variable.dtype,
            time_dim=dims[axis],
        )
        for suffix, (state, count) in forecast.states.get(name, {}).items():
            own = dims[: len(state.shape)]
            variables[name + suffix] = output(
                state.shape, own, labels, int, time_dim=dims[axis], n_states=count
            )
        # Observed, or computed from observations alone.
        if variable in bound.observed or past.varies == Varies.NEVER:
            history[name] = output(past.shape, dims, bound.labels).copy(
                data=bound.observations(variable)
            )
    return variables, history


def _check_sources(
    bound: BoundModel,
    idata: Any,
    values: list[Value],
    allowed: set[str],
    sample_vars: list[str],
    is_forecast: bool,
) -> None:
    """Refuse each way in which trajectories would silently not follow the posterior."""
    used, drawn = bound.used(values), bound.drawn(values)
    if idata is not None:
        free = [variable.name for variable in drawn if variable in bound.free]
        reads_trace = any(isinstance(value, Parameter) for value in used)
        # A forecast continues what was fitted; a new variable has to hang on something that was.
        allowed = allowed if reads_trace and not is_forecast else set(sample_vars)
        if missing := [name for name in free if name not in allowed]:
            transformed = [
                name
                for name in bound.posterior
                if str(name).endswith("__") and str(name).startswith(tuple(missing))
            ]
            only = f", only the transformed {listing(transformed)}" if transformed else ""
            raise ModelError(
                f"The trace has no {listing(missing)}{only}, "
                "so it would be drawn from its prior. The trace has "
                f"{listing(bound.posterior.data_vars)}. Pass the trace of this model or, if it is "
                f"new to the forecast, sample_vars={missing}."
            )
        for variable in drawn:
            series = bound.distribution(variable)
            if (
                variable in bound.observed
                and variable.name not in sample_vars
                and time_axis(series.owner.op, series) is not None
            ):
                raise ModelError(
                    f"{variable.name!r} is a time series, and would restart from its initial "
                    "distribution. Pass steps= to forecast it, or "
                    f"sample_vars=[{variable.name!r}] to replicate it from the start."
                )
    changed = {variable.name for variable in drawn} | bound.changed_data(
        group(idata, "constant_data")
    )
    for value, variable in used.items() if changed else ():
        if isinstance(value, Parameter) and (stale := changed & bound.prior_parents(variable)):
            raise ModelError(
                f"The draws of {variable.name!r} were made for other values of "
                f"{listing(sorted(stale))}. Add {variable.name!r} to sample_vars to draw it "
                "afresh, or pass steps= to continue it."
            )
    for potential in bound.model.potentials:
        if weighted := [
            v.name for v in graph_ancestors([potential]) if v in bound.free and v in drawn
        ]:
            raise ModelError(
                f"The Potential {potential.name!r} reweights {listing(weighted)}, which forward "
                "simulation cannot do. Sample it with pm.sample and pass that trace."
            )
