"""Bounds against published figures, exact answers and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_confreg import bounds

counts = st.integers(1, 10**6).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))
quick = settings(derandomize=True, deadline=None, max_examples=60)


def test_published_figures():
    assert bounds.delta(3765, 3765, method="lederer") == pytest.approx(0.0306357733175, abs=1e-12)
    assert [bounds.required_samples(d, method="lederer") for d in (0.05, 0.01, 0.001)] == [
        3765,
        470580,
        470579563,
    ]
    assert [bounds.required_samples(d) for d in (0.05, 0.01, 0.001)] == [90, 459, 4603]


@quick
@given(counts)
def test_bounds_against_scipy(pair):
    inside, n = pair
    exact = stats.binomtest(n - inside, n, alternative="less").proportion_ci(0.99).high
    assert bounds.delta(inside, n) == pytest.approx(exact, abs=1e-9)
    assert (
        bounds.delta(inside, n)
        <= min(bounds.delta(inside, n, method="hoeffding"), bounds.anytime_delta(inside, n)) + 1e-12
    )
    lemma = lambda t: 1 - (inside / n - t) * (1 - np.exp(-2 * n * t * t))
    best = bounds.delta(inside, n, method="lederer")
    assert best == pytest.approx(lemma(bounds.optimal_t(inside, n)))
    assert best <= lemma(np.geomspace(1e-7, 1, 2000)).min() + 1e-12


@quick
@given(st.floats(1e-4, 0.19), st.sampled_from(bounds.METHODS))
def test_required_samples_suffice(delta, method):
    n = bounds.required_samples(delta, method=method)
    assert bounds.delta(n, n, method=method) <= delta * (1 + 1e-12)
    assert method == "lederer" or bounds.delta(n - 1, n - 1, method=method) > delta * (1 - 1e-12)


@quick
@given(st.integers(90, 10**8), st.floats(0.05, 0.9))
def test_allowed_misses_is_the_largest_safe_count(n, delta):
    m = int(bounds.allowed_misses(n, delta, 0.99))
    assert stats.binom.cdf(m, n, delta) <= 0.01 < stats.binom.cdf(m + 1, n, delta)


def test_anytime_rule_keeps_its_risk_when_checked_after_every_trajectory():
    # Exact: carry the law of the miss count forward, and take out the mass that stops.
    delta, alive, wrong = 0.05, np.ones(1), 0.0
    for n in range(1, 3001):
        alive = np.convolve(alive, [1 - delta, delta])[:400]
        stops = bounds.log_evidence(np.arange(len(alive)), n, delta) >= np.log(100)
        wrong, alive = wrong + alive[stops].sum(), alive * ~stops
    assert 0.003 < wrong <= 0.01


@pytest.mark.parametrize(
    "call",
    [
        lambda: bounds.delta(11, 10),
        lambda: bounds.delta(1, 2, 99),
        lambda: bounds.required_samples(0.3, method="lederer"),
    ],
)
def test_bad_counts(call):
    with pytest.raises(ValueError, match=r"inside <= n|confidence=0.99|0.19"):
        call()
