"""The model on more rows, as a PyTensor graph whose only new inputs are the new random values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.settings import value_inputs
from pymc_confreg.compilation.walking import Walk
from pymc_confreg.errors import ModelError

BUILD_IT = "Pass future=, the same model built on more rows."
BY_HAND = "Write a forecast model that shares names with the trace, or use cr.from_dynamics."


def refusal(name: str, reason: str) -> ModelError:
    """Say why a variable has no future."""
    return ModelError(f"The forecast cannot continue {name!r}: {reason}")


class Rows(NamedTuple):
    """Where the fitted rows and the new ones lie along an axis of the longer model."""

    axis: int
    old: Array
    new: Array

    @property
    def are_appended(self) -> bool:
        """Whether the fitted rows come first, in their order."""
        return np.array_equal(self.old, np.arange(len(self.old)))


class Target(NamedTuple):
    """A variable of the longer model whose new rows are asked for."""

    variable: Variable
    rows: Rows


@dataclass(eq=False)
class Grown:
    """A random variable with more rows. ``whole`` is the fitted ``variable`` joined with ``fresh``."""

    variable: Variable
    rows: Rows
    fresh: Variable
    whole: Variable
    definition: Variable = field(init=False)


class Gap(NamedTuple):
    """Why a part of the longer model is unknown. It is refused only if something reads it."""

    reason: str
    is_of_data: bool = False


class LongerModel(Walk[Variable]):
    """Gives each flat variable its counterpart on more rows. Subclasses say where that comes from.

    Attributes
    ----------
    targets : dict of str to Target
    grown : dict of Variable to Grown
        By fitted variable.
    needed : list of Grown
        Those that the targets depend on.
    twins : dict of Variable to Variable
        The fitted counterparts of the longer model's variables.
    examples : dict of Variable to ndarray
        Arbitrary values for the new inputs, from which shapes can be worked out.
    """

    # What to do if the fitted rows come out otherwise in the longer model.
    remedy: str

    def __init__(self, bound: BoundModel) -> None:
        super().__init__()
        self.bound = bound
        self.graph = bound.graph
        self.values = bound.values
        self.targets: dict[str, Target] = {}
        self.grown: dict[Variable, Grown] = {}
        self.needed: list[Grown] = []
        self.twins: dict[Variable, Variable] = {}
        self.gaps: dict[Variable, Gap] = {}
        self.examples: dict[Variable, Array] = {}
        self.notes: list[str] = []

    def define(self, variable: Variable) -> Variable:
        """Return the longer definition of a random variable of the fit."""
        raise NotImplementedError

    def outcome(self, variable: Variable, axis: int, count: int) -> Grown:
        """Return an observed variable with at least ``count`` new rows, for a lag to read."""
        raise NotImplementedError

    def places(self, old: int, length: int) -> Array:
        """Find the ``old`` fitted rows on an axis that has grown to ``length``."""
        return np.arange(old)

    def rows(self, axis: int, old: int, length: int) -> Rows:
        """Split an axis that has grown."""
        places = self.places(old, length)
        return Rows(axis, places, np.setdiff1d(np.arange(length), places))

    def growing_axes(self, variable: Variable) -> list[Rows]:
        """List the axes along which a variable is longer than its twin."""
        if variable not in self.twins:
            return []
        before = self.values.shape(self.twins[variable])
        after = self.values.shape(variable)
        return [
            self.rows(axis, old, length)
            for axis, (old, length) in enumerate(zip(before, after, strict=False))
            if length > old
        ]

    def has_grown(self, variable: Variable) -> bool:
        """Tell whether a variable is longer than its twin."""
        return bool(getattr(variable.type, "ndim", 0) and self.growing_axes(variable))

    @property
    def fitted_along_rows(self) -> set[Variable]:
        """The variables of the fit that run along time, even if only a statistic reads them."""
        raise NotImplementedError

    def symbol(self, fitted: Variable, shape: Sequence[int]) -> Variable:
        """Make an input, with example values that resemble those of a fitted variable."""
        symbol = pt.tensor(dtype=fitted.dtype, shape=tuple(shape))
        example = np.asarray(self.values(fitted))
        for axis, length in enumerate(shape):
            example = example.take(np.arange(length) % example.shape[axis], axis)
        if example.dtype.kind == "f":
            # Unlike any fitted value, so that a term which reads the input shows it.
            counts = np.indices(shape).sum(axis=0)
            example = np.nan_to_num(example) + 0.01 / (2 + np.cos(counts))
        self.examples[symbol] = self.values.known[symbol] = example.astype(fitted.dtype)
        return symbol

    def gap(self, fitted: Variable, shape: Sequence[int], gap: Gap) -> Variable:
        """Stand in for a part that is unknown."""
        symbol = self.symbol(fitted, shape)
        self.gaps[symbol] = gap
        return symbol

    def grow(self, variable: Variable, axes: Sequence[Rows]) -> Variable:
        """Join new rows to a random variable."""
        shape = list(self.values.shape(variable))
        for rows in axes:
            shape[rows.axis] += len(rows.new)
        if len(axes) > 1:
            reason = f"{variable.name!r} would grow along two of its axes. {BY_HAND}"
            return self.gap(variable, shape, Gap(reason))
        (rows,) = axes
        shape[rows.axis] = len(rows.new)
        fresh = self.symbol(variable, shape)
        whole = pt.concatenate([self.graph.flat(variable), fresh], rows.axis)
        if not rows.are_appended:
            whole = pt.take(whole, np.argsort(np.hstack([rows.old, rows.new])), axis=rows.axis)
        self.grown[variable] = Grown(variable, rows, fresh, whole)
        return whole

    def complete(self) -> None:
        """Define each random variable whose new rows the targets read."""
        pending = [target.variable for target in self.targets.values()]
        while pending:
            for grown in self.read_by(pending.pop()):
                if grown not in self.needed:
                    self.needed.append(grown)
                    grown.definition = self.define(grown.variable)
                    pending.append(grown.definition)

    def read_by(self, variable: Variable) -> list[Grown]:
        """List the random variables whose new rows reach a variable directly."""
        upstream = set(self.graph.upstream([variable]))
        return [grown for grown in self.grown.values() if grown.fresh in upstream]

    @property
    def formulas(self) -> list[tuple[str, Variable]]:
        """All that has to be computed, each with the name to give in an error."""
        targets = [(name, target.variable) for name, target in self.targets.items()]
        return targets + [(grown.variable.name, grown.definition) for grown in self.needed]

    @property
    def variables(self) -> list[Variable]:
        """All variables of the longer model that are read."""
        return self.graph.upstream(formula for _, formula in self.formulas)

    def open_gaps(self) -> Iterable[tuple[str, Gap]]:
        """Yield the gaps that are read, each with the name of what reads it."""
        for name, formula in self.formulas:
            for variable in self.graph.upstream([formula]):
                if variable in self.gaps:
                    yield name, self.gaps[variable]

    def refuse_gaps(self) -> None:
        """Refuse a longer model that is not wholly known."""
        for name, gap in self.open_gaps():
            raise refusal(name, gap.reason)

    def parameters(self, formula: Variable) -> list[Variable]:
        """List the last values before any noise comes in: a formula itself, if it has none."""
        noisy = self.graph.noisy([formula])

        def inputs(variable: Variable) -> list[Variable]:
            if variable not in noisy or not (variable is formula or self.has_grown(variable)):
                return []
            return value_inputs(variable.owner)

        reached = walk([formula], inputs)
        return [one for one in reached if one not in noisy and self.twins.get(one, one) is not one]


def past_of(values: Array, axes: Iterable[Rows]) -> Array:
    """Take the fitted rows of a longer array."""
    for rows in axes:
        values = np.take(values, rows.old, rows.axis)
    return values
