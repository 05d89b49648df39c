"""A floor or a ceiling alone."""

import numpy as np
import pytest
from scipy import stats

import pymc_confreg as cr
from tests.helpers import RISK, assert_share


@pytest.mark.parametrize("shape", ["band", "sup-t", "rank", "envelope", "smallest"])
@pytest.mark.parametrize(("side", "other", "sign"), [("lower", "upper", 1), ("upper", "lower", -1)])
def test_one_side_holds_the_exact_law(side, other, sign, shape):
    n = 10_000
    skewed = cr.from_function(None, lambda p, rng, size: rng.gamma(3, size=(size, 4)))
    result = cr.confidence_region(
        skewed, side=side, shape=shape, prob=0.9, confidence=1 - RISK, n_samples=n, random_seed=0
    )
    assert (getattr(result, other)["y"] == sign * np.inf).all()
    law = stats.gamma(3)
    held = np.prod(law.cdf(result.upper["y"]) - law.cdf(result.lower["y"]))
    assert held >= 0.9
    assert_share(round(n * result.certificate.coverage), n, held)
    far = np.full(4, sign * 1e6)
    assert result.contains([far, -far]).values.tolist() == [True, False]
