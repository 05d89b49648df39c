"""The first of several candidates that is proved safe."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_confreg.certification.counting import certify, fit_question
from pymc_confreg.errors import ConfregError, check_probability
from pymc_confreg.regions.questions import Band, Constraint
from pymc_confreg.results.certificate import percent, rounded_up
from pymc_confreg.results.result import CertifiedRegion
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.simulators.protocol import Simulator


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """What :func:`choose` returns.

    Attributes
    ----------
    label : hashable or None
        The first candidate that is proved; None if there is none.
    results : dict of CertifiedRegion
        By label, for each candidate that was tried. Each has its share of the confidence.
    prob, confidence : float
        With this confidence, the chosen candidate stays inside with at least this probability.
    """

    label: Hashable | None
    results: Mapping[Hashable, CertifiedRegion]
    prob: float
    confidence: float

    @property
    def result(self) -> CertifiedRegion | None:
        """The certificate of the chosen candidate."""
        return None if self.label is None else self.results[self.label]

    def __repr__(self) -> str:
        level = f"to stay inside with probability {percent(self.prob)}"
        claim = (
            f"No candidate is proved {level}."
            if self.label is None
            else f"{self.label!r} is the first candidate that is proved {level}, with "
            f"{100 * self.confidence:.10g}% confidence over the whole search."
        )
        lines = [
            f"{label!r}: {_verdict(result)} (δ ≤ {rounded_up(float(np.max(result.delta))):g})"
            for label, result in self.results.items()
        ]
        return "\n  ".join([claim, *lines])


def _verdict(result: CertifiedRegion) -> str:
    """Give the worst verdict of a result's groups."""
    verdicts = set(np.ravel(result.verdict))
    return next(one for one in ("disproved", "undecided", "proved") if one in verdicts)


def choose(
    candidates: Mapping[Any, Simulator],
    region: Band | Constraint | CertifiedRegion,
    *,
    prob: float = 0.95,
    confidence: float = 0.99,
    random_seed: Seed = None,
    **options: Any,
) -> Choice:
    """Find the first candidate whose whole trajectories are proved to stay inside a region.

    Any of the candidates could be passed by luck, so each is tested at an equal share of the risk,
    1 − ``confidence``.

    Parameters
    ----------
    candidates : mapping of label to Simulator
        In order of preference, such as doses from the highest down.
    region : Band, Constraint or an earlier result
    prob : float
        The level to prove. With ``by``, every group must reach it.
    confidence : float
        The probability that the choice is right, over the whole search.
    random_seed, **options
        As for :func:`certify`.

    Returns
    -------
    Choice

    Examples
    --------
    >>> def level(dose):
    ...     return cr.from_function(None, lambda p, rng, size: rng.normal(dose / 25, 1, (size, 10)))
    >>> cr.choose({dose: level(dose) for dose in (500, 400, 300)}, cr.Band(5, 20)).label
    400
    """
    prob = check_probability("prob", prob)
    confidence = check_probability("confidence", confidence)
    if not isinstance(candidates, Mapping) or not candidates or None in candidates:
        raise ConfregError(
            "candidates must map labels, other than None, to simulators, in order of preference."
        )
    # A mistake in the last candidate should not wait for the others' simulation.
    var_names, by, support = map(options.get, ("var_names", "by", "support"))
    for simulator in candidates.values():
        fit_question(simulator, region, var_names, by, support)
    each = 1 - (1 - confidence) / len(candidates)
    note = (
        f"It is one of {len(candidates)} candidates, which together have "
        f"{100 * confidence:.10g}% confidence."
    )
    seed = read_seed(random_seed)
    results = {}
    for label, simulator in candidates.items():
        result = certify(simulator, region, prob=prob, confidence=each, random_seed=seed, **options)
        certificate = result.certificate
        if certificate.stopped == "interrupt":
            raise KeyboardInterrupt
        certificate = replace(certificate, assumptions=(*certificate.assumptions, note))
        results[label] = replace(result, certificate=certificate)
        if _verdict(result) == "proved":
            return Choice(label, results, prob, confidence)
    return Choice(None, results, prob, confidence)
