"""Stochastic volatility of quarterly US investment growth, 1959 to 2009 (statsmodels' macrodata, public domain)."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from statsmodels.datasets import macrodata

import pymc_confreg as cr
from models import report


def growth(column: str) -> pd.Series:
    """Return a series' quarterly growth in percent."""
    data = macrodata.load_pandas().data
    quarters = pd.date_range("1959-01-01", periods=len(data), freq="QS")
    return (100 * np.log(data[column].set_axis(quarters)).diff()).dropna()


def build() -> pm.Model:
    """Let the log volatility be an AR(1), driven by standard shocks."""
    returns = growth("realinv")
    with pm.Model(coords={"quarter": returns.index}) as model:
        persistence, shock_sd = pm.Beta("persistence", 10, 2), pm.HalfNormal("shock_sd", 0.5)
        shocks = shock_sd * pm.Normal("shocks", dims="quarter")
        swing = pytensor.scan(
            lambda shock, h, a: a * h + shock,
            [shocks],
            [pm.math.zeros(())],
            [persistence],
            return_updates=False,
        )
        sd = pm.Deterministic("sd", pm.math.exp(pm.Normal("log_sd", 1, 1) + swing), dims="quarter")
        pm.Normal(
            "growth", pm.Normal("mean", 0, 2), sd, observed=returns.to_numpy(), dims="quarter"
        )
    return model


def run(seed: int = 1) -> cr.CertifiedRegion:
    """Certify the next three years."""
    model = build()
    idata = pm.sample(model=model, chains=4, target_accept=0.9, random_seed=seed, progressbar=False)
    return cr.posterior_to_confidence(idata, model, "growth", steps=12, random_seed=seed)


if __name__ == "__main__":
    report(run(), "volatility")
