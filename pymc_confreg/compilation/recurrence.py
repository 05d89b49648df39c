"""The loop over time: Algorithm 1 of Lederer et al. (2020) for a block of lanes."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pymc_confreg.arrays import WANTS_KERNELS, Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.faults import LoopWatch, watch_loop, watched
from pymc_confreg.compilation.graph import (
    Program,
    Value,
    Varies,
    ancestors,
    apply,
    check_size,
    join,
    placeholder,
)
from pymc_confreg.compilation.hoisting import hoisted
from pymc_confreg.compilation.rolling import WIDTH, Output, Roller
from pymc_confreg.compilation.scalar import NotUnrollableError, unroll
from pymc_confreg.errors import ModelError

type Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


def recur(
    step: Step, start: Sequence[Value], sequences: Sequence[Value], steps: int
) -> list[Value]:
    """Add a loop to the graph, and return its outputs with time first.

    ``step(states, items)`` gets the states and one item of each sequence. It returns the next
    states and this step's outputs. Noise that it makes is new at every step; values made earlier
    stay fixed along the path.
    """
    first = placeholder(np.empty(0)).serial
    states = [placeholder(value.probe) for value in start]
    items = [placeholder(value.probe[0]) for value in sequences]
    following, outputs = step(list(states), list(items))
    for before, after in zip(states, following, strict=True):
        if before.shape != after.shape:
            raise ModelError(
                f"A state of shape {before.shape} has shape {after.shape} one step later. "
                "Give the start the shape that the transition returns."
            )
    results = [*following, *outputs]
    fallible = watched(results, lambda earlier: earlier.serial < first)
    whole_steps = (s if s.shape[0] == steps else s.take(slice(steps), 0) for s in sequences)
    by_item = dict(zip(items, whole_steps, strict=True))
    moving = {*states, *items}
    for value in ancestors([*results, *fallible], lambda earlier: earlier.serial < first):
        if value.serial < first or value.operation is None:
            continue
        if all_steps := hoisted(value, moving, by_item, steps):
            by_item[value] = all_steps
        elif moving.isdisjoint(value.inputs) and not value.operation.random:
            continue
        moving.add(value)
    inside = [value for value in fallible if value in moving and value not in by_item]
    watch = watch_loop(inside, outputs, dict(zip(states, following, strict=True)), steps)
    results += watch.hidden
    needed = ancestors(results, lambda value: value in by_item or value not in moving)
    items = [value for value in needed if value in by_item]
    body = [v for v in needed if v in moving and v.operation and v not in by_item]
    fixed: dict[Value, None] = {}
    for value in [*results, *(source for node in body for source in node.inputs)]:
        if value not in moving and not value.is_literal:
            fixed[value] = None
    for value in outputs:
        check_size((steps, *value.shape))
    loop = Loop([states, list(fixed), items], results, body, steps, watch)
    inputs = [*start, *fixed, *(by_item[item] for item in items)]
    probe = tuple(np.broadcast_to(value.probe, (steps, *value.probe.shape)) for value in outputs)
    probe += tuple(value.probe[None] for value in watch.hidden)
    varies = max((value.varies for value in inputs), default=Varies.NEVER)
    varies = Varies.BY_TRAJECTORY if loop.random else varies
    # Only a constant's probe has to be exact; for the rest, running the loop now would be wasted.
    together = (
        apply(loop, *inputs) if varies == Varies.NEVER else Value(probe, varies, loop, inputs)
    )
    return [apply(ops.Pick(i), together) for i in range(len(outputs))]


def unrolled(
    step: Step, start: Sequence[Value], sequences: Sequence[Value], steps: int
) -> list[Value]:
    """Do as :func:`recur`, but add each step to the graph by itself, with shapes of its own."""
    states = start
    by_step = []
    for t in range(steps):
        states, outputs = step([*states], [sequence.take(t, 0) for sequence in sequences])
        by_step.append([output.expand(0) for output in outputs])
    return [join(path, 0) for path in zip(*by_step, strict=True)]


class Loop(ops.Operation):
    """Runs a step many times: as scalar code if it is small enough, else with NumPy.

    Its results are the step's ``n_outputs``, then the hidden values of its :class:`LoopWatch`.
    """

    def __init__(
        self,
        inputs: list[list[Value]],
        results: list[Value],
        body: list[Value],
        steps: int,
        watch: LoopWatch,
    ) -> None:
        flat = [value for kind in inputs for value in kind]
        self.counts, self.steps = [len(kind) for kind in inputs], steps
        self.program = Program(flat, results)
        self.random = any(step[0].random for step in self.program.steps)
        self.output_shapes = [value.shape for value in results[len(inputs[0]) :]]
        self.n_outputs = len(self.output_shapes) - len(watch.hidden)
        self.lengths = [steps] * self.n_outputs + [1] * len(watch.hidden)
        self.watched_results = [*watch.showing, *range(self.n_outputs, len(self.lengths))]
        self.watched_steps = watch.steps
        self.graph = flat, body, results
        # Series that do not interact, such as a panel's, are just more lanes of one scalar step.
        separate = all(isinstance(value.operation, ops.Map) for value in body)
        shapes = {value.shape for value in [*results, *body]} if separate else set()
        self.series = shapes.pop() if len(shapes) == 1 else None
        self.roller = None
        with contextlib.suppress(NotUnrollableError):
            own = [value.shape if self.series is None else () for value in flat]
            series = math.prod(self.series or ())
            source = unroll(self.program, own, WIDTH, series=series, n_in_place=self.counts[0])
            outputs = tuple(
                Output(shape, gathers_nan=i >= self.n_outputs)
                for i, shape in enumerate(self.output_shapes)
            )
            self.roller = Roller(source, self.series, steps, watch.steps, outputs)

    def __getstate__(self) -> dict[str, Any]:
        # Workers only run the program.
        return vars(self) | {"graph": None}

    def sort[T](self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Split the inputs into first states, fixed values and sequences."""
        n_states, n_fixed, _ = self.counts
        n_held = n_states + n_fixed
        return [*inputs[:n_states]], [*inputs[n_states:n_held]], [*inputs[n_held:]]

    def step(
        self, inputs: Sequence[Value], known: Mapping[int, Value] | None = None
    ) -> tuple[list[Value], list[Value]]:
        """Add one step to the graph, given its states, fixed values and items.

        Return the next states and the outputs. Outputs in ``known``, by number, are not computed:
        the rest of the step reads the values given.
        """
        flat, body, results = self.graph
        n_states = self.counts[0]
        rebuilt = dict(zip(flat, inputs, strict=True))
        rebuilt |= {results[n_states + which]: value for which, value in (known or {}).items()}
        for value in body:
            if value not in rebuilt:
                assert value.operation
                rebuilt[value] = apply(value.operation, *(rebuilt.get(v, v) for v in value.inputs))
        made = [rebuilt.get(value, value) for value in results]
        return made[:n_states], made[n_states : n_states + self.n_outputs]

    def resume(
        self,
        states: Sequence[Value],
        fixed: Sequence[Value],
        sequences: Sequence[Value],
        steps: int,
        known: Mapping[int, Value] | None = None,
    ) -> tuple[list[Value], list[Value]]:
        """Add ``steps`` steps from some states to the graph. Return the outputs and last states.

        ``known`` has all steps of outputs that are given, as for :meth:`step`.
        """
        known = known or {}
        places: list[int] = []

        def step(now: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
            given = dict(zip(known, items[len(sequences) :], strict=True))
            following, outputs = self.step([*now, *fixed, *items[: len(sequences)]], given)
            traced = list(dict.fromkeys([*outputs, *following]))
            places.extend(traced.index(value) for value in [*outputs, *following])
            return following, traced

        along = [*sequences, *known.values()]
        if steps == 1:
            _, traced = step([*states], [sequence.take(0, 0) for sequence in along])
            paths = [value.expand(0) for value in traced]
        else:
            paths = recur(step, states, along, steps)
        last_states = [paths[place].take(-1, 0) for place in places[self.n_outputs :]]
        return [paths[place] for place in places[: self.n_outputs]], last_states

    def is_compiled_for(self, lanes: int) -> bool:
        """Tell whether so many lanes run as scalar code."""
        is_worth_it = lanes * math.prod(self.series or ()) > 1 and WANTS_KERNELS.get()
        return self.roller is not None and is_worth_it

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        """Run all steps. Scalar code also takes sequences that are ``Undrawn``."""
        rng, lanes, inputs = self.split(inputs)
        n_states, n_fixed, _ = self.counts
        held = inputs[: n_states + n_fixed]
        sequences = inputs[n_states + n_fixed :]
        if self.roller and self.is_compiled_for(lanes):
            return self.roller(held, sequences, lanes)
        shapes = zip(self.lengths, self.output_shapes, strict=True)
        outputs = tuple(np.zeros((length, *shape, lanes)) for length, shape in shapes)
        states = list(held[:n_states])
        for t in range(self.steps):
            results = self.program(
                [*states, *held[n_states:], *(s[t] for s in sequences)], rng, lanes
            )
            states = results[:n_states]
            for i, (output, result) in enumerate(zip(outputs, results[n_states:], strict=True)):
                if i < self.n_outputs:
                    output[t] = result
                elif t < self.watched_steps:
                    np.maximum(output, result, out=output)
        judge = self.roller and self.roller.judge
        # Only scalar code judges. NaN asks for the trajectories themselves.
        return (*outputs, np.full((judge.limits.n_rows, lanes), np.nan)) if judge else outputs
