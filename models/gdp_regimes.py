"""Calm and turbulent regimes in US GDP growth, 1959 to 2009 (statsmodels' macrodata, public domain)."""

import numpy as np
import pymc as pm

import pymc_confreg as cr
from models import report
from models.volatility import growth


def build() -> pm.Model:
    """Give each regime its own mean and spread. Ordering the spreads makes state 0 the calm one."""
    gdp = growth("realgdp")
    with pm.Model(coords={"quarter": gdp.index, "state": [0, 1], "next_state": [0, 1]}) as model:
        P = pm.Dirichlet("P", 1 + 8 * np.eye(2), dims=("state", "next_state"))
        sd = pm.HalfNormal(
            "sd", 2, dims="state", transform=pm.distributions.transforms.ordered, initval=[0.5, 1.2]
        )
        emission = pm.Normal.dist(pm.Normal("mean", 0.8, 1, dims="state"), sd)
        cr.HiddenMarkov(
            "growth", P, emission, init_probs="stationary", observed=gdp, dims="quarter"
        )
    return model


def run(seed: int = 1) -> cr.CertifiedRegion:
    """Certify growth and regime jointly for two years."""
    model = build()
    idata = pm.sample(model=model, chains=4, random_seed=seed, progressbar=False)
    return cr.posterior_to_confidence(idata, model, steps=8, random_seed=seed)


if __name__ == "__main__":
    report(run(), "gdp_regimes")
