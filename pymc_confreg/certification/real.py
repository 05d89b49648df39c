"""Real trajectories as evidence."""

import math

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.certification.evidence import Stored
from pymc_confreg.certification.overlaps import refuse_windows
from pymc_confreg.layout.cells import Layout
from pymc_confreg.repeats import Repeats


def real_evidence(layout: Layout, values: Array) -> Stored:
    """Weigh trajectories, (cell, path), that are said to be independent."""
    refuse_windows(layout, values)
    numbers = np.arange(values.shape[1])
    repeats = Repeats.of([values.T], numbers[None], are_paths=True)
    return Stored("data", numbers, len(numbers), len(numbers), repeats)


def shared_confidence(confidence: float, overlap: int) -> float:
    """Return the level at which a binomial bound gives ``confidence`` for trajectories that overlap.

    They fall into ``overlap`` sets of independent ones. Bentkus's inequality bounds the mean of such
    sets by the binomial tail of one, at the cost of a factor e.
    """
    return confidence if overlap == 1 else 1 - (1 - confidence) / math.e
