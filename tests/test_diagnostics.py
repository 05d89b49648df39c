"""ESS and R-hat against ArviZ."""

import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from scipy import signal

from pymc_confreg import diagnostics


@pytest.mark.parametrize("rho", [-0.3, 0.0, 0.7, 0.97])
def test_diagnostics_match_arviz(rho):
    x = signal.lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=(5, 4, 600)))
    x[0, 0] += 1
    ess = np.minimum(
        array_stats.ess(x, method="bulk"), array_stats.ess(x, method="tail", prob=0.05)
    )
    np.testing.assert_allclose(diagnostics.smallest_ess(x), ess, rtol=0.01)
    np.testing.assert_allclose(diagnostics.rhat(x), array_stats.rhat(x), rtol=1e-9)


def test_ranks_share_ties_and_put_nan_last():
    x = np.random.default_rng(0).integers(6, size=(5, 2, 30)).astype(float)
    x[x == 5] = np.nan
    x[x == 4] = np.inf
    expected = pd.DataFrame(x.reshape(5, -1)).rank(axis=1, na_option="bottom")
    np.testing.assert_array_equal(diagnostics._ranks(x).reshape(5, -1), expected)
