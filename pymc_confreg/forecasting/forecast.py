"""A forecast from start to end: build the longer model, simulate its new rows, check them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.data import read_data
from pymc_confreg.binding.provenance import Provenance
from pymc_confreg.compilation.graph import Value, Varies
from pymc_confreg.errors import ConfregError, ModelError, listing
from pymc_confreg.forecasting.answer import TIME, Answer, output_dims
from pymc_confreg.forecasting.boundaries import check_boundaries
from pymc_confreg.forecasting.checks import check_continuation, check_past
from pymc_confreg.forecasting.continuation import Continuation
from pymc_confreg.forecasting.growth import Ties
from pymc_confreg.forecasting.guards import check_other_terms
from pymc_confreg.forecasting.hindcast import check_rule
from pymc_confreg.forecasting.horizon import NextRows
from pymc_confreg.forecasting.longer import BY_HAND, LongerModel, Rows, refusal
from pymc_confreg.forecasting.observations import refuse_other_evidence
from pymc_confreg.forecasting.pairing import Pairing
from pymc_confreg.forecasting.request import Request
from pymc_confreg.forecasting.scenario import apply_scenario
from pymc_confreg.forecasting.sources import refuse_potentials, refuse_stale_draws, require_draws
from pymc_confreg.forecasting.statistics import find_statistics, kept_note
from pymc_confreg.forecasting.stretching import Stretching
from pymc_confreg.forecasting.suspects import longer_model
from pymc_confreg.layout.calendar import check_rising
from pymc_confreg.layout.cells import output
from pymc_confreg.simulators.compiled import at_draws

_DECODED_DRAWS = 32

type NewLabels = Callable[[str, Rows], pd.Index]


def fitted_past(provenance: Provenance, names: Sequence[str], redrawn: Sequence[str]) -> BoundModel:
    """Bind a model to its trace for a forecast, which needs the two to have the same past."""
    graph, own, fitted = provenance.graph, provenance.own, provenance.fitted
    is_resized = any(own.values[name].shape != old.shape for name, old in fitted.values.items())
    # After `pm.set_data` to other rows, the trace still has the fitted ones.
    is_moved = is_resized or fitted.lengths or provenance.holds_placeholders
    data = fitted if provenance.is_the_fitted_model and is_moved else own
    provenance.require_observations(data if provenance.holds_placeholders else own)
    roots = [graph.model[name] for name in names]
    provenance.require_same_model(
        provenance.contradicted(roots, fitted if provenance.is_the_fitted_model else own)
    )
    return BoundModel(graph, provenance.trace.posterior, data, redrawn)


def by_steps(
    provenance: Provenance, rows: NextRows, names: Sequence[str], time_dim: str | None
) -> Answer:
    """Forecast the next rows of some variables."""
    bound = rows.bound
    ties = Ties(bound.graph, bound.values)
    longer = longer_model(bound, ties, rows.horizon(ties, names, time_dim))
    longer.refuse_gaps()
    for dim in longer.growth.dims:
        if dim in bound.data.labels and rows.in_time:
            check_rising(bound.data.labels[dim], dim)
    fresh = [grown.variable for grown in longer.needed]
    refuse_other_evidence(bound.graph, names, rows.data, fresh)
    _apply_other_data(longer, rows.data)
    answer = _simulated(
        provenance, longer, lambda dim, at: rows.labels(dim, len(at.old), len(at.new))
    )
    times = {one.attrs["time_dim"] for one in answer.outputs.values()}
    if unused := rows.coords.keys() - times - set(longer.growth.dims):
        raise ConfregError(
            f"In a forecast, coords can add labels to time alone, not to {listing(unused)}."
        )
    return answer


def _apply_other_data(longer: Stretching, data: Mapping[str, Any]) -> None:
    """Take the data that has no time axis as a scenario."""
    graph, scenario = longer.graph, {}
    for name, values in data.items():
        variable = graph.model[name]
        if variable not in longer.growth.variables and variable not in longer.futures.outcome_data:
            scenario[variable] = read_data(graph, name, values, longer.bound.data.labels)
    ignored = [name for name in data if graph.model[name] in longer.futures.outcome_data]
    if ignored:
        longer.notes.append(f"The observations given in {listing(ignored)} are not used.")
    if scenario:
        apply_scenario(longer, scenario)


def by_future(
    provenance: Provenance, bound: BoundModel, names: Sequence[str], request: Request
) -> Answer:
    """Forecast the rows that the user's longer model has beyond the fitted ones."""
    if not isinstance(request.future, pm.Model):
        raise ModelError(
            "future must be a pm.Model: the fitted one, built on more rows; got "
            f"{type(request.future).__name__}."
        )
    if request.data:
        raise ConfregError("With future=, the new rows' data comes from that model. Drop data=.")
    longer = Pairing(bound, request.future, names, request.seeks_leaks)
    longer.refuse_gaps()
    counts = {len(target.rows.new) for target in longer.targets.values()}
    if request.steps is not None and request.steps not in counts:
        raise ConfregError(
            f"steps={request.steps}, but future= has {min(counts)} new rows. Leave steps out."
        )
    longer.check_labels()

    def labels(dim: str, rows: Rows) -> pd.Index:
        given = request.coords.get(dim or TIME)
        if given is not None and len(given) == len(rows.new):
            return given
        return longer.labels[dim][rows.new] if dim in longer.labels else pd.Index(rows.new)

    return _simulated(provenance, longer, labels)


