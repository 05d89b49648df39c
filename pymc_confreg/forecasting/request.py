"""What a call of ``from_pymc`` asks for."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import pymc as pm


@dataclass(frozen=True)
class Request:
    """The arguments of :func:`pymc_confreg.from_pymc`, with names as lists and labels as indexes."""

    var_names: list[str]
    steps: int | None
    data: Any
    coords: dict[str, pd.Index]
    sample_vars: list[str]
    time_dim: str | None
    future: pm.Model | None
