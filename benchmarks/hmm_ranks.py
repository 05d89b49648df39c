"""Simulation-based calibration of the Gibbs fits. Run: python -m benchmarks.hmm_ranks

A fit scales its priors by the data's range. Here that scale is held fixed, so that the prior from
which the parameters come is the one that is fitted with.
"""

import argparse
from unittest import mock

import numpy as np
import pandas as pd
from scipy import stats

import pymc_confreg as cr
from pymc_confreg.hmm.conjugate import B_RATE, B_SHAPE, PRECISION_SHAPE, Family
from pymc_confreg.hmm.ready_made import ReadyMade

LENGTH, RATE_MEAN, KEPT, THINNING, BINS = 60, 10, 99, 8, 10
MODELS = {
    "Normal, 2 states": (2, {}),
    "Normal, 3 states": (3, {}),
    "Poisson, 2 states": (2, {"emission": "poisson"}),
    '`sigma="by_state"`': (2, {"sigma": "by_state"}),
    "`lags=1`": (2, {"lags": 1}),
}


def from_prior(rng, k, options):
    """Draw parameters and a series. Those left out depend on the series alone, which biases no rank."""
    while True:
        truth = {"P": rng.dirichlet(np.ones(k), k)}
        states = [rng.integers(k)]
        for _ in range(LENGTH - 1):
            states.append(rng.choice(k, p=truth["P"][states[-1]]))
        if options.get("emission") == "poisson":
            truth["rate"] = rng.exponential(RATE_MEAN, k)
            y = rng.poisson(truth["rate"][states])
        else:
            b = rng.gamma(B_SHAPE, 1 / B_RATE)
            precision = rng.gamma(PRECISION_SHAPE, 1 / b, k if "sigma" in options else 1)
            truth |= {"mu": rng.normal(size=k), "sigma": precision**-0.5}
            y = truth["mu"][states] + np.resize(truth["sigma"], k)[states] * rng.normal(size=LENGTH)
        if "lags" in options:
            truth["phi"] = rng.normal(size=k)
            y = np.append(0, y)
            for t, state in enumerate(states):
                y[t + 1] += truth["phi"][state] * y[t]
        if len(np.unique(y)) > k and np.abs(y).max() < 100:
            return truth, y


def summaries(values, k):
    """Take functions that no numbering of the states changes."""
    found = {"stays": np.trace(np.reshape(values["P"], (-1, k, k)), axis1=1, axis2=2)}
    for name in sorted(values.keys() & {"mu", "rate", "sigma", "phi"}):
        table = np.reshape(values[name], (len(found["stays"]), -1))
        found |= {f"least {name}": table.min(axis=1), f"greatest {name}": table.max(axis=1)}
    return found


def study(k, options, repetitions):
    family = Family(k, "emission" in options, "sigma" not in options, 1 / RATE_MEAN)
    ranks, refused = [], 0
    with mock.patch.multiple(ReadyMade, span=(0.0, 1.0), family=family):
        for seed in range(repetitions):
            truth, y = from_prior(np.random.default_rng([seed, 1]), k, options)
            sampling = {"chains": 2, "draws": (KEPT + 1) * THINNING // 2, "progressbar": False}
            try:
                idata, _ = cr.hmm.fit(y, k, random_seed=seed, **options, **sampling)
            except cr.ModelError:
                refused += 1
                continue
            drawn = summaries({name: v.values for name, v in idata.posterior.items()}, k)
            true = summaries(truth, k)
            ranks.append(
                {name: (drawn[name][::THINNING][:KEPT] < true[name]).sum() for name in true}
            )
    bins = pd.DataFrame(ranks) * BINS // (KEPT + 1)
    p = [stats.chisquare(np.bincount(column, minlength=BINS)).pvalue for _, column in bins.items()]
    return {"refused": refused, "quantities": len(p), "smallest p": min(p)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=500)
    repetitions = parser.parse_args().repetitions
    for name, (k, options) in MODELS.items():
        print(name, study(k, options, repetitions), flush=True)
