"""Which draws and which random stream make each block of trajectories."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_confreg.arrays import Array, without_kernels
from pymc_confreg.errors import ModelError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.seeds import Purpose, stream
from pymc_confreg.simulators.protocol import Simulator, blocks_of


@dataclass(frozen=True, eq=False)
class Batch:
    """``n`` trajectories, from the draws in ``pool``: in turn, or with replacement if ``resample``.

    One that ``is_brief`` is made without compiled code. ``any_order`` is that of :meth:`Layout.matrix`.
    """

    simulator: Simulator
    layout: Layout
    seed: int
    purpose: Purpose
    n: int
    pool: Array
    resample: bool = False
    is_brief: bool = False
    any_order: bool = False

    @cached_property
    def block_size(self) -> int:
        """Trajectories per block."""
        return blocks_of(self.simulator)

    @property
    def n_blocks(self) -> int:
        """The number of blocks."""
        return math.ceil(self.n / self.block_size)

    def numbers(self, block: int) -> Array:
        """Return the numbers of a block's trajectories."""
        return np.arange(block * self.block_size, min(self.n, (block + 1) * self.block_size))

    def start(self, block: int) -> tuple[Array, np.random.Generator]:
        """Return the draws of a block's trajectories, and its generator."""
        rng, numbers = stream(self.seed, self.purpose, block), self.numbers(block)
        turns = (
            rng.integers(len(self.pool), size=len(numbers))
            if self.resample
            else numbers % len(self.pool)
        )
        return self.pool[turns], rng

    def values(self, block: int) -> Array:
        """Simulate a block, as a (cell, trajectory) matrix."""
        index, rng = self.start(block)
        with without_kernels() if self.is_brief else contextlib.nullcontext():
            paths = self.simulator.narrowed(self.layout.sources).sample(index, rng)
        return checked_matrix(self.layout, paths, len(index), self.any_order)


def checked_matrix(
    layout: Layout, block: Mapping[str, Array], n: int, any_order: bool = False
) -> Array:
    """Turn a simulator's answer into a matrix, if it is what the simulator declared."""
    block = layout.picked(block)
    for name, shape in layout.shapes.items():
        if name not in block or block[name].shape != (n, *shape):
            found = block[name].shape if name in block else "nothing"
            raise ModelError(
                f"The simulator must give {name!r} the shape {(n, *shape)} on every call; it gave "
                f"{found}."
            )
    return layout.matrix(block, any_order)
