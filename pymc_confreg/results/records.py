"""The names under which the parts of a result are stored.

The stored names are the format, and never change. To rename a class or a field, change only its
side of this table.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from pymc_confreg.regions.ellipsoids import Ellipsoids
from pymc_confreg.regions.intervals import Intervals
from pymc_confreg.regions.questions import Verdicts
from pymc_confreg.regions.states import StateSets, WithStates
from pymc_confreg.regions.support import Support
from pymc_confreg.results.certificate import Certificate
from pymc_confreg.results.preview import Preview


@dataclass(frozen=True)
class Record:
    """How a class is stored.

    Attributes
    ----------
    name : str
        Its name in files.
    fields : mapping
        From each name in files to the attribute that it holds.
    """

    name: str
    kind: type
    fields: Mapping[str, str]


RECORDS = (
    Record(
        "Intervals",
        Intervals,
        {
            "center": "center",
            "below": "below",
            "above": "above",
            "lower": "lower",
            "upper": "upper",
            "floor": "floor",
            "ceiling": "ceiling",
            "integer": "integer",
            "toll": "toll",
            "least": "least",
        },
    ),
    Record(
        "Ellipsoids",
        Ellipsoids,
        {
            "cells": "cells",
            "center": "center",
            "root": "root",
            "whitening": "whitening",
            "radius": "radius",
        },
    ),
    Record("StateSets", StateSets, {"rarity": "rarity", "threshold": "threshold"}),
    Record(
        "WithStates",
        WithStates,
        {"states": "states", "rest": "rest", "is_state": "is_state", "ratio": "ratio"},
    ),
    # Its test is code, which files never hold.
    Record("Verdicts", Verdicts, {"cells": "cells"}),
    Record("Support", Support, {"low": "low", "high": "high"}),
    Record(
        "Certificate",
        Certificate,
        {
            "confidence": "confidence",
            "given": "given",
            "method": "method",
            "n_samples": "n_samples",
            "n_nonfinite": "n_nonfinite",
            "n_clipped": "n_clipped",
            "joint": "joint",
            "variables": "variables",
            "prob": "prob",
            "stopped": "stopped",
            "assumptions": "assumptions",
            "fresh": "fresh",
            "seed": "seed",
            "versions": "versions",
        },
    ),
    Record(
        "Preview",
        Preview,
        {
            "center": "center",
            "pointwise_lower": "pointwise_lower",
            "pointwise_upper": "pointwise_upper",
            "examples": "examples",
            "prob": "prob",
            "history": "history",
        },
    ),
)
