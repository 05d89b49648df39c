"""The five-state hidden Markov model of Lederer et al. (2020), section V-A and Fig. 1. States count from 0 here."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

import pymc_confreg as cr

P = 0.05 * np.eye(5) + 0.95 * np.roll(np.eye(5), -1, axis=1)
MEANS = 2.0 * np.arange(1, 6) - 5
START, STEPS = 4, 9
PAPER = {"exact": 0.39, "learned": 0.43}


def exact_model() -> pm.Model:
    """Build the system itself."""
    with pm.Model() as model:
        cr.HiddenMarkov("y", P, pm.Normal.dist(MEANS, 0.5))
    return model


def training_data(seed: int, length: int = 1000) -> np.ndarray:
    """Simulate the system."""
    system = cr.hmm.from_state(None, exact_model(), state=START, steps=length - 1)
    return cr.simulate(system, 1, random_seed=seed)["y"].values[0]


def run(seed: int = 1) -> tuple[dict[str, cr.CertifiedRegion], pd.DataFrame]:
    """Make a 60% region for states and outputs, and certify it on 10,000 fresh trajectories by both bounds."""
    fits: dict[str, Any] = {"exact": (None, exact_model())}
    fits["learned"] = cr.hmm.fit(training_data(seed), 5, random_seed=seed, progressbar=False)
    results, rows = {}, {}
    for name, fit in fits.items():
        simulator = cr.hmm.from_state(*fit, state=START, steps=STEPS)
        result = results[name] = cr.confidence_region(simulator, prob=0.6, random_seed=seed)
        # As in the paper, the stored draws stand for the posterior.
        recount = cr.certify(
            simulator, result, given="draws", n_samples=10_000, random_seed=seed
        ).certificate
        rows[name] = {
            "paper's δ": PAPER[name],
            "P̂": recount.coverage,
            "δ by Lemma 1": float(recount.joint["delta_paper"]),
            "δ by Clopper-Pearson": recount.delta,
            "δ as calibrated": result.delta,
            "states per step": float(result.intervals["y_state"].count()) / 2 / (STEPS + 1),
        }
    return results, pd.DataFrame(rows).T


if __name__ == "__main__":
    results, table = run()
    print(table.round(3).to_string())
    cr.plot_region(
        results["learned"], compare={"exact system": results["exact"]}, pointwise=False
    ).savefig("paper_hmm.png", dpi=130)
