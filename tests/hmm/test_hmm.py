"""Hidden Markov models against enumeration of their paths, and against hmmlearn."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from hmmlearn import hmm
from scipy import special, stats

import pymc_confreg as cr
from models import paper_hmm
from tests.helpers import assert_same_law, assert_share, posterior

P2 = np.array([[0.9, 0.1], [0.2, 0.8]])
CYCLE = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])


def two_states(observed, **options):
    with pm.Model() as model:
        cr.HiddenMarkov(
            "y", P2, pm.Normal.dist(pm.Normal("mu", shape=2), 1), observed=observed, **options
        )
    return model


def enumerated(log_lik, P, first):
    """Every path, and its joint log-probability with the data."""
    n, k = log_lik.shape
    paths, P = np.array(list(itertools.product(range(k), repeat=n))), np.broadcast_to(P, (n, k, k))
    with np.errstate(divide="ignore"):
        moves = np.log(P[np.arange(1, n), paths[:, :-1], paths[:, 1:]]).sum(axis=1)
        return paths, np.log(first)[paths[:, 0]] + moves + log_lik[np.arange(n), paths].sum(axis=1)


def evaluate(graph):
    return graph.eval(mode="FAST_COMPILE")


@pytest.mark.parametrize(
    ("observed", "expected"),
    [([0, np.nan, 3], -4.209842), ([[0, 0, 0], [3, 3]], -6.406546), ([0, 1000, 0], -497011.733)],
)
def test_known_likelihoods_with_finite_gradients(observed, expected):
    model, point = two_states(observed), {"mu": np.array([0.0, 3.0])}
    assert model.compile_logp(model["y"])(point) == pytest.approx(expected, rel=1e-9, abs=1e-6)
    assert np.isfinite(model.compile_dlogp()(point)).all() and len(model.free_RVs) == 1


@pytest.mark.parametrize(
    "y",
    [[0.3, 4.0, 1.0, 9.0, 8.0], [900.0, 0.0, -500.0, 800.0, 0.0], [0.0, 60.0, -900.0, 0.0, 0.0]],
)
@pytest.mark.parametrize("P", [CYCLE, np.random.default_rng(0).dirichlet(np.ones(3), (5, 3))])
def test_everything_against_enumeration(y, P):
    means, first = np.array([0, 4, 8.0]) + np.arange(5)[:, None] / 9, np.array([0.7, 0.3, 0])
    with pm.Model() as model:
        variable = cr.HiddenMarkov("y", P, pm.Normal.dist(means, 1), first, observed=y)
    paths, joint = enumerated(stats.norm.logpdf(np.array(y)[:, None], means), P, first)
    assert evaluate(pm.logp(variable, y)) == pytest.approx(special.logsumexp(joint), rel=1e-12)
    smoothed = np.tensordot(special.softmax(joint), np.eye(3)[paths], 1)
    np.testing.assert_allclose(
        cr.hmm.state_probabilities(None, model)["smoothed"], smoothed, atol=1e-9
    )
    np.testing.assert_array_equal(cr.hmm.likeliest_path(None, model), paths[joint.argmax()])
    drawn = cr.hmm.sample_paths(posterior(unused=0.0), model, random_seed=0).values.reshape(-1, 5)
    assert_share(
        (drawn == paths[joint.argmax()]).all(axis=1).sum(), 2000, special.softmax(joint).max()
    )


def test_against_hmmlearn_on_a_million_values_and_in_two_dimensions():
    peer = hmm.GaussianHMM(2, "full")
    peer.startprob_, peer.transmat_, peer.n_features = np.array([2 / 3, 1 / 3]), P2, 2
    peer.means_ = np.array([[0.0, 1], [2, -1]])
    peer.covars_ = np.array([[[1, 0.5], [0.5, 1]], [[2, 0], [0, 0.3]]])
    y = np.random.default_rng(0).normal(size=(2000, 2))
    dist = cr.HiddenMarkov.dist(P2, pm.MvNormal.dist(peer.means_, peer.covars_), "stationary")
    assert pm.logp(dist, y).eval() == pytest.approx(peer.score(y), rel=1e-10)

    peer = hmm.PoissonHMM(2)
    peer.startprob_ = np.array([0.5, 0.5])
    peer.transmat_ = P2
    peer.lambdas_ = np.array([[2.0], [9.0]])
    counts = np.random.default_rng(0).poisson(4, 10**6)
    dist = cr.HiddenMarkov.dist(P2, pm.Poisson.dist([2, 9]))
    assert pm.logp(dist, counts).eval() == pytest.approx(peer.score(counts[:, None]), rel=1e-10)


@pytest.mark.parametrize("mask", [np.ones((3, 3)), CYCLE > 0])
def test_gradient_against_finite_differences(mask):
    theta, y = pt.vector(shape=(15,)), np.array([[0.3, np.nan, 1, 9, 8], [5, 4, 70, 0, np.nan]])
    weights = pt.exp(theta[:9].reshape((3, 3))) * mask
    emission = pm.StudentT.dist(nu=4, mu=4 * theta[9:12], sigma=1)
    logp = pm.logp(
        cr.HiddenMarkov.dist(
            weights / weights.sum(1, keepdims=True), emission, pt.special.softmax(theta[12:]) * 1
        ),
        y,
    )
    total = (logp * [1, 2]).sum()
    function = pytensor.function([theta], [total, pytensor.grad(total, theta)])
    point = np.random.default_rng(0).normal(size=15)
    numeric = [(function(point + h)[0] - function(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(15)]
    np.testing.assert_allclose(function(point)[1], numeric, atol=1e-6)


def test_forecast_starts_from_the_filtered_state():
    simulator = cr.from_pymc(posterior(mu=[0.0, 3.0]), two_states([3, 3, 3]), "y", steps=1)
    paths = cr.simulate(simulator, 400_000, random_seed=0)
    assert_share(paths["y_state"].sum(), 400_000, 0.79804)
    assert float(paths["y"].mean()) == pytest.approx(2.39411, abs=6 * 1.57 / 632)
    assert list(cr.confidence_region(simulator, given="draws").lower) == ["y"]


@pytest.mark.parametrize(
    "law", [pm.Poisson.dist, lambda rate: pm.Censored.dist(pm.Poisson.dist(rate), None, 10**6)]
)
def test_forecast_with_covariates_gaps_and_several_sequences(law):
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(3))
        leave = pt.sigmoid(x)
        P = pt.stack([pt.stack([1 - leave, leave], -1), pt.ones((3, 1)) * [0.3, 0.7]], -2)
        cr.HiddenMarkov(
            "y", P, law(pt.exp(x[:, None]) * [1, 50]), observed=[[1, np.nan, 0], [0, 50, 50]]
        )
    future, rng, n = np.array([-2.0, 1.0]), np.random.default_rng(0), 20_000
    ours = cr.simulate(cr.from_pymc(None, model, steps=2, data={"x": future}), n, random_seed=0)[
        "y"
    ]
    state, theirs = np.tile([0, 1], (n, 1)), []
    for value in future:
        state = (rng.random((n, 2)) < np.where(state, 0.7, special.expit(value))).astype(int)
        theirs.append(rng.poisson(np.exp(value) * np.array([1, 50])[state]))
    assert ours.dtype == int
    assert_same_law(ours.values, np.stack(theirs, -1))


def test_pymc_can_draw_it():
    dist = cr.HiddenMarkov.dist(
        paper_hmm.P, pm.Normal.dist(paper_hmm.MEANS, 0.5), np.eye(5)[4], shape=(5000, 10)
    )
    ours = cr.hmm.from_state(None, paper_hmm.exact_model(), state=4, steps=9)
    assert_same_law(
        cr.simulate(ours, 5000, random_seed=0)["y"].values, pm.draw(dist, random_seed=0)
    )


@pytest.mark.parametrize(("prob", "most"), [(0.6, 9), (0.95, 20)])
def test_state_regions_of_the_paper_against_enumeration(prob, most):
    simulator = cr.hmm.from_state(None, paper_hmm.exact_model(), state=4, steps=9)
    result = cr.confidence_region(
        simulator, var_names="y_state", prob=prob, n_samples=100_000, random_seed=0
    )
    moves = np.array(list(itertools.product([0, 1], repeat=9)))
    paths = np.column_stack([np.full(512, 4), (4 - moves.cumsum(axis=1)) % 5])
    assert np.where(moves, 0.95, 0.05).prod(axis=1) @ result.contains(paths).values >= prob
    assert round(10 * result.size) - 1 <= most


def test_chains_with_other_numberings():
    y = np.random.default_rng(0).normal(np.repeat([0, 3, 0, 3], 20))
    with pm.Model() as model:
        cr.HiddenMarkov(
            "y",
            pm.Dirichlet("P", np.ones((2, 2))),
            pm.Normal.dist(pm.Normal("mu", shape=2), 1),
            observed=y,
        )
    draws = posterior(mu=([0.0, 3.0], 0.1), P=P2)
    swapped = draws.copy(deep=True)
    swapped["mu"].values[1::2] = draws["mu"].values[1::2, :, ::-1]
    swapped["P"].values[1::2] = P2[::-1, ::-1]
    xr.testing.assert_allclose(cr.hmm.relabel(swapped, model), draws)
    regions = [
        cr.posterior_to_confidence(trace, model, steps=4, random_seed=0)
        for trace in (draws, swapped)
    ]
    assert regions[0].intervals.identical(regions[1].intervals)
    with pytest.raises(cr.ModelError, match="changes the likelihood"):
        cr.hmm.relabel(swapped, model, state_dims="mu_dim_0")


def test_the_papers_experiment():
    results, table = paper_hmm.run()
    assert table.loc["exact", "states per step"] == 1
    assert (table["δ by Clopper-Pearson"] < table["δ by Lemma 1"]).all() and (
        table["δ by Lemma 1"] < 0.44
    ).all()
    cr.plot_region(results["learned"], compare={"exact": results["exact"]})


def test_poisson_fit_keeps_labels_and_gaps():
    counts = pd.Series(
        np.random.default_rng(0).poisson(np.repeat([3, 20, 3, 20], 25)),
        pd.period_range("1960Q1", periods=100, freq="Q"),
    )
    idata, model = cr.hmm.fit(
        counts.where(np.arange(100) != 7), 2, "poisson", random_seed=0, progressbar=False
    )
    np.testing.assert_allclose(idata.posterior["rate"].mean(["chain", "draw"]), [3, 20], rtol=0.25)
    assert (
        str(cr.posterior_to_confidence(idata, model, steps=2).lower.indexes["time"][0]) == "1985Q1"
    )


def test_more_states_than_the_data_has():
    levels = np.repeat([0.0, 5.0], 20)
    with pytest.raises(ValueError, match="2 distinct values"):
        cr.hmm.fit(levels, 5)
    noisy = levels + 0.1 * np.random.default_rng(0).normal(size=40)
    idata, _ = cr.hmm.fit(noisy, 5, random_seed=0, draws=100, tune=200, progressbar=False)
    assert all(np.isfinite(variable).all() for variable in idata.posterior.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((P2.T, pm.Normal.dist([0, 1])), "sum to 1"),
        ((P2, pm.Normal.dist([0, 1, 2])), "one entry per state"),
        ((P2, [0, 1]), r"\.dist\(\)"),
    ],
)
def test_bad_models(arguments, message):
    with pytest.raises(ValueError, match=message):
        cr.HiddenMarkov.dist(*arguments)
