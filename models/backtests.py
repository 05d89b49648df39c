"""Backtests on real series (NOAA's sunspots and El Niño temperatures, public domain)."""

import numpy as np
import pandas as pd
import pymc as pm
from statsmodels.datasets import elnino

import pymc_confreg as cr
from pymc_confreg.demo import sunspot_model, sunspots


def el_nino_anomaly() -> pd.Series:
    """Return the monthly temperature, less that month's mean up to 1980."""
    table = elnino.load_pandas().data.set_index("YEAR")
    months = pd.date_range("1950-01-01", periods=table.size, freq="MS")
    return pd.Series(np.ravel(table - table.loc[:1980].mean()), months)


def el_nino_model(anomaly: pd.Series) -> pm.Model:
    """Build an AR(2)."""
    with pm.Model(coords={"month": anomaly.index}) as model:
        rho, sigma = pm.Normal("rho", shape=2), pm.HalfNormal("sigma")
        past = pm.Data("past", anomaly, dims="month")
        pm.AR("anomaly", rho, sigma, init_dist=pm.Normal.dist(0, 2), observed=past, dims="month")
    return model


if __name__ == "__main__":
    decades = range(1808, 1989, 10)
    counts = sunspots()
    print(
        cr.backtest(
            sunspot_model, counts, origins=decades, steps=20, var_names="sunspots", random_seed=1
        )
    )
    decembers = pd.date_range("1980-12-01", periods=30, freq="12MS")
    print(cr.backtest(el_nino_model, el_nino_anomaly(), origins=decembers, steps=12, random_seed=1))
