"""Testing trajectories against limits inside their loops, so that they are never stored.

That is possible where each output is a compiled loop's own, only rearranged. It gives up at the
first sign of a fault: what such a trajectory counts as is decided once, for stored trajectories.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.faults import Spoil
from pymc_confreg.compilation.fusing import storing_less
from pymc_confreg.compilation.graph import Program
from pymc_confreg.compilation.recurrence import Loop
from pymc_confreg.compilation.rolling import Judge
from pymc_confreg.layout.limits import Limits


@dataclass(frozen=True)
class Stepping:
    """A program that gives the first exits in each of ``n_loops``, then flags of faults."""

    program: Program
    n_loops: int

    def first_exits(self, results: Sequence[Array]) -> Array | None:
        """Join the program's results; None if a trajectory is invalid or not finite."""
        first = np.minimum.reduce(results[: self.n_loops])
        if np.isnan(first.max()) or any(fault.any() for fault in results[self.n_loops :]):
            return None
        return first.astype(int)


@dataclass(frozen=True)
class _Origin:
    """Where an output comes from: entries ``positions`` of result ``which`` of the loop in ``slot``."""

    slot: int
    which: int
    positions: Array
    faults: tuple[int, ...] = ()


def stepping(program: Program, outputs: Sequence[int], limits: Limits) -> Stepping | None:
    """Rewrite a program to test the outputs in these slots, if it can be."""
    # By loop and result, the number of each entry's cell.
    cells: dict[int, dict[int, Array]] = defaultdict(dict)
    faults: list[int] = []
    loops = {target: operation for operation, _, target, _ in program.steps}
    n_cells = 0
    for output in outputs:
        origin = _origin(program, output)
        if origin is None or origin.which in cells[origin.slot]:
            return None
        loop = loops[origin.slot]
        size = loop.steps * math.prod(loop.output_shapes[origin.which])
        order = np.argsort(origin.positions, axis=None)
        if not np.array_equal(origin.positions.ravel()[order], np.arange(size)):
            return None
        cells[origin.slot][origin.which] = n_cells + order.reshape(loop.steps, -1)
        faults += origin.faults
        n_cells += size
    if n_cells != len(limits.lower):
        return None
    return Stepping(_judging(program, cells, faults, limits), len(cells))


def _origin(program: Program, slot: int) -> _Origin | None:
    """Follow a value back to a compiled loop, through operations that only rearrange it."""
    made = {target: (operation, sources) for operation, sources, target, _ in program.steps}
    if slot not in made:
        return None
    operation, sources = made[slot]
    if isinstance(operation, ops.Pick):
        loop, _ = made.get(sources[0], (None, None))
        if not isinstance(loop, Loop) or loop.roller is None or operation.which >= loop.n_outputs:
            return None
        shape = (loop.steps, *loop.output_shapes[operation.which], 1)
        return _Origin(sources[0], operation.which, np.arange(math.prod(shape)).reshape(shape))
    if not isinstance(operation, Spoil | ops.Required | ops.Shuffle | ops.Reshape | ops.Index):
        return None
    before = _origin(program, sources[0])
    if before is None:
        return None
    if isinstance(operation, Spoil):
        return copy.replace(before, faults=(*before.faults, sources[1]))
    indices: list[Any] = [program.constant(source) for source in sources[1:]]
    if any(index is None for index in indices):
        return None
    return copy.replace(before, positions=operation(before.positions, *indices))


def _judging(
    program: Program, cells: dict[int, dict[int, Array]], faults: Sequence[int], limits: Limits
) -> Program:
    """Make a program of the loops' first exits and the faults."""
    judging = copy.copy(program)
    judging.steps = []
    for operation, sources, target, spent in program.steps:
        if target in cells:
            in_loop_order = limits.at(np.hstack(list(cells[target].values())))
            operation = copy.copy(operation)
            judge = Judge(tuple(cells[target]), in_loop_order)
            operation.roller = copy.replace(operation.roller, judge=judge)
        judging.steps.append((operation, sources, target, spent))
    # A loop gives its first exits last.
    exits = [judging.add(ops.Pick(-1), slot) for slot in cells]
    return storing_less(judging.giving([*exits, *faults]))
