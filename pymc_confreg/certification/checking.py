"""Holding forecasts against what really happened."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg import bounds
from pymc_confreg.certification.real import real_evidence
from pymc_confreg.errors import ConfregError, check_probability
from pymc_confreg.results.certificate import percent
from pymc_confreg.results.result import CertifiedRegion


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """What :func:`check` returns.

    Attributes
    ----------
    inside : DataArray
        Whether each real trajectory stayed inside.
    n_effective : float
        Their number, divided by the most that share a time point, and less for any that repeat.
    claimed : float
        The lowest certified probability among the regions.
    interval : (float, float)
        Holds the real probability of staying inside, with probability ``confidence``.
    """

    inside: xr.DataArray
    n_effective: float
    claimed: float
    interval: tuple[float, float]
    confidence: float

    @property
    def coverage(self) -> float:
        """The share of real trajectories that stayed inside."""
        return float(self.inside.mean())

    @property
    def contradicted(self) -> bool:
        """Whether the data show the claim to be too high. If not, that does not prove it."""
        return self.interval[1] < self.claimed

    def __repr__(self) -> str:
        (low, high), finding = (
            self.interval,
            "contradicts" if self.contradicted else "does not contradict",
        )
        return (
            f"{int(self.inside.sum())} of {self.inside.size} real trajectories "
            f"({self.n_effective:.1f} independent ones) stayed inside: {self.coverage:.1%}, "
            f"between {low:.1%} and {high:.1%} with {100 * self.confidence:g}% confidence. That "
            f"{finding} the certified {percent(self.claimed)}."
        )


def check(
    results: CertifiedRegion | Sequence[CertifiedRegion], paths: Any, *, confidence: float = 0.95
) -> Check:
    """Compare certified regions with real trajectories that their fits never saw.

    Parameters
    ----------
    results : CertifiedRegion or sequence of them
        One region, or forecasts from rolling origins.
    paths : Dataset, DataArray, Series, DataFrame, array_like or mapping
        For one region, independent trajectories. For several, the labelled series that they
        forecast; windows that share a time point are not counted as independent.
    confidence : float
        Of the two-sided interval.

    Returns
    -------
    Check

    Examples
    --------
    >>> model = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 10)))
    >>> heavy_tailed = np.random.default_rng(1).standard_t(3, size=(200, 10))
    >>> cr.check(cr.confidence_region(model), heavy_tailed).contradicted
    True
    """
    risk = (1 - check_probability("confidence", confidence)) / 2
    several = [results] if isinstance(results, CertifiedRegion) else list(results)
    if not several or not all(isinstance(result, CertifiedRegion) for result in several):
        raise ConfregError("check takes a result, or a list of results from rolling origins.")
    if len(several) > 1 and isinstance(paths, list | tuple | np.ndarray):
        raise ConfregError(
            "Rolling forecasts are matched to the series by label. Pass it as a Series or "
            "DataArray."
        )
    for result in several:
        values = result.region.read_real(paths)[0]
        if np.isnan(values).any():
            raise ConfregError(
                "The real trajectories have gaps, which would count as misses. Leave out those "
                "windows."
            )
    verdicts = [result.contains(paths) for result in several]
    inside = verdicts[0] if isinstance(results, CertifiedRegion) else xr.concat(verdicts, "origin")
    # Groups of one panel share their parameters and their shocks, so they overlap too.
    overlap = max(result.region.layout.n_groups for result in several)
    if len(several) > 1:
        overlap *= max(
            Counter(time for result in several for time in result.region.layout.times()).values()
        )
    # The windows fall into `overlap` sets of disjoint ones. Bentkus's inequality bounds the mean of
    # such sets by the binomial tail of one, at the cost of a factor e.
    level = 1 - (risk if overlap == 1 else risk / math.e)
    evidence = real_evidence(several[-1].region.layout, values)
    n = inside.size / overlap * evidence.most / evidence.n
    share = float(inside.mean())
    interval = 1 - bounds.delta(share * n, n, level), bounds.delta((1 - share) * n, n, level)
    return Check(
        inside, n, 1 - max(float(np.max(result.delta)) for result in several), interval, confidence
    )
