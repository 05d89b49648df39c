"""``future=``: the user's own longer model, with the fitted variables in its past."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.data import own_data, same, stored_value
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.compilation.inlining import copied
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.compilation.settings import length_inputs
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.forecasting.boundaries import has_sine_basis
from pymc_confreg.forecasting.futures import (
    IN_THE_MODEL,
    Futures,
    NoFutureError,
    describe,
    is_counter,
    lag_of,
)
from pymc_confreg.forecasting.lags import Outcome, as_table
from pymc_confreg.forecasting.leaks import Column, find_leak
from pymc_confreg.forecasting.longer import Grown, LongerModel, Rows, Target
from pymc_confreg.forecasting.matching import find_old_rows
from pymc_confreg.layout.calendar import check_rising
from pymc_confreg.layout.labels import is_time_like, positions

KNOWN_FEATURES = (
    "The new rows' features, as the model given in future= has them, are taken as known."
)
_FITTED_RANGE = "Fixed numbers, such as an HSGP's centre and boundary, keep their fitted values."
_WITH_NAN = (
    "make the placeholders NaN, in a plain array for observed=, and fill in no feature. Or put the "
    "feature in a pm.Data, and pass steps= with its future in data=."
)
_HSGP_NAME = "_hsgp_coeffs"
_ROUNDING = 1e-9
_SAME_CODE = "Build it with the same code as the fitted model, on the fitted rows and then the new."


class Pairing(LongerModel):
    """Copies the graph of the longer model, beside that of the fitted one.

    Attributes
    ----------
    partners : dict of Variable to Variable
        For the variables of the user's longer model, those at the same place in the fitted one.
    seeks_leaks : bool
        Whether to refuse features that only seem to be made from the placeholders.
    """

    remedy = (
        "Scale and centre features by numbers that come from the fitted rows alone, and let no "
        "row depend on later ones."
    )

    def __init__(
        self, bound: BoundModel, future: pm.Model, names: Sequence[str], seeks_leaks: bool
    ) -> None:
        super().__init__(bound)
        self.seeks_leaks = seeks_leaks
        self.future = ModelGraph(future)
        self.labels = own_data(self.future).labels
        self.partners: dict[Variable, Variable] = {}
        self.rebuilt: set[Variable] = set()
        self._places: dict[tuple[int, int], Array] = {}
        # Copies that are computed from something longer than in the fit.
        self._lengthened: set[Variable] = set()
        for name in names:
            if name not in future.named_vars:
                raise ModelError(f"The model given in future= has no {name!r}. {_SAME_CODE}")
            self._pair(self.future.root(name), self.graph.root(name))
        self.futures = Futures(self, self._outcome_axes(), self._remembered())
        for name in names:
            variable = self(self.future.root(name))
            axes = self.growing_axes(variable)
            if len(axes) != 1:
                raise ModelError(
                    f"{name!r} has shape {self.values.shape(self.graph.root(name))} in the fitted "
                    f"model and {self.values.shape(variable)} in future=, but it must be longer "
                    f"along exactly one axis. {_SAME_CODE}"
                )
            self.targets[name] = Target(variable, axes[0])
        self.complete()
        self.notes.append(KNOWN_FEATURES)

    def _pair(self, later: Variable, fitted: Variable) -> None:
        """Go down both graphs together, as far as they are alike."""
        pending = [(later, fitted)]
        while pending:
            later, fitted = pending.pop()
            if later in self.partners:
                continue
            if later in self.future.leaves:
                fitted = self.graph.model.named_vars.get(later.name)
                if fitted not in self.graph.leaves:
                    continue
                if later in self.future.random and fitted in self.graph.random:
                    pending.append((self.future.definition(later), self.graph.definition(fitted)))
            elif _are_alike(later, fitted) and fitted not in self.graph.leaves:
                pending += zip(later.owner.inputs, fitted.owner.inputs, strict=True)
            elif later.owner and isinstance(later.owner.op, Alloc):
                # PyMC broadcasts the parameters of a variable whose placeholders are NaN.
                pending.append((later.owner.inputs[0], fitted))
            elif later.owner or fitted.owner:
                self.rebuilt.add(later)
                sources = self.future.sources([later])
                pending += [(source, source) for source in sources]
            self.partners[later] = fitted

    def _observations(self, variable: Variable) -> Array | None:
        """Return an observed variable's values in the longer model, if only their shape."""
        later = self.future.model.named_vars.get(variable.name)
        if later not in self.future.observed:
            return None
        if later in self.future.gappy:
            return Reference()(later)
        return Reference()(self.future.observations(later))

    def _outcome_axes(self) -> dict[Variable, int]:
        axes: dict[Variable, int] = {}
        for variable in self.graph.model.named_vars.values():
            later = self._observations(variable) if variable in self.graph.observed else None
            grew = [] if later is None else _longer_axes(self.values.shape(variable), later.shape)
            if len(grew) == 1:
                axes[variable] = grew[0]
        return axes

    def _remembered(self) -> set[Variable]:
        """Take all arrays as read by later rows: a placeholder must never be taken as known."""
        return set(self.partners.values())

    def places(self, old: int, length: int) -> Array:
        """Find the fitted rows by their labels and their features."""
        if (old, length) not in self._places:
            self._places[old, length] = find_old_rows(
                old, length, self._tables(old, length), self._by_labels(old, length)
            )
        return self._places[old, length]

    def _tables(self, old: int, length: int) -> list[tuple[Array, Array]]:
        """Pair the arrays that have an axis which grew from ``old`` to ``length``."""
        tables = []
        outcome_data = self.graph.outcome_data()
        for later, fitted in self.partners.items():
            if later.owner or fitted.owner or fitted in outcome_data or not _is_array(later):
                continue
            before, after = self.values(fitted), stored_value(later)
            grew = _longer_axes(before.shape, after.shape)
            if len(grew) == 1 and (before.shape[grew[0]], after.shape[grew[0]]) == (old, length):
                tables.append((as_table(before, grew[0]), as_table(after, grew[0])))
        return tables

    def _by_labels(self, old: int, length: int) -> Array | None:
        for dim, fitted in self.bound.data.labels.items():
            later = self.labels.get(dim, pd.Index([]))
            if (len(fitted), len(later)) == (old, length) and later.is_unique:
                found = positions(fitted, later, dim)
                if (found >= 0).all():
                    return found
        return None

    def check_labels(self) -> None:
        """Refuse other labels for the fitted rows, and times that are out of order."""
        sources = self.graph.leaves.intersection(self.twins.values())
        names = [*self.targets, *(variable.name for variable in sources)]
        for dim in {dim for name in names for dim in self.graph.dims(name)} & self.labels.keys():
            fitted, later = self.bound.data.labels.get(dim), self.labels[dim]
            if fitted is None or len(later) < len(fitted):
                continue
            is_longer = len(later) > len(fitted)
            places = self.places(len(fitted), len(later)) if is_longer else np.arange(len(later))
            is_numbering = is_longer and later.equals(pd.RangeIndex(len(later)))
            if not is_numbering and not later[places].equals(fitted):
                raise ModelError(
                    f"In future=, the fitted rows have other labels of {dim!r}: "
                    f"{listing(later[places], 3)} for {listing(fitted, 3)}. {_SAME_CODE}"
                )
            if is_longer and later.is_unique and is_time_like(dim, later):
                check_rising(later, dim)

    def define(self, variable: Variable) -> Variable:
        """Copy the longer model's definition."""
        return self(self.future.definition(self.future.model[variable.name]))

    def outcome(self, variable: Variable, axis: int, count: int) -> Grown:
        """Return an observed variable, which the longer model must have enough rows of."""
        later = self.future.model[variable.name]
        self._pair(later, variable)
        self(later)
        if len(self.grown[variable].rows.new) < count:
            raise NoFutureError(f"it reads more rows of {variable.name!r} than future= has.")
        return self.grown[variable]

    def resolve(self, variable: Variable) -> Variable:
        """Return the copy of a variable."""
        longer = super().resolve(variable)
        self._note_twin(longer, variable)
        return longer

    def _note_twin(self, longer: Variable, later: Variable) -> None:
        if later in self.partners:
            self.twins.setdefault(longer, self.partners[later])

    def stand_in(self, variable: Variable) -> Variable | None:
        """Put the fitted variables in the past of the longer model's inputs."""
        fitted = self.partners.get(variable)
        if variable in self.future.leaves and fitted is None:
            raise ModelError(
                f"The model given in future= has {variable.name!r}, which is no such variable of "
                f"the fitted model. {_SAME_CODE}"
            )
        if variable in self.future.random:
            return self._random(variable, fitted)
        if fitted is None or not _is_array(variable):
            return None
        if not self.future.is_computed_from_data(variable):
            return self._unlike(variable, fitted)
        is_outcome = not self.future.outcome_data().isdisjoint(self.future.sources([variable]))
        if variable.owner and not is_outcome:
            return self._unlike(variable, fitted)
        values = Reference()(variable)
        try:
            longer = self._array(variable, fitted, values)
        except NoFutureError as error:
            longer = self.gap(fitted, values.shape, error.gap)
        return longer

    def _unlike(self, variable: Variable, fitted: Variable) -> Variable | None:
        """Refuse a part that is built otherwise than in the fit, if it brings numbers of its own."""
        if variable not in self.rebuilt:
            return None
        old = [one.data for one in self.graph.upstream([fitted]) if isinstance(one, Constant)]
        for one in self.future.upstream([variable]):
            is_number = isinstance(one, Constant) and one not in self.partners and _is_array(one)
            is_feature = is_number and (one.ndim or one.dtype.startswith("float"))
            if is_feature and not any(same(one.data, values) for values in old):
                raise ModelError(
                    f"The model given in future= is built otherwise than the fitted one, at "
                    f"{variable.owner.op}. {_SAME_CODE} Use arrays or a scan in place of a Python "
                    "loop over the rows."
                )
        return None

    def _random(self, later: Variable, fitted: Variable) -> Variable:
        before, after = self.values.shape(fitted), self._shape(later, fitted)
        if len(before) != len(after) or np.less(after, before).any():
            raise ModelError(
                f"{later.name!r} has shape {before} in the fitted model and {after} in future=. "
                f"{_SAME_CODE}"
            )
        if before == after:
            return self.graph.flat(fitted)
        lengths = enumerate(zip(before, after, strict=True))
        whole = self.grow(fitted, [self.rows(i, old, n) for i, (old, n) in lengths if n > old])
        return whole

    def _shape(self, later: Variable, fitted: Variable) -> tuple[int, ...]:
        if (observations := self._observations(fitted)) is not None:
            return observations.shape
        if None not in later.type.shape:
            return later.type.shape
        dims = self.future.dims(later.name)
        if all(dim in self.labels for dim in dims):
            return tuple(len(self.labels[dim]) for dim in dims)
        return self.values.shape(self(self.future.definition(later)))

    def _array(self, later: Variable, fitted: Variable, values: Array) -> Variable | None:
        """Take an array's new rows as known, unless they are observations."""
        before = self.values(fitted)
        grew = _longer_axes(before.shape, values.shape)
        if len(grew) != 1:
            return None if later.owner else self._whole_array(later, fitted, values)
        (axis,) = grew
        rows = self.rows(axis, before.shape[axis], values.shape[axis])
        lagged = self.futures.of_observations(fitted, axis, len(rows.new))
        if lagged is not None or later.owner:
            return lagged
        values = self._recentred(before, values, rows) if axis == 0 else values
        return self._features(later, fitted, values, rows)

    def _whole_array(self, later: Variable, fitted: Variable, values: Array) -> Variable:
        """Take an input that has no single axis of rows as it is. Placeholders are left out."""
        before = self.values(fitted)
        is_placeholder = fitted in self.futures.outcome_data and values.shape == before.shape
        if fitted in self.graph.leaves and (is_placeholder or same(values, before)):
            return self.graph.flat(fitted)
        is_number = fitted not in self.graph.leaves and fitted.dtype.startswith("float")
        if is_number and values.shape == before.shape and self._has_hsgp:
            if not same(values, before):
                self.notes.append(_FITTED_RANGE)
            return _constant(before, later)
        return _constant(values, later)

    @functools.cached_property
    def _has_hsgp(self) -> bool:
        """Tell whether PyMC has computed numbers from the range of the rows, as for an HSGP."""
        is_named = any(_HSGP_NAME in variable.name for variable in self.graph.free)
        return is_named or has_sine_basis(self.partners.values(), self.values)

    def _recentred(self, before: Array, values: Array, rows: Rows) -> Array:
        """Put an HSGP's inputs back on their fitted centre."""
        if not (
            values.ndim == 2 and _is_centred(before) and _is_centred(values) and self._has_hsgp
        ):
            return values
        shifted = values + (before[0] - values[rows.old[0]])
        if not np.allclose(shifted[rows.old], before, atol=_ROUNDING * np.ptp(before)):
            return values
        self.notes.append(_FITTED_RANGE)
        shifted[rows.old] = before
        return shifted

    def _features(self, later: Variable, fitted: Variable, values: Array, rows: Rows) -> Variable:
        new = values.take(rows.new, rows.axis)
        longer = self.futures.of_array(fitted, rows.axis, len(rows.new), new)
        self._refuse_placeholders(fitted, as_table(values, rows.axis), rows)
        if fitted not in self.futures.fed_back:
            return _constant(values, later)
        if not rows.are_appended:
            raise NoFutureError("it has lags, but its new rows do not all follow the fitted ones.")
        # The past of the other columns must still be the longer model's own, to be compared.
        before = as_table(self.values(fitted), rows.axis)
        after = as_table(values, rows.axis)[: len(before)]
        lags = self.futures.lags(fitted, before, is_given=True)
        others = [j for j in range(before.shape[1]) if j not in lags]
        if not same(before[:, others], after[:, others]):
            raise NoFutureError(f"a table of features differs in the fitted rows. {_SAME_CODE}")
        return longer

    def _refuse_placeholders(self, fitted: Variable, table: Array, rows: Rows) -> None:
        """Refuse new rows that are not fed back, but were made from the placeholders."""
        before = as_table(self.values(fitted), rows.axis)
        lags = self.futures.lags(fitted, before, is_given=True)
        others = [j for j in range(table.shape[1]) if j not in lags]
        for column in others:
            lag = lag_of(table, column, self._longer_outcomes)
            is_lag = (
                lag is not None
                and 0 < lag.steps < len(rows.new)
                and not is_counter(table[:, column])
            )
            has_gaps = (
                np.isnan(table[rows.new, column]).any() and not np.isnan(before[:, column]).any()
            )
            if is_lag or has_gaps:
                raise NoFutureError(
                    f"{describe(fitted, before[:, column])} {'holds the placeholders' if is_lag else 'has NaN'} "
                    f"in its new rows. If it is made from the observations: {IN_THE_MODEL}",
                    is_of_data=False,
                )
        if self.seeks_leaks and len(rows.new) > 1:
            self._refuse_leaks(fitted, Column.all_of(table, rows), others)

    def _refuse_leaks(self, fitted: Variable, columns: list[Column], others: list[int]) -> None:
        """Refuse columns that may mix the placeholders with other data."""
        for name, outcome in self._placeholders.items():
            found = find_leak({j: columns[j] for j in others}, outcome)
            if found is not None:
                raise NoFutureError(
                    f"{describe(fitted, columns[found].fitted)} follows earlier observations of "
                    f"{name!r}, so its new rows may be made from the placeholders. If so: "
                    f"{IN_THE_MODEL} If not, show it: {_WITH_NAN}",
                    is_of_data=False,
                )

    @functools.cached_property
    def _placeholders(self) -> dict[str, list[Column]]:
        """The series of each longer outcome, with NaN where the user put it."""
        as_built = BoundModel(self.future, None, own_data(self.future))
        found = {}
        for outcome in self._longer_outcomes:
            name, axis, table = outcome.variable.name, outcome.axis, outcome.table
            if (later := self.future.model[name]) in self.future.gappy:
                table = as_table(as_built.observations(later), axis)
            rows = self.rows(axis, self.values.shape(outcome.variable)[axis], len(table))
            found[name] = Column.all_of(table, rows)
        return found

    @functools.cached_property
    def _longer_outcomes(self) -> list[Outcome]:
        """The observations of the longer model, placeholders included."""
        return [
            Outcome(variable, axis, as_table(values, axis).astype(float))
            for variable, axis in self.futures.time_axes.items()
            if (values := self._observations(variable)) is not None
        ]

    def leaf(self, variable: Variable) -> Variable:
        """Keep a constant or a length."""
        if variable in self.future.model.dim_lengths.values():
            self._lengthened.add(variable)
        return variable

    def node(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        """Copy a node. Where it runs along time, the statistics that it reads stay as fitted."""
        for longer, later in zip(inputs, node.inputs, strict=True):
            self._note_twin(longer, later)
        reads_more_rows = any(map(self.has_grown, inputs))
        if reads_more_rows:
            sizes = length_inputs(node)
            inputs = [
                source if i in sizes else self._as_fitted(source) for i, source in enumerate(inputs)
            ]
        outputs = copied(node, inputs).outputs
        if reads_more_rows or not self._lengthened.isdisjoint(inputs):
            self._lengthened.update(outputs)
        return outputs

    @property
    def fitted_along_rows(self) -> set[Variable]:
        """The variables of the fit that run along time, even if only a statistic reads them."""
        return {fitted for longer, fitted in self.twins.items() if self.has_grown(longer)}

    def _as_fitted(self, variable: Variable) -> Variable:
        if (
            variable not in self._lengthened
            or variable not in self.twins
            or not _is_array(variable)
        ):
            return variable
        fitted = self.twins[variable]
        is_noisy = fitted in self.graph.noisy([fitted])
        has_same_shape = not is_noisy and self.values.shape(fitted) == self.values.shape(variable)
        return fitted if has_same_shape else variable


def _is_array(variable: Variable) -> bool:
    return hasattr(variable.type, "broadcastable")


def _is_centred(table: Array) -> bool:
    if table.dtype.kind != "f":
        return False
    return np.allclose(table.max(axis=0), -table.min(axis=0), rtol=_ROUNDING, atol=0)


def _longer_axes(before: tuple[int, ...], after: tuple[int, ...]) -> list[int]:
    """List the axes that have grown; none if any has shrunk."""
    if len(before) != len(after) or np.less(after, before).any():
        return []
    return np.flatnonzero(np.greater(after, before)).tolist()


def _constant(values: Array, like: Variable) -> Variable:
    return pt.constant(values, name=like.name, dtype=like.dtype)


def _are_alike(first: Variable, second: Variable) -> bool:
    if not (first.owner and second.owner):
        return False
    ops = first.owner.op, second.owner.op
    kinds = [(type(op), type(getattr(op, "scalar_op", None))) for op in ops]
    return kinds[0] == kinds[1] and len(first.owner.inputs) == len(second.owner.inputs)
