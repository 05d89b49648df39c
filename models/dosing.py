"""From twelve subjects' blood samples to the highest safe regimen for a new one. The data are simulated."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_confreg as cr

# The samples have 8% noise, so four digits are plenty.
COMMON: dict[str, Any] = {"y0": [0, 0], "states": ["gut", "blood"], "rtol": 1e-4}
N_SUBJECTS = 12
# The typical rates (1/h) and volume (L), and the sd of their logarithms. Absorption is elimination
# plus an excess: were it free, swapping the two rates would fit as well.
TYPICAL = {"excess": 1.1, "elimination": 0.09, "volume": 32.0}
BETWEEN_SUBJECTS = 0.15
# The concentrations, in mg/L, that work and are safe.
WINDOW = (2.0, 20.0)


def rates(y: Any, t: Any, p: Any) -> Any:
    """Move the drug from the gut, in mg, to the blood, in mg/L, and out."""
    absorbed = (p["elimination"] + p["excess"]) * y[0]
    return [-absorbed, absorbed / p["volume"] - p["elimination"] * y[1]]


def concentration(p: Any, amount: Any, since: Any) -> Any:
    """Give Bateman's closed form for one dose, which the fit never uses."""
    since = np.maximum(since, 0)
    height = amount / p["volume"] * (1 + p["elimination"] / p["excess"])
    return -height * np.exp(-p["elimination"] * since) * np.expm1(-p["excess"] * since)


def simulated_study(seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Dose each subject twice, and take ten samples at its own times. Return both long tables."""
    rng = np.random.default_rng(seed)
    amounts = rng.choice([200.0, 300.0, 400.0], N_SUBJECTS)
    dosed = np.repeat(np.arange(N_SUBJECTS), 2)
    doses = {"subject": dosed, "time": np.tile([0.0, 12.0], N_SUBJECTS), "amount": amounts[dosed]}
    hours = np.array([0.5, 1, 2, 4, 7, 11, 13, 16, 24, 36])
    subject = np.repeat(np.arange(N_SUBJECTS), len(hours))
    time = np.tile(hours, N_SUBJECTS) * rng.uniform(0.95, 1.05, len(subject))
    own = {
        name: rng.lognormal(np.log(value), BETWEEN_SUBJECTS, N_SUBJECTS)[subject]
        for name, value in TYPICAL.items()
    }
    exact = sum(concentration(own, amounts[subject], time - given) for given in (0, 12))
    samples = {"subject": subject, "time": time, "level": rng.lognormal(np.log(exact), 0.08)}
    return pd.DataFrame(samples), pd.DataFrame(doses)


def build(samples: pd.DataFrame, doses: pd.DataFrame) -> pm.Model:
    """Give each subject its own parameters, around typical ones."""
    with pm.Model(coords={"subject": range(N_SUBJECTS), "parameter": list(TYPICAL)}) as model:
        typical = pm.Normal("typical", np.log([1, 0.1, 30]), 0.5, dims="parameter")
        spread = pm.Gamma("spread", 4, 20, dims="parameter")
        own = pm.Normal("own", typical, spread, dims=("subject", "parameter"))
        params = {name: pm.math.exp(own[:, i]) for i, name in enumerate(TYPICAL)}
        rows = {"times": samples["time"], "subjects": samples["subject"]}
        y = cr.ode.solve(rates, params=params, doses=doses, **rows, **COMMON)
        sigma = pm.HalfNormal("sigma", 0.3)
        pm.LogNormal("level", pm.math.log(y[:, 1]), sigma, observed=samples["level"])
    return model


def new_subject(idata: xr.DataTree, amount: float) -> cr.Simulator:
    """Simulate the third day of a dose every 12 hours, for a subject that was not in the study."""
    params = {
        name: lambda p, i=i: pm.LogNormal.dist(p["typical"][i], p["spread"][i])
        for i, name in enumerate(TYPICAL)
    }
    doses = {"time": np.arange(0, 72, 12), "amount": amount}
    return cr.from_ode(idata, rates, times=[48, 60, 72], params=params, doses=doses, **COMMON)


def window() -> cr.Band:
    """Limit the blood's peaks throughout, and its troughs once the drug has built up."""
    low, high = WINDOW
    troughs = [[-np.inf, -np.inf], [-np.inf, low], [-np.inf, low]]
    return cr.Band(lower={"y_min": troughs}, upper={"y_max": [[np.inf, high]] * 3})


def run(seed: int = 1) -> tuple[xr.DataTree, Any]:
    """Fit, and choose the highest dose that keeps 90% of new subjects in the window."""
    model = build(*simulated_study())
    idata = pm.sample(
        500, tune=400, model=model, chains=4, cores=2, random_seed=seed, progressbar=False
    )
    candidates = {amount: new_subject(idata, amount) for amount in (500, 400, 300, 200)}
    return idata, cr.choose(candidates, window(), prob=0.9, n_samples=2000, random_seed=seed)


if __name__ == "__main__":
    print(run()[1])
