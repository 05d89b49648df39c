"""Loops and running sums, taken a stretch of steps at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Value, apply, elementwise
from pymc_confreg.compilation.patchwork import Patchwork
from pymc_confreg.compilation.recurrence import Loop

type TakeRows = Callable[[Value, int, Array], Value]


class Run(Patchwork):
    """A recurrence that has been followed from step ``start`` so far.

    Its first steps often depend on the draw alone. They are then worked out once for each draw,
    and only the later ones for each trajectory.
    """

    def __init__(self, value: Value, start: int = 0, states: Sequence[Value] | None = None) -> None:
        operation = value.operation
        if isinstance(operation, Loop):
            super().__init__(0, operation.steps)
        else:
            assert isinstance(operation, ops.Accumulate)
            super().__init__(operation.axis, value.shape[operation.axis])
        self.value = value
        self.start = start
        self.stops = [start]
        self.states = [states]

    def advance(self, stop: int, rows: TakeRows, whole: Callable[[Value], Value]) -> None:
        """Go on to step ``stop``. ``rows`` and ``whole`` fetch the inputs."""
        steps = np.arange(self.stops[-1], stop)
        if not len(steps):
            return
        operation, states = self.value.operation, self.states[-1]
        if isinstance(operation, Loop):
            first, fixed, sequences = operation.sort(self.value.inputs)
            states = [whole(value) for value in first] if states is None else states
            fixed = [whole(value) for value in fixed]
            sequences = [rows(value, 0, steps) for value in sequences]
            outputs, states = operation.resume(states, fixed, sequences, len(steps))
        else:
            assert isinstance(operation, ops.Accumulate)
            running = apply(operation, rows(self.value.inputs[0], self.axis, steps))
            running = elementwise(operation.ufunc, *states, running) if states else running
            outputs, states = [running], [running.take(slice(-1, None), self.axis)]
        self.add(steps, outputs)
        self.stops.append(stop)
        self.states.append(states)

    def drop_last(self) -> None:
        """Go back by one stretch."""
        super().drop_last()
        self.stops.pop()
        self.states.pop()
