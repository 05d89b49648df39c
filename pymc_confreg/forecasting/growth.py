"""Time as a property of the graph: which axes get longer when the forecast variable does."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.compilation.settings import value_inputs


class Axis(NamedTuple):
    """An axis of a flat variable. A dimension of the model stands as its name."""

    of: Variable | str
    number: int = 0


class Link(NamedTuple):
    """``target`` grows by ``ratio`` rows for each row that the link's source does."""

    target: Axis
    ratio: Fraction
    is_tie: bool


@dataclass(frozen=True)
class Suspect:
    """An axis that is summed over or looked up at each row of ``rows``, and so may be time too."""

    axis: Axis
    rows: Axis
    has_fixed_index: bool = False


type Choice = Callable[[Growth], Mapping[Axis, int]]


class Ties:
    """How the axes of a model's variables hang together. The graph is explored as it is needed.

    Attributes
    ----------
    recurrent, shifted, counted : set of Axis
        Axes along which a state is carried, rows are moved or mixed, or positions are counted.
    integrated : set of Axis
        Axes whose rows are each worked out from a start, as an ODE's are.
    gathered : set of Axis
        Axes that are indexed by an array.
    merged : list of (Axis, Axis)
        Axes that a reshape merges: the slowest, and a faster one.
    joint : set of Axis
        Axes of a covariance matrix.
    cut_short : set of Axis
        Axes of which a slice with a fixed end leaves the last rows unread.
    unknown, unknown_axes : set of Apply, set of Axis
        Nodes whose operation has no rule, and axes of results that no rule covers.
    """

    def __init__(self, graph: ModelGraph, values: Reference) -> None:
        self.graph = graph
        self.values = values
        self.links: dict[Axis, list[Link]] = defaultdict(list)
        self.choices: list[Choice] = []
        self.suspects: list[Suspect] = []
        self.merged: list[tuple[Axis, Axis]] = []
        self.recurrent: set[Axis] = set()
        self.integrated: set[Axis] = set()
        self.shifted: set[Axis] = set()
        self.counted: set[Axis] = set()
        self.joint: set[Axis] = set()
        self.cut_short: set[Axis] = set()
        self.gathered: set[Axis] = set()
        self.unknown: set[Apply] = set()
        self.unknown_axes: set[Axis] = set()
        self._connected: set[Apply] = set()
        self._explored: set[Variable] = set()
        self._opened: set[Variable] = set()
        self._declared: set[str] = set()

    def length(self, axis: Axis) -> int:
        """Return the fitted length of an axis; 0 for a dimension."""
        return 0 if isinstance(axis.of, str) else self.values.shape(axis.of)[axis.number]

    def link(self, source: Axis, target: Axis, ratio: Fraction = Fraction(1)) -> None:
        """Make one axis follow another."""
        self.links[source].append(Link(target, ratio, is_tie=False))

    def tie(self, first: Axis, second: Axis) -> None:
        """Make two axes grow alike."""
        self.links[first].append(Link(second, Fraction(1), is_tie=True))
        self.links[second].append(Link(first, Fraction(1), is_tie=True))

    def broadcast(self, axis: Axis, from_end: int, variables: Iterable[Variable]) -> None:
        """Tie an axis to the one, counted from the end, of each variable that is not broadcast."""
        for variable in variables:
            shape = self.values.shape(variable)
            if len(shape) >= from_end and not variable.type.broadcastable[-from_end]:
                own = Axis(variable, len(shape) - from_end)
                if self.length(own) == self.length(axis):
                    self.tie(axis, own)

    def tied(self, axis: Axis) -> set[Axis]:
        """Find the axes that must grow exactly as one does."""
        found, pending = {axis}, [axis]
        while pending:
            targets = {link.target for link in self.links[pending.pop()] if link.is_tie} - found
            found |= targets
            pending.extend(targets)
        return found

    def explore(self, variable: Variable | str) -> bool:
        """Connect all that a growing variable is made from. Return whether anything was new."""
        if isinstance(variable, str):
            return False
        is_new = self._connect_upstream(variable)
        if variable in self.graph.random and variable not in self._opened:
            self._opened.add(variable)
            self._connect_definition(variable)
            return True
        return is_new

    def _connect_upstream(self, variable: Variable) -> bool:
        if variable in self._explored:
            return False
        for one in self.graph.upstream([variable]):
            self._explored.add(one)
            node = one.owner
            if node and one not in self.graph.leaves and node not in self._connected:
                self._connected.add(node)
                if any(getattr(v.type, "ndim", 0) for v in node.outputs):
                    connect(node.op, node, self)
        self._declare_dims()
        return True

    def _connect_definition(self, variable: Variable) -> None:
        definition = self.graph.definition(variable)
        if (axis := self.graph.series_axis(variable)) is not None:
            self.recurrent.add(Axis(variable, axis))
            connect_series(definition.owner.op, definition.owner, Axis(variable, axis), self)
            return
        self._connect_upstream(definition)
        for number in range(variable.ndim):
            self.tie(Axis(variable, number), Axis(definition, number))

    def _declare_dims(self) -> None:
        for name in self.graph.model.named_vars_to_dims.keys() - self._declared:
            variable = self.graph.model[name]
            flat = (
                variable if variable in self.graph.leaves else self.graph.flat.known.get(variable)
            )
            if flat in self._explored:
                self._declared.add(name)
                for number, dim in enumerate(self.graph.dims(name)):
                    if dim:
                        self.tie(Axis(flat, number), Axis(dim))


