"""Rolling-origin checks of two models on real series (NOAA's sunspots and El Niño temperatures, public domain)."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from statsmodels.datasets import elnino

import pymc_confreg as cr
from pymc_confreg.demo import sunspot_model, sunspots


def forecast(model: pm.Model, name: str, **options: Any) -> cr.CertifiedRegion:
    """Fit on the past alone, and certify what follows."""
    idata = pm.sample(model=model, chains=4, random_seed=1, progressbar=False)
    return cr.posterior_to_confidence(idata, model, name, random_seed=1, **options)


def check_sunspots() -> cr.Check:
    """Forecast 20 years from every tenth year since 1808."""
    counts = sunspots()
    return cr.check(
        [
            forecast(sunspot_model(counts.loc[:year]), "sunspots", steps=20)
            for year in range(1808, 1989, 10)
        ],
        counts,
    )


def check_el_nino() -> cr.Check:
    """Forecast each year since 1981 from the months before it, with a monthly mean and an AR(2) of the anomaly."""
    table = elnino.load_pandas().data.set_index("YEAR")
    series = pd.Series(
        table.to_numpy().ravel(), pd.date_range("1950-01-01", periods=table.size, freq="MS")
    )
    anomaly = series - np.tile(table.loc[:1980].mean(), len(table))
    results = []
    for year in range(1980, 2010):
        past = anomaly[: str(year)]
        with pm.Model(coords={"month": past.index}) as model:
            pm.AR(
                "anomaly",
                pm.Normal("rho", shape=2),
                pm.HalfNormal("sigma"),
                init_dist=pm.Normal.dist(0, 2),
                observed=pm.Data("past", past, dims="month"),
                dims="month",
            )
        results.append(forecast(model, "anomaly", steps=12))
    return cr.check(results, anomaly)


if __name__ == "__main__":
    print("Sunspots:", check_sunspots())
    print("El Niño:", check_el_nino())
