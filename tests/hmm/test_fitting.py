"""The Gibbs sampler against exact posteriors and NUTS, and the models that it fits."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import pymc_confreg as cr
from pymc_confreg.hmm import modes
from tests.compilation.running import PYTENSOR
from tests.helpers import assert_same_law, assert_share, posterior


def assert_mean(draws, expected):
    """Allow five standard errors, from the means of stretches of the chains."""
    stretches = np.reshape(draws, (40, -1, *np.shape(expected))).mean(axis=1)
    error = stretches.std(axis=0, ddof=1) / np.sqrt(40)
    assert (np.abs(stretches.mean(axis=0) - expected) < 5 * error).all()


@pytest.mark.parametrize("jumps", [False, True])
def test_counts_against_the_sum_over_all_paths(jumps, monkeypatch):
    if jumps:
        monkeypatch.setattr(modes, "_APART", 0.0)
    y = np.array([0, 1, 0, 7, 9, np.nan, 1, 12, 3, 0])
    paths = np.array(list(itertools.product([0, 1], repeat=len(y))))
    states = np.eye(2)[paths]
    moves = np.einsum("pti,ptj->pij", states[:, :-1], states[:, 1:])
    shape, rate = 1 + np.nan_to_num(y) @ states, 1 / 12 + ~np.isnan(y) @ states
    of_moves = special.gammaln(1 + moves).sum((1, 2)) - special.gammaln(2 + moves.sum(2)).sum(1)
    weights = special.softmax(of_moves + (special.gammaln(shape) - shape * np.log(rate)).sum(1))
    stays = ((1 + np.einsum("pii->pi", moves)) / (2 + moves.sum(2))).sum(1)

    draws = cr.hmm.fit(y, 2, "poisson", draws=5000, random_seed=0)[0].posterior
    assert (draws["rate"].diff("state") > 0).all()
    assert_mean(draws["rate"].sum("state").values, weights @ (shape / rate).sum(1))
    assert_mean(np.einsum("cdii->cd", draws["P"]), weights @ stays)


def switching(n, mu, sigma, phi=(0, 0), seed=0):
    rng, y, state = np.random.default_rng(seed), [0.0], 0
    for _ in range(n):
        state = state if rng.random() < 0.93 else 1 - state
        y.append(rng.normal(mu[state] + phi[state] * y[-1], sigma[state]))
    return np.array(y[1:])


@pytest.mark.parametrize("jumps", [False, True])
@pytest.mark.parametrize("options", [{}, {"sigma": "by_state", "lags": 2}], ids=["plain", "all"])
def test_draws_follow_the_density_of_the_model_that_is_returned(options, jumps, monkeypatch):
    """For draws of a density p, ∇ log p has mean 0, and its covariance with the draw is −I."""
    if jumps:
        monkeypatch.setattr(modes, "_APART", 0.0)
    y = 100 + 3 * switching(120, (0, 6), (1, 1.3), (0.2, 0.1))
    idata, model = cr.hmm.fit(y, 2, random_seed=0, draws=500, **options)
    names = [variable.name for variable in model.free_RVs]
    free = pm.model.transform.conditioning.remove_value_transforms(model)
    inputs = [free.rvs_to_values[free[name]] for name in names]
    slopes = free.compile_fn(pm.pytensorf.gradient(free.logp(), inputs), mode=PYTENSOR)
    columns = {name: idata.posterior[name].values.reshape(2000, -1) for name in names}
    shapes = {name: idata.posterior[name].shape[2:] for name in names}
    points = ({n: columns[n][i].reshape(shapes[n]) for n in names} for i in range(2000))
    scores, values = np.array([*map(slopes, points)]), np.hstack([*columns.values()])
    owners = np.repeat(names, [column.shape[1] for column in columns.values()])
    # P lies on a simplex, and the other test has it. Near 0, b's density has no bounded slope.
    kept = owners != "P"
    assert_mean(((values - values.mean(axis=0)) * scores)[:, kept], -np.ones(kept.sum()))
    assert_mean(scores[:, kept & (owners != "b")], np.zeros((kept & (owners != "b")).sum()))


def test_nuts_agrees():
    y = switching(150, (0, 3), (1, 1))
    gibbs = cr.hmm.fit(y, 2, random_seed=0, draws=10_000)[0].posterior
    by_nuts = cr.hmm.fit(y, 2, random_seed=0, target_accept=0.8, quiet=True)[0]
    assert "diverging" in by_nuts.sample_stats
    for name in ("P", "mu", "sigma", "b"):
        assert_mean(by_nuts.posterior[name].values, gibbs[name].mean(["chain", "draw"]).values)


def mirrored():
    half = np.random.default_rng(0).normal(np.tile(np.repeat([0, -4, 4], 15), 4), 0.6)
    return np.append(half, -half[::-1])


def test_two_equal_modes():
    idata, model = cr.hmm.fit(mirrored(), 2, random_seed=0)
    is_upper = (idata.posterior["mu"].sum("state") > 0).values
    assert_mean(is_upper, 0.5)
    assert (is_upper.mean(axis=1) > 0.4).all() and (is_upper.mean(axis=1) < 0.6).all()
    assert cr.posterior_to_confidence(idata, model, "y", steps=5).delta == 0.05


def test_modes_that_are_not_crossed_are_named(monkeypatch):
    monkeypatch.setattr(modes.Jumps, "states", lambda self, now: self.gibbs.states(now))
    with pytest.raises(cr.ModelError, match=r"2 modes.*mu ≈ \[-.*; mu ≈ \[-"):
        cr.hmm.fit(mirrored(), 2, random_seed=0)


def test_regimes_of_volatility_are_numbered_by_it():
    idata, model = cr.hmm.fit(switching(600, (0, 0), (1, 4)), 2, sigma="by_state", random_seed=0)
    assert (idata.posterior["sigma"].diff("state") > 0).all()
    np.testing.assert_allclose(idata.posterior["sigma"].mean(["chain", "draw"]), [1, 4], rtol=0.2)
    assert cr.posterior_to_confidence(idata, model, steps=3).delta == 0.05


def test_values_that_repeat_exactly():
    y = switching(600, (0, 0), (1, 4))
    y[::40] = 0
    sigma = cr.hmm.fit(y, 2, sigma="by_state", random_seed=0)[0].posterior["sigma"]
    np.testing.assert_allclose(sigma.mean(["chain", "draw"]), [1, 4], rtol=0.2)
    y[100:500] = 0
    with pytest.raises(cr.ModelError, match="repeats exactly"):
        cr.hmm.fit(y, 2, sigma="by_state", random_seed=0)


def test_a_switching_autoregression():
    y = switching(400, (0, 0), (1, 1), (0.9, -0.5))
    series = pd.Series(y, pd.date_range("2020-01-01", periods=400))
    idata, model = cr.hmm.fit(series, 2, lags=2, sigma="by_state", random_seed=0)
    first = idata.posterior["phi"].sel(lag=1).mean(["chain", "draw"])
    np.testing.assert_allclose(first, [-0.5, 0.9], atol=0.2)

    peer = MarkovRegression(
        y[2:], 2, exog=np.column_stack([y[1:-1], y[:-2]]), switching_variance=True
    )

    def filtered(P, mu, phi, variance):
        # statsmodels moves its initial law on twice before the first value.
        peer.initialize_known(np.full(2, 0.5) @ np.linalg.inv(P @ P), tol=1e-6)
        return peer.filter([*P[:, 0], *mu, *phi.T.ravel(), *variance])

    names = ("P", "mu", "phi", "variance")
    one = idata.posterior.to_dataset().isel(chain=[0], draw=[0])
    point = {name: one[name].values[0, 0] for name in names}
    theirs = filtered(**point)
    ours = pm.logp(model["y"], y[2:]).eval({model[n]: v for n, v in point.items()}, mode=PYTENSOR)
    assert ours == pytest.approx(theirs.llf, rel=1e-10)

    rng, n = np.random.default_rng(0), 20_000
    state = (rng.random(n) < theirs.filtered_marginal_probabilities[-1, 1]).astype(int)
    path = [np.full(n, y[-2]), np.full(n, y[-1])]
    for _ in range(6):
        state = (rng.random(n) < point["P"][state, 1]).astype(int)
        mean = point["mu"][state] + (point["phi"][state] * np.transpose(path[:-3:-1])).sum(1)
        path.append(rng.normal(mean, point["variance"][state] ** 0.5))
    forecast = cr.simulate(cr.from_pymc(one, model, "y", steps=6), n, random_seed=0)["y"]
    assert forecast["time"][0] == pd.Timestamp("2021-02-04")
    assert_same_law(forecast.values, np.transpose(path[2:]))


def sticky(observed, mean=(0.0, 10.0)):
    with pm.Model() as model:
        P = [[0.95, 0.05], [0.05, 0.95]]
        cr.HiddenMarkov("y", P, pm.Normal.dist(mean, 1), observed=observed)
    return model


def test_listed_sequences_go_on_from_their_own_ends():
    def in_state_1(observed):
        simulator = cr.from_pymc(None, sticky(observed), steps=1)
        return cr.simulate(simulator, 20_000, random_seed=0)["y_state"].values.sum(axis=0).ravel()

    long, short = [0.0] * 13, [0.0, 10, 10]
    assert_share(in_state_1([long, short])[0], 20_000, 0.05)
    assert_share(in_state_1([long, short])[1], 20_000, 0.95)
    padded = np.array([long, short + [np.nan] * 10])
    assert_share(in_state_1(padded)[1], 20_000, 0.5 + 0.5 * 0.9**11)
    with pytest.raises(cr.ModelError, match="end at different times"):
        cr.from_pymc(None, sticky([long, short], np.arange(13.0)[:, None] + [0, 10]), steps=1)


def test_listed_sequences_are_decoded_to_their_own_ends():
    short = [0, 0, 0, 0, 1.2, 1.2, 1.2]

    def model(*sequences):
        with pm.Model() as built:
            emission = [pm.Normal.dist([0, 2], 1), pm.Poisson.dist([1, 1])]
            tables = [np.column_stack([one, np.ones(len(one))]) for one in sequences]
            cr.HiddenMarkov("y", [[0.8, 0.2], [0.01, 0.99]], emission, observed=tables)
        return built

    both = model(short, [2.0] * 200)
    path = cr.hmm.likeliest_path(None, both).values[0]
    assert path.tolist() == [*cr.hmm.likeliest_path(None, model(short)).values[0], *[-1] * 193]
    history = cr.from_pymc(None, both, steps=1).history
    np.testing.assert_array_equal(history["y"][0, -8:, 0], [np.nan, *short])
    assert np.isfinite(history["y_state"][0]).sum() == 7


@pytest.mark.parametrize("start", [200, 500])
def test_a_brief_regime_in_a_long_record(start):
    rng = np.random.default_rng(0)
    y = rng.normal(3.0 * np.repeat(rng.integers(3, size=400), 50))
    y[start : start + 200] += 40
    mu = cr.hmm.fit(y, 3, draws=50, random_seed=0)[0].posterior["mu"]
    np.testing.assert_allclose(mu.isel(state=-1).mean(), y[start : start + 200].mean(), atol=0.5)


def test_a_spare_state_is_sampled_until_it_mixes():
    y = np.random.default_rng(0).poisson(np.tile(np.repeat([3, 12], 30), 5))
    idata, model = cr.hmm.fit(y, 3, "poisson", random_seed=0)
    assert cr.posterior_to_confidence(idata, model, "y", steps=5).delta == 0.05


def test_a_noiseless_autoregression_is_refused():
    with pytest.raises(cr.ModelError, match="no noise"):
        cr.hmm.fit(np.sin(np.arange(300)), 2, lags=3, random_seed=0)


def test_a_backtest_judges_the_observed_variable():
    past = cr.backtest(sticky, pd.Series([0.0, 0, 10, 10, 10, 99]), origins=[2, 4], steps=1)
    assert past.inside.values.tolist() == [True, False]


def test_a_fit_of_listed_sequences():
    sequences = [switching(200, (0, 8), (1, 1)), [0.1, 8.2, 7.9]]
    idata, model = cr.hmm.fit(sequences, 2, random_seed=0)
    states = cr.simulate(cr.from_pymc(idata, model, steps=1), 20_000, random_seed=0)["y_state"]
    assert_share(states[:, 1].sum(), 20_000, float(idata.posterior["P"][..., 1, 1].mean()))


def test_emissions_that_are_missing_by_themselves():
    table = pd.DataFrame({"step": [0, 9, 0, 12], "angle": [np.nan, 0.1, np.nan, -0.2]})
    P, rates, kappa = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([1.0, 10]), np.array([0.5, 4])
    with pm.Model() as model:
        steps = pm.Poisson.dist(pm.HalfNormal("scale") * rates)
        y = cr.HiddenMarkov("y", P, [steps, pm.VonMises.dist(0, kappa)], observed=table)

    law, total = np.full(2, 0.5), 0.0
    for step, angle in table.values:
        joint = (
            law
            * stats.poisson.pmf(step, rates)
            * np.nan_to_num(stats.vonmises.pdf(angle, kappa), nan=1)
        )
        total, law = total + np.log(joint.sum()), joint / joint.sum() @ P
    logp = model.compile_fn([model.logp(y), model.dlogp()], mode=PYTENSOR)({"scale_log__": 0.0})
    assert logp[0] == pytest.approx(total) and np.isfinite(logp[1]).all()

    rng, n = np.random.default_rng(0), 20_000
    first = (rng.random(n) < law[1]).astype(int)
    states = np.column_stack([first, (rng.random(n) < P[first, 1]).astype(int)])
    expected = np.stack([rng.poisson(rates[states]), rng.vonmises(0, kappa[states])], axis=-1)
    paths = cr.simulate(cr.from_pymc(posterior(scale=1.0), model, steps=2), n, random_seed=0)
    assert_same_law(paths["y"].values, expected)
    assert pm.draw(y, mode=PYTENSOR).shape == (4, 2)


def test_the_state_panel_shows_the_decoded_past():
    result = cr.posterior_to_confidence(None, sticky([0, 0, 10, 10, 0.0]), steps=3)
    assert result.preview.history["y_state"].values.tolist() == [0, 0, 1, 1, 0]
    figure = cr.plot_region(result, var_names="y_state").viz["figure"].item()
    drawn = [np.asarray(dots.get_offsets())[:, 1].tolist() for dots in figure.axes[0].collections]
    assert [0, 0, 1, 1, 0] in drawn


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, np.nan, 3, 5], {"lags": 1}, "no gaps"),
        ([0, 1, 2, 3, 5], {"lags": 1, "emission": "poisson"}, "emission='normal'"),
        ([0, 1, 2, 3, 5], {"sigma": 2}, "by_state"),
        ([0, 1, 2, 3, 5], {"draws": 0}, "draws"),
    ],
)
def test_bad_input(y, options, message):
    with pytest.raises(cr.ConfregError, match=message):
        cr.hmm.fit(y, 2, **options)
