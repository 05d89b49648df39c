"""``data=`` alone: the fitted model at other rows. Nothing fitted to an old row goes to a new one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.data import ModelData, given_labels, replaced_data, same
from pymc_confreg.binding.graph import is_set_by_do
from pymc_confreg.binding.provenance import Provenance
from pymc_confreg.errors import ModelError
from pymc_confreg.forecasting.answer import TIME
from pymc_confreg.forecasting.axes import time_axis_of
from pymc_confreg.forecasting.growth import Axis, Growth, Ties
from pymc_confreg.forecasting.horizon import NextRows
from pymc_confreg.forecasting.request import Request
from pymc_confreg.forecasting.ties import axes_of
from pymc_confreg.layout.calendar import are_later, follows
from pymc_confreg.layout.labels import positions


class Reading(Enum):
    """What the labels of the new rows make them."""

    OLD = auto()  # The fitted rows, or some of them: a what-if.
    NEXT = auto()  # Those that follow the fitted rows: a forecast.
    LATER = auto()  # Later ones, after a gap.
    MIXED = auto()  # Fitted rows and new ones.
    OTHER = auto()  # Unrelated ones.
    UNKNOWN = auto()  # There are no labels.


class NewRows:
    """How a call's data, or what ``pm.set_data`` has left in the model, differs from the fit's.

    Attributes
    ----------
    data : ModelData
        The new data.
    fitted : BoundModel
        The model at the data of the fit.
    changed : set of Variable
        The ``pm.Data`` that differs.
    unrecorded : set of Variable
        Those of them whose fitted values are lost.
    """

    def __init__(self, provenance: Provenance, names: Sequence[str], request: Request) -> None:
        self.provenance = provenance
        self.graph = graph = provenance.graph
        self.names = names
        self.request = request
        self.given: Mapping[str, Any] = request.data
        coords = {dim: index for dim, index in request.coords.items() if dim in graph.model.coords}
        self.data = replaced_data(graph, provenance.own, self.given, coords)
        self.formulas = self._formulas()
        self.fitted = self._at_fitted_data()
        self.unrecorded = self._unrecorded()
        differences = self.data.differences(self.fitted.data)
        self.changed = {graph.model[name] for name in differences} | self.unrecorded
        self.ties = Ties(graph, self.fitted.values)

    def _formulas(self) -> list[Variable]:
        """List the flat graphs that are computed: the variables, and those drawn on the way."""
        graph = self.graph
        stored = list(self.provenance.trace.posterior or ())
        pending = [graph.root(name) for name in self.names]
        formulas: list[Variable] = []
        while pending:
            formulas.append(pending.pop())
            for variable in graph.sources(formulas[-1:]) & graph.random:
                is_read = variable in graph.free and variable.name in stored
                is_drawn = not is_read or variable.name in self.request.sample_vars
                if is_drawn and graph.definition(variable) not in (*formulas, *pending):
                    pending.append(graph.definition(variable))
        return formulas

    def _at_fitted_data(self) -> BoundModel:
        provenance = self.provenance

        def bound(data: ModelData) -> BoundModel:
            return BoundModel(
                self.graph, provenance.trace.posterior, data, self.request.sample_vars
            )

        fitted = bound(provenance.fitted)
        if provenance.fitted.differences(provenance.own) and not provenance.is_the_fitted_model:
            # A separate forecast model may use the names of the fit for data of another form.
            try:
                for formula in self.formulas:
                    fitted.values(formula)
            except ModelError:
                return bound(provenance.own)
        return fitted

    def _unrecorded(self) -> set[Variable]:
        """Find the data that has changed, to judge by the Deterministics in the trace."""
        provenance, graph = self.provenance, self.graph
        roots = [graph.model[name] for name in self.names]
        unrecorded = set(provenance.resized_unrecorded)
        for variable in provenance.contradicted(roots, self.fitted.data):
            data = graph.sources([graph.flat(variable)]) & graph.data
            lost = {one for one in data if one.name not in provenance.recorded}
            if not lost and provenance.is_overwritten(variable):
                lost = data
            if not lost and provenance.is_the_fitted_model:
                provenance.require_same_model([variable])
            unrecorded |= lost
        return unrecorded

    @cached_property
    def relabelled(self) -> set[str]:
        """The dimensions whose labels are not those of the fit."""
        before, after = self.fitted.data.labels, self.data.labels
        return {dim for dim in after if dim not in before or not after[dim].equals(before[dim])}

    @cached_property
    def is_different(self) -> bool:
        """Whether anything differs from the fit."""
        if self.changed or self.relabelled or TIME in self.request.coords:
            return True
        return bool(self.provenance.other_observations(self.data))

    @cached_property
    def resized(self) -> list[Axis]:
        """The axes of data, and the dimensions, whose length or labels have changed."""
        axes = [Axis(dim) for dim in sorted(self.relabelled)]
        for variable in self.changed:
            before, after = (data.values[variable.name] for data in (self.fitted.data, self.data))
            lengths = enumerate(zip(before.shape, after.shape, strict=True))
            axes += [Axis(variable, i) for i, (old, new) in lengths if old != new]
        return axes

    @cached_property
    def growth(self) -> Growth:
        """All axes that run along the rows of the variables, or else of the observations."""
        graph = self.graph
        for formula in self.formulas:
            self.ties.explore(formula)
        for variables in ([*map(graph.root, self.names)], graph.model.observed_RVs):
            axes = filter(None, map(self._row_axis, variables))
            growth = Growth(self.ties, dict.fromkeys(axes, 1))
            if growth.meets(self.resized) or growth.variables & self.changed:
                return growth
        is_moved = TIME in self.request.coords or self.provenance.other_observations(self.data)
        return growth if is_moved else Growth(self.ties, {})

    def _row_axis(self, variable: Variable) -> Axis | None:
        labels, stated = self.fitted.data.labels, self.request.time_dim
        axis = time_axis_of(variable, self.ties, labels, stated, self.resized)
        return axis or max(axes_of(variable), key=self.ties.length, default=None)

    @cached_property
    def dim(self) -> str:
        """The dimension of the rows, or the name that stands in for one."""
        dims = sorted(self.growth.dims, key=lambda dim: dim not in self.relabelled)
        return dims[0] if dims else TIME

    @cached_property
    def old_labels(self) -> pd.Index:
        """The labels of the fitted rows."""
        numbers = pd.RangeIndex(self.ties.length(next(iter(self.growth.given))))
        return self.fitted.data.labels.get(self.dim, numbers)

    @cached_property
    def count(self) -> int:
        """The number of new rows."""
        if self.labels is not None:
            return len(self.labels)
        first = self.ties.length(next(iter(self.growth.given)))
        for axis in self.resized:
            if axis in self.growth and not isinstance(axis.of, str):
                new = self.data.values[axis.of.name].shape[axis.number]
                return first + new - self.ties.length(axis)
        return len(self.data.labels.get(self.dim, range(first)))

    @cached_property
    def labels(self) -> pd.Index | None:
        """The labels of the new rows, if they have been given any."""
        given = given_labels(self.graph, self.given, self.request.coords).get(self.dim)
        if given is None and self.dim in self.provenance.fitted.lengths:
            given = self.provenance.own.labels.get(self.dim)
        if given is None or given.equals(self.old_labels):
            return given
        # Rows that are merely numbered afresh are not the first fitted rows.
        is_numbering = given.equals(pd.RangeIndex(len(given)))
        is_extended = given[: len(self.old_labels)].equals(self.old_labels)
        return None if is_numbering and not (is_extended and self.begins_with_fitted) else given

    @cached_property
    def begins_with_fitted(self) -> bool:
        """Whether all data along the rows has its fitted values first, and then more."""
        for name, values in self.along_rows.items():
            past = self.fitted.data.values[name]
            if values.size <= past.size or not same(values[tuple(map(slice, past.shape))], past):
                return False
        return True

    @cached_property
    def reading(self) -> Reading:
        """What the new rows are."""
        if not self.growth.rows:
            return Reading.OLD
        old, new = self.old_labels, self.labels
        if new is not None and new.equals(old):
            return Reading.OLD
        if new is None:
            is_intervention = self.changed and all(map(is_set_by_do, self.changed))
            is_what_if = is_intervention and not (self.given or self.resized)
            return Reading.OLD if is_what_if else Reading.UNKNOWN
        is_old = positions(new, old.unique(), self.dim) >= 0
        if is_old.any():
            return Reading.OLD if is_old.all() else Reading.MIXED
        if not are_later(old, new):
            return Reading.OTHER
        return Reading.NEXT if follows(old, new) else Reading.LATER

    @cached_property
    def effects(self) -> list[Variable]:
        """The variables of the trace that have an entry for each fitted row, and are read."""
        read = self.graph.sources(self.formulas) & self.growth.variables
        return [
            one for one in self.graph.model.free_RVs if one in read and self.fitted.reads_trace(one)
        ]

    @cached_property
    def along_rows(self) -> dict[str, Any]:
        """The new values of the data that runs along the rows."""
        variables = self.growth.variables & self.graph.data
        return {
            variable.name: self.data.values[variable.name]
            for variable in variables
            if variable.name not in self.data.stale
            and (variable in self.changed or variable.name in self.given)
        }

    @property
    def unfitted_count(self) -> int:
        """The number of rows, less those that are fitted ones over again."""
        if self.labels is not None:
            return int((positions(self.labels, self.old_labels.unique(), self.dim) < 0).sum())
        is_extended = bool(self.along_rows) and self.begins_with_fitted
        return self.count - len(self.old_labels) * is_extended

    @property
    def extends_fitted(self) -> bool:
        """Whether the rows are all the fitted ones, and then those that follow them."""
        old, labels = self.old_labels, self.labels
        if labels is None or not labels[: len(old)].equals(old):
            return False
        later = labels[len(old) :]
        return not are_later(old, later) or follows(old, later)

    def as_next(self, in_time: bool) -> NextRows:
        """Read the rows as the next ones. Other data that has changed is a scenario."""
        others = {v.name: self.data.values[v.name] for v in self.changed - self.growth.variables}
        left_over = {variable.name for variable in self.graph.outcome_data()} - self.given.keys()
        data = {
            name: values
            for name, values in (self.along_rows | others).items()
            if name not in left_over
        }
        coords = {} if self.labels is None else {self.dim: self.labels}
        return NextRows(self.fitted, self.count, data, coords, in_time)

    def overlaid(self) -> ModelData:
        """Return the fitted data, with the new values in the old rows that they are labelled as."""
        assert self.labels is not None
        found = positions(self.labels, self.old_labels, self.dim)
        values = dict(self.data.values)
        for variable in self.growth.variables & self.graph.data:
            (axis, *_) = self.growth.of(variable)
            values[variable.name] = self.fitted.data.values[variable.name].copy()
            if variable.name in self.along_rows:
                np.moveaxis(values[variable.name], axis, 0)[found] = np.moveaxis(
                    self.along_rows[variable.name], axis, 0
                )
        return replace(self.fitted.data, values=values)
