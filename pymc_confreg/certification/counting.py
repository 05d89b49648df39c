"""The certificate of a region that was fixed beforehand: count the trajectories that leave."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_confreg import bounds
from pymc_confreg.arrays import Array, as_names
from pymc_confreg.certification.evidence import Evidence, all_draws
from pymc_confreg.certification.study import Study, Tally, by_part_and_jointly, chosen_layout
from pymc_confreg.engine.batches import Batch
from pymc_confreg.engine.runner import Runner
from pymc_confreg.errors import ConfregError, check_choice, check_probability, listing
from pymc_confreg.regions.questions import Band, Constraint, Verdicts
from pymc_confreg.regions.support import Support
from pymc_confreg.results.certificate import miss_probability
from pymc_confreg.results.fitted import FittedRegion
from pymc_confreg.results.result import CertifiedRegion
from pymc_confreg.seeds import Purpose, read_seed
from pymc_confreg.simulators.protocol import Simulator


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
    random_seed: Any = None,
    cores: int | None = None,
    executor: Any = None,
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
    delta = miss_probability(prob or 0.95)
    fitted = fit_question(simulator, region, var_names, by, support)
    layout = fitted.layout
    study = Study(
        simulator,
        layout,
        fitted.support,
        read_seed(random_seed),
        Runner(cores, executor, progressbar),
    )

    evidence = all_draws(simulator, layout, given, study.seed, fitted.evidence)
    is_sequential = (
        prob is not None
        and evidence.ess is None
        and not evidence.stored
        and method == "clopper-pearson"
    )
    if max_seconds is not None and not (is_sequential and max_seconds > 0):
        raise ConfregError(
            "max_seconds must be positive, and needs a sequential run: prob= and independent "
            "trajectories."
        )
    if n_samples is None and (is_sequential or evidence.stored):
        n_samples = evidence.grid.size if evidence.stored else max(10**6, math.ceil(200 / delta))
    evidence, batch = evidence.batch(
        simulator, layout, study.seed, Purpose.CERTIFICATION, study.n_samples(n_samples, delta)
    )
    if prob is not None and evidence.ess is not None and simulator.draws:
        evidence.require(evidence.ess, batch.n, delta, confidence, simulator.draws.grid.size)

    (preview,) = study.previews(
        study.design(evidence.grid.ravel(), 0.05, most=min(4000, batch.n)), [prob or 0.95]
    )
    missed = lambda values, has_nan: by_part_and_jointly(fitted.outside(values, has_nan), layout)
    if is_sequential:
        tally, misses, stopped = _count_until_decided(
            study, batch, missed, delta, confidence, max_seconds or math.inf
        )
        # Half of the risk for each side, so that a verdict of either kind is wrong at most 1 −
        # confidence.
        method, worth = "anytime", np.array(float(tally.n))
        bound = lambda inside: bounds.anytime_delta(inside, worth, (1 + confidence) / 2)
    else:
        (tally, misses, worth), stopped = count(study, batch, evidence, missed), None
        # Lemma 1 states no confidence, and on few trajectories it has less than was asked for.
        bound = lambda inside: np.maximum(
            *(bounds.delta(inside, worth, confidence, m) for m in (method, "clopper-pearson"))
        )
    share = misses / tally.n
    figures = {
        "misses": misses,
        "n_effective": worth,
        "delta": bound(worth * (1 - share)),
        "delta_lower": 1 - bound(worth * share),
    }
    certificate = study.certificate(
        evidence,
        tally,
        0,
        figures,
        confidence=confidence,
        method=method,
        prob=prob,
        stopped=stopped,
    )
    return CertifiedRegion(fitted, certificate, preview)


def fit_question(
    simulator: Simulator, region: Any, var_names: Any, by: Any, support: Any, by_step: bool = False
) -> FittedRegion:
    """Put a user's region on a simulator's cells."""
    region = region.region if isinstance(region, CertifiedRegion) else region
    if isinstance(region, FittedRegion):
        own = region.layout
        if by_step and isinstance(region.geometry, Verdicts):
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
    layout = chosen_layout(simulator, var_names, by, everything=region.is_by_variable)
    return FittedRegion(
        region.name,
        layout,
        region.bind(layout, True if by_step else None),
        Support.read(layout, support),
    )


def count(
    study: Study, batch: Batch, evidence: Evidence, missed: Callable[[Array, bool], Array]
) -> tuple[Tally, Array, Array]:
    """Count the misses in each row of ``missed``, and the independent trajectories that the batch is worth."""
    tally, total = Tally(), np.zeros((), dtype=int)
    if evidence.ess is None:
        with study.blocks(
            batch, lambda values, _, has_nan: missed(values, has_nan).sum(axis=1)
        ) as blocks:
            for counts, misses in blocks:
                tally.add(counts)
                total = total + misses
        return tally, total, np.full(len(total), float(tally.n))
    n_draws = evidence.grid.size
    with study.blocks(
        batch, lambda values, numbers, has_nan: (missed(values, has_nan), numbers[0])
    ) as marked:
        for counts, (marks, first) in marked:
            tally.add(counts)
            total = total if total.ndim else np.zeros((len(marks), n_draws), dtype=int)
            rows, paths = np.nonzero(marks)
            np.add.at(total, (rows, (first + paths) % n_draws), 1)
    return tally, total.sum(axis=1), evidence.sizes(total * n_draws / tally.n, tally.n)[1]


def _count_until_decided(
    study: Study,
    batch: Batch,
    missed: Callable[[Array, bool], Array],
    delta: float,
    confidence: float,
    seconds: float,
) -> tuple[Tally, Array, str]:
    """Take blocks in order until every group is decided. Any prefix of them gives a valid certificate."""
    needed, deadline = math.log(2 / (1 - confidence)), time.monotonic() + seconds
    tally, total, n_groups = Tally(), np.zeros((), dtype=int), study.layout.n_groups
    try:
        with study.blocks(
            batch, lambda values, _, has_nan: missed(values, has_nan).sum(axis=1)
        ) as blocks:
            for counts, misses in blocks:
                counts.add(tally)
                # One assignment, so that an interrupt cannot part the misses from their
                # trajectories.
                tally, total = counts, total + misses
                joint, n = total[-n_groups:], tally.n
                proof = np.maximum(
                    bounds.log_evidence(joint, n, delta),
                    bounds.log_evidence(n - joint, n, 1 - delta),
                )
                if (proof > needed + 1e-6).all():
                    return tally, total, "decided"
                if time.monotonic() > deadline:
                    return tally, total, "time"
    except KeyboardInterrupt:
        if not tally.n:
            raise
        return tally, total, "interrupt"
    return tally, total, "samples"
