"""From noisy counts, through NUTS, to a certified forecast of a predator and its prey. The data are simulated."""

from typing import Any

import numpy as np
import pymc as pm
from scipy.integrate import solve_ivp

import pymc_confreg as cr
from models import report

TRUE = {"growth": 0.55, "predation": 0.028, "death": 0.8, "conversion": 0.024}


def rates(y: Any, t: Any, p: Any) -> Any:
    """Lotka–Volterra."""
    return [
        (p["growth"] - p["predation"] * y[1]) * y[0],
        (p["conversion"] * y[0] - p["death"]) * y[1],
    ]


def simulated_counts(seed: int = 0) -> np.ndarray:
    """Observe 21 years with lognormal errors."""
    exact = solve_ivp(
        lambda t, y: rates(y, t, TRUE), (0, 20), [34, 6], t_eval=range(21), rtol=1e-9
    ).y.T
    return np.random.default_rng(seed).lognormal(np.log(exact), 0.2)


def build(counts: np.ndarray, first_year: int = 0) -> pm.Model:
    """Put lognormal priors on the rates and the start."""
    years = first_year + np.arange(len(counts))
    with pm.Model(coords={"year": years, "species": ["prey", "predator"]}) as model:
        guesses = {"growth": 0.7, "predation": 0.03, "death": 0.7, "conversion": 0.03}
        params = {name: pm.LogNormal(name, np.log(guess), 0.4) for name, guess in guesses.items()}
        start = pm.LogNormal("start", np.log(counts[0]), 0.5, dims="species")
        population = pm.Deterministic(
            "population",
            cr.ode.solve(rates, y0=start, times=years, params=params),
            dims=("year", "species"),
        )
        pm.LogNormal(
            "count",
            pm.math.log(population),
            pm.HalfNormal("sigma", 0.5),
            observed=counts,
            dims=("year", "species"),
        )
    return model


def run(seed: int = 1) -> cr.CertifiedRegion:
    """Certify the counts of the next 20 years."""
    model = build(simulated_counts())
    # The likelihood of a cycle has a mode at every wrong period, so the chains start at the priors'
    # centres.
    options = {"nuts_sampler": "nutpie", "compile_kwargs": {"jitter_rvs": set()}}
    idata = pm.sample(model=model, chains=4, random_seed=seed, progressbar=False, **options)
    return cr.posterior_to_confidence(
        idata, model, "count", steps=20, support=(0, None), random_seed=seed
    )


if __name__ == "__main__":
    report(run(), "predator_prey")
