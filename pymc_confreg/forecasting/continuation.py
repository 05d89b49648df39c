"""Simulating the new rows of a longer model. Where observations feed back, one step at a time."""

import functools
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.graph import Value, constant, noise_named
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.patchwork import Patchwork, assemble
from pymc_confreg.compilation.selection import Deferred, RedrawnNoiseError, Selection
from pymc_confreg.forecasting.longer import BY_HAND, Grown, LongerModel, refusal
from pymc_confreg.forecasting.series import Series, continue_series, refuse_shared_noise


class Witness(NamedTuple):
    """Rows of a variable of the longer model, as the simulation has them."""

    name: str
    variable: Variable
    axis: int
    rows: Array
    value: Value


class Continuation:
    """Lowers the new rows of a longer model's targets.

    Attributes
    ----------
    values : dict of str to Value
        The new rows, by target.
    series : dict of Grown to Series
        The random variables that were continued.
    witnesses : list of Witness
        What the targets and the parameters of each draw were taken to be, for the check.
    """

    def __init__(self, longer: LongerModel) -> None:
        self.longer = longer
        self.selection = Selection()
        self.lower = Lowering(bind=self._bind)
        self.series: dict[Grown, Series] = {}
        self.witnesses: list[Witness] = []
        self._by_symbol = {grown.fresh: grown for grown in longer.needed}
        self._futures: dict[Grown, Value] = {}
        self._made = {g: Patchwork(g.rows.axis, len(g.rows.new)) for g in longer.needed}
        self._parameters = {g: longer.parameters(g.definition) for g in longer.needed}
        self._stepwise = self._feeding_back()
        self._now = 0
        self._under_way: set[Grown] = set()
        self._take_steps()
        self.values = {name: self._target(name) for name in longer.targets}

    def _bind(self, variable: Variable) -> Value | None:
        longer = self.longer
        if grown := self._by_symbol.get(variable):
            supply = functools.partial(self.supply, grown)
            return Deferred(longer.examples[variable], grown.rows.axis, supply)
        if variable in longer.examples:
            # Only its shape is read.
            return constant(longer.examples[variable])
        if variable in longer.graph.leaves or variable in longer.bound.fixed:
            return longer.bound.lower(variable)
        return None

    def _feeding_back(self) -> list[Grown]:
        """List the variables that lie on a cycle, or between two."""
        parents = {grown: self.longer.read_by(grown.definition) for grown in self.longer.needed}
        behind = {grown: set(walk(parents[grown], parents.get)) for grown in parents}
        cyclic = {grown for grown in parents if grown in behind[grown]}
        return [
            grown
            for grown in parents
            if behind[grown] & cyclic and any(grown in behind[other] for other in cyclic)
        ]

    def _take_steps(self) -> None:
        for now in range(max((len(g.rows.new) for g in self._stepwise), default=0)):
            self._now = now
            for grown in self._stepwise:
                if now < len(grown.rows.new):
                    self.supply(grown, np.array([now]))

    def supply(self, grown: Grown, rows: Array) -> Value:
        """Return new rows of a random variable, numbered from the first new one."""
        made = self._made[grown]
        if grown not in self._stepwise:
            if not made.patches:
                self._make(grown, np.arange(len(grown.rows.new)))
            return made.get(rows)
        if self._now in rows and not made.made[self._now] and grown not in self._under_way:
            self._make_step(grown)

        def from_group(exists: int, own: Array) -> Value:
            if exists:
                return made.get(own)
            # Some operations compute all their rows. The check shows that these do not matter.
            example = self.longer.examples[grown.fresh].take(own, grown.rows.axis)
            return self.selection.stand_in(constant(example))

        return assemble(rows, made.made[rows], grown.rows.axis, from_group)

    def _make_step(self, grown: Grown) -> None:
        self._under_way.add(grown)
        try:
            with self.selection.provisionally():
                self._make(grown, np.array([self._now]))
        except RedrawnNoiseError:
            reason = (
                f"its observations feed back into noise that is not drawn step by step. {BY_HAND}"
            )
            raise refusal(grown.variable.name, reason) from None
        self._under_way.remove(grown)

    def _make(self, grown: Grown, rows: Array) -> None:
        value = noise_named(
            grown.variable.name,
            lambda: self.selection.rows(self._future(grown), grown.rows.axis, rows),
        )
        for parameter in self._parameters[grown]:
            self._witness(grown.variable.name, parameter, len(grown.rows.new), rows)
        self._made[grown].add(rows, [value])

    def _future(self, grown: Grown) -> Value:
        if grown not in self._futures:
            variable, graph = grown.variable, self.longer.graph
            if graph.series_axis(variable) is not None and not grown.rows.are_appended:
                reason = "it is a time series, and the new rows do not all follow the fitted ones."
                raise refusal(variable.name, reason)
            series = Series(
                variable,
                graph.definition(variable),
                grown.definition,
                self.lower(variable),
                grown.rows,
                self.lower,
                self.selection,
            )
            self._futures[grown] = continue_series(grown.definition.owner.op, series)
            self.series[grown] = series
        return self._futures[grown]

    def _witness(self, name: str, variable: Variable, count: int, rows: Array) -> None:
        """Keep the rows of a parameter that go with some of ``count`` new rows."""
        for axis, _, new in self.longer.growing_axes(variable)[:1]:
            own = new[rows] if len(new) == count else new
            if len(new) == count or len(rows) == count:
                value = self.selection.rows(self.lower(variable), axis, own)
                self.witnesses.append(Witness(name, variable, axis, own, value))

    def _target(self, name: str) -> Value:
        variable, rows = self.longer.targets[name]
        whole = self.lower(variable)
        if variable in self.longer.graph.noisy([variable]):
            refuse_shared_noise(name, whole, rows, Selection(supplies=False))
        value = self.selection.rows(whole, rows.axis, rows.new)
        if all(variable is not grown.whole for grown in self.longer.needed):
            for parameter in self.longer.parameters(variable):
                self._witness(name, parameter, len(rows.new), np.arange(len(rows.new)))
        return value

    def series_of(self, variable: Variable) -> Series | None:
        """Return the record of a random variable that was continued."""
        return next((s for grown, s in self.series.items() if grown.variable is variable), None)
