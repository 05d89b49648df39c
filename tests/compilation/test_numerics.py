"""Bounds, diagnostics and kernels against exact answers and independent peers."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

from pymc_confreg import bounds, diagnostics
from pymc_confreg.compilation import machine, variates
from tests.helpers import RISK, assert_share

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


@pytest.mark.parametrize("rho", [-0.3, 0.0, 0.7, 0.97])
def test_diagnostics_match_arviz(rho):
    x = signal.lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=(5, 4, 600)))
    x[0, 0] += 1
    ess = np.minimum(
        array_stats.ess(x, method="bulk"), array_stats.ess(x, method="tail", prob=0.05)
    )
    np.testing.assert_allclose(diagnostics.smallest_ess(x), ess, rtol=0.01)
    np.testing.assert_allclose(diagnostics.rhat(x), array_stats.rhat(x), rtol=1e-9)


def test_normals_are_normal_into_the_tails():
    rng = np.random.default_rng(0)
    edges = np.array([-np.inf, -4.6, -4.2, *np.linspace(-4, 4, 81), 4.2, 4.6, np.inf])
    x = [variates.standard_normal(rng, (2_000_000,)) for _ in range(15)]
    seen = sum(np.histogram(part, edges)[0] for part in x)
    assert stats.chisquare(seen, seen.sum() * np.diff(stats.norm.cdf(edges))).pvalue > RISK
    assert_share(seen[[0, 1, -2, -1]].sum(), int(seen.sum()), 2 * stats.norm.sf(4.2))
    assert abs(np.mean(x[0][1:] * x[0][:-1])) < 6 / np.sqrt(2e6)


def test_ziggurat_closes():
    areas = variates._EDGES[1:-1] * np.diff(np.exp(-(variates._EDGES[1:] ** 2) / 2))
    np.testing.assert_allclose(areas, areas[0], rtol=1e-9)


def test_elementary_functions():
    x = np.concatenate(
        [np.linspace(-700, 700, 2001), np.geomspace(1e-300, 30, 999), [np.nan, np.inf, -np.inf, 0]]
    )
    np.testing.assert_allclose([machine.exp(v) for v in x], np.exp(x), rtol=1e-15)
    np.testing.assert_allclose([machine.tanh(v) for v in x], np.tanh(x), rtol=1e-15)


@pytest.mark.parametrize("parameter", [0.01, 0.7, 1.0, 4.5, 29.9, 30.0, 1e4])
def test_gamma_and_poisson(parameter):
    rng, n = np.random.default_rng(0), 400_000
    assert (
        stats.kstest(
            variates.standard_gamma(rng, (n,), parameter), stats.gamma(parameter).cdf
        ).pvalue
        > RISK
    )
    counts = variates.poisson(rng, (n,), parameter)
    for level in stats.poisson.ppf([0.001, 0.3, 0.7, 0.9999], parameter):
        assert_share((counts <= level).sum(), n, stats.poisson.cdf(level, parameter))


def test_invalid_parameters_give_nan():
    rng, bad = np.random.default_rng(0), np.array([-1, np.nan, 2])
    for sampler in (variates.standard_gamma, variates.poisson):
        assert np.isnan(sampler(rng, (3,), bad)).tolist() == [True, True, False]


def test_streams_are_numpys_sfc64():
    state, values = variates._streams(np.random.default_rng(0), 1000)
    peers = [np.random.SFC64() for _ in range(values.shape[1])]
    for peer, own in zip(peers, state.reshape(4, -1).T.copy(), strict=True):
        peer.state = peer.state | {"state": {"state": own}}
    variates._fill_uniform(state, values)
    np.testing.assert_array_equal(
        values.T, [(peer.random_raw(len(values)) >> 12) / 2**52 for peer in peers]
    )
