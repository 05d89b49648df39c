"""How often certificates overclaim, where the true coverage is known."""

import pandas as pd
from scipy import stats

from benchmarks import validity

NAMES = [
    "4 chains, ESS 400, deterministic",
    "stored paths, ESS 400",
    "ties",
    "2% diverging, ESS 700",
    "300 draws resampled, deterministic",
    "300 draws resampled, stored paths",
    "300 draws of ten normals resampled",
    "4 equal chains, independent",
    "Metropolis, deterministic",
    "recalibrated on 200 paths resampled",
]
RUNS = 50


def test_overclaims_are_as_rare_as_the_confidence_says():
    table = pd.DataFrame([validity.study(validity.SCENARIOS[name], RUNS) for name in NAMES], NAMES)
    # 14 in 500: a true rate of 5% would fail 99 times in 100.
    assert table["overclaims"].sum() <= stats.binom.isf(3e-4, RUNS * len(NAMES), 0.01), table
    assert table["refusals"].sum() <= 2, table
    assert (table["mean miss rate"] > 0.005).all(), table
