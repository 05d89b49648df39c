"""The claim about a region, the evidence for it, and both in words."""

import functools
import math
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg.errors import listing

_SUBJECTS = {
    "model": "a whole trajectory of this model",
    "posterior": "a whole trajectory of this model's posterior",
    "draws": "a whole trajectory of this model, given the stored draws,",
    "paths": "a whole new trajectory from the source of these paths",
    "data": "a whole new trajectory from the source of the real ones",
    "forecasts": "the whole outcome of a forecast like the past ones",
}
_CAVEATS = {
    "posterior": "The confidence is asymptotic: it rests on the chains' estimated effective size.",
    "draws": "The claim is about the stored draws; it does not allow for their being few.",
    "data": "The real trajectories are independent, alike in law, and were not used in the fit.",
    "forecasts": (
        "It takes the series as independent, and this forecast as one more of the same kind."
    ),
}


@functools.cache
def _installed_versions() -> dict[str, str]:
    return {
        name: metadata.version(name)
        for name in ("pymc-confreg", "pymc", "pytensor", "numpy", "numba", "xarray")
    }


@dataclass(frozen=True, eq=False)
class Certificate:
    """With probability ``confidence``, a trajectory leaves the region with probability at most ``delta``.

    Attributes
    ----------
    confidence : float
        It holds for each group by itself.
    given : {"model", "posterior", "draws", "paths", "data", "forecasts"}
        What the claim is about: a model with no draws behind it, its posterior, the stored draws,
        the source of independent stored paths, of real trajectories, or of past forecasts.
    method : str
        The bound that turned counts into δ.
    n_samples : int
        The trajectories that were counted.
    n_nonfinite, n_clipped : int
        Those with NaN or infinite values, which count as outside, and those that ``support``
        clipped.
    joint, variables : Dataset
        The figures by group, and by variable and group: ``delta``, ``delta_lower``, ``coverage``,
        ``n_effective``, ``delta_paper`` and ``pointwise_coverage``.
    prob : float or None
        The level that was asked for.
    stopped : str or None
        Why a sequential run ended: "decided", "samples", "time" or "interrupt".
    assumptions, fresh : tuple of str
        What is taken as given, and the variables that were drawn anew.
    seed : int or None
        Pass it as ``random_seed`` to repeat the run.
    """

    confidence: float
    given: str
    method: str
    n_samples: int
    n_nonfinite: int
    n_clipped: int
    joint: xr.Dataset = field(repr=False)
    variables: xr.Dataset = field(repr=False)
    prob: float | None = None
    stopped: str | None = None
    assumptions: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    seed: int | None = None
    versions: dict[str, str] = field(
        default_factory=lambda: dict(_installed_versions()), repr=False
    )

    def _figure(self, name: str) -> Any:
        return self.joint[name].copy() if self.joint.dims else float(self.joint[name])

    @property
    def delta(self) -> Any:
        """The bound on the probability of leaving: a float, or a DataArray by group."""
        return self._figure("delta")

    @property
    def delta_lower(self) -> Any:
        """The bound from below, at the same confidence. It is 0 for a region that was calibrated."""
        return self._figure("delta_lower")

    @property
    def coverage(self) -> Any:
        """The share of the counted trajectories that stayed inside."""
        return self._figure("coverage")

    @property
    def n_effective(self) -> Any:
        """The number of independent trajectories that the counted ones are worth."""
        return self._figure("n_effective")

    @property
    def verdict(self) -> Any:
        """Whether ``prob`` is "proved", "disproved" or "undecided", by group; None if none was asked for."""
        if self.prob is None:
            return None
        target = miss_probability(self.prob)
        failed = xr.where(self.joint["delta_lower"] > target, "disproved", "undecided")
        verdict = xr.where(self.joint["delta"] <= target, "proved", failed)
        return verdict.rename("verdict") if verdict.dims else str(verdict.item())

    def sentence(self, region: str) -> str:
        """State the guarantee."""
        worst = float(self.joint["delta"].max())
        each = (
            f"For each {' and '.join(map(str, self.joint.dims))} by itself, with"
            if self.joint.dims and self.given != "forecasts"
            else "With"
        )
        varies = " at worst" * bool(np.ptp(self.joint["delta"].values))
        return (
            f"{each} {100 * self.confidence:.10g}% confidence, {_SUBJECTS[self.given]} stays "
            f"inside {region} with probability at least {percent(1 - worst)} (δ = "
            f"{rounded_up(worst):g}{varies})."
        )

    def notes(self) -> list[str]:
        """State what the guarantee does and does not cover."""
        notes = []
        if self.stopped or (
            self.prob is not None and (self.joint["delta"] != miss_probability(self.prob)).any()
        ):
            verdicts = xr.DataArray(self.verdict).values.ravel().tolist()
            counts = [
                f"{v} for {verdicts.count(v)} of {len(verdicts)} groups" if self.joint.dims else v
                for v in sorted({*verdicts})
            ]
            ended = {
                "samples": "the budget of trajectories ran out",
                "time": "time ran out",
                "interrupt": "the run was interrupted",
            }
            reason = f"; {ended[self.stopped]}" if self.stopped in ended else ""
            notes.append(f"The level {self.prob} is {', '.join(counts)}{reason}.")
        about = (
            ""
            if self.given in ("paths", "data", "forecasts")
            else "It takes the model as true, and "
        )
        notes.append(f"{about or 'It '}covers the listed time points, not those between them.")
        notes += [_CAVEATS[self.given]] if self.given in _CAVEATS else []
        if self.n_nonfinite:
            notes.append(
                f"{self.n_nonfinite:,} of {self.n_samples:,} trajectories had NaN or infinite "
                "values; they count as outside."
            )
        if self.fresh:
            names = listing(self.fresh, 50)
            notes.append(
                "Drawn fresh for each trajectory (time series go on from their last state): "
                f"{names}."
            )
        return [*notes, *self.assumptions]


def miss_probability(prob: float) -> float:
    """Return 1 − prob without the float's dust, so that 0.95 gives 0.05."""
    return round(1 - prob, 15)


def rounded_up(delta: float) -> float:
    """Keep three digits, never in the direction that would claim more."""
    unit = 10.0 ** (math.floor(math.log10(max(delta, 1e-300))) - 2)
    return min(1.0, float(f"{math.ceil(delta / unit - 1e-9) * unit:.3g}"))


def percent(prob: float) -> str:
    """Write a probability as a percentage, never rounded up."""
    return f"{100 * (1 - rounded_up(miss_probability(prob))):.12g}%"
