"""What certificates claim, against exact coverage; and when they are refused."""

import _thread
import signal as signals

import numpy as np
import pytest
import xarray as xr
from scipy import signal, stats

import pymc_confreg as cr
from tests.helpers import RISK, assert_share, noise, posterior, walk


def shifted(draws):
    return cr.from_function(
        draws, lambda p, rng, size: p["mu"][:, None] + rng.normal(size=(size, 5))
    )


def test_level_is_that_of_the_label():
    result = cr.confidence_region(noise(), prob=0.9, random_seed=0)
    lower, upper = result.lower["y"].values, result.upper["y"].values
    assert 0.899 < np.prod(stats.norm.cdf(upper) - stats.norm.cdf(lower)) < 0.912
    assert 2.791 < result.size / 2 < 2.791 * 1.02
    assert cr.summary(result).loc["joint", "pointwise_coverage"] == pytest.approx(0.1216, abs=0.015)


def test_one_seed_never_gives_a_trajectory_twice():
    seen = []

    def record(params, rng, size):
        seen.append(rng.normal(size=(size, 25)).cumsum(1))
        return seen[-1]

    simulator = cr.from_function(None, record)
    seen.clear()
    result = cr.confidence_region(simulator, random_seed=1, cores=1)
    ends = cr.simulate(simulator, 20_000, random_seed=1)["y"][:, -1]
    assert float(ends.var()) == pytest.approx(25, rel=0.06)
    assert (
        len(np.unique(np.concatenate(seen)[:, 0])) == 10_000 + result.certificate.n_samples + 20_000
    )
    before = np.concatenate(seen)[10_000:, 0]
    seen.clear()
    cr.certify(simulator, result.region, random_seed=1)
    assert not np.isin(np.concatenate(seen)[:, 0], before).any()


