"""Whether new rows would come out otherwise if they followed the fitted ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.comparing import disagreement
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.errors import ConfregError, ModelError
from pymc_confreg.forecasting.checks import check_past
from pymc_confreg.forecasting.futures import feature_of, lag_of
from pymc_confreg.forecasting.lags import Outcome, as_table
from pymc_confreg.forecasting.new_rows import NewRows, Reading
from pymc_confreg.forecasting.statistics import Statistic
from pymc_confreg.forecasting.stretching import Stretching
from pymc_confreg.forecasting.suspects import longer_model

_IN_TIME = (Reading.NEXT, Reading.LATER, Reading.MIXED)


class Memory:
    """Compares two readings of some rows: on their own, and as the next ones of the fit."""

    def __init__(self, rows: NewRows, statistics: Sequence[Statistic]) -> None:
        self.rows = rows
        self.statistics = statistics
        self.growth = rows.growth
        self.ties = rows.ties
        self.graph = rows.graph

    @cached_property
    def exists(self) -> bool:
        """Whether the two readings differ."""
        growth, ties = self.growth, self.ties
        if self.rows.effects:
            is_carried = growth.meets(ties.recurrent | ties.shifted | ties.joint)
            return is_carried or growth.meets(ties.counted) or self.has_arrays or self.has_lags
        if not (self._may_link_rows or self.has_arrays or self.has_lags):
            return False
        longer = self._longer()
        if longer is None:
            return self._surely_links_rows
        if gaps := [gap for _, gap in longer.open_gaps()]:
            # Data that was not replaced belongs to the old rows, unless the labels say otherwise.
            return self.rows.reading != Reading.UNKNOWN or not any(gap.is_of_data for gap in gaps)
        has_series = any(self.graph.series_axis(one) is not None for one in longer.grown)
        if longer.futures.fed_back or has_series or growth.meets(ties.joint):
            return True
        return self._differs_alone(longer)

    @cached_property
    def has_arrays(self) -> bool:
        """Whether a NumPy array runs along the rows, so that ``data=`` cannot replace it."""
        inputs = {variable for variable in self.growth.variables if variable.owner is None}
        return bool(inputs - self.graph.data)

    @cached_property
    def has_lags(self) -> bool:
        """Whether the rows read earlier observations."""
        graph, growth, values = self.graph, self.growth, self.rows.fitted.values
        data = graph.sources(self.rows.formulas) & graph.data & growth.variables
        outcomes = [
            Outcome(variable, axis, as_table(values(variable), axis).astype(float))
            for variable in graph.observed
            for axis in growth.of(variable) or range(variable.ndim)
        ]
        tables = [as_table(values(one), axis) for one in data for axis in growth.of(one)]
        lags = (lag_of(table, j, outcomes) for table in tables for j in range(table.shape[1]))
        is_lagged = any(lag and lag.is_sure and lag.steps for lag in lags)
        is_derived = any(feature_of(one, range(one.shape[1]), outcomes) for one in tables)
        return is_lagged or is_derived or bool(data & graph.outcome_data())

    @property
    def _may_link_rows(self) -> bool:
        ties = self.ties
        looked_up = {suspect.rows for suspect in ties.suspects if suspect.axis in self.growth}
        linked = ties.recurrent | ties.shifted | ties.counted | ties.joint | ties.gathered
        return self.growth.meets(linked | looked_up)

    @property
    def _surely_links_rows(self) -> bool:
        """Judge by the operations alone, where no forecast of these rows can be built."""
        ties = self.ties
        if self.growth.meets(ties.recurrent) or self.has_lags:
            return True
        # An operation with no rule, such as a softmax, is taken to treat all rows alike.
        unknown = {one for node in ties.unknown for one in (*node.inputs, *node.outputs)}
        shifted = {axis for axis in ties.shifted if axis.of not in unknown}
        return self.rows.reading in _IN_TIME and self.growth.meets(shifted | ties.counted)

    def _longer(self) -> Stretching | None:
        """Build the model that a forecast of these rows would use; None if there is none."""
        rows, along_rows = self.rows, self.growth.variables
        names = [name for name in rows.names if self.graph.root(name) in along_rows]
        names = names or [v.name for v in self.graph.model.observed_RVs if v in along_rows]
        try:
            horizon = rows.as_next(in_time=False).horizon(self.ties, names, rows.dim)
            longer = longer_model(rows.fitted, self.ties, replace(horizon, trusts_operations=True))
            if not any(longer.open_gaps()):
                check_past(longer, longer.values)
        except ConfregError:
            return None
        return longer

    def _differs_alone(self, longer: Stretching) -> bool:
        rows = self.rows
        # Statistics are judged elsewhere, so both readings get the fitted ones.
        kept = {one.variable: rows.fitted.values(one.variable) for one in self.statistics}
        posterior = rows.provenance.trace.posterior
        bound = BoundModel(self.graph, posterior, rows.data, rows.request.sample_vars, rows.names)
        alone = Reference(bound.values.point, kept)
        for _, formula in longer.formulas:
            for parameter in longer.parameters(formula):
                fitted, axes = longer.twins[parameter], longer.growing_axes(parameter)
                if len(axes) != 1 or any(longer.read_by(parameter)):
                    continue
                after = np.take(longer.values(parameter), axes[0].new, axes[0].axis)
                try:
                    if disagreement(alone(fitted), after, [fitted], self.graph.leaves):
                        return True
                except ModelError:
                    return rows.reading != Reading.UNKNOWN
        return False
