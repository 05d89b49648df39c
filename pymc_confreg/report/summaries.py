"""The summary table."""

import html
from collections.abc import Sequence
from typing import Any

import pandas as pd

from pymc_confreg.certification.checking import Check
from pymc_confreg.errors import ConfregError
from pymc_confreg.results.result import CertifiedRegion
from pymc_confreg.results.table import formats, tabulate


class Summary(pd.DataFrame):
    """A DataFrame that prints the guarantee, kept in ``attrs["notes"]``, beneath it."""

    def __repr__(self) -> str:
        table = self.to_string(**formats(60))
        return "\n".join([table, "", *self.attrs.get("notes", ())])

    def _repr_html_(self) -> str:
        table = self.to_html(border=0, **formats(60))
        return table + "".join(
            f"<p>{html.escape(note)}</p>" for note in self.attrs.get("notes", ())
        )


def as_results(results: CertifiedRegion | Sequence[CertifiedRegion]) -> list[CertifiedRegion]:
    """Read one result or several."""
    several: list[Any] = list(results) if isinstance(results, list | tuple) else [results]
    if not several or not all(isinstance(result, CertifiedRegion) for result in several):
        raise ConfregError(
            "Pass what confidence_region, certify or posterior_to_confidence returns; got "
            f"{type(results).__name__}."
        )
    return several


def summary(result: CertifiedRegion | Sequence[CertifiedRegion] | Check) -> pd.DataFrame:
    """Tabulate a certificate, for each variable and jointly.

    Parameters
    ----------
    result : CertifiedRegion, a list of them, or a Check
        A Check gives its own table, :meth:`Check.to_dataframe`.

    Returns
    -------
    DataFrame
        ``delta`` and ``delta_lower``, the bounds on the probability of leaving; ``confidence``;
        ``coverage``, the share of trajectories seen inside; ``n_samples`` and ``n_effective``;
        ``delta_paper``, Lemma 1 of Lederer et al., where trajectories are independent;
        ``pointwise_coverage``, the share of whole trajectories in the pointwise band of the same
        level; and ``mean_width``. Columns that do not apply are left out.

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 20)))
    >>> table = cr.summary(cr.confidence_region(noise, prob=0.9, random_seed=1))
    >>> table.loc["joint", ["delta", "pointwise_coverage"]].round(1).tolist()
    [0.1, 0.1]
    """
    if isinstance(result, Check):
        table = Summary(result.to_dataframe())
        table.attrs["notes"] = [repr(result)]
        return table
    several = as_results(result)
    tables = [tabulate(one.region, one.certificate) for one in several]
    table = Summary(
        tables[0]
        if len(several) == 1
        else pd.concat(tables, keys=[one.preview.prob for one in several], names=["prob", None])
    )
    table.attrs["notes"] = list(
        dict.fromkeys([one.describe()[0] for one in several] + several[-1].describe())
    )
    return table
