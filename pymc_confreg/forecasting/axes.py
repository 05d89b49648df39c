"""Which axis of a variable is time."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import pandas as pd
from pytensor.graph.basic import Variable

from pymc_confreg.errors import ModelError
from pymc_confreg.forecasting.growth import Axis, Growth, Ties
from pymc_confreg.forecasting.lags import Outcome, as_table, find_lag
from pymc_confreg.forecasting.ties import axes_of
from pymc_confreg.layout.labels import (
    Timeliness,
    as_times,
    coarseness,
    is_ordered_kind,
    timeliness,
)

type Labels = Mapping[str, pd.Index]


class Evidence(NamedTuple):
    """What speaks for an axis, the weightiest first."""

    is_stated: bool
    is_of_a_series: bool
    labelled: Timeliness
    is_recurrent: bool
    is_a_unit: bool
    has_new_data: bool
    has_lags: bool
    is_counted: bool


def time_axis_of(
    variable: Variable, ties: Ties, labels: Labels, stated: str | None, resized: Collection[Axis]
) -> Axis | None:
    """Find a variable's axis of time; None if no axis stands out.

    ``resized`` are the axes along which a call's data is longer or shorter than the model's.
    """
    axes = axes_of(variable)
    if len(axes) < 2:
        return axes[0] if axes else None
    trials = {axis: Growth(ties, {axis: 1}) for axis in axes}
    evidence = {axis: _evidence(trials[axis], labels, stated, resized) for axis in axes}
    best, second, *_ = sorted(axes, key=evidence.__getitem__, reverse=True)
    if evidence[best] == evidence[second]:
        return None
    if evidence[best].is_stated or evidence[best].labelled:
        return best
    # The hours of a day end, whatever runs along them.
    units = {axis: max(map(coarseness, trials[axis].dims), default=0) for axis in axes}
    return None if 0 < units[best] < max(units.values()) else best


def which_axis(name: str, shape: tuple[int, ...]) -> ModelError:
    """Ask for the time axis."""
    return ModelError(
        f"steps= cannot tell which axis of {name!r}, of shape {shape}, is time. Give it dims and "
        "pass time_dim=, or leave it out of var_names."
    )


def _evidence(
    trial: Growth, labels: Labels, stated: str | None, resized: Collection[Axis]
) -> Evidence:
    ties = trial.ties
    labelled = _timeliness(trial, labels)
    is_ordered = not has_text_labels(trial, labels)
    return Evidence(
        is_stated=stated in trial.dims,
        is_of_a_series=any(
            ties.graph.series_axis(variable) in trial.of(variable)
            for variable in trial.variables & ties.graph.random
        ),
        labelled=labelled if labelled > Timeliness.UNIT else Timeliness.NONE,
        is_recurrent=is_ordered and trial.meets(ties.recurrent | ties.integrated),
        is_a_unit=labelled == Timeliness.UNIT,
        has_new_data=trial.meets(resized),
        has_lags=is_ordered and _has_lags(trial),
        is_counted=is_ordered and trial.meets(ties.counted),
    )


def _has_lags(trial: Growth) -> bool:
    """Tell whether an array that would grow holds the observations, shifted along that axis."""
    ties = trial.ties
    tables = {
        variable: (axis, as_table(ties.values(variable), axis).astype(float))
        for variable in trial.variables
        for axis in trial.of(variable)
        if variable in ties.graph.observed or ties.graph.is_computed_from_data(variable)
    }
    outcomes = [Outcome(v, *tables[v]) for v in tables if v in ties.graph.observed]
    lags = (find_lag(table[:, 0], outcomes, 0) for _, table in tables.values() if table.size)
    return any(lag and lag.is_sure and lag.steps > 0 for lag in lags)


def _timeliness(growth: Growth, labels: Labels) -> Timeliness:
    judged = (timeliness(dim, labels.get(dim, pd.RangeIndex(0))) for dim in growth.dims)
    return max(judged, default=Timeliness.NONE)


def is_time(growth: Growth, labels: Labels) -> bool:
    """Tell whether what grows carries a state, or is labelled as time."""
    return growth.meets(growth.ties.recurrent) or _timeliness(growth, labels) > Timeliness.UNIT


def has_text_labels(growth: Growth, labels: Labels) -> bool:
    """Tell whether a dimension that grows names groups."""
    own = (labels[dim] for dim in growth.dims if dim in labels)
    return not all(is_ordered_kind(as_times(index)) for index in own)


def other_dims(trial: Growth, growth: Growth) -> set[str]:
    """Name the dimensions that would grow in a trial, and do not otherwise."""
    return set(trial.dims) - set(growth.dims)
