"""The smallest region at a level: shaped on one batch, calibrated on another."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.certification.calibration import Scores, calibrate
from pymc_confreg.certification.plan import Plan, Study, chosen_layout
from pymc_confreg.certification.tallies import Tally, preview
from pymc_confreg.certification.weighing import DESIGN_SHARE
from pymc_confreg.engine.runner import Runner
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import (
    ConfregError,
    LimitError,
    NotCertifiableError,
    check_probability,
    listing,
)
from pymc_confreg.regions.bands import pointwise
from pymc_confreg.regions.fixed import FixedCells
from pymc_confreg.regions.protocol import Region
from pymc_confreg.regions.shapes import Shape, read_shape
from pymc_confreg.regions.support import Support
from pymc_confreg.results.certificate import miss_probability
from pymc_confreg.results.fitted import FittedRegion
from pymc_confreg.results.result import CertifiedRegion
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.threads import preparing_on

MAX_SCORES = 50_000_000
_FEWEST_STORED_FOR_DESIGN = 10
# The design batch is as large as the calibration batch, within these limits.
_SMALL_DESIGN, _LARGE_DESIGN = 1000, 10_000
# Scores that cannot become a threshold are dropped once there are this many to spare.
_SPARE_SCORES = 1000


def confidence_region(
    simulator: Simulator,
    *,
    prob: float | Sequence[float] = 0.95,
    confidence: float = 0.99,
    shape: str | Shape = "band",
    side: str = "both",
    support: Any = None,
    given: str = "posterior",
    n_samples: int | None = None,
    by: str | Sequence[str] | None = None,
    var_names: str | Sequence[str] | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> Any:
    """Find a small region that holds whole trajectories with probability ``prob``, and certify it.

    Parameters
    ----------
    simulator : Simulator
    prob : float or sequence of float
        The level. Several give nested regions, each with its own certificate.
    confidence : float
        The probability that the certificate is right.
    shape : {"band", "ellipsoid", "union", "smallest", "sup-t", "rank", "bonferroni", "envelope"} or callable
        A callable gets a :class:`Design` and returns a :class:`Region`. Discrete states always get
        sets.
    side : {"both", "lower", "upper"}
        The edges to find; ``"upper"`` gives a ceiling alone.
    support : (low, high), or a mapping of such pairs by variable, optional
        A value past a limit stands for that limit. Values are clipped before scoring, never in the
        dynamics.
    given : {"posterior", "draws"}
        ``"posterior"`` allows for the draws being few and dependent. ``"draws"`` certifies the
        stored draws.
    n_samples : int, optional
        The trajectories to calibrate on. The default leaves the width within about 2% of its limit,
        unless they are very long or costly.
    by : str or sequence of str, optional
        Dimensions whose groups each get a guarantee of their own.
    var_names : str or sequence of str, optional
        The simulator's variables to cover, jointly.
    random_seed : int or Generator, optional
        Equal seeds give bit-identical results, on any number of cores or workers.
    cores : int, optional
        Threads; all cores by default.
    executor : distributed.Client or concurrent.futures.Executor, optional
        Run there instead.
    progressbar : bool
        Show a bar on runs longer than two seconds.

    Returns
    -------
    CertifiedRegion, or a list of them if ``prob`` is a sequence

    Raises
    ------
    NotCertifiableError
        If the chains have not converged, or the draws or finite trajectories are too few for the
        level.

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 20)))
    >>> round(cr.confidence_region(noise, prob=0.9, random_seed=1).size, 1)
    5.6
    """
    levels = np.ravel(np.array(prob, dtype=object)).tolist() or [None]
    probs = [check_probability("prob", level) for level in levels]
    deltas = [miss_probability(level) for level in probs]
    confidence = check_probability("confidence", confidence)
    fit_shape = read_shape(shape, side)
    layout = chosen_layout(simulator, var_names, by)
    runner = Runner(cores, executor, progressbar)
    study = Study(simulator, layout, Support.read(layout, support), read_seed(random_seed), runner)
    plan = study.calibration(given, n_samples, min(deltas))
    n_kept = int(max(deltas) * plan.evidence.n) + 1
    _refuse_in_advance(plan, min(deltas), confidence, n_kept)

    design_size = min(_LARGE_DESIGN, max(_SMALL_DESIGN, plan.evidence.n))
    design = plan.design(min(deltas), side, most=design_size)
    with preparing_on(cores):
        family = fit_shape(design)
    fixed = FixedCells.find(design)
    bands = [pointwise(design, level) for level in probs]
    previews = [
        preview(design, *pair, simulator.history) for pair in zip(bands, probs, strict=True)
    ]
    del design
    tally, scores = _worst_scores(plan, family, bands, n_kept)

    spent = simulator.draws.fingerprints() if simulator.draws else {}
    name = shape if isinstance(shape, str) else getattr(shape, "__name__", "custom")
    results, threshold = {}, np.array(-np.inf)
    for i in np.argsort(probs):
        threshold, figures = calibrate(
            scores, tally, plan.evidence, deltas[i], confidence, least=threshold
        )
        geometry = family.at(threshold[layout.group])
        certificate = plan.certificate(
            tally, figures, band=i, confidence=confidence, method="clopper-pearson", prob=probs[i]
        )
        region = FittedRegion(name, layout, geometry, study.support, spent, fixed)
        results[i] = CertifiedRegion(region, certificate, previews[i])
    return [results[i] for i in range(len(probs))] if np.ndim(prob) else results[0]


def _refuse_in_advance(plan: Plan, delta: float, confidence: float, n_kept: int) -> None:
    """Refuse what is sure to fail, before any trajectory is made."""
    evidence, layout = plan.evidence, plan.study.layout
    evidence.require(evidence.calibration_worth(None, delta, confidence).item(), delta, confidence)
    if evidence.is_stored and len(plan.design_pool) < _FEWEST_STORED_FOR_DESIGN:
        raise NotCertifiableError(
            f"Shaping a region takes at least {DESIGN_SHARE * _FEWEST_STORED_FOR_DESIGN} stored "
            "paths. Bring more."
        )
    if n_kept * layout.n_groups * len(layout.names) > MAX_SCORES:
        raise LimitError(
            f"Calibration would keep over {MAX_SCORES:,} scores. Lower n_samples, or use fewer "
            "groups in by."
        )


def _worst_scores(
    plan: Plan, family: Region, bands: Sequence[Region], count: int
) -> tuple[Tally, Scores]:
    """Score the evidence, and keep at least the ``count`` largest scores of each group."""
    layout = plan.study.layout
    tally, kept, held = Tally(), [], 0

    def keep(values: Array, numbers: Array, has_nan: bool) -> Scores:
        return Scores.of(family, layout, values, numbers).worst(count)

    with plan.blocks(keep, bands) as blocks:
        for counts, scores in blocks:
            tally += counts
            kept.append(scores)
            held += scores.numbers.shape[1]
            if held > 2 * count + _SPARE_SCORES:
                kept, held = [Scores.join(kept).worst(count)], count
    return tally, Scores.join(kept)


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse faulty keywords for one region, before work that takes long."""
    known = inspect.signature(confidence_region).parameters.keys() - {"simulator"}
    if unknown := options.keys() - known:
        raise ConfregError(
            f"There is no option {listing(unknown)}. Choose from {listing(known, 20)}."
        )
    for name in options.keys() & {"prob", "confidence"}:
        check_probability(name, options[name])
    read_shape(options.get("shape", "band"), options.get("side", "both"))
