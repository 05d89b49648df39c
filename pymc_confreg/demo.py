"""The worked example behind ``pymc-confreg demo``: yearly sunspot numbers."""

from importlib import resources

import numpy as np
import pandas as pd
import pymc as pm

from pymc_confreg.posterior import posterior_to_confidence
from pymc_confreg.results.result import CertifiedRegion


def sunspots() -> pd.Series:
    """Return the yearly sunspot numbers for 1700 to 2008 (NOAA National Geophysical Data Center, public domain)."""
    with resources.files("pymc_confreg").joinpath("data/sunspots.csv").open() as file:
        return pd.read_csv(file, index_col="year")["sunspots"]


def sunspot_model(counts: pd.Series) -> pm.Model:
    """Build an AR(9) of the square roots, whose swings are near symmetric, as those of the counts are not."""
    with pm.Model(coords={"year": counts.index}) as model:
        rho = pm.Normal("rho", 0, [5] + [1] * 9)
        sigma = pm.HalfNormal("sigma", 2)
        start = pm.Normal.dist(6, 3)
        root = pm.AR(
            "y",
            rho,
            sigma,
            constant=True,
            init_dist=start,
            observed=pm.Data("roots", np.sqrt(counts), dims="year"),
            dims="year",
        )
        pm.Deterministic("sunspots", pm.math.maximum(root, 0) ** 2, dims="year")
    return model


def run(random_seed: int | None = None) -> CertifiedRegion:
    """Fit the model and certify a 20-year forecast of the sunspot number."""
    model = sunspot_model(sunspots())
    idata = pm.sample(model=model, chains=4, random_seed=random_seed, progressbar=False)
    return posterior_to_confidence(
        idata, model, "sunspots", steps=20, support=(0, None), random_seed=random_seed
    )
