"""The result of a verb."""

import html
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.errors import listing
from pymc_confreg.regions.protocol import log_size
from pymc_confreg.results import storage
from pymc_confreg.results.certificate import Certificate
from pymc_confreg.results.fitted import FittedRegion
from pymc_confreg.results.long_form import long_form
from pymc_confreg.results.preview import Preview
from pymc_confreg.results.table import formats, tabulate


@dataclass(frozen=True, eq=False, repr=False)
class CertifiedRegion:
    """A region, and the certificate that whole trajectories stay inside it.

    Attributes
    ----------
    region : FittedRegion
    certificate : Certificate
    preview : Preview
        What plots show beside the region.

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 3)))
    >>> result = cr.confidence_region(noise, prob=0.9, random_seed=1)
    >>> result.delta, result.confidence
    (0.1, 0.99)
    >>> result.contains([[0, 1, -1], [0, 9, 0]]).values
    array([ True, False])
    """

    region: FittedRegion
    certificate: Certificate
    preview: Preview

    @property
    def delta(self) -> Any:
        """The certified bound on the probability of leaving: a float, or a DataArray with ``by``."""
        return self.certificate.delta

    @property
    def confidence(self) -> float:
        """The probability that the bound is right."""
        return self.certificate.confidence

    @property
    def verdict(self) -> Any:
        """Whether the level asked for is "proved", "disproved" or "undecided"."""
        return self.certificate.verdict

    @property
    def lower(self) -> xr.Dataset:
        """The outer lower edge."""
        return self.region.lower

    @property
    def upper(self) -> xr.Dataset:
        """The outer upper edge."""
        return self.region.upper

    @property
    def intervals(self) -> xr.Dataset:
        """The parts of a union, or the states of a set, along ``piece`` and ``ci_bound``; NaN where unused."""
        ends = self.region.layout.dataset(np.stack(self.region.pieces, axis=2), "piece", "ci_bound")
        return ends.assign_coords(ci_bound=["lower", "upper"])

    @property
    def center(self) -> xr.Dataset:
        """The mean trajectory, runaway ones aside; the mode for states."""
        return self.region.layout.dataset(self.preview.center.copy())

    @property
    def size(self) -> Any:
        """Length, area, volume or number of states, averaged over time: a float, or a DataArray with ``by``."""
        with np.errstate(over="ignore"):
            size = self.region.layout.by_group(
                np.exp(log_size(self.region.widths, self.region.layout))
            )
        return size if size.dims else float(size)

    def contains(self, paths: Any, partial: bool = False) -> xr.DataArray:
        """Tell whether each whole trajectory stays inside.

        Parameters
        ----------
        paths : Dataset, DataArray, Series, DataFrame, array_like or a mapping by variable
            Matched by label where there are labels. Further dimensions, or leading axes, count
            trajectories. NaN counts as outside, and missing labels are an error. Where a region was
            shaped on one fixed value, such as a known start, a rounding of it counts as that value.
        partial : bool
            Judge only the points that are there: missing labels and NaN are not yet seen.

        Returns
        -------
        DataArray
            One boolean per trajectory and group.
        """
        return self.region.contains(paths, partial)

    def first_exit(self, paths: Any, partial: bool = False) -> xr.DataArray:
        """Find the time at which each trajectory first leaves.

        Parameters
        ----------
        paths, partial
            As for :meth:`contains`.

        Returns
        -------
        DataArray
            One time label per trajectory and group; NaN or NaT for one that stays inside.
        """
        return self.region.first_exit(paths, partial)

    def to_dataframe(self) -> pd.DataFrame:
        """Tabulate the outer edges in long form. For unions and sets of states, see ``intervals``.

        Returns
        -------
        DataFrame
            A column for each dimension's labels, then ``variable``, ``lower``, ``center`` and
            ``upper``.

        Examples
        --------
        >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 3)))
        >>> list(cr.confidence_region(noise).to_dataframe())
        ['time', 'variable', 'lower', 'center', 'upper']
        """
        columns = {"lower": self.lower, "center": self.center, "upper": self.upper}
        return long_form(self.region.layout, columns)

    def to_datatree(self) -> xr.DataTree:
        """Return the result as a tree with one group, ``confidence_region``; ``idata.update`` adds it to a trace."""
        return storage.to_datatree(self.region, self.certificate, self.preview)

    def to_netcdf(self, path: str | os.PathLike[str]) -> None:
        """Save the result for :func:`load`.

        Only an earlier result is replaced, and its permissions are kept. If the write fails, that
        file stays whole.
        """
        storage.write(self.to_datatree(), path)

    def describe(self) -> list[str]:
        """State the guarantee in one sentence, then what it rests on."""
        region, certificate = self.region, self.certificate
        kind = "the region" if region.geometry.judges_steps else "the constraint"
        lines = [
            certificate.sentence(f"{kind} ({region.name}) for {listing(region.layout.names)}"),
            *certificate.notes(),
        ]
        if region.support.is_limited:
            share = certificate.n_clipped / certificate.n_samples
            lines.append(
                f"It covers the values clipped to the support; {share:.1%} of trajectories were "
                "clipped."
            )
        return lines

    def __repr__(self) -> str:
        return "\n  ".join(self.describe())

    def _repr_html_(self) -> str:
        claim, *notes = map(html.escape, self.describe())
        table = tabulate(self.region, self.certificate).to_html(border=0, **formats(20))
        return f"<div><p><b>{claim}</b></p>{table}<ul>{''.join(f'<li>{note}</li>' for note in notes)}</ul></div>"


def load(source: str | os.PathLike[str] | xr.DataTree) -> CertifiedRegion:
    """Read a result back.

    Parameters
    ----------
    source : path or DataTree
        What ``to_netcdf`` or ``to_datatree`` made, or a trace to which that was added.

    Returns
    -------
    CertifiedRegion

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 3)))
    >>> cr.load(cr.confidence_region(noise).to_datatree()).delta
    0.05
    """
    return CertifiedRegion(*storage.read(source))
