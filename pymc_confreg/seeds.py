"""Seeds, and the random streams that come from them."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from pymc_confreg.errors import ConfregError

type Seed = int | np.integer | Sequence[int] | np.random.Generator | np.random.SeedSequence | None


class Purpose(IntEnum):
    """Each has its own streams, so that one seed never gives the same trajectory twice."""

    DESIGN = 0
    CALIBRATION = 1
    CERTIFICATION = 2
    SIMULATE = 3
    ORDER = 4
    SUMMARY = 5
    BACKTEST = 6


def read_seed(random_seed: Seed) -> int:
    """Turn what ``pm.sample`` accepts as a seed into the one integer that results record."""
    if isinstance(random_seed, int | np.integer) and random_seed >= 0:
        return int(random_seed)
    try:
        return int(np.random.default_rng(random_seed).integers(1 << 63))
    except (TypeError, ValueError) as error:
        raise ConfregError(
            f"random_seed must be an integer from 0 up, a Generator or None; got {random_seed!r}."
        ) from error


def stream(seed: int, purpose: Purpose, block: int = 0) -> np.random.Generator:
    """Return the generator of one block."""
    return np.random.Generator(
        np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(purpose, block)))
    )