@functools.singledispatch
def connect(op: Op, node: Apply, ties: Ties) -> None:
    """Tie the axes of a node's inputs and outputs.

    An operation with no rule is never continued. Its axes of equal length are tied all the same,
    so that its result is not mistaken for something that has no time axis.
    """
    ties.unknown.add(node)
    by_length = defaultdict(list)
    for variable in (*value_inputs(node), *node.outputs):
        for number, length in enumerate(ties.values.shape(variable)):
            by_length[length].append(Axis(variable, number))
    for length, (first, *others) in by_length.items():
        for other in others if length > 1 else ():
            ties.tie(first, other)
            ties.shifted.add(other)


@functools.singledispatch
def connect_series(op: Op, node: Apply, time: Axis, ties: Ties) -> None:
    """Tie a time series to those of its parameters that run along time. PyMC's have none."""


class Growth:
    """The number of rows by which each axis grows, worked out from some that are given."""

    def __init__(self, ties: Ties, given: Mapping[Axis, int], by_ties_alone: bool = False) -> None:
        self.ties = ties
        self.by_ties_alone = by_ties_alone
        self.given = dict(given)
        self.rows: dict[Axis, int] = {}
        decided: Mapping[Axis, int] = given
        while decided:
            self._spread(decided)
            decided = next(filter(None, (choose(self) for choose in ties.choices)), {})
        self.variables = {axis.of for axis in self.rows if not isinstance(axis.of, str)}

    def _spread(self, decided: Mapping[Axis, int]) -> None:
        self.rows |= decided
        pending = list(decided)
        while pending:
            axis = pending.pop(0)
            if self.ties.explore(axis.of):
                pending = list(self.rows)
            for target, ratio, is_tie in self.ties.links[axis]:
                if target not in self.rows and (is_tie or not self.by_ties_alone):
                    self.rows[target] = math.ceil(self.rows[axis] * ratio)
                    pending.append(target)

    def __contains__(self, axis: Axis) -> bool:
        return axis in self.rows

    def widened(self, more: Mapping[Axis, int]) -> Growth:
        """Let further axes grow."""
        return Growth(self.ties, {**self.given, **more})

    @property
    def dims(self) -> list[str]:
        """The model's dimensions that grow."""
        return [axis.of for axis in self.rows if isinstance(axis.of, str)]

    @property
    def time_lengths(self) -> set[int]:
        """The fitted lengths of the axes that were given."""
        return {self.ties.length(axis) for axis in self.given}

    def of(self, variable: Variable) -> dict[int, int]:
        """Return the rows by which a variable grows, by axis."""
        axes = (Axis(variable, number) for number in range(getattr(variable.type, "ndim", 0)))
        return {axis.number: self.rows[axis] for axis in axes if axis in self.rows}

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """Return the shape of a variable in the longer model."""
        more = self.of(variable)
        fitted: Sequence[int] = self.ties.values.shape(variable)
        return tuple(length + more.get(number, 0) for number, length in enumerate(fitted))

    def meets(self, axes: Iterable[Axis]) -> bool:
        """Tell whether any of some axes grows."""
        return not self.rows.keys().isdisjoint(axes)
