"""A call without ``steps``: decide what its rows are, and simulate the model at them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.data import ModelData
from pymc_confreg.binding.provenance import Provenance
from pymc_confreg.compilation.comparing import disagreement
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.forecasting.answer import TIME, Answer, output_dims
from pymc_confreg.forecasting.boundaries import check_boundaries
from pymc_confreg.forecasting.forecast import by_steps
from pymc_confreg.forecasting.guards import check_other_terms
from pymc_confreg.forecasting.memory import Memory
from pymc_confreg.forecasting.new_rows import NewRows, Reading
from pymc_confreg.forecasting.observations import refuse_other_evidence
from pymc_confreg.forecasting.request import Request
from pymc_confreg.forecasting.sources import (
    refuse_potentials,
    refuse_restarts,
    refuse_stale_draws,
    require_draws,
)
from pymc_confreg.forecasting.statistics import (
    SCALES,
    Statistic,
    find_lengths,
    find_statistics,
    kept_note,
)
from pymc_confreg.layout.cells import output


def predict(provenance: Provenance, names: Sequence[str], request: Request) -> Answer:
    """Simulate variables at the data that a call gives, or that the model holds."""
    rows = NewRows(provenance, names, request)
    if not rows.is_different:
        return _at_rows(rows, rows.data)
    statistics = _statistics_of_changed_data(rows)
    if _moves_a_gaussian_process(rows):
        return _forecast(rows, in_time=False)
    reading = rows.reading
    if reading == Reading.OLD:
        return _what_if(rows, statistics)
    memory = Memory(rows, _statistics(rows))
    has_other_groups = bool(rows.relabelled - set(rows.growth.dims))
    if reading == Reading.NEXT and (memory.exists or (rows.effects and not has_other_groups)):
        return _forecast(rows)
    if not _stands_alone(rows, memory):
        _refuse_doubtful(rows, statistics, _bound(rows, rows.data, statistics, rows.effects))
        raise _after_a_gap(rows) if reading == Reading.LATER else _either_way(rows)
    return _at_rows(rows, rows.data, statistics, () if reading == Reading.MIXED else rows.effects)


def _stands_alone(rows: NewRows, memory: Memory) -> bool:
    """Tell whether rows that are not the next ones can be simulated without the fitted ones."""
    if rows.effects and rows.reading in (Reading.UNKNOWN, Reading.MIXED):
        return False
    is_restarted = set(rows.names) <= set(rows.request.sample_vars) and not rows.effects
    if is_restarted or not memory.exists:
        return True
    return rows.extends_fitted and not (memory.has_lags or memory.has_arrays)


def _after_a_gap(rows: NewRows) -> ModelError:
    return ModelError(
        f"The new labels of {rows.dim!r} leave a gap, or are spaced otherwise than the fitted ones, "
        "but the model carries its past over. Pass the rows in between too, or "
        f"steps={rows.count} if each row is one step."
    )


def _either_way(rows: NewRows) -> ModelError:
    effects = [variable.name for variable in rows.effects]
    changed = sorted(variable.name for variable in rows.changed)
    if not effects:
        cause = "The model carries something over from row to row"
    elif changed:
        cause = f"The draws of {listing(effects)} were made for other values of {listing(changed)}"
    else:
        cause = f"The draws of {listing(effects)} were made for other observations"
    count = len(rows.old_labels)
    fitted = "<the fitted labels>" if rows.dim in rows.fitted.data.labels else f"range({count})"
    return ModelError(
        f"{cause}, so it matters which rows these are. For the rows that follow the fitted ones, "
        f"pass steps={rows.unfitted_count} with their data. For a what-if on the fitted rows, pass "
        f"coords={{{rows.dim!r}: {fitted}}}. For unrelated rows, which start afresh, pass "
        f"sample_vars={[*effects, *rows.names]}."
    )


def _forecast(rows: NewRows, in_time: bool = True) -> Answer:
    rows.provenance.require_observations(rows.fitted.data)
    _require_records(rows, rows.unrecorded)
    if groups := sorted(rows.relabelled - set(rows.growth.dims)):
        raise ModelError(
            f"The model carries each series' past over, so {listing(groups)} must keep the fitted "
            "labels, in their order. Pass data for all of them; with steps=, coords then selects some."
        )
    time_dim = rows.dim if rows.growth.dims else None
    return by_steps(rows.provenance, rows.as_next(in_time), rows.names, time_dim)


def _require_records(rows: NewRows, needed: set[Variable]) -> None:
    if lost := sorted(variable.name for variable in needed & rows.unrecorded):
        raise ModelError(
            f"{listing(lost)} has changed since the fit, and its fitted values are needed but not "
            "in the trace. Put them back with pm.set_data, and pass the new ones in data=."
        )


def _moves_a_gaussian_process(rows: NewRows) -> bool:
    """Tell whether the rows are jointly distributed, by a covariance that reads the new data."""
    if rows.provenance.trace.posterior is None or rows.provenance.trace.is_prior:
        return False
    if not rows.growth.meets(rows.ties.joint):
        return False
    covariances = [one for one in rows.growth.variables if len(rows.growth.of(one)) > 1]
    if not rows.graph.sources(covariances) & rows.changed & rows.growth.variables:
        return False
    is_observed = any(one in rows.growth.variables for one in rows.graph.observed)
    return bool(rows.effects) or (is_observed and not rows.request.sample_vars)


def _what_if(rows: NewRows, statistics: Sequence[Statistic]) -> Answer:
    """Simulate fitted rows. Where only some are given, the others still carry over into them."""
    growth, ties = rows.growth, rows.ties
    is_part = bool(growth.rows) and rows.dim in rows.relabelled
    if not (is_part and growth.meets(ties.recurrent | ties.shifted | ties.counted | ties.joint)):
        return _at_rows(rows, rows.data, statistics)
    answer = _at_rows(rows, rows.overlaid(), statistics)
    answer.select({rows.dim: rows.labels})
    return answer


def _statistics(rows: NewRows) -> list[Statistic]:
    """List the statistics of the rows that come back into rows, or into a prior."""
    graph = rows.graph
    along_rows = rows.growth.widened(dict.fromkeys(rows.resized, 1)).variables
    upstream = graph.upstream(rows.formulas)
    priors = [graph.definition(v) for v in upstream if v in graph.free and v not in along_rows]
    priors += [one for one in rows.formulas if one in graph.noisy([one])]
    roots = [variable for variable in upstream if variable in along_rows]
    return find_statistics(graph, [*roots, *priors], along_rows, rows.fitted.values)


def _statistics_of_changed_data(rows: NewRows) -> list[Statistic]:
    """List the statistics of changed data."""
    graph = rows.graph
    of_data = [one for one in _statistics(rows) if one.is_of_data]
    return [one for one in of_data if graph.sources([one.variable]) & rows.changed]


def _refuse_doubtful(rows: NewRows, statistics: Sequence[Statistic], bound: BoundModel) -> None:
    graph = rows.graph
    read = set(graph.upstream(rows.formulas))
    for one in statistics:
        if one.variable not in read:
            continue
        _require_records(rows, graph.sources([one.variable]))
        if one.kind in SCALES or not one.variable.dtype.startswith("float"):
            continue
        before, after = rows.fitted.values(one.variable), bound.values(one.variable)
        if disagreement(after, before, [one.variable], graph.leaves):
            raise ModelError(
                f"The model uses {one} over all rows, which could mean the fitted rows or the new "
                "ones. Compute it in NumPy: as a fixed number to keep it, or in a pm.Data of its "
                "own to replace it. The trace stays valid."
            )
    inside = [one.variable for one in _statistics(rows)]
    for length in find_lengths(graph, rows.formulas, inside) if rows.resized else ():
        if not np.array_equal(bound.values(length), rows.fitted.values(length)):
            raise ModelError(
                "The model computes with its number of rows, which could mean the fitted rows or "
                "the new ones. Write it as a fixed number to keep it, or in a pm.Data of its own "
                "to replace it. The trace stays valid."
            )


def _bound(
    rows: NewRows, data: ModelData, statistics: Sequence[Statistic], effects: Sequence[Variable]
) -> BoundModel:
    kept: Mapping[Variable, Array] = {
        one.variable: rows.fitted.values(one.variable) for one in statistics if one.kind in SCALES
    }
    redrawn = [*rows.request.sample_vars, *(variable.name for variable in effects)]
    return BoundModel(rows.graph, rows.provenance.trace.posterior, data, redrawn, rows.names, kept)


def _at_rows(
    rows: NewRows,
    data: ModelData,
    statistics: Sequence[Statistic] = (),
    effects: Sequence[Variable] = (),
) -> Answer:
    """Simulate the model at some data, with fresh draws of the ``effects`` of each row."""
    graph, provenance = rows.graph, rows.provenance
    if effects:
        own = rows.growth.variables
        effects = [v for v in graph.model.free_RVs if v in own and rows.fitted.reads_trace(v)]
    bound = _bound(rows, data, statistics, effects)
    answer = Answer({name: bound.lower(graph.root(name)) for name in rows.names})
    values = list(answer.values.values())
    used = bound.used(values)
    _refuse_doubtful(rows, statistics, bound)
    if provenance.trace.posterior is not None:
        # A variable that is asked for may be new, if it hangs on something that was fitted.
        is_anchored = any(map(bound.reads_trace, used.values()))
        require_draws(bound, values, {*bound.redrawn, *(rows.names if is_anchored else ())})
        refuse_restarts(bound, values)
    refuse_stale_draws(bound, values, [*rows.changed, *provenance.interventions], bound.fixed)
    refuse_potentials(bound, values)
    changed = {variable.name for variable in rows.changed} - data.stale.keys()
    replaced = {name: data.values[name] for name in changed}
    refuse_other_evidence(graph, rows.names, replaced, {*bound.drawn(values), *rows.effects})
    read = graph.upstream(rows.formulas)
    check_boundaries(rows.fitted, {one: one for one in read}, bound.values)
    if effects:
        answer.notes += check_other_terms(graph, rows.fitted.values, effects, set(read))
    answer.notes += kept_note(
        [one for one in statistics if one.kind in SCALES and one.variable in read]
    )
    answer.notes += provenance.unchecked([graph.model[name] for name in rows.names])
    answer.fresh = [variable.name for variable in bound.drawn(values)]
    for name, value in answer.values.items():
        answer.outputs[name] = _output(rows, name, value.shape, data.labels)
    return answer


def _output(
    rows: NewRows, name: str, shape: tuple[int, ...], labels: Mapping[str, pd.Index]
) -> xr.DataArray:
    graph, request = rows.graph, rows.request
    root = graph.root(name)
    axis = graph.series_axis(root) if root in graph.random else None
    if TIME in request.coords and TIME not in graph.model.coords:
        axis = next(iter(rows.growth.of(root)), axis)
        labels = {**labels, TIME: request.coords[TIME]}
    dims = output_dims(graph, name, axis)
    time_dim = request.time_dim or (None if axis is None else dims[axis])
    attrs = {"time_dim": time_dim} if time_dim else {}
    return output(shape, dims, labels, root.dtype, **attrs)
