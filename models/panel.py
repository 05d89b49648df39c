"""A hierarchical panel of simulated firms, each an AR(1) with its own level."""

import numpy as np
import pymc as pm
from scipy import signal

import pymc_confreg as cr
from models import report


def build(n_firms: int = 6, n_months: int = 48, seed: int = 0) -> pm.Model:
    """Pool the firms' intercepts."""
    rng = np.random.default_rng(seed)
    sales = signal.lfilter(
        [1], [1, -0.6], rng.normal(rng.normal(2, 1, (n_firms, 1)), 1, (n_firms, n_months + 20))
    )
    with pm.Model(
        coords={"firm": [f"firm {i + 1}" for i in range(n_firms)], "month": range(n_months)}
    ) as model:
        intercept = pm.Normal(
            "intercept", pm.Normal("typical", 0, 5), pm.HalfNormal("spread", 2), dims="firm"
        )
        rho = pm.math.stack(
            [intercept, pm.Uniform("persistence", -1, 1) * np.ones(n_firms)], axis=1
        )
        start, sigma = pm.Normal.dist(5, 5), pm.HalfNormal("sigma", 2)
        pm.AR(
            "sales",
            rho,
            sigma,
            constant=True,
            ar_order=1,
            init_dist=start,
            observed=sales[:, 20:],
            dims=("firm", "month"),
        )
    return model


def run(seed: int = 1, by: str | None = "firm") -> cr.CertifiedRegion:
    """Certify a year for each firm; with ``by=None``, for all firms at once."""
    model = build()
    idata = pm.sample(model=model, chains=4, random_seed=seed, progressbar=False)
    return cr.posterior_to_confidence(idata, model, "sales", steps=12, by=by, random_seed=seed)


if __name__ == "__main__":
    report(run(), "panel")
