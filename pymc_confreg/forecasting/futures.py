"""The new rows of an array: earlier observations fed back, values given, or a plain pattern."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.reference import EvaluationError, Reference
from pymc_confreg.forecasting.features import is_made_from
from pymc_confreg.forecasting.lags import Lag, Outcome, as_table, find_lag
from pymc_confreg.forecasting.longer import BUILD_IT, Gap, LongerModel
from pymc_confreg.forecasting.patterns import AmbiguousError, find_pattern

IN_THE_MODEL = (
    "Put the observations in one pm.Data, and compute the feature from it in the model, as in "
    "d[:-1] beside observed=d[1:]."
)
# In a wider panel, a column is held against its own series alone.
_MOST_SERIES_CROSSED = 16
# Functions of the observations are looked for in this many columns, evenly spread.
_MOST_COLUMNS_SEARCHED = 64
_VALUES_SHOWN = 3


class NoFutureError(Exception):
    """The new rows of an array are unknown."""

    def __init__(self, reason: str, is_of_data: bool = True) -> None:
        self.gap = Gap(reason, is_of_data)


class Futures:
    """Continues the arrays of a model.

    ``time_axes`` has the axis of time of each observed variable that may be fed back, and
    ``remembered`` the variables whose rows reach later rows.
    """

    def __init__(
        self, longer: LongerModel, time_axes: dict[Variable, int], remembered: set[Variable]
    ) -> None:
        self.longer = longer
        self.graph = longer.graph
        self.time_axes = time_axes
        self.remembered = remembered
        self.outcome_data = self.graph.outcome_data()
        self.fed_back: set[Variable] = set()

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        """The observations of the fit."""
        return [
            Outcome(variable, axis, as_table(self.longer.values(variable), axis).astype(float))
            for variable, axis in self.time_axes.items()
        ]

    def of_observations(self, variable: Variable, axis: int, count: int) -> Variable | None:
        """Continue a variable that holds observations by the way in which the model computes it."""
        sources = self.graph.sources([variable]) & self.outcome_data
        if not sources or not self.graph.is_computed_from_data(variable):
            return None
        try:
            table = as_table(self._scrambled(variable), axis)
            outcomes = self._scrambled_outcomes
        except EvaluationError:
            return None
        lags = {j: lag for j in range(table.shape[1]) if (lag := lag_of(table, j, outcomes))}
        if len(lags) < table.shape[1]:
            return None
        self.fed_back |= sources
        return self._joined(variable, axis, np.zeros((count, len(lags))), lags)

    @functools.cached_property
    def _scrambled(self) -> Reference:
        """Evaluate the model with random outcome data, in which nothing is equal by accident."""
        rng = np.random.default_rng(0)
        values = self.longer.values
        given: dict[Variable, Array] = {}
        for data in self.outcome_data:
            if data.dtype.startswith("float"):
                given[data] = rng.uniform(0.1, 0.9, values.shape(data))
            else:
                given[data] = rng.integers(1 << 30, size=values.shape(data))
        return Reference(values.point, given)

    @functools.cached_property
    def _scrambled_outcomes(self) -> list[Outcome]:
        outcomes = []
        for variable, axis in self.time_axes.items():
            table = as_table(self._scrambled(self.graph.observations(variable)), axis)
            outcomes.append(Outcome(variable, axis, table.astype(float), is_scrambled=True))
        return outcomes

    def of_array(
        self,
        variable: Variable,
        axis: int,
        count: int,
        given: Array | None,
        times: pd.Index | None = None,
    ) -> Variable:
        """Return a constant or a ``pm.Data`` with ``count`` more rows, which may be ``given``."""
        table = as_table(self.longer.values(variable), axis)
        lags = self.lags(variable, table, is_given=given is not None)
        others = [j for j in range(table.shape[1]) if j not in lags]
        if others and variable in self.outcome_data and not self._holds_features(lags):
            raise NoFutureError(
                f"it reads the observations in {variable.name!r} in another form than the one "
                "that is observed, so they cannot be fed back. Take both the lags and observed= "
                "as slices of one expression: observe levels rather than differences, and sort a "
                "long panel by time.",
                is_of_data=False,
            )
        if count > 1:
            self.refuse_features_of_outcomes(variable, table, others)
        if given is not None:
            return self._joined(variable, axis, as_table(given, axis), lags)
        if others and variable in self.graph.data:
            raise NoFutureError(
                f"it depends on {variable.name!r}, which has no future values. Pass "
                f"data={{{variable.name!r}: <its next {count} values>}}."
            )
        future = np.zeros((count, table.shape[1]))
        future[:, others] = self._by_pattern(variable, table[:, others], count, times)
        return self._joined(variable, axis, future, lags)

    def _holds_features(self, lags: dict[int, Lag]) -> bool:
        """Tell a table of covariates and observations from observations that were transformed."""
        return any(lag.steps == 0 for lag in lags.values())

    def lags(self, variable: Variable, table: Array, is_given: bool) -> dict[int, Lag]:
        """Find the columns of an array that are earlier observations."""
        lags = {}
        for column in range(table.shape[1]):
            lag = lag_of(table, column, self.outcomes)
            if lag and lag.is_sure and self._feeds_back(variable, table[:, column], lag, is_given):
                lags[column] = lag
        if lags:
            self.fed_back.add(variable)
            names = ", ".join(sorted({repr(lag.outcome.variable.name) for lag in lags.values()}))
            self.longer.notes.append(
                f"{sentence(describe(variable, table))} holds observations of {names}, so the "
                "forecast's own values are fed back in their place."
            )
        return lags

    def _feeds_back(self, variable: Variable, values: Array, lag: Lag, is_given: bool) -> bool:
        if variable in self.outcome_data:
            return True
        steps = np.diff(values.astype(float))
        if lag.steps == 0:
            return variable in self.remembered and not np.allclose(steps, steps[0])
        if is_counter(values) and not is_given:
            raise NoFutureError(
                f"{describe(variable, values)} counts the rows, and also equals earlier "
                f"observations. If it is time, use pt.arange. If it is a lag: {IN_THE_MODEL}"
            )
        return not is_counter(values)

    def refuse_features_of_outcomes(
        self, variable: Variable, table: Array, columns: list[int]
    ) -> None:
        """Refuse columns that were computed from earlier observations outside the model."""
        if found := feature_of(table, columns, self.outcomes):
            column, outcome = found
            raise NoFutureError(
                f"{describe(variable, table[:, column])} was computed from earlier observations "
                f"of {outcome.variable.name!r}, so its future is not known beforehand. "
                f"{IN_THE_MODEL}",
                is_of_data=False,
            )

    def _by_pattern(
        self, variable: Variable, table: Array, count: int, times: pd.Index | None
    ) -> Array:
        future = np.empty((count, table.shape[1]))
        words = []
        for column, values in enumerate(table.T):
            try:
                pattern = find_pattern(values, count, times)
            except AmbiguousError as error:
                raise NoFutureError(
                    f"{describe(variable, values)} is {error}. {BUILD_IT}"
                ) from None
            if pattern is None:
                raise NoFutureError(
                    f"it uses {describe(variable, values)}, which is neither a straight line nor "
                    f"a repeat seen three times. {BUILD_IT} Or wrap the array in pm.Data and pass "
                    "its future in data=; the trace stays valid. But if it is made from the "
                    f"observations, do neither: {IN_THE_MODEL}"
                )
            future[:, column] = pattern.future
            words.append(pattern.words)
        if words:
            how = " or ".join(dict.fromkeys(words))
            self.longer.notes.append(
                f"{sentence(describe(variable, table))} is continued as {how}."
            )
        return future

    def _joined(
        self, variable: Variable, axis: int, future: Array, lags: dict[int, Lag]
    ) -> Variable:
        """Append a (row, column) table to a variable, with the columns in ``lags`` fed back."""
        count, n_columns = future.shape
        is_float = variable.dtype.startswith("float")
        known = [j for j in range(n_columns) if j not in lags]
        values = future if is_float else np.round(future)
        parts = [pt.as_tensor(values[:, known].astype(variable.dtype))] if known else []
        order = list(known)
        groups: dict[tuple[Variable, int], list[int]] = {}
        for column, lag in lags.items():
            groups.setdefault((lag.outcome.variable, lag.steps), []).append(column)
        for columns in groups.values():
            parts.append(self._lagged([lags[j] for j in columns], count).astype(variable.dtype))
            order += columns
        table = pt.concatenate(parts, 1)
        if order != sorted(order):
            table = table[:, np.argsort(order)]
        others = np.delete(self.longer.values.shape(variable), axis).tolist()
        rows = pt.moveaxis(table.reshape((count, *others)), 0, axis)
        fitted = self.graph.flat(variable) if variable in self.graph.leaves else variable
        return pt.concatenate([fitted, rows], axis)

    def _lagged(self, lags: list[Lag], count: int) -> Variable:
        """Take the next rows of some columns of an outcome, all at one lag."""
        outcome, steps = lags[0].outcome, lags[0].steps
        old, n_columns = outcome.table.shape
        grown = self.longer.outcome(outcome.variable, outcome.axis, count - steps)
        if not grown.rows.are_appended:
            raise NoFutureError(
                f"earlier observations of {outcome.variable.name!r} feed back, but its new rows "
                "do not all follow the fitted ones. Sort the rows by time.",
                is_of_data=False,
            )
        table = pt.moveaxis(grown.whole, outcome.axis, 0).reshape((-1, n_columns))
        table = table[old - steps : old - steps + count]
        columns = [lag.column for lag in lags]
        return table if columns == list(range(n_columns)) else table[:, np.array(columns)]


def _near(outcome: Outcome, column: int) -> tuple[Outcome, int]:
    """Narrow a wide outcome to the series that a column may belong to. Also give its offset."""
    near = near_series(outcome.table.shape[1], column)
    if len(near) == outcome.table.shape[1]:
        return outcome, 0
    return replace(outcome, table=outcome.table[:, near.start : near.stop]), near.start


def near_series(n_series: int, column: int) -> range:
    """List the series of an outcome that a column of features may belong to."""
    if n_series <= _MOST_SERIES_CROSSED:
        return range(n_series)
    own = column % n_series
    return range(own, own + 1)


def searched(columns: Sequence[int]) -> Sequence[int]:
    """Pick the columns in which to look for functions of the observations."""
    return columns[:: 1 + len(columns) // _MOST_COLUMNS_SEARCHED]


def lag_of(table: Array, column: int, outcomes: list[Outcome]) -> Lag | None:
    """Find the earlier observations that a column holds."""
    narrowed = {outcome.variable: (outcome, *_near(outcome, column)) for outcome in outcomes}
    lag = find_lag(table[:, column], [near for _, near, _ in narrowed.values()], column)
    if lag is None:
        return None
    outcome, _, offset = narrowed[lag.outcome.variable]
    return replace(lag, outcome=outcome, column=lag.column + offset)


def feature_of(
    table: Array, columns: Sequence[int], outcomes: list[Outcome]
) -> tuple[int, Outcome] | None:
    """Find one of some columns that was computed from earlier observations."""
    for column in searched(columns):
        for outcome in outcomes:
            if is_made_from(table[:, column], _near(outcome, column)[0], from_lag=1):
                return column, outcome
    return None


def is_counter(values: Array) -> bool:
    """Tell whether a vector counts its rows."""
    return bool((np.diff(values.astype(float)) == 1).all() and values[0] == np.round(values[0]))


def describe(variable: Variable, values: Array) -> str:
    """Name an array so that its author can find it."""
    if variable.name:
        return f"the data {variable.name!r}"
    column = values if values.ndim == 1 else values[:, np.argmax(np.ptp(values * 1.0, axis=0))]
    first = ", ".join(f"{float(value):.4g}" for value in column[:_VALUES_SHOWN])
    return f"the NumPy array of {len(values)} rows that runs {first}, ..., {float(column[-1]):.4g}"


def sentence(words: str) -> str:
    """Begin with a capital."""
    return words[0].upper() + words[1:]
