"""Many past forecasts, each with its own outcome, as evidence for one more of their kind."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.certification.calibration import Scores, calibrate
from pymc_confreg.certification.evidence import Evidence
from pymc_confreg.certification.real import shared_confidence
from pymc_confreg.certification.tallies import Figures, Tally
from pymc_confreg.errors import ConfregError
from pymc_confreg.results.result import CertifiedRegion

_ON_AVERAGE = (
    "The claim holds on average over such forecasts, not for one series or group by itself."
)


class Kind(NamedTuple):
    """What forecasts must share for one factor to serve them all."""

    shape: str
    values: int
    prob: float
    has_lower: bool
    has_upper: bool
    is_rescaled: bool
    clipped_sides: tuple[bool, bool]

    @classmethod
    def of(cls, result: CertifiedRegion) -> Kind:
        """Describe a forecast."""
        region, layout = result.region, result.region.layout
        has_lower, has_upper = (bool(np.isfinite(edge).any()) for edge in region.geometry.pieces())
        return cls(
            shape=region.name,
            values=layout.size // layout.n_groups,
            prob=result.certificate.prob or result.preview.prob,
            has_lower=has_lower,
            has_upper=has_upper,
            is_rescaled=result.certificate.given in ("data", "forecasts"),
            clipped_sides=(region.support.low.max() > -np.inf, region.support.high.min() < np.inf),
        )

    def __str__(self) -> str:
        sides = "two-sided" if self.has_lower and self.has_upper else "one-sided"
        return f"{sides} {self.shape!r} of {self.values} values at prob={self.prob}"


@dataclass(frozen=True, eq=False)
class Pooled(Evidence):
    """``n`` outcomes of different forecasts, which are worth ``worth`` independent ones."""

    n: int
    worth: float
    notes: tuple[str, ...]
    given: str = "forecasts"
    is_stored: bool = True
    pool: Array = field(default_factory=lambda: np.zeros(1, dtype=int))

    @property
    def most(self) -> float:
        """The number of independent outcomes."""
        return self.worth

    def sized(self, n: int, seed: int) -> Pooled:
        """Use them all."""
        return self

    def shortfall(self, worth: float, needed: int, best_prob: float) -> str:
        """Ask for more series."""
        return (
            f"and the past forecasts are worth {worth:,.1f}: windows that overlap, and the groups "
            f"of one panel, count as one. Bring more series, or ask for prob={best_prob:g} or less."
        )


class Pool:
    """For each past outcome, the factor by which its region had to be scaled to hold it."""

    def __init__(
        self,
        results: Sequence[CertifiedRegion],
        outcomes: Sequence[Array],
        worth: float,
        overlap: int,
        n_refused: int,
    ) -> None:
        self.kind = Kind.of(results[0])
        for result in results:
            self.require_alike(result)
        factors, self.tally = [], Tally()
        for result, values in zip(results, outcomes, strict=True):
            region, layout = result.region, result.region.layout
            screened, nonfinite, clipped = region.support.screen(values)
            scores = region.geometry.largest_scores(screened, layout.group, layout.n_groups)
            factors.append((scores / region.thresholds[:, None]).ravel())
            self.tally += Tally(scores.size, nonfinite, clipped)
        joined = np.concatenate(factors)
        self.scores = Scores(joined[None, None], np.arange(len(joined))[None])
        self.overlap = overlap
        notes = [_ON_AVERAGE]
        if n_refused:
            notes.append(
                f"It leaves out forecasts that are refused, as {n_refused} past ones were."
            )
        self.evidence = Pooled(len(joined), worth, tuple(notes))
        self._calibrated: dict[tuple[float, float], tuple[float, Figures]] = {}

    def require_alike(self, result: CertifiedRegion) -> None:
        """Refuse a forecast of another kind than the first past one."""
        kind = Kind.of(result)
        if kind.is_rescaled != self.kind.is_rescaled:
            raise ConfregError(
                "Some of these regions were recalibrated before and some were not, so one factor "
                "cannot serve them all. Check and recalibrate the model's own regions."
            )
        if kind.clipped_sides != self.kind.clipped_sides:
            raise ConfregError(
                "Some of these regions clip values at a limit that others lack, so one factor "
                "cannot serve them all. Give all forecasts, the new one too, a support= alike."
            )
        if kind != self.kind:
            raise ConfregError(
                f"One factor cannot serve both a {self.kind} and a {kind}. Make all forecasts, the "
                "new one too, with the same steps, shape, side and prob."
            )

    def factor(self, delta: float, confidence: float) -> tuple[float, Figures]:
        """Return the factor that certifies a level, and the figures behind it."""
        if (delta, confidence) not in self._calibrated:
            level = shared_confidence(confidence, self.overlap)
            factor, figures = calibrate(self.scores, self.tally, self.evidence, delta, level)
            self._calibrated[delta, confidence] = factor.item(), figures
        return self._calibrated[delta, confidence]