def _simulated(provenance: Provenance, longer: LongerModel, labels: NewLabels) -> Answer:
    bound, trace = longer.bound, provenance.trace
    notes = [*longer.notes, *_check_structure(longer)]
    check_past(longer, longer.values)
    continuation = Continuation(longer)
    answer = _described(continuation, labels, trace.n_draws)
    values = list(answer.values.values())
    if trace.posterior is not None:
        require_draws(bound, values, bound.redrawn)
    changed = [bound.model[name] for name in bound.data.differences(provenance.fitted)]
    refuse_stale_draws(bound, values, [*changed, *provenance.interventions])
    refuse_potentials(bound, values)
    continued = [grown.variable for grown in continuation.series]
    check_continuation(continuation, trace.n_draws)
    for series in continuation.series.values():
        check_rule(series, bound)
        notes += series.notes
    answer.notes = [*notes, *provenance.unchecked([bound.model[name] for name in longer.targets])]
    answer.notes += provenance.doubts_of_the_past()
    answer.fresh = [variable.name for variable in (*bound.drawn(values), *continued)]
    return answer


def _check_structure(longer: LongerModel) -> list[str]:
    """Refuse what the longer model says in places that simulation does not reach."""
    graph, values = longer.graph, longer.values
    fresh = [grown.variable for grown in longer.needed]
    roots = [*map(graph.root, longer.targets), *map(graph.definition, fresh)]
    later = {longer.twins[one]: one for one in longer.variables if one in longer.twins}
    statistics = find_statistics(graph, roots, longer.fitted_along_rows, values)
    for statistic in statistics:
        if statistic.kind == "sum" and not statistic.is_of_data:
            raise refusal(
                next(iter(longer.targets)),
                f"each step depends on {statistic} over all of time, so more steps would change "
                f"the fitted ones. {BY_HAND}",
            )
    check_boundaries(longer.bound, later, values)
    notes = check_other_terms(graph, values, fresh, set(graph.upstream(roots)))
    return [*kept_note(statistics), *notes]


def _new_times(longer: LongerModel, new_labels: NewLabels) -> dict[str, pd.Index]:
    """Label the new rows, by dimension. Axes that have no name share the labels of the first."""
    rows = {name: target.rows for name, target in longer.targets.items()}
    dims = {name: longer.graph.dims(name)[rows[name].axis] for name in rows}
    times: dict[str, pd.Index] = {}
    for name in sorted(rows, key=lambda name: not dims[name]):
        dim = dims[name] or TIME
        if dim not in times:
            times[dim] = new_labels(dims[name], rows[name])
        if len(times[dim]) != len(rows[name].new):
            raise ConfregError(
                f"{name!r} has other new rows than the rest of var_names. Give it dims of its own."
            )
    return times


def _ending_together(past: Array, lengths: Sequence[int] | None) -> Array:
    """Move series that go on from their own ends up to the forecast's start."""
    if lengths is None:
        return past
    moved = np.full(past.shape, np.nan)
    for row, length in enumerate(lengths):
        moved[row, past.shape[1] - length :] = past[row, :length]
    return moved


def _likeliest_states(laws: Value, n_draws: int) -> Array:
    """Decode the past for plots, from a few draws."""
    index = np.unique(np.linspace(0, n_draws - 1, _DECODED_DRAWS).astype(int))
    (drawn,) = at_draws([laws], index, np.random.default_rng(0))
    return drawn.mean(axis=0).argmax(axis=-1).astype(float)


def _described(continuation: Continuation, new_labels: NewLabels, n_draws: int) -> Answer:
    """Label the new rows of each target, its hidden states and its observed past."""
    longer, answer = continuation.longer, Answer()
    bound, graph = longer.bound, longer.graph
    times = _new_times(longer, new_labels)
    for name, value in continuation.values.items():
        root, rows = graph.root(name), longer.targets[name].rows
        dims = output_dims(graph, name, rows.axis)
        time_dim = dims[rows.axis]
        labels = {**bound.data.labels, time_dim: times[time_dim]}
        series = continuation.series_of(root)
        dtype = series.dtype if series and series.dtype else root.dtype
        lengths = series.lengths if series else None
        answer.values[name] = value
        answer.outputs[name] = output(value.shape, dims, labels, dtype, time_dim=time_dim)
        for suffix, (path, laws) in series.states.items() if series else ():
            answer.values[name + suffix] = continuation.selection.whole(path)
            answer.outputs[name + suffix] = output(
                path.shape,
                dims[: len(path.shape)],
                labels,
                int,
                time_dim=time_dim,
                n_states=laws.shape[-1],
            )
            decoded = _ending_together(_likeliest_states(laws, n_draws), lengths)
            own = output(decoded.shape, dims[: decoded.ndim], bound.data.labels)
            answer.history[name + suffix] = own.copy(data=decoded)
        is_data = root not in graph.random and graph.sources([root]).isdisjoint(graph.free)
        if root in graph.observed or (is_data and bound.lower(root).varies == Varies.NEVER):
            past = _ending_together(bound.observations(root), lengths)
            answer.history[name] = output(past.shape, dims, bound.data.labels).copy(data=past)
    return answer
