"""What the library needs from a source of trajectories."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.coupling import SharedNoise
from pymc_confreg.draws import Draws
from pymc_confreg.layout.limits import Limits

# A block has about this many values, so that it stays in the cache, in whole tiles of lanes.
_BLOCK_VALUES = 1 << 19
_TILE = 128
_SMALLEST_BLOCK = 16
# The multiplications that scoring one value is worth.
COST_PER_VALUE = 20
# The attrs that keep an output out of a call unless it is asked for.
REQUEST_ATTRS = ("on_request", "is_extra")

type Block = Mapping[str, Array]
type ExitFinder = Callable[[Array, np.random.Generator], Array | None]


@dataclass(frozen=True)
class Pair:
    """Two scenarios that are simulated together, and the ``assumption`` that ties them."""

    sample: Callable[[Array, np.random.Generator], tuple[Block, Block]]
    block_size: int
    assumption: str


class Simulator(Protocol):
    """A source of trajectories. Subclass it, set ``outputs`` and write ``sample``. It must pickle.

    Attributes
    ----------
    outputs : Dataset
        One trajectory, for its labels and types; the values are ignored. A variable's attrs may
        give ``time_dim``; ``n_states`` if it holds unordered states; ``on_request`` if regions
        leave it out unless ``var_names`` has it; and ``is_extra`` if ``simulate`` does so too.
    draws : Draws or None
        The posterior draws that it reads; None if its trajectories are independent.
    history : Dataset or None
        Observed values that the trajectories continue, for plots.
    assumptions : tuple of str
        What a certificate takes as given, beyond the model itself.
    fresh : tuple of str
        The model's variables that are drawn anew for each trajectory.
    block_size : int
        The most trajectories to ask of ``sample`` at once.
    cost : float
        Roughly the multiplications that one trajectory takes. Where they are many, calls simulate
        fewer by default.

    Examples
    --------
    >>> class Walk(cr.Simulator):
    ...     outputs = xr.Dataset({"x": ("time", np.zeros(10))})
    ...
    ...     def sample(self, index, rng):
    ...         return {"x": rng.normal(size=(len(index), 10)).cumsum(axis=1)}
    >>> cr.simulate(Walk(), 5)["x"].shape
    (5, 10)
    """

    outputs: xr.Dataset
    draws: Draws | None = None
    history: xr.Dataset | None = None
    assumptions: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    block_size: int = 16384
    cost: float = 0

    def sample(self, index: Array, rng: np.random.Generator) -> Mapping[str, Array]:
        """Make one trajectory for each draw number in ``index``, using no randomness but ``rng``.

        Returns arrays shaped (len(index), ...). Several threads may call it at once.
        """
        raise NotImplementedError

    def narrowed(self, names: Collection[str]) -> Simulator:
        """Return a simulator that gives the same trajectories of some outputs, and may skip others."""
        return self

    def exit_finder(self, limits: Limits) -> ExitFinder | None:
        """Offer a function that finds first exits step by step, and stores no trajectory.

        It gets the arguments of ``sample``, and returns integers shaped (row, trajectory) for the
        very trajectories that ``sample`` would make. If any value of those is not finite, it
        returns None.
        """
        return None

    def pair(self, other: Simulator) -> Pair:
        """Join this scenario to another, for a contrast. By default they share their noise."""

        def sample(index: Array, rng: np.random.Generator) -> tuple[Block, Block]:
            leader = SharedNoise(int(rng.integers(1 << 63)))
            first = self.sample(index, leader)
            follower = leader.follower()
            second = other.sample(index, follower)
            follower.require_in_step()
            return first, second

        assumption = (
            "The two scenarios share their parameters, and each value of their noise lies at the "
            "same quantile in both."
        )
        return Pair(sample, min(blocks_of(self), blocks_of(other)), assumption)

    def __repr__(self) -> str:
        variables = ", ".join(
            f"{name}{dict(variable.sizes)}" for name, variable in self.outputs.items()
        )
        source = f"{self.draws.grid.size:,} draws" if self.draws else "no posterior draws"
        return f"<Simulator of {variables}, from {source}>"


def _size(simulator: Simulator) -> int:
    return sum(variable.size for variable in simulator.outputs.values())


def blocks_of(simulator: Simulator) -> int:
    """Count the trajectories in a block. That depends on the simulator, never on the machine."""
    fitting = _BLOCK_VALUES // _size(simulator)
    fitting = fitting - fitting % _TILE if fitting > _TILE else max(fitting, _SMALLEST_BLOCK)
    return min(fitting, simulator.block_size)


def work_of(simulator: Simulator) -> float:
    """Count the multiplications that one trajectory takes to make and to handle."""
    return max(simulator.cost, COST_PER_VALUE * _size(simulator))


def finite_paths(block: Block) -> Array:
    """Mark the trajectories in which every value of every variable is finite."""
    finite = np.ones(len(next(iter(block.values()))), dtype=bool)
    for paths in block.values():
        flat = np.ravel(paths, order="K")
        with np.errstate(all="ignore"):
            is_suspect = paths.dtype.kind == "f" and not np.isfinite(np.vdot(flat, flat))
        if is_suspect:
            finite &= np.isfinite(paths).all(axis=tuple(range(1, paths.ndim)))
    return finite
