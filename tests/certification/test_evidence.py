"""What draws and paths are worth, and which of them may be counted."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_confreg as cr
from benchmarks import validity
from pymc_confreg.certification import weighing
from pymc_confreg.certification.plan import chosen_layout
from tests.helpers import noise, posterior

WIDE = cr.Band(-50, 50)


def trace(**variables):
    dims = ("chain", "draw", "entry")
    return xr.Dataset({name: (dims[: np.ndim(x)], x) for name, x in variables.items()})


def shifted(draws, name="mu"):
    return cr.from_function(
        draws, lambda p, rng, size: p[name][:, None] + rng.normal(size=(size, 3))
    )


def worth(simulator):
    return cr.certify(simulator, WIDE, random_seed=0).certificate.n_effective


def kish(values):
    counts = np.unique(values, return_counts=True)[1]
    return counts.sum() ** 2 / (counts**2).sum()


@pytest.mark.parametrize(
    "sampler", [validity.resampled, validity.importance_resampled, validity.duplicated]
)
def test_copies_are_worth_at_most_their_kish_size(sampler):
    mu = sampler(np.random.default_rng(0), (4, 1000), 0.0)
    assert 0.6 * kish(mu) < worth(shifted(trace(mu=mu))) <= kish(mu)


def test_copies_are_found_through_every_kind_of_simulator():
    mu = validity.resampled(np.random.default_rng(0), (4, 1000), 0.0)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), shape=3)
    noisy = trace(y=mu[..., None] + np.random.default_rng(1).normal(size=(4, 1000, 3)))
    simulators = [
        cr.from_pymc(trace(mu=mu), model, "y"),
        cr.from_dynamics(trace(mu=mu), lambda x, p: 0.5 * x + p["mu"], x0=0.0, steps=3),
        cr.from_paths(xr.DataTree.from_dict({"posterior": trace(mu=mu), "predictions": noisy})),
        cr.from_paths(trace(y=mu[..., None] * [1, 2, 3])),
    ]
    assert all(worth(simulator) <= kish(mu) for simulator in simulators)


@pytest.mark.parametrize("sampler", [validity.resampled, validity.duplicated, validity.metropolis])
@pytest.mark.parametrize("chains", [1, 4])
def test_no_draw_has_copies_on_both_sides(sampler, chains):
    mu = sampler(np.random.default_rng(0), (chains, 2000), 0.0)
    simulator = shifted(trace(mu=mu))
    layout = chosen_layout(simulator, None)
    design, evidence = weighing.for_calibration(simulator, layout, "posterior", seed=1)
    assert not np.isin(mu.ravel()[design], mu.ravel()[evidence.pool]).any()
    assert 0.1 < len(design) / mu.size < 0.4 < len(evidence.pool) / mu.size


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "sampler", [validity.resampled, validity.importance_resampled, validity.duplicated]
)
def test_a_fresh_variable_hides_no_copies(sampler, dtype):
    rng = np.random.default_rng(0)
    mu = sampler(rng, (4, 1000), 0.0).astype(dtype)
    fresh = {"child": rng.normal(mu, 0.01), "count": rng.poisson(1e6, mu.shape)}
    draws = trace(mu=mu, clipped=mu.clip(0.123456), coin=rng.random(mu.shape) < 0.5, **fresh)
    for name in ("mu", "child"):
        assert 0.6 * kish(mu) < worth(shifted(draws, name)) <= kish(mu)


def test_derived_ties_and_rejections_of_one_variable_are_no_copies():
    rng = np.random.default_rng(0)
    mu = rng.normal(size=(4, 1000))
    k = rng.integers(30, size=mu.shape)
    bits = rng.integers(2, size=(*mu.shape, 6))
    draws = trace(
        mu=mu,
        k=k,
        bits=bits,
        looked_up=rng.normal(size=30)[k],
        weighted=bits @ rng.normal(size=6),
        clipped=mu.clip(-1 / 3, 1 / 3).astype("float32"),
        tariff=np.array([0.1, 0.13, 0.4, 0.45, 0.9, 2.5, 2.6])[
            np.digitize(mu, np.arange(-3, 3) / 2)
        ],
        share=rng.binomial(37, 0.5, mu.shape) / 37,
        logarithm=np.log(rng.poisson(20, mu.shape)),
        rounded=(1000 + 0.1 * mu).astype("float32"),
        stepped=validity.metropolis(rng, mu.shape, 0.0),
    )
    repeats = cr.Draws.from_dataset(draws).repeats
    assert repeats.worth(np.arange(mu.size)) == mu.size


def test_copies_keep_their_weight():
    rng = np.random.default_rng(0)
    mu = validity.importance_resampled(rng, (4, 1000), 0.0)
    simulator = cr.from_function(trace(mu=mu), lambda p, rng, size: p["mu"][:, None])
    certificate = cr.certify(simulator, cr.Band(upper=1.0), random_seed=0).certificate
    assert certificate.coverage == pytest.approx((mu <= 1).mean())


def test_rejections_are_not_punished_twice():
    rng = np.random.default_rng(0)
    mu = validity.metropolis(rng, (4, 2000), 0.0)
    jittered = mu + 1e-9 * rng.normal(size=mu.shape)
    sizes = [
        cr.confidence_region(shifted(trace(mu=x)), random_seed=0).certificate.n_effective
        for x in (mu, jittered)
    ]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)


def test_ties_of_discrete_values_are_no_copies():
    rng = np.random.default_rng(0)
    k, other = rng.integers(3, size=(4, 1000)), rng.normal(size=(4, 1000))
    traces = [
        trace(mu=k),
        trace(mu=k.astype(float), fixed=np.full(k.shape, 0.3)),
        trace(mu=0.25 * k, k=k),
        trace(mu=np.where(k > 0, other, 0.5), other=other),
    ]
    assert all(worth(shifted(draws)) > 2500 for draws in traces)


@pytest.mark.parametrize("levels", [[2.0] * 4, [0.1, 0.2, 0.3, 0.4]])
def test_stuck_chains_certify_nothing(levels):
    simulator = shifted(trace(mu=np.repeat(levels, 500).reshape(4, 500)))
    for verb in (
        cr.confidence_region,
        lambda s: cr.certify(s, WIDE),
        lambda s: cr.exit_times(s, WIDE),
    ):
        with pytest.raises(cr.NotCertifiableError, match="ever moves.*idata=None"):
            verb(simulator)
    assert cr.simulate(simulator, 5)["y"].shape == (5, 3)
    assert cr.confidence_region(simulator, given="draws").certificate.given == "draws"


def test_a_fixed_parameter_among_varying_ones_is_fine():
    result = cr.confidence_region(shifted(posterior(mu=2.0, other=(0.0, 1))), random_seed=0)
    assert result.certificate.given == "model"


def test_predictions_that_repeat_the_observations_are_refused():
    observed = np.array([1.0, 4, 2])
    groups = {
        "posterior": posterior(mu=(0.0, 1)),
        "posterior_predictive": trace(y=np.tile(observed, (4, 500, 1))),
        "observed_data": xr.Dataset({"y": ("entry", observed)}),
    }
    simulator = cr.from_paths(xr.DataTree.from_dict(groups))
    with pytest.raises(cr.NotCertifiableError, match="same in every draw"):
        cr.confidence_region(simulator)
    np.testing.assert_array_equal(cr.simulate(simulator, 1)["y"][0], observed)


@pytest.fixture(scope="module")
def band():
    return cr.confidence_region(noise(), random_seed=0)


@pytest.mark.parametrize("kind", [float, int])
def test_repeated_real_paths_count_once(band, kind):
    paths = np.random.default_rng(0).normal(0, 3, (150, 20)).astype(kind)
    once, often = (cr.recalibrate(band, np.tile(paths, (n, 1))) for n in (1, 10))
    assert once.certificate.n_effective == often.certificate.n_effective == 150
    assert often.size == pytest.approx(once.size, rel=0.1)
    assert np.isnan(often.certificate.joint["delta_paper"])
    assert cr.check(band, np.tile(paths, (10, 1))).n_effective == 150
    with pytest.raises(cr.NotCertifiableError, match="repeat one another, and are worth 30"):
        cr.recalibrate(band, np.tile(paths[:30], (10, 1)))


def test_stored_independent_paths_that_repeat():
    paths = np.tile(np.random.default_rng(0).normal(size=(400, 5)), (5, 1))
    simulator = cr.from_paths(paths, independent=True)
    assert worth(simulator) == 400
    assert cr.confidence_region(simulator, random_seed=0).certificate.n_effective == 300


def test_sparse_counts_are_neither_copies_nor_windows(band):
    paths = np.random.default_rng(0).poisson(0.05, (1000, 20))
    assert cr.recalibrate(band, paths).certificate.n_effective > 990


@pytest.mark.parametrize("stride", [1, 7, 18])
@pytest.mark.parametrize("form", ["plain", "shuffled", "rounded", "rebased"])
def test_windows_of_one_series_are_refused(band, stride, form):
    rng = np.random.default_rng(0)
    series = rng.normal(size=200 * stride + 20)
    windows = np.lib.stride_tricks.sliding_window_view(series, 20)[::stride]
    windows = {
        "plain": windows,
        "shuffled": rng.permutation(windows),
        "rounded": windows.round(2),
        "rebased": windows - windows[:, :1],
    }[form]
    calls = [
        lambda: cr.recalibrate(band, windows),
        lambda: cr.check(band, windows),
        lambda: cr.confidence_region(cr.from_paths(windows, independent=True)),
    ]
    for call in calls:
        with pytest.raises(cr.NotCertifiableError, match=f"windows of one series, {stride} apart"):
            call()


def test_exit_times_use_the_evidence_that_certify_uses():
    paths = np.random.default_rng(0).normal(size=(80_000, 4))
    simulator, limits = cr.from_paths(paths, independent=True), cr.Band(-3, 3)
    exits, certificate = cr.exit_times(simulator, limits), cr.certify(simulator, limits).certificate
    misses = int((np.abs(paths) > 3).any(axis=1).sum())
    assert exits.n_samples == certificate.n_samples == 80_000
    assert (exits.given, exits.assumptions) == (certificate.given, certificate.assumptions)
    assert "independent, as declared" in exits.assumptions[0]
    exact = stats.beta.ppf(0.99, misses + 1, 80_000 - misses)
    assert float(exits.delta[-1]) == certificate.delta == pytest.approx(exact)
