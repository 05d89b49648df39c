"""``steps=``: the longer model, derived from the fitted one. An operation with no rule is a gap."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor import basic
from pytensor.tensor.random.op import RandomVariable

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.inlining import draws_by_rejection
from pymc_confreg.compilation.reference import EvaluationError
from pymc_confreg.compilation.settings import READS, WRITES, length_inputs
from pymc_confreg.errors import listing
from pymc_confreg.forecasting.axes import has_text_labels, is_time, other_dims
from pymc_confreg.forecasting.futures import Futures, NoFutureError
from pymc_confreg.forecasting.growth import Axis, Growth
from pymc_confreg.forecasting.indexing import longer_indexing, overreach, wraps_around
from pymc_confreg.forecasting.joining import JOINS, longer_cycle, repeats
from pymc_confreg.forecasting.longer import BUILD_IT, Gap, Grown, LongerModel, Target
from pymc_confreg.forecasting.ties import RESHAPES, axes_of

_MOST_WIDENINGS = 100


@dataclass(frozen=True)
class Horizon:
    """What a forecast is asked for.

    Attributes
    ----------
    axes : mapping of str to Axis
        The time axis of each variable that is forecast.
    given : mapping of str to callable
        For the data that the call gives, ``(axis, count)`` to its new rows.
    resized : sequence of Axis
        The axes along which that data is not as long as the model's.
    times : Index or None
        The fitted labels of time and then the new ones, where they are known.
    trusts_operations : bool
        Whether an operation with no rule is simply applied to longer inputs. That serves to
        compare two readings of a call, and never for an answer.
    """

    axes: Mapping[str, Axis]
    steps: int
    given: Mapping[str, Callable[[int, int], Array]]
    resized: Sequence[Axis]
    times: pd.Index | None
    trusts_operations: bool = False


class _WantsRowsError(Exception):
    """Further axes turn out to grow."""

    def __init__(self, rows: Mapping[Axis, int]) -> None:
        self.rows = rows


def stretched(bound: BoundModel, growth: Growth, horizon: Horizon) -> Stretching:
    """Build the longer model, and let grow whatever its indices and lags reach into."""
    for _ in range(_MOST_WIDENINGS):
        try:
            return Stretching(bound, growth, horizon)
        except _WantsRowsError as wanted:
            growth = growth.widened(wanted.rows)
    raise EvaluationError(f"The model's indices reach ever further into the future. {BUILD_IT}")


class Stretching(LongerModel):
    """Copies what grows, with longer sizes. All else is the fitted variable itself."""

    remedy = (
        "So the model looks ahead, or counts from its last row. Write each step from earlier ones "
        "only, or pass future= if its features are computed in NumPy."
    )

    def __init__(self, bound: BoundModel, growth: Growth, horizon: Horizon) -> None:
        super().__init__(bound)
        self.growth = growth
        self.ties = growth.ties
        self.horizon = horizon
        self.futures = Futures(self, self._outcome_axes(), self._remembered())
        for name, axis in horizon.axes.items():
            old = self.ties.length(axis)
            rows = self.rows(axis.number, old, old + horizon.steps)
            self.targets[name] = Target(self(axis.of), rows)
        self.complete()

    def _outcome_axes(self) -> dict[Variable, int]:
        """Give each observed variable its axis that grows, or else one about as long as time."""
        axes = {}
        length = max(self.growth.time_lengths)
        for variable in self.graph.model.named_vars.values():
            if variable not in self.graph.observed or not variable.ndim:
                continue
            own = [axis for axis in axes_of(variable) if axis in self.growth] or axes_of(variable)
            axes[variable] = min(own, key=lambda axis: abs(self.ties.length(axis) - length)).number
        return axes

    def _remembered(self) -> set[Variable]:
        moving = self.ties.shifted | self.ties.recurrent
        moved = [axis.of for axis in moving if axis in self.growth]
        return set(self.graph.upstream(map(self.graph.formula, moved)))

    @property
    def fitted_along_rows(self) -> set[Variable]:
        """The variables of the fit that run along time, even if only a statistic reads them."""
        return self.growth.variables

    def define(self, variable: Variable) -> Variable:
        """Stretch a definition. A time series gets only those of its inputs that run along time."""
        fitted = self.graph.definition(variable)
        if self.graph.series_axis(variable) is None:
            return self(fitted)
        if list(self.growth.of(variable)) != [self.graph.series_axis(variable)]:
            reason = f"{variable.name!r} is a time series along another of its axes. Transpose it."
            return self.gap(variable, self.growth.shape(variable), Gap(reason))
        inputs = [self(source) for source in fitted.owner.inputs]
        return self._copied(fitted.owner, inputs)[fitted.index]

    def outcome(self, variable: Variable, axis: int, count: int) -> Grown:
        """Let an observed variable grow, if it does not yet."""
        if self.growth.rows.get(Axis(variable, axis), 0) < max(count, 1):
            raise _WantsRowsError({Axis(variable, axis): max(count, self.horizon.steps)})
        self(variable)
        return self.grown[variable]

    def resolve(self, variable: Variable) -> Variable:
        """Return a variable's counterpart."""
        longer = super().resolve(variable)
        self.twins.setdefault(longer, variable)
        return longer

    def stand_in(self, variable: Variable) -> Variable | None:
        """Keep what does not grow, and continue the model's inputs."""
        if variable not in self.growth.variables:
            return variable
        more = self.growth.of(variable)
        shape = self.growth.shape(variable)
        if variable in self.graph.random:
            axes = [self.rows(axis, shape[axis] - more[axis], shape[axis]) for axis in more]
            return self.grow(variable, axes)
        try:
            return self._array(variable, more)
        except NoFutureError as error:
            return self.gap(variable, shape, error.gap)

    def _array(self, variable: Variable, more: Mapping[int, int]) -> Variable | None:
        is_input = variable.owner is None
        if len(more) > 1 and is_input:
            return self._square(variable)
        if len(more) > 1:
            return None
        ((axis, count),) = more.items()
        lagged = self.futures.of_observations(variable, axis, count)
        if lagged is not None or not is_input:
            return lagged
        given = self.horizon.given.get(variable.name) if variable in self.graph.data else None
        is_spare = self.ties.length(Axis(variable, axis)) > max(self.growth.time_lengths)
        if given and is_spare and self.ties.cut_short & self.ties.tied(Axis(variable, axis)):
            raise NoFutureError(
                f"the model reads only the first rows of {variable.name!r}, so the future could "
                "be its remaining rows or those given. Cut it to the fitted rows; the trace stays "
                "valid.",
                is_of_data=False,
            )
        values = given(axis, count) if given else None
        return self.futures.of_array(variable, axis, count, values, self.horizon.times)

    def _square(self, variable: Variable) -> Variable:
        values = self.values(variable)
        if variable in self.graph.data or (values != values.flat[0]).any():
            raise NoFutureError(
                f"it uses an array of shape {values.shape} that has time on two axes. {BUILD_IT}"
            )
        return pt.full(self.growth.shape(variable), values.flat[0], variable.dtype)

    def node(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        """Apply a node to longer inputs, and see that its results are as long as they should be."""
        for longer, fitted in zip(inputs, node.inputs, strict=True):
            self.twins.setdefault(longer, fitted)
        try:
            outputs = self._longer_outputs(node, inputs)
            fits = all(
                self.values.shape(longer) == self.growth.shape(fitted)
                for longer, fitted in zip(outputs, node.outputs, strict=True)
                if fitted in self.growth.variables
            )
            reason = None if fits else "whose length does not follow time"
        except EvaluationError:
            reason = "which does not take more rows"
        except NoFutureError as error:
            reason = error.gap.reason
        return outputs if reason is None else self._gaps(node, inputs, reason)

    def _gaps(self, node: Apply, inputs: list[Variable], reason: str) -> list[Variable]:
        names = sorted(source.name for source in self.graph.sources(node.outputs))
        term = f" of {listing(names)}" if names else ""
        gap = Gap(f"it passes through {node.op}{term}, {reason}. {BUILD_IT}")
        # A node may fail only for the example values of an earlier gap.
        earlier = (self.gaps[one] for one in self.graph.upstream(inputs) if one in self.gaps)
        gap = next(earlier, gap)
        return [
            self.gap(output, self.growth.shape(output), gap)
            if output in self.growth.variables
            else output
            for output in node.outputs
        ]

    def _longer_outputs(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        axes = {axis for output in node.outputs for axis in axes_of(output)}
        is_unknown = node in self.ties.unknown or self.growth.meets(axes & self.ties.unknown_axes)
        if is_unknown and not self.horizon.trusts_operations:
            raise NoFutureError("which has no continuation in time")
        if isinstance(node.op, READS + WRITES):
            self._check_indices(node, inputs)
            return [longer_indexing(node, inputs, self.growth)]
        if isinstance(node.op, JOINS) and repeats(node, self.growth):
            return [longer_cycle(node, self.growth)]
        if isinstance(node.op, RESHAPES):
            return [self._reshaped(node, inputs[0])]
        inputs = list(inputs)
        for i, size in zip(length_inputs(node), self._sizes(node), strict=False):
            inputs[i] = size
        return self._copied(node, inputs)

    def _sizes(self, node: Apply) -> list[Variable]:
        """Return the longer values of a node's ``length_inputs``."""
        op = node.op
        fitted = [node.inputs[i] for i in length_inputs(node)]
        result = next(output for output in node.outputs if output in self.growth.variables)
        shape = self.growth.shape(result)
        if isinstance(op, basic.Alloc | basic.AllocEmpty | basic.Eye):
            return [pt.constant(length, dtype="int64") for length in shape]
        if isinstance(op, RandomVariable) or draws_by_rejection(op):
            size = self.values(fitted[0])
            return fitted if size is None else [pt.constant(shape[: len(size)], dtype="int64")]
        if isinstance(op, basic.ARange):
            start, _, step = (self.values(limit).item() for limit in node.inputs)
            # Half a step short, so that no rounding adds an entry.
            short = 0.5 if result.dtype.startswith("float") else 0
            return [pt.constant(start + step * (shape[0] - short))]
        if isinstance(op, Scan):
            more = self.growth.of(result).get(0, 0)
            return [pt.constant(int(self.values(count)) + more, dtype="int64") for count in fitted]
        return []

    def _copied(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        outputs = []
        for output in node.outputs:
            kind = output.type
            if more := self.growth.of(output):
                lengths = enumerate(kind.shape)
                kind = kind.clone(shape=[None if i in more else n for i, n in lengths])
            outputs.append(kind())
        return Apply(node.op, inputs, outputs).outputs

    def _reshaped(self, node: Apply, source: Variable) -> Variable:
        """Reshape, and drop what a last, unfinished cycle has beyond the horizon."""
        (result,) = node.outputs
        shape = self.growth.shape(result)
        axis, *others = self.growth.of(result)
        if others:
            return source.reshape(shape)
        whole = source.reshape([-1 if i == axis else n for i, n in enumerate(shape)])
        return whole[(slice(None),) * axis + (slice(shape[axis]),)]

    def _check_indices(self, node: Apply, inputs: list[Variable]) -> None:
        if wraps_around(node, inputs, self.ties):
            raise NoFutureError("whose index runs backwards")
        reached = overreach(node, inputs, self.growth)
        for axis, (index, _) in reached.items():
            if not self._may_grow(axis, index):
                raise NoFutureError(
                    f"whose index is past the {self.ties.length(axis)} entries that exist"
                )
        if reached:
            raise _WantsRowsError({axis: more for axis, (_, more) in reached.items()})

    def _may_grow(self, axis: Axis, index: Variable) -> bool:
        """Tell whether an axis that is looked up is time, rather than groups or seasons."""
        if axis in self.growth:
            return True
        trial = Growth(self.ties, {axis: 1})
        labels = self.bound.data.labels
        positions = self.values(index)
        if has_text_labels(trial, labels):
            return False
        if is_time(trial, labels):
            return True
        is_from_numpy = any(v.owner is None and v.ndim for v in self._unnamed_behind(index))
        if other_dims(trial, self.growth) and is_from_numpy:
            return False
        # One whole season, as in `arange(12) % 12`, looks just like time.
        is_each_once = np.array_equal(positions, np.arange(self.ties.length(axis)))
        if is_from_numpy and is_each_once and not trial.meets(self.ties.recurrent):
            return False
        rows = positions.reshape(len(positions), -1) if positions.ndim else positions[None, None]
        is_rising = (np.diff(rows.max(axis=1)) >= 0).all()
        return bool(is_rising)

    def _unnamed_behind(self, variable: Variable) -> list[Variable]:
        upstream = self.graph.upstream([variable])
        return [v for v in upstream if v in self.growth.variables and v not in self.graph.leaves]
