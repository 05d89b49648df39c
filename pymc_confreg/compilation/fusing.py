"""Fitting the compiled loops of a finished program to what comes before and after them.

Memory is the limit on a rollout. So a loop draws its normal noise itself, and writes only the
outputs that are read, in the order in which they are read.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation import variates
from pymc_confreg.compilation.graph import Program
from pymc_confreg.compilation.noise import Draw
from pymc_confreg.compilation.recurrence import Loop
from pymc_confreg.compilation.rolling import Undrawn
from pymc_confreg.coupling import SharedNoise

# For each slot, what reads it: (operation, which of its inputs, its own slot).
type Readers = dict[int, list[tuple[Any, int, int]]]


def fused(program: Program) -> Program:
    """Return a program whose outputs have the same law, and take fewer trips through memory."""
    return storing_less(_with_each(program, Draw, _left_to_loop))


def storing_less(program: Program) -> Program:
    """Return a program with the very same outputs, whose loops write only what is read."""
    return _with_each(program, Loop, _writing_for)


def _with_each(program: Program, kind: type, rewrite: Callable[..., ops.Operation]) -> Program:
    """Put ``rewrite(operation, slot, readers)`` in place of each operation of a kind."""
    readers: Readers = defaultdict(list)
    for operation, sources, target, _ in program.steps:
        for place, source in enumerate(sources):
            readers[source].append((operation, place, target))
    for slot in program.outputs:
        readers[slot].append((None, 0, slot))

    rewritten = copy.copy(program)
    rewritten.steps = []
    for operation, sources, target, spent in program.steps:
        if isinstance(operation, kind):
            operation = rewrite(operation, target, readers)
        rewritten.steps.append((operation, sources, target, spent))
    return rewritten


def _writing_for(loop: Loop, slot: int, readers: Readers) -> Loop:
    """Make a loop write its outputs as their readers want them."""
    if loop.roller is None:
        return loop
    after: dict[int, list[Any]] = defaultdict(list)
    for pick, _, target in readers[slot]:
        after[pick.which] += [operation for operation, _, _ in readers[target]]
    outputs = list(loop.roller.outputs)
    for which, output in enumerate(outputs[: loop.n_outputs]):
        time_last = ops.Shuffle((*range(1, len(output.shape) + 1), 0))
        is_time_last = bool(output.shape) and time_last in after[which]
        outputs[which] = output._replace(is_read=bool(after[which]), is_time_last=is_time_last)
    fitted = copy.copy(loop)
    fitted.roller = replace(loop.roller, outputs=tuple(outputs))
    return fitted


def _left_to_loop(draw: Draw, slot: int, readers: Readers) -> ops.Operation:
    """Postpone normal noise that is one sequence of a compiled loop, and nothing else."""
    if draw.sampler is not variates.standard_normal or len(readers[slot]) != 1:
        return draw
    ((loop, place, _),) = readers[slot]
    if not isinstance(loop, Loop) or loop.roller is None:
        return draw
    n_states, n_fixed, _ = loop.counts
    is_sequence = place >= n_states + n_fixed
    return _Postponed(draw, loop) if is_sequence and loop.roller.can_draw(draw.size[1:]) else draw


class _Postponed(ops.Operation):
    """Seeds the noise that a loop will draw."""

    random = True

    def __init__(self, draw: Draw, loop: Loop) -> None:
        self.draw = draw
        self.loop = loop
        self.noise_of = draw.noise_of

    def __call__(self, rng: np.random.Generator, lanes: int) -> Array | Undrawn:
        # Shared noise has to come in the order of the other scenario, whose loop may differ.
        if isinstance(rng, SharedNoise) or not self.loop.is_compiled_for(lanes):
            return self.draw(rng, lanes)
        return Undrawn(variates.new_streams(rng), (*self.draw.size, lanes))
