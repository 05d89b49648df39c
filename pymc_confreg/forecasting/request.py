"""What a call of ``from_pymc`` asks for."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pymc as pm


@dataclass(frozen=True)
class Request:
    """The arguments of :func:`pymc_confreg.from_pymc`, with names as lists and labels as indexes.

    ``seeks_leaks`` is off for a caller that has a proof: the same forecast from other placeholders.
    """

    var_names: list[str]
    steps: int | None = None
    data: Any = None
    coords: dict[str, pd.Index] = field(default_factory=dict)
    sample_vars: list[str] = field(default_factory=list)
    time_dim: str | None = None
    future: pm.Model | None = None
    seeks_leaks: bool = True
