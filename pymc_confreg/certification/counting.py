"""The certificate of a region that was fixed beforehand: count the trajectories that leave."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_confreg import bounds
from pymc_confreg.arrays import Array, as_names
from pymc_confreg.certification.misses import Misses
from pymc_confreg.certification.plan import Plan, Study, chosen_layout
from pymc_confreg.certification.tallies import Figures, Tally, preview
from pymc_confreg.engine.runner import Runner
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import ConfregError, check_choice, check_probability, listing
from pymc_confreg.regions.bands import pointwise
from pymc_confreg.regions.protocol import Region
from pymc_confreg.regions.questions import Band, Constraint
from pymc_confreg.regions.support import Support
from pymc_confreg.results.certificate import miss_probability
from pymc_confreg.results.fitted import FittedRegion
from pymc_confreg.results.result import CertifiedRegion
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.simulators.protocol import Simulator

# The level that sizes a run and its pointwise band, where none is to be decided.
USUAL_PROB = 0.95
# A sequential run may by default take so many misses at its level, and at least so many paths.
_BUDGET_MISSES, _BUDGET_PATHS = 200, 1_000_000
_PREVIEW_PATHS = 4000


def certify(
    simulator: Simulator,
    region: Band | Constraint | FittedRegion | CertifiedRegion,
    *,
    confidence: float = 0.99,
    method: str = "clopper-pearson",
    prob: float | None = None,
    support: Any = None,
    given: str = "posterior",
    n_samples: int | None = None,
    max_seconds: float | None = None,
    by: str | Sequence[str] | None = None,
    var_names: str | Sequence[str] | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> CertifiedRegion:
    """Bound, from both sides, the probability that a trajectory leaves a given region.

    Parameters
    ----------
    simulator : Simulator
    region : Band, Constraint, or an earlier result or its ``region``
        Chosen without looking at the trajectories that will certify it.
    confidence : float
        The probability that each bound is right.
    method : {"clopper-pearson", "hoeffding", "lederer"}
        The bound; see :mod:`pymc_confreg.bounds`.
    prob : float, optional
        A level to decide; ``result.verdict`` is then "proved", "disproved" or "undecided".
        Independent trajectories are simulated until it is decided or a budget ends, and Ctrl-C
        returns the certificate so far. With a posterior, stored paths or another ``method``, there
        is one pass.
    n_samples : int, optional
        The trajectories to count, 50,000 by default; in a sequential run the budget, by default
        200 / (1 − prob) and at least a million.
    max_seconds : float, optional
        The time budget of a sequential run.
    support, given, by, var_names, random_seed, cores, executor, progressbar
        As for :func:`confidence_region`.

    Returns
    -------
    CertifiedRegion

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 10)))
    >>> cr.certify(noise, cr.Band(-5, 5), prob=0.999, random_seed=1).verdict
    'proved'
    """
    confidence = check_probability("confidence", confidence)
    method = check_choice("method", method, bounds.METHODS)
    prob = None if prob is None else check_probability("prob", prob)
    delta = miss_probability(prob or USUAL_PROB)
    fitted = fit_question(simulator, region, var_names, by, support)
    layout = fitted.layout
    runner = Runner(cores, executor, progressbar)
    study = Study(simulator, layout, fitted.support, read_seed(random_seed), runner)
    may_stop = prob is not None and method == "clopper-pearson"
    budget = max(_BUDGET_PATHS, math.ceil(_BUDGET_MISSES / delta)) if may_stop else None
    plan = study.counting(given, n_samples, delta, fitted.evidence, budget)
    evidence = plan.evidence
    is_sequential = may_stop and evidence.is_unlimited
    if max_seconds is not None and not (is_sequential and max_seconds > 0):
        raise ConfregError(
            "max_seconds must be positive, and needs a sequential run: prob= and independent "
            "trajectories."
        )
    if prob is not None and not evidence.are_independent:
        evidence.require(evidence.most, delta, confidence)

    design = plan.design(miss_probability(USUAL_PROB), most=min(_PREVIEW_PATHS, evidence.n))
    band = pointwise(design, prob or USUAL_PROB)
    shown = preview(design, band, prob or USUAL_PROB, simulator.history)
    del design

    if is_sequential:
        seconds = max_seconds or math.inf
        tally, misses, stopped = _count_until_decided(
            plan, Misses(fitted), band, delta, confidence, seconds
        )
        method, worth = "anytime", np.full(len(misses), float(tally.n))
    else:
        tally, misses, worth = plan.count(Misses(fitted), [band])
        stopped = None
    share = misses / tally.n
    upper = miss_bound(share, worth, confidence, method)
    lower = 1 - miss_bound(1 - share, worth, confidence, method)
    certificate = plan.certificate(
        tally,
        Figures(misses, worth, upper, lower),
        band=0,
        confidence=confidence,
        method=method,
        prob=prob,
        stopped=stopped,
    )
    return CertifiedRegion(fitted, certificate, shown)


def miss_bound(
    share: Array, worth: Array, confidence: float, method: str = "clopper-pearson"
) -> Array:
    """Bound a probability from above, given its share in so many independent trajectories."""
    inside = worth * (1 - share)
    if method == "anytime":
        # Half of the risk for each side, so that a verdict of either kind keeps the confidence.
        return bounds.anytime_delta(inside, worth, (1 + confidence) / 2)
    # Lemma 1 states no confidence, and on few trajectories it has less than was asked for.
    exact = bounds.delta(inside, worth, confidence)
    return np.maximum(exact, bounds.delta(inside, worth, confidence, method))


def fit_question(
    simulator: Simulator, region: Any, var_names: Any, by: Any, support: Any, by_step: bool = False
) -> FittedRegion:
    """Put a user's region on a simulator's cells."""
    region = region.region if isinstance(region, CertifiedRegion) else region
    if isinstance(region, FittedRegion):
        own = region.layout
        if by_step and not region.geometry.judges_steps:
            raise ConfregError("For exit times, pass the Constraint itself, not its result.")
        if var_names is not None and set(as_names(var_names)) != set(own.names):
            raise ConfregError(
                f"The region covers {listing(own.names)} jointly. Leave out var_names."
            )
        region = region.on(chosen_layout(simulator, own.names, own.by if by is None else by))
        return (
            region
            if support is None
            else replace(region, support=Support.read(region.layout, support))
        )
    if not isinstance(region, Band | Constraint):
        raise ConfregError(
            "region must be a cr.Band, a cr.Constraint or an earlier result; got "
            f"{type(region).__name__}."
        )
    named = region.variables if isinstance(region, Band) else ()
    layout = chosen_layout(simulator, var_names, by, region.is_by_variable, named)
    return FittedRegion(
        region.name,
        layout,
        region.bind(layout, True if by_step else None),
        Support.read(layout, support),
    )


def _count_until_decided(
    plan: Plan,
    missed: Misses,
    band: Region,
    delta: float,
    confidence: float,
    seconds: float,
) -> tuple[Tally, Array, str]:
    """Take blocks in order until every group is decided. Any prefix gives a valid certificate."""
    # A little more than is needed, so that rounding cannot leave the verdict undecided.
    needed = math.log(2 / (1 - confidence)) + 1e-6
    deadline = time.monotonic() + seconds
    tally, total = Tally(), np.zeros((), dtype=int)

    def keep(first: Array, numbers: Array) -> Array:
        return (first == 0).sum(axis=1)

    try:
        with plan.misses(missed, keep, [band]) as blocks:
            for counts, misses in blocks:
                # One assignment, so that an interrupt cannot part the misses from their paths.
                tally, total = tally + counts, total + misses
                joint = total[-plan.study.layout.n_groups :]
                proof = bounds.log_evidence(joint, tally.n, delta)
                disproof = bounds.log_evidence(tally.n - joint, tally.n, 1 - delta)
                if (np.maximum(proof, disproof) > needed).all():
                    return tally, total, "decided"
                if time.monotonic() > deadline:
                    return tally, total, "time"
    except KeyboardInterrupt:
        if not tally.n:
            raise
        return tally, total, "interrupt"
    return tally, total, "samples"
