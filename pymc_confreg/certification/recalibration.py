"""Rescaling a region on real data, for a claim that holds even if the model is wrong."""

from dataclasses import replace
from typing import Any

import numpy as np

from pymc_confreg.certification.calibration import Scores, calibrate
from pymc_confreg.certification.checking import Check
from pymc_confreg.certification.pooling import Pool
from pymc_confreg.certification.real import real_evidence
from pymc_confreg.certification.tallies import Figures, Tally, write_certificate
from pymc_confreg.errors import ConfregError, check_probability
from pymc_confreg.results.certificate import miss_probability
from pymc_confreg.results.result import CertifiedRegion

# Covers the rounding in a ratio of scores, so that tied outcomes stay inside.
_ROUNDING = 1 + 4 * np.finfo(float).eps


def recalibrate(
    result: CertifiedRegion,
    paths: Any,
    *,
    prob: float | None = None,
    confidence: float | None = None,
) -> CertifiedRegion:
    """Rescale a region on real data, for a claim that holds even if the model is wrong.

    Parameters
    ----------
    result : CertifiedRegion
    paths : Check, or Dataset, DataArray, DataFrame, array_like or mapping
        A :class:`Check` of many past forecasts that were made as this one was: the region is
        scaled by the factor that those needed, and the claim holds on average over such forecasts.
        Or independent real trajectories of this very region, as for
        :meth:`CertifiedRegion.contains`. Repeated ones count for less, and overlapping windows of
        one series are refused.
    prob, confidence : float, optional
        By default those of ``result``.

    Returns
    -------
    CertifiedRegion

    Raises
    ------
    NotCertifiableError
        If the trajectories are too few; 95% takes 90 independent ones.

    Examples
    --------
    >>> model = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 10)))
    >>> result = cr.confidence_region(model, random_seed=1)
    >>> real = 2 * np.random.default_rng(2).normal(size=(2000, 10))
    >>> round(cr.recalibrate(result, real).size / result.size)
    2
    """
    if not isinstance(result, CertifiedRegion):
        raise ConfregError(f"recalibrate takes one result; got {type(result).__name__}.")
    own_prob = result.certificate.prob or result.preview.prob
    prob = check_probability("prob", own_prob if prob is None else prob)
    confidence = result.confidence if confidence is None else confidence
    confidence = check_probability("confidence", confidence)
    if isinstance(paths, Check):
        return _by_past_forecasts(result, paths.pool, prob, confidence)
    return _by_own_paths(result, paths, prob, confidence)


def _by_own_paths(
    result: CertifiedRegion, paths: Any, prob: float, confidence: float
) -> CertifiedRegion:
    old, layout = result.region, result.region.layout
    values, counter = old.read_real(paths)
    evidence = real_evidence(layout, values)
    spent = {
        name: np.append(old.evidence.get(name, prints[:0]), prints)
        for name, prints in old.as_draws(values).fingerprints().items()
    }
    values, nonfinite, clipped = old.support.screen(values)
    tally = Tally(counter.size, nonfinite, clipped)
    scores = Scores.of(old.geometry, layout, values, evidence.pool)
    threshold, figures = calibrate(scores, tally, evidence, miss_probability(prob), confidence)
    geometry = old.geometry.at(threshold[layout.group])
    region = replace(old, geometry=geometry, evidence={**old.evidence, **spent})
    certificate = write_certificate(
        layout, evidence, tally, figures, confidence=confidence, method="clopper-pearson", prob=prob
    )
    return CertifiedRegion(region, certificate, result.preview)


def _by_past_forecasts(
    result: CertifiedRegion, pool: Pool, prob: float, confidence: float
) -> CertifiedRegion:
    old, layout = result.region, result.region.layout
    pool.require_alike(result)
    factor, figures = pool.factor(miss_probability(prob), confidence)
    thresholds = factor * old.thresholds * _ROUNDING
    region = replace(old, geometry=old.geometry.at(thresholds[layout.group]))
    # The past forecasts were judged whole, so each variable and group has the joint figures.
    misses = np.full((len(layout.names) + 1) * layout.n_groups, figures.misses[-1])
    certificate = write_certificate(
        layout,
        pool.evidence,
        pool.tally,
        Figures(misses, figures.n_effective[-1], figures.delta),
        confidence=confidence,
        method="clopper-pearson",
        prob=prob,
        assumptions=(*pool.evidence.notes, f"The model's own region was scaled by {factor:.3g}."),
    )
    return CertifiedRegion(region, certificate, result.preview)
