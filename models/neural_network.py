"""A small Bayesian neural network as the transition function, learned from a simulated nonlinear series."""

from typing import Any

import numpy as np
import pymc as pm

import pymc_confreg as cr
from models import report

HIDDEN = 5


def network(x: Any, p: Any) -> Any:
    """Map each entry of ``x`` through one hidden layer."""
    return (pm.math.tanh(x[..., None] * p["w_in"] + p["bias"]) * p["w_out"]).sum(axis=-1)


def record(length: int = 150, seed: int = 0) -> np.ndarray:
    """Simulate x ← 2 sin x + noise."""
    rng, x = np.random.default_rng(seed), [0.1]
    for _ in range(length):
        x.append(2 * np.sin(x[-1]) + 0.5 * rng.normal())
    return np.array(x)


def build() -> pm.Model:
    """Regress each value on the one before."""
    x = record()
    with pm.Model() as model:
        weights = {
            name: pm.Normal(name, 0, 1.5, shape=HIDDEN) for name in ("w_in", "bias", "w_out")
        }
        pm.Normal("following", network(x[:-1], weights), pm.HalfNormal("sigma"), observed=x[1:])
    return model


def run(seed: int = 1) -> cr.CertifiedRegion:
    """Certify 15 steps. Chains may order the hidden units differently; they need only agree on trajectories."""
    idata = pm.sample(
        model=build(), chains=4, target_accept=0.95, random_seed=seed, progressbar=False
    )
    transition = lambda x, p: pm.Normal.dist(network(x, p), p["sigma"])
    return cr.confidence_region(
        cr.from_dynamics(idata, transition, x0=1.0, steps=15), random_seed=seed
    )


if __name__ == "__main__":
    report(run(), "neural_network")
