"""A local level model of the Nile's yearly flow at Aswan, 1871 to 1970 (Cobb 1978, public domain)."""

import pymc as pm
from statsmodels.datasets import nile

import pymc_confreg as cr
from models import report


def build() -> pm.Model:
    """Write the walk as a running sum of standard steps, which mixes far better than the walk itself."""
    data = nile.load_pandas().data
    with pm.Model(coords={"year": data["year"].astype(int)}) as model:
        step_sd, noise_sd = pm.HalfNormal("step_sd", 100), pm.HalfNormal("noise_sd", 200)
        steps = pm.Normal("steps", dims="year")
        level = pm.Deterministic(
            "level", pm.Normal("start", 1000, 300) + step_sd * steps.cumsum(), dims="year"
        )
        pm.Normal("flow", level, noise_sd, observed=data["volume"].to_numpy(), dims="year")
    return model


def run(seed: int = 1) -> cr.CertifiedRegion:
    """Certify the level and the flow jointly for 20 years."""
    model = build()
    idata = pm.sample(
        model=model, chains=4, target_accept=0.95, random_seed=seed, progressbar=False
    )
    return cr.posterior_to_confidence(idata, model, ["flow", "level"], steps=20, random_seed=seed)


if __name__ == "__main__":
    report(run(), "nile")
