"""Certificates against the same figures worked out by hand, from the very paths that they saw."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy import signal, stats

import pymc_confreg as cr
from tests.helpers import noise

QUIET = {"random_seed": 0, "cores": 1}


def allowed(n, risk=0.01):
    return int(np.flatnonzero(stats.binom.cdf(np.arange(n), n, 0.05) <= risk).max())


@pytest.mark.parametrize("shape", ["band", "ellipsoid", "union"])
@pytest.mark.parametrize("n", [90, 129, 130, 3000])
def test_the_threshold_is_the_order_statistic_of_both_variables(shape, n):
    paths = lambda p, rng, size: {name: rng.normal(size=(size, 3)) for name in "ab"}
    result = cr.confidence_region(
        cr.from_function(None, paths), shape=shape, n_samples=500, **QUIET
    )
    real = paths(None, np.random.default_rng(n), n)
    rescaled = cr.recalibrate(result, real)
    assert int((~rescaled.contains(real)).sum()) == allowed(n)
    assert rescaled.certificate.coverage == 1 - allowed(n) / n


def test_one_path_too_few():
    with pytest.raises(cr.NotCertifiableError, match="90 independent"):
        cr.confidence_region(noise(), n_samples=89)


def test_no_trajectory_both_shapes_and_calibrates():
    seen = []

    def recording(params, rng, size):
        seen.append(rng.normal(size=(size, 2)))
        return seen[-1]

    simulator = cr.from_function(None, recording)
    seen.clear()
    cr.confidence_region(simulator, n_samples=2000, **QUIET)
    assert len(np.unique(np.concatenate(seen), axis=0)) == 4000


def chains(rho, draws=1000):
    shocks = np.random.default_rng(0).normal(size=(4, draws + 500))
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], shocks)[:, 500:]


def reading(theta, sd=0.0):
    draws = xr.Dataset({"theta": (("chain", "draw"), theta)})
    return cr.from_function(draws, lambda p, rng, size: rng.normal(p["theta"], sd)[:, None])


def smallest_ess(theta):
    return min(az.ess(theta, method="bulk"), az.ess(theta, method="tail", prob=(0.05, 0.95)))


@pytest.mark.parametrize("limit", [10.0, 1e3], ids=["noise misses", "nothing misses"])
def test_a_fixed_region_has_at_most_the_draws_effective_size(limit):
    theta = chains(0.8)
    certificate = cr.certify(reading(theta, sd=6), cr.Band(upper=limit), **QUIET).certificate
    n = certificate.n_effective
    assert n == pytest.approx(smallest_ess(theta), rel=0.02)
    inside = n * certificate.coverage
    assert certificate.delta == pytest.approx(stats.beta.ppf(0.99, n - inside + 1, inside))


def test_calibration_allows_for_mass_that_the_chains_never_reached():
    theta = chains(0.9)
    certificate = cr.confidence_region(reading(theta, sd=1e3), **QUIET).certificate
    allowance = (np.log(0.01) / (stats.norm.ppf(0.99) * smallest_ess(theta[1:]))) ** 2 / 0.0475
    expected = 1 / (1 / certificate.n_samples + allowance)
    assert certificate.n_effective == pytest.approx(expected, rel=0.05)


def test_calibration_counts_the_misses_of_one_draw_once():
    certificate = cr.confidence_region(reading(chains(0.0)), **QUIET).certificate
    assert certificate.n_samples > 40_000
    assert 2000 < certificate.n_effective <= 3001
    # With no misses at all the count would be that of the trajectories.
    allowance = (np.log(0.01) / (stats.norm.ppf(0.99) * 3000)) ** 2 / 0.0475
    assert 1 / (1 / certificate.n_samples + allowance) > 10_000


def test_copies_count_for_less_in_calibration():
    rng = np.random.default_rng(0)
    theta = rng.choice(rng.normal(size=400), (4, 1000))
    assert cr.confidence_region(reading(theta), **QUIET).certificate.n_effective < 310


def test_chains_that_disagree_a_little():
    theta = chains(0.0) + 0.35 * np.array([[-1], [-1], [1], [1]])
    assert 1.06 < az.rhat(theta) < 1.1
    with pytest.raises(cr.NotCertifiableError, match="not converged"):
        cr.confidence_region(reading(theta), **QUIET)


def test_a_sequential_run_gives_half_of_the_risk_to_each_verdict():
    certificate = cr.certify(noise(1), cr.Band(-2.1, 2.1), prob=0.95, **QUIET).certificate
    n, delta = certificate.n_samples, certificate.delta
    misses = round(n * (1 - certificate.coverage))
    # The mixture of likelihood ratios, over miss rates uniform on (0, δ), reaches 2 / β.
    rates = delta * (np.arange(100_000) + 0.5) / 100_000
    ratios = np.exp(stats.binom.logpmf(misses, n, rates) - stats.binom.logpmf(misses, n, delta))
    assert ratios.mean() == pytest.approx(200, rel=1e-3)


def test_windows_that_overlap_pay_bentkus_factor():
    def forecast(start):
        paths = lambda p, rng, size: rng.normal(size=(size, 2))
        simulator = cr.from_function(None, paths, coords={"time": [start, start + 1]})
        return cr.confidence_region(simulator, n_samples=200, **QUIET)

    series = xr.DataArray(np.linspace(0, 0.1, 7), {"time": range(7)})
    low, _ = cr.check([forecast(start) for start in range(6)], series).interval
    assert low == pytest.approx((0.025 / np.e) ** (1 / 3))


def test_values_that_are_not_finite_score_as_outside():
    result = cr.confidence_region(noise(2), **QUIET)
    real = np.random.default_rng(0).normal(size=(1000, 2))
    real[:20, 1] = np.nan
    assert int((~cr.recalibrate(result, real).contains(real)).sum()) == allowed(1000)
    real[:50, 1] = np.inf
    with pytest.raises(cr.NotCertifiableError, match="can be in no region"):
        cr.recalibrate(result, real)


def test_a_constraint_cannot_pass_what_is_not_finite():
    broken = cr.from_function(None, lambda p, rng, size: np.full((size, 2), np.nan))
    lenient = cr.Constraint(lambda paths: ~(paths["y"] > 5))
    assert cr.certify(broken, lenient, n_samples=200, **QUIET).delta == 1


def test_what_is_no_state_is_outside():
    class Coin(cr.Simulator):
        outputs = xr.Dataset({"side": ("time", np.zeros(2, dtype=int), {"n_states": 2})})

        def sample(self, index, rng):
            return {"side": rng.integers(2, size=(len(index), 2))}

    inside = cr.confidence_region(Coin(), **QUIET).contains([[0, 1], [0, 2], [0.5, 1], [-1, 0]])
    assert inside.values.tolist() == [True, False, False, False]


def test_unequal_copies_are_worth_less_than_their_distinct_ones():
    rng = np.random.default_rng(0)
    copies = np.repeat([1, 5], 400)
    real = rng.permutation(np.repeat(rng.normal(size=(800, 2)), copies, axis=0))
    checked = cr.check(cr.confidence_region(noise(2), **QUIET), real)
    assert checked.n_effective == pytest.approx(copies.sum() ** 2 / (copies**2).sum())


def test_runs_of_copies_bound_an_effective_size_that_misses_them():
    # Alternating signs make the autocorrelation look better than that of independent draws.
    rng = np.random.default_rng(0)
    theta = abs(rng.normal(size=(4, 1000))) * np.resize([1, -1], 1000)
    theta[:, 1:40] = rng.normal(0, 0.1, (4, 1))
    copies = np.unique(theta, return_counts=True)[1]
    worth = theta.size**2 / (copies**2).sum()
    assert worth < 0.8 * smallest_ess(theta)
    certificate = cr.certify(reading(theta), cr.Band(upper=1e3), **QUIET).certificate
    assert certificate.n_effective == pytest.approx(worth)


@pytest.mark.parametrize("block_size", [64, 4096])
def test_misses_that_mix_slowly_count_for_less_than_the_draws(block_size):
    # The draws hardly correlate, but only every other stretch of them can fall in a narrow gap.
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(4, 1000))
    in_gap = lambda values: (values > 0) & (values < 0.3)
    is_closed = (np.arange(1000) // 100) % 2 == 0
    theta[in_gap(theta) & is_closed] *= -1
    theta[in_gap(-theta) & ~is_closed] *= -1
    simulator = reading(theta)
    simulator.block_size = block_size
    avoids = cr.Constraint(lambda paths: ~in_gap(paths["y"]))
    certificate = cr.certify(simulator, avoids, **QUIET).certificate
    expected = az.ess(in_gap(theta).astype(float), method="mean")
    assert expected < 0.5 * smallest_ess(theta)
    assert certificate.n_effective == pytest.approx(expected, rel=0.05)


def test_lemma_1_never_claims_more_than_its_confidence_allows():
    options = {"method": "lederer", "n_samples": 10, "confidence": 1 - 1e-9}
    delta = cr.certify(noise(1), cr.Band(upper=1e3), **options, **QUIET).delta
    assert cr.bounds.delta(10, 10, method="lederer") < delta == pytest.approx(1 - 1e-9**0.1)
