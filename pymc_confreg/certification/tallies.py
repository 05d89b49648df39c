"""The counts of a pass, and the certificate and the preview that report it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg import bounds
from pymc_confreg.arrays import Array
from pymc_confreg.certification.evidence import Evidence
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.protocol import Region, any_by
from pymc_confreg.results.certificate import Certificate
from pymc_confreg.results.preview import Preview

_EXAMPLES = 8


def by_part_and_jointly(marks: Array, layout: Layout) -> Array:
    """Reduce marked cells to rows: each (variable, group), then each group."""
    parts = any_by(marks, layout.part, layout.n_parts)
    return np.concatenate([parts, parts.reshape(-1, layout.n_groups, parts.shape[1]).any(axis=0)])


@dataclass(frozen=True)
class Tally:
    """Counts that are reported beside a certificate. ``pointwise_misses`` is (band, row)."""

    n: int = 0
    nonfinite: int = 0
    clipped: int = 0
    n_pointwise: int = 0
    pointwise_misses: Array | int = 0

    def __add__(self, other: Tally) -> Tally:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tally(*(mine + theirs for mine, theirs in pairs))

    def pointwise_coverage(self, band: int) -> Array:
        """Return, by row, the share of whole trajectories that a pointwise band held."""
        return 1 - np.asarray(self.pointwise_misses)[band] / self.n_pointwise


@dataclass(frozen=True, eq=False)
class Figures:
    """What was found, in the rows of :func:`by_part_and_jointly`."""

    misses: Array
    n_effective: Array
    delta: Array | float
    delta_lower: Array | float = 0.0
    pointwise_coverage: Array | float = np.nan


def preview(design: Design, pointwise: Region, prob: float, history: xr.Dataset | None) -> Preview:
    """Keep what plots need."""
    shown = [name for name in design.layout.names if history is not None and name in history]
    lower, upper = (edge[:, 0].copy() for edge in pointwise.pieces())
    past = history[shown].copy(deep=True) if history is not None and shown else None
    return Preview(design.center, lower, upper, design.values[:, :_EXAMPLES].copy(), prob, past)


def write_certificate(
    layout: Layout, evidence: Evidence, tally: Tally, figures: Figures, **fields: Any
) -> Certificate:
    """Label the figures, and add the paper's δ where it applies. ``fields`` are the certificate's."""
    inside = tally.n - figures.misses
    is_plain = evidence.are_independent and not fields.get("stopped")
    columns = {
        "delta_lower": figures.delta_lower,
        "pointwise_coverage": figures.pointwise_coverage,
        "coverage": inside / tally.n,
        "delta_paper": bounds.delta(inside, tally.n, method="lederer") if is_plain else np.nan,
        "delta": figures.delta,
        "n_effective": figures.n_effective,
    }
    rows = {
        name: np.full(inside.shape, column, dtype=float).reshape(-1, *layout.group_shape)
        for name, column in columns.items()
    }
    labels = dict(layout.by_group(np.zeros(layout.n_groups)).coords)
    joint = xr.Dataset({name: (layout.by, x[-1]) for name, x in rows.items()}, labels)
    variables = xr.Dataset(
        {name: (("var_name", *layout.by), x[:-1]) for name, x in rows.items()},
        labels | {"var_name": layout.names},
    )
    return Certificate(
        given=evidence.given,
        joint=joint,
        variables=variables,
        n_samples=tally.n,
        n_nonfinite=tally.nonfinite,
        n_clipped=tally.clipped,
        **fields,
    )