@pytest.mark.parametrize("method", ["clopper-pearson", "hoeffding", "lederer"])
def test_certify_brackets_the_exact_probability(method):
    certificate = cr.certify(
        noise(10), cr.Band(-2, 2), method=method, confidence=1 - RISK, random_seed=0
    ).certificate
    assert certificate.delta_lower < 1 - (2 * stats.norm.cdf(2) - 1) ** 10 < certificate.delta
    assert (
        certificate.delta
        >= cr.bounds.delta(round(certificate.coverage * 50_000), 50_000, 1 - RISK, method) - 1e-12
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_broken_trajectories_count_as_outside(bad):
    simulator = cr.from_function(
        None,
        lambda p, rng, size: np.where(
            rng.random((size, 1)) < 0.02, bad, rng.normal(size=(size, 1))
        ),
    )
    result = cr.confidence_region(simulator, side="upper", support=(-1, None), random_seed=0)
    assert 0.949 < 0.98 * stats.norm.cdf(result.upper["y"].item()) < 0.958
    assert_share(result.certificate.n_nonfinite, result.certificate.n_samples, 0.02)
    assert not result.contains([bad])
    with pytest.raises(cr.NotCertifiableError, match="NaN or infinite"):
        cr.confidence_region(simulator, prob=0.99)


def test_runaway_trajectories_do_not_widen_the_band():
    def paths(params, rng, size):
        return rng.normal(size=(size, 20)) * np.where(
            rng.random((size, 1)) < 0.02, 10.0 ** np.arange(20), 1
        )

    assert cr.confidence_region(cr.from_function(None, paths), random_seed=0).size < 2 * 3.2 * 1.05


def test_support_clips_for_scoring_alone():
    result = cr.confidence_region(walk(5), support=(0, None), random_seed=0)
    assert (result.lower["y"] == 0).all() and result.contains([-50.0] * 5)
    assert_share(result.certificate.n_clipped, result.certificate.n_samples, 1 - 252 / 1024)
    assert "clipped" in repr(result)
    assert cr.certify(walk(5), result.region, random_seed=0).delta < 0.055


def test_posterior_costs_width_and_draws_is_the_opt_in():
    few = shifted(posterior(draws=60, mu=(0.0, 3)))
    default, exact = (
        cr.confidence_region(few, given=given, random_seed=0).certificate
        for given in ("posterior", "draws")
    )
    assert default.n_effective < 500 and default.coverage > exact.coverage
    assert exact.n_effective == exact.n_samples
    assert np.isnan(default.joint["delta_paper"]) and exact.joint["delta_paper"] > 0.05


def test_refusals_say_what_to_do():
    draws = posterior(mu=(0.0, 1))
    with pytest.raises(
        cr.NotCertifiableError,
        match=r"can certify prob=0\.99.*Sample about .* draws.*given='draws'",
    ):
        cr.confidence_region(shifted(draws), prob=1 - 1e-6)
    with pytest.raises(cr.NotCertifiableError, match="Sample about"):
        cr.certify(shifted(draws), cr.Band(-9, 9), prob=1 - 1e-6)
    with pytest.raises(cr.NotCertifiableError, match="Raise n_samples to 90"):
        cr.confidence_region(noise(), n_samples=50)
    with pytest.raises(cr.NotCertifiableError, match="too short"):
        cr.confidence_region(shifted(posterior(draws=3, mu=(0.0, 1))))
    draws["mu"][0] += 2
    with pytest.raises(cr.NotCertifiableError, match="R-hat of 'mu'"):
        cr.confidence_region(shifted(draws))


def test_only_parameters_that_are_read_must_converge():
    draws = posterior(mu=(0.0, 1), other=(0.0, 1))
    draws["other"][0] += 5
    assert cr.confidence_region(shifted(draws)).delta == 0.05


def test_unidentified_parameters_are_judged_by_their_trajectories():
    draws = posterior(a=(3.0, 0.1), b=(2.0, 0.1))
    draws = draws * xr.DataArray([1, -1, 1, -1], dims="chain")
    simulator = cr.from_function(
        draws, lambda p, rng, size: (p["a"] * p["b"])[:, None] + rng.normal(size=(size, 3))
    )
    assert "agree on summaries" in repr(cr.confidence_region(simulator, random_seed=0))


def test_a_region_is_not_certified_again_on_its_own_draws():
    draws = posterior(chains=6, mu=(0.0, 1))
    result = cr.confidence_region(shifted(draws.isel(chain=slice(4))), random_seed=0)
    with pytest.raises(cr.NotCertifiableError, match="no fresh evidence"):
        cr.certify(
            shifted(draws.isel(chain=slice(4), draw=slice(None, None, 2))),
            cr.load(result.to_datatree()).region,
        )
    assert cr.certify(shifted(draws), result.region).certificate.n_effective <= 1000
    assert cr.certify(shifted(draws), result.region, given="draws").certificate.given == "draws"
    stored = cr.from_paths(np.random.default_rng(0).normal(size=(500, 3)), independent=True)
    with pytest.raises(cr.NotCertifiableError, match="no fresh evidence"):
        cr.certify(stored, cr.confidence_region(stored))


def test_stored_paths_take_their_effective_size_from_the_parameters():
    rng = np.random.default_rng(0)
    mu = signal.lfilter([0.436], [1, -0.9], rng.normal(size=(4, 2000)))
    paths = xr.Dataset(
        {"y": (("chain", "draw", "time"), mu[..., None] + 30 * rng.normal(size=(4, 2000, 3)))}
    )
    trace = xr.DataTree.from_dict(
        {"posterior": xr.Dataset({"mu": (("chain", "draw"), mu)}), "predictions": paths}
    )
    assert cr.certify(cr.from_paths(trace), cr.Band(-70, 70)).certificate.n_effective < 700
    assert "predictions group" in repr(cr.posterior_to_confidence(trace))
    with pytest.raises(ValueError, match="'steps' needs the model"):
        cr.posterior_to_confidence(trace, steps=3)


def test_one_guarantee_per_group():
    panel = lambda p, rng, size: rng.normal(size=(size, 4, 30)) * np.arange(1, 31)
    simulator = cr.from_function(posterior(a=1.0), panel, dims=["time", "firm"])
    result = cr.confidence_region(simulator, by="firm", random_seed=0)
    scale = xr.DataArray(np.arange(1, 31), dims="firm")
    inside = (
        stats.norm.cdf(result.upper["y"] / scale) - stats.norm.cdf(result.lower["y"] / scale)
    ).prod(axis=0)
    assert (inside > 0.947).all() and (inside < 0.96).all()
    assert result.delta.dims == ("firm",) and len(cr.summary(result)) == 60
    path = np.zeros((4, 30))
    path[2, 7] = 100
    assert result.contains(path).values.tolist() == [i != 7 for i in range(30)]
    assert result.first_exit(path)[7] == 2


def test_levels_are_nested():
    inner, outer, middle = cr.confidence_region(walk(), prob=[0.5, 0.99, 0.9], random_seed=0)
    assert [one.delta for one in (inner, outer, middle)] == [0.5, 0.01, 0.1]
    assert (
        (inner.upper < middle.upper) & (middle.upper < outer.upper) & (outer.lower < middle.lower)
    )["y"].all()


def test_sequential_verdicts():
    coin = cr.from_function(None, lambda p, rng, size: rng.random((size, 1)))
    decide = lambda prob, **options: cr.certify(
        coin, cr.Band(upper=0.99), prob=prob, random_seed=0, **options
    )
    assert (decide(0.98).verdict, decide(0.995).verdict) == ("proved", "disproved")
    assert decide(0.98).certificate.n_samples < 20_000
    stuck = decide(0.99, confidence=1 - RISK, n_samples=50_000)
    assert (stuck.verdict, stuck.certificate.stopped, stuck.certificate.n_samples) == (
        "undecided",
        "samples",
        50_000,
    )
    assert (
        decide(0.99, confidence=1 - RISK, n_samples=10**13, max_seconds=0.1).certificate.stopped
        == "time"
    )


@pytest.fixture
def ctrl_c():
    """A process that a shell starts in the background ignores SIGINT."""
    previous = signals.signal(signals.SIGINT, signals.default_int_handler)
    yield
    signals.signal(signals.SIGINT, previous)


def interrupting(after):
    calls = []

    def paths(params, rng, size):
        calls.append(size)
        if len(calls) == after:
            _thread.interrupt_main()
        return rng.random((size, 1))

    return cr.from_function(None, paths), calls


@pytest.mark.parametrize("cores", [1, 2])
def test_interrupts(cores, ctrl_c):
    result = cr.certify(
        interrupting(300)[0],
        cr.Band(upper=0.99),
        prob=0.99,
        confidence=1 - RISK,
        n_samples=10**9,
        cores=cores,
    )
    assert (
        result.certificate.stopped == "interrupt"
        and result.certificate.delta_lower < 0.01 < result.delta
    )
    simulator, calls = interrupting(30)
    with pytest.raises(KeyboardInterrupt):
        cr.certify(simulator, cr.Band(upper=0.99), n_samples=10**9, cores=cores)
    assert len(calls) < 5000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cr.confidence_region(noise(), prob=95), "prob=0.95"),
        (lambda: cr.confidence_region(noise(), shape="blob"), "'band'"),
        (lambda: cr.confidence_region(noise(), by="firm"), "dimensions of every variable"),
        (lambda: cr.confidence_region(noise(), support=(3, 1)), "low below high"),
        (lambda: cr.confidence_region(noise(), var_names="z"), "Choose from 'y'"),
        (lambda: cr.confidence_region(posterior(a=1.0)), "takes a simulator"),
        (lambda: cr.certify(noise(), cr.Band(upper=[1, 2, 3])), r"shape \(3,\).*20"),
        (lambda: cr.certify(noise(), cr.Band(2, 1)), "above upper"),
        (lambda: cr.certify(noise(), cr.Band({"z": 1})), "variables are 'y'"),
        (
            lambda: cr.certify(noise(), cr.Constraint(lambda paths: paths["y"].sum("time"))),
            "booleans",
        ),
        (
            lambda: cr.certify(noise(5), cr.confidence_region(noise(4))),
            "differ in the dims or labels",
        ),
        (lambda: cr.simulate(noise(), 10**9), "limit is 4 GB"),
        (lambda: cr.from_function(None, lambda p, rng, size: np.zeros((3, size))), "first axis"),
        (lambda: cr.from_paths(np.zeros((9, 3))), "independent=True"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(cr.ConfregError, match=message):
        call()


def test_a_chain_that_differs_only_in_rare_events_is_not_overlooked():
    draws = posterior(draws=200, rate=(0.0, 1e-6))
    draws["rate"][0] += 0.02
    jumps = lambda p, rng, size: (
        rng.normal(size=(size, 30)) + 50 * (rng.random((size, 30)) < p["rate"][:, None])
    )
    # A band that is calibrated on the other three chains misses 11% of all trajectories.
    simulator = cr.from_function(draws, jumps)
    with pytest.raises(cr.NotCertifiableError, match="R-hat of 'rate'|are worth"):
        cr.confidence_region(simulator, random_seed=0)
    others = cr.confidence_region(
        cr.from_function(draws.isel(chain=[1, 2, 3]), jumps), random_seed=0
    )
    assert cr.certify(simulator, others, given="draws").certificate.delta_lower > 0.1


def test_a_fresh_trace_is_fresh_even_if_its_values_collide():
    first, second = (shifted(posterior(seed=seed, mu=(1000.0, 0.03))) for seed in (1, 2))
    assert cr.certify(second, cr.confidence_region(first)).certificate.n_effective > 1000
