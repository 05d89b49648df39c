"""Holding forecasts against what really happened."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg import bounds
from pymc_confreg.arrays import Array
from pymc_confreg.certification.pooling import Pool
from pymc_confreg.certification.real import real_evidence, shared_confidence
from pymc_confreg.errors import ConfregError, check_probability
from pymc_confreg.regions.protocol import any_by
from pymc_confreg.results.certificate import percent
from pymc_confreg.results.result import CertifiedRegion


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """What :func:`check` and :func:`backtest` return.

    Attributes
    ----------
    inside : DataArray
        Whether each real trajectory stayed inside.
    results, outcomes : sequence
        Each forecast, and the real values, (cell, trajectory), that it was held against.
    n_effective : float
        The number of trajectories, divided by ``overlap``, and less for any that repeat.
    overlap : int
        The most trajectories that share a time point of one series or panel.
    refused : dict of str
        For each origin of a backtest that gave no forecast, the reason.
    """

    inside: xr.DataArray
    results: Sequence[CertifiedRegion]
    outcomes: Sequence[Array]
    n_effective: float
    overlap: int
    confidence: float
    refused: Mapping[Hashable, str] = field(default_factory=dict)

    @property
    def coverage(self) -> float:
        """The share of real trajectories that stayed inside."""
        return float(self.inside.mean())

    @cached_property
    def claimed(self) -> float:
        """The lowest certified probability among the regions."""
        return 1 - max(float(np.max(result.delta)) for result in self.results)

    @property
    def interval(self) -> tuple[float, float]:
        """Holds the real probability of staying inside, with probability ``confidence``."""
        level = shared_confidence((1 + self.confidence) / 2, self.overlap)
        n, share = self.n_effective, self.coverage
        return 1 - bounds.delta(share * n, n, level), bounds.delta((1 - share) * n, n, level)

    @property
    def contradicted(self) -> bool:
        """Whether the data show the claim to be too high. If not, that does not prove it."""
        return self.interval[1] < self.claimed

    @cached_property
    def pool(self) -> Pool:
        """What :func:`recalibrate` needs, worked out once."""
        return Pool(self.results, self.outcomes, self.n_effective, self.overlap, len(self.refused))

    def to_dataframe(self) -> pd.DataFrame:
        """Tabulate each real trajectory.

        Returns
        -------
        DataFrame
            Whether it stayed ``inside``; the region's mean ``width``; and ``first_exit``, the step
            at which it left, counted from 1. Origins with no forecast say why they were ``refused``.

        Examples
        --------
        >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 3)))
        >>> past = cr.check(cr.confidence_region(noise), [[0, 0, 0], [0, 9, 0]])
        >>> past.to_dataframe()["first_exit"].tolist()
        [<NA>, 2]
        """
        widths, exits = [], []
        for result, values in zip(self.results, self.outcomes, strict=True):
            layout = result.region.layout
            width = np.bincount(layout.group, result.region.widths) / np.bincount(layout.group)
            widths.append(np.tile(width, values.shape[1]))
            first = layout.first_steps(result.region.exits(values), layout.group, layout.n_groups)
            exits.append(first.T.ravel() + 1)
        inside = self.inside if self.inside.dims else self.inside.expand_dims("sample")
        table = inside.to_series().to_frame("inside")
        table["width"] = np.concatenate(widths)
        table["first_exit"] = pd.array(np.concatenate(exits), dtype="Int64")
        table.loc[table["inside"], "first_exit"] = pd.NA
        if not self.refused:
            return table
        refused = pd.Series(self.refused, name="refused").rename_axis("origin")
        rows = table.astype({"inside": "boolean"}).reset_index()
        rows = pd.concat([rows, refused.reset_index()]).sort_values("origin", kind="stable")
        return rows.set_index(table.index.names)

    def __repr__(self) -> str:
        low, high = self.interval
        finding = "contradicts" if self.contradicted else "does not contradict"
        lines = [
            f"{int(self.inside.sum())} of {self.inside.size} real trajectories "
            f"({self.n_effective:.1f} independent ones) stayed inside: {self.coverage:.1%}, "
            f"between {low:.1%} and {high:.1%} with {100 * self.confidence:g}% confidence. That "
            f"{finding} the certified {percent(self.claimed)}."
        ]
        lines += [f"No forecast from {origin}: {why}" for origin, why in self.refused.items()]
        return "\n  ".join(lines)


def check(
    results: CertifiedRegion | Sequence[CertifiedRegion], paths: Any, *, confidence: float = 0.95
) -> Check:
    """Compare certified regions with real trajectories that their fits never saw.

    Parameters
    ----------
    results : CertifiedRegion or sequence of them
        One region; forecasts of one series from rolling origins; or forecasts of different series.
    paths : Dataset, DataArray, Series, DataFrame, array_like or mapping, or a list of them
        For one region, independent trajectories. For rolling origins, the labelled series; windows
        that share a time point are not counted as independent. For different series, a list of
        what followed each forecast.
    confidence : float
        Of the two-sided interval.

    Returns
    -------
    Check

    Examples
    --------
    >>> model = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 10)))
    >>> heavy_tailed = np.random.default_rng(1).standard_t(3, size=(200, 10))
    >>> cr.check(cr.confidence_region(model), heavy_tailed).contradicted
    True
    """
    confidence = check_probability("confidence", confidence)
    several: list[Any] = list(results) if isinstance(results, list | tuple) else [results]
    if not several or not all(isinstance(result, CertifiedRegion) for result in several):
        raise ConfregError("check takes a result, or a list of results.")
    is_listed = isinstance(paths, list | tuple | np.ndarray)
    if isinstance(results, CertifiedRegion) or (is_listed and len(several) == 1 < len(paths)):
        return _of_one_region(several[0], paths, confidence)
    if is_listed:
        return _of_different_series(several, paths, confidence)
    windows = Counter(time for result in several for time in result.region.layout.times())
    return of_forecasts(several, [paths] * len(several), max(windows.values()), confidence)


def _read(result: CertifiedRegion, paths: Any) -> tuple[Array, xr.DataArray]:
    values, counter = result.region.read_real(paths)
    if np.isnan(values).any():
        raise ConfregError(
            "The real trajectories have gaps, which would count as misses. Leave out those windows."
        )
    return values, counter


def _of_one_region(result: CertifiedRegion, paths: Any, confidence: float) -> Check:
    values, _ = _read(result, paths)
    layout = result.region.layout
    worth = real_evidence(layout, values).most
    return Check(result.contains(paths), [result], [values], worth, layout.n_groups, confidence)


def _of_different_series(
    results: Sequence[CertifiedRegion], outcomes: Any, confidence: float
) -> Check:
    if len(outcomes) != len(results):
        raise ConfregError(
            f"There are {len(results)} forecasts and {len(outcomes)} outcomes. Pass one outcome "
            "for each; or, for rolling forecasts of one series, that series with its labels."
        )
    return of_forecasts(
        results, outcomes, 1, confidence, pd.RangeIndex(len(results), name="series")
    )


def of_forecasts(
    results: Sequence[CertifiedRegion],
    outcomes: Sequence[Any],
    windows: int,
    confidence: float,
    labels: pd.Index | None = None,
) -> Check:
    """Hold each forecast against its outcome. At most so many ``windows`` share a time point."""
    read = [_read(result, paths) for result, paths in zip(results, outcomes, strict=True)]
    values = [one for one, _ in read]
    layouts = [result.region.layout for result in results]
    if (
        len({(one.shape[1], layout.n_groups) for one, layout in zip(values, layouts, strict=True)})
        > 1
    ):
        raise ConfregError(
            "The forecasts differ in their numbers of groups or of real trajectories. Check each "
            "kind apart."
        )
    verdicts = [
        ~any_by(result.region.exits(one), layout.group, layout.n_groups)
        for result, one, layout in zip(results, values, layouts, strict=True)
    ]
    first = results[0].region.label(verdicts[0], read[0][1], "inside")
    labels = pd.RangeIndex(len(results), name="origin") if labels is None else labels
    stacked = np.array([one.T.reshape(first.shape) for one in verdicts])
    inside = first.expand_dims({labels.name: labels}).copy(data=stacked)
    # Groups of one panel share their parameters and their shocks, so they overlap too.
    overlap = windows * layouts[0].n_groups
    worth = inside.size / overlap
    if len({one.shape for one in values}) == 1:
        together = np.hstack(values) if windows == 1 else values[0]
        worth *= real_evidence(layouts[0], together).most / together.shape[1]
    return Check(inside, results, values, worth, overlap, confidence)
