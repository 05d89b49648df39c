"""From scores to the threshold that certifies a level. Every shape is calibrated here, once, with no retry."""

from dataclasses import dataclass

import numpy as np

from pymc_confreg import bounds
from pymc_confreg.arrays import Array
from pymc_confreg.certification.evidence import Evidence
from pymc_confreg.certification.tallies import Figures, Tally
from pymc_confreg.errors import NotCertifiableError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.protocol import Region


@dataclass(frozen=True)
class Scores:
    """Scores, (variable, group, trajectory), and the trajectories' numbers, (group, trajectory)."""

    parts: Array
    numbers: Array

    @classmethod
    def of(cls, region: Region, layout: Layout, values: Array, numbers: Array) -> Scores:
        """Score screened trajectories."""
        parts = region.largest_scores(values, layout.part, layout.n_parts)
        return cls(
            parts.reshape(-1, layout.n_groups, len(numbers)), np.tile(numbers, (layout.n_groups, 1))
        )

    @classmethod
    def join(cls, several: list[Scores]) -> Scores:
        """Put blocks together."""
        return cls(
            np.concatenate([s.parts for s in several], 2),
            np.concatenate([s.numbers for s in several], 1),
        )

    def worst(self, count: int) -> Scores:
        """Keep the ``count`` largest of each group: no other can become the threshold."""
        if count >= self.numbers.shape[1]:
            return self
        kept = np.argpartition(self.parts.max(axis=0), -count, axis=1)[:, -count:]
        return Scores(
            np.take_along_axis(self.parts, kept[None], 2), np.take_along_axis(self.numbers, kept, 1)
        )


def calibrate(
    scores: Scores,
    tally: Tally,
    evidence: Evidence,
    delta: float,
    confidence: float,
    least: Array | float = -np.inf,
) -> tuple[Array, Figures]:
    """Return each group's threshold, no lower than ``least``, and the certificate's figures."""
    n, joint = tally.n, scores.parts.max(axis=0)
    falling = -np.sort(-joint, axis=1)
    # The worth is judged by the misses at the level itself.
    group, kept = np.nonzero(joint > falling[:, int(delta * n), None])
    misses = np.zeros((len(joint), evidence.n_units), dtype=int)
    np.add.at(misses, (group, scores.numbers[group, kept] % evidence.n_units), 1)
    worth = evidence.calibration_worth(misses, delta, confidence)
    evidence.require(worth.min(), delta, confidence)
    allowed_of_worth = bounds.allowed_misses(worth, delta, confidence).clip(min=0)
    allowed = np.floor(allowed_of_worth * (n / worth)).astype(int)
    places = np.minimum(allowed, falling.shape[1] - 1)
    threshold = np.maximum(falling[np.arange(len(joint)), places], least)
    if (threshold == np.inf).any() and not tally.nonfinite:
        raise NotCertifiableError(
            "The shape gives too many finite trajectories a NaN or infinite score. Choose another, "
            "or, in a shape of your own, keep each cell's scale above 0."
        )
    if (threshold == np.inf).any():
        raise NotCertifiableError(
            f"Too many trajectories can be in no region: {tally.nonfinite / n:.1%} diverge or have "
            f"NaN or infinite values, and prob={1 - delta:.12g} lets {allowed.min() / n:.1%} miss. "
            "Lower prob, take fewer steps, or keep the model from diverging, as with a controller "
            "or with priors on stable dynamics."
        )
    missed = np.concatenate([scores.parts, joint[None]]) > threshold[:, None]
    # A variable's own δ is the joint one: these scores chose the threshold, so they prove no more.
    return threshold, Figures(missed.sum(axis=2).ravel(), np.tile(worth, len(missed)), delta)
