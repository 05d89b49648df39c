"""The figures of a certificate as one table."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_confreg.results.certificate import Certificate, rounded_up
from pymc_confreg.results.fitted import FittedRegion

_COLUMNS = [
    "delta",
    "delta_lower",
    "confidence",
    "coverage",
    "n_samples",
    "n_effective",
    "delta_paper",
]
_COLUMNS += ["pointwise_coverage", "mean_width"]


def tabulate(region: FittedRegion, certificate: Certificate) -> pd.DataFrame:
    """Make a row for each variable and one for all jointly, in each group."""
    layout = region.layout
    groups = [""]
    if layout.by:
        labels = pd.MultiIndex.from_product([layout.labels(dim) for dim in layout.by])
        groups = [f"[{', '.join(map(str, label))}]" for label in labels]
    joint = "joint" if "joint" not in layout.names else "(joint)"
    figures = {
        str(name): np.append(
            certificate.variables[name].values.ravel(), certificate.joint[name].values.ravel()
        )
        for name in certificate.joint
    }
    widths = np.bincount(layout.part, region.widths) / np.bincount(layout.part)
    table = pd.DataFrame(
        figures, [name + group for name in [*layout.names, joint] for group in groups]
    ).assign(
        confidence=certificate.confidence,
        n_samples=certificate.n_samples,
        n_effective=np.floor(figures["n_effective"]).astype(int),
        mean_width=np.append(
            widths, widths if len(layout.names) == 1 else np.full(len(groups), np.nan)
        ),
    )[_COLUMNS]
    empty = [
        name
        for name in table
        if table[name].isna().all() or (name == "delta_lower" and not table[name].any())
    ]
    return table.drop(columns=empty)


def formats(rows: int) -> dict[str, Any]:
    """Return pandas' options for printing the table, with no figure rounded towards the claim."""
    exact = {
        "delta": lambda delta: f"{rounded_up(delta):g}",
        "confidence": "{:.12g}".format,
        "coverage": lambda share: f"{1 - rounded_up(1 - share):.12g}",
    }
    return {"max_rows": rows, "float_format": "{:.4g}".format, "formatters": exact}
