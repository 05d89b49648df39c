"""Lengths that a graph computes from the shapes of its arrays, such as ``x.shape[0] - 1``."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.shape import Shape, Shape_i

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.reference import EvaluationError, Reference
from pymc_confreg.compilation.settings import first_index
from pymc_confreg.forecasting.growth import Axis, Ties

# A trial growth, large and prime so that no rounding or remainder passes for following it.
TRIAL = 1009

type Rows = Callable[[Axis], int]


class Lengths:
    """Some integer variables, as functions of the lengths of the axes that they read."""

    def __init__(self, ties: Ties, variables: Sequence[Variable]) -> None:
        self.ties = ties
        self.variables = variables
        dims = {length: dim for dim, length in ties.graph.model.dim_lengths.items()}
        self.readings: dict[Variable, list[Axis]] = {}

        def inputs(variable: Variable) -> list[Variable]:
            node = variable.owner
            if variable in dims:
                self.readings[variable] = [Axis(dims[variable])]
            elif node and isinstance(node.op, Shape | Shape_i):
                (array,) = node.inputs
                numbers = range(array.ndim) if isinstance(node.op, Shape) else [node.op.i]
                self.readings[variable] = [Axis(array, number) for number in numbers]
            elif node and variable not in ties.graph.leaves:
                return list(node.inputs)
            return []

        list(walk(variables, inputs))

    @property
    def axes(self) -> list[Axis]:
        """The axes that are read."""
        return list(dict.fromkeys(axis for axes in self.readings.values() for axis in axes))

    def at(self, rows: Rows) -> list[Array]:
        """Return the values, had each axis so many more rows."""
        fitted = self.ties.values
        given = {
            variable: fitted(variable) + np.reshape([*map(rows, axes)], fitted.shape(variable))
            for variable, axes in self.readings.items()
        }
        longer = Reference(fitted.point, given) if given else fitted
        return [longer(variable) for variable in self.variables]

    def tie(self, results: Sequence[Axis]) -> None:
        """Tie each result, one for each number, to the axes whose growth that number follows."""
        before = np.hstack(self.at(lambda _: 0)) if self.readings else 0
        followed = defaultdict(list)
        for axis in self.axes:
            try:
                after = np.hstack(self.at(lambda one, axis=axis: TRIAL * (one == axis)))  # type: ignore[misc]
            except EvaluationError:
                continue
            for result, change in zip(results, after - before, strict=True):
                if change == TRIAL:
                    followed[result].append(axis)
        for result, axes in followed.items():
            # Of a sum of lengths, it is unknown which one grows.
            if len(axes) == 1:
                self.ties.tie(result, axes[0])


@dataclass
class Slice:
    """A slice that a node takes of an axis of its first input."""

    ties: Ties
    node: Apply
    entry: slice
    axis: Axis

    def __post_init__(self) -> None:
        indices = self.node.inputs[first_index(self.node) :]
        ends = (self.entry.start, self.entry.stop, self.entry.step)
        self.ends = [None if end is None else indices[end] for end in ends]
        self.lengths = Lengths(self.ties, [end for end in self.ends if end is not None])

    def at(self, rows: Rows) -> range:
        """Return the positions taken, had each axis so many more rows."""
        values = iter(self.lengths.at(rows))
        ends = [None if end is None else int(next(values)) for end in self.ends]
        return range(self.ties.length(self.axis) + rows(self.axis))[slice(*ends)]

    @property
    def fitted(self) -> range:
        """The positions taken in the fit."""
        return self.at(lambda _: 0)

    @property
    def follows(self) -> bool:
        """Whether it takes one more row for each that its axis gets."""
        trials: list[Rows] = [lambda axis: TRIAL * (axis == self.axis)]
        if self.reads_own_length:
            trials.append(lambda _: TRIAL)
        return any(len(self.at(rows)) == len(self.fitted) + TRIAL for rows in trials)

    @property
    def reads_own_length(self) -> bool:
        """Whether its ends are computed from the length of its axis, and so are no guess."""
        return self.axis in self.lengths.axes

    @property
    def stops_at_the_end(self) -> bool:
        """Whether a number that is written in the model ends it at the last row."""
        stop = self.ends[1]
        is_written = stop is not None and not self.ties.graph.sources([stop])
        is_last = self.fitted.stop == self.ties.length(self.axis) and self.fitted.step == 1
        return is_written and is_last and not self.reads_own_length

    def tie_to_its_stop(self, result: Axis) -> None:
        """Tie what it gives to the axes whose length ends it."""
        if self.ends[1] is not None and not self.reads_own_length:
            Lengths(self.ties, [self.ends[1]]).tie([result])
