"""What the library needs from a source of trajectories."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.draws import Draws


class Simulator(Protocol):
    """A source of trajectories. Subclass it, set ``outputs`` and write ``sample``. It must pickle.

    Attributes
    ----------
    outputs : Dataset
        One trajectory, for its labels and types; the values are ignored. A variable's attrs may
        give ``time_dim``; ``n_states`` if it holds unordered states; and ``on_request`` if regions
        leave it out unless ``var_names`` has it.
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

    def __repr__(self) -> str:
        variables = ", ".join(
            f"{name}{dict(variable.sizes)}" for name, variable in self.outputs.items()
        )
        source = f"{self.draws.grid.size:,} draws" if self.draws else "no posterior draws"
        return f"<Simulator of {variables}, from {source}>"
