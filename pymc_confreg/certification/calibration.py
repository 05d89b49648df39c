"""From scores to the threshold that certifies a level. Every shape is calibrated here, once, with no retry."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_confreg import bounds
from pymc_confreg.arrays import Array
from pymc_confreg.certification.evidence import Evidence
from pymc_confreg.certification.study import Tally
from pymc_confreg.errors import NotCertifiableError
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.protocol import Region


@dataclass(frozen=True)
class Scores:
    """Scores, (variable, group, trajectory), and the trajectories' numbers, (group, trajectory)."""

    parts: Array
    numbers: Array

    @classmethod
    def of(cls, region: Region, layout: Layout, values: Array, numbers: Array) -> "Scores":
        """Score screened trajectories."""
        parts = region.largest_scores(values, layout.part, len(layout.names) * layout.n_groups)
        return cls(
            parts.reshape(-1, layout.n_groups, len(numbers)), np.tile(numbers, (layout.n_groups, 1))
        )

    @classmethod
    def join(cls, several: list["Scores"]) -> "Scores":
        """Put blocks together."""
        return cls(
            np.concatenate([s.parts for s in several], 2),
            np.concatenate([s.numbers for s in several], 1),
        )

    def worst(self, count: int) -> "Scores":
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
    total_draws: int,
    least: Any = -np.inf,
) -> tuple[Array, dict[str, Any]]:
    """Return each group's threshold, no lower than ``least``, and the certificate's figures."""
    n, joint = tally.n, scores.parts.max(axis=0)
    falling, groups = -np.sort(-joint, axis=1), np.arange(len(joint))
    worth = np.full(len(joint), float(n))
    if evidence.ess is not None:
        group, kept = np.nonzero(joint > falling[:, int(delta * n), None])
        n_draws = evidence.grid.size
        misses = np.bincount(
            group * n_draws + scores.numbers[group, kept] % n_draws, minlength=len(joint) * n_draws
        )
        by_misses, _ = evidence.sizes(misses.reshape(-1, n_draws) * n_draws / n, n)
        worth = evidence.calibration_size(by_misses, delta, confidence)
    evidence.require(worth.min(), n, delta, confidence, total_draws)
    allowed = np.floor(
        bounds.allowed_misses(worth, delta, confidence).clip(min=0) * (n / worth)
    ).astype(int)
    threshold = np.maximum(falling[groups, np.minimum(allowed, falling.shape[1] - 1)], least)
    if (threshold == np.inf).any():
        raise NotCertifiableError(
            f"Too many trajectories can be in no region: {tally.nonfinite / n:.1%} have NaN or "
            f"infinite values, and prob={1 - delta:.12g} lets {allowed.min() / n:.1%} miss. Lower "
            "prob, take fewer steps, or keep the model from diverging, as with priors on stable "
            "dynamics."
        )
    missed = np.concatenate([scores.parts, joint[None]]) > threshold[:, None]
    # A variable's own δ is the joint one: the threshold was chosen on these scores, so they can
    # prove no more.
    return threshold, {
        "delta": delta,
        "misses": missed.sum(axis=2).ravel(),
        "n_effective": np.tile(worth, len(missed)),
    }
