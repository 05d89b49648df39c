"""The worked models, against forecasts by hand from the same fit."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_confreg as cr
from models import dosing, neural_network, nile, panel, volatility
from tests.helpers import RISK, posterior, resampled

N = 100_000


def nile_by_hand(p, model, rng):
    steps = p["step_sd"][:, None] * rng.normal(size=(N, 20))
    level = p["level"][:, -1:] + steps.cumsum(axis=1)
    return {"level": level, "flow": rng.normal(level, p["noise_sd"][:, None])}


def volatility_by_hand(p, model, rng):
    swing = np.log(p["sd"][:, -1]) - p["log_sd"]
    growth = np.empty((N, 12))
    for step in range(12):
        swing = rng.normal(p["persistence"] * swing, p["shock_sd"])
        growth[:, step] = rng.normal(p["mean"], np.exp(p["log_sd"] + swing))
    return {"growth": growth}


def panel_by_hand(p, model, rng):
    last = model.rvs_to_values[model["sales"]].eval()[:, -1]
    sales = np.empty((N, len(last), 12))
    for step in range(12):
        last = rng.normal(p["intercept"] + p["persistence"][:, None] * last, p["sigma"][:, None])
        sales[..., step] = last
    return {"sales": sales}


def network_by_hand(p, model, rng):
    x = np.ones((N, 16))
    for step in range(15):
        hidden = np.tanh(x[:, step, None] * p["w_in"] + p["bias"])
        x[:, step + 1] = rng.normal((hidden * p["w_out"]).sum(axis=1), p["sigma"])
    return {"x": x}


@pytest.mark.parametrize(
    ("example", "by_hand"),
    [
        (nile, nile_by_hand),
        (volatility, volatility_by_hand),
        (panel, panel_by_hand),
        (neural_network, network_by_hand),
    ],
)
def test_default_regions_hold_what_they_say(example, by_hand, monkeypatch):
    sample, fits = pm.sample, []

    def recording(model, **options):
        fits.append((model, sample(model=model, **options)))
        return fits[-1][1]

    monkeypatch.setattr(pm, "sample", recording)
    result = example.run()
    ((model, idata),) = fits
    rng = np.random.default_rng(0)
    paths = by_hand(resampled(idata["posterior"].to_dataset(), N, rng), model, rng)
    held = result.contains(paths).mean("sample")
    certificate = result.certificate
    assert np.all(result.delta == 0.05)
    # A region that is too narrow, too wide or misplaced holds another share than it counted.
    variance = held * (1 - held) * (1 / N + 1 / certificate.n_effective)
    assert np.all(abs(held - certificate.coverage) < stats.norm.isf(RISK) * np.sqrt(variance))
    assert np.all(stats.binom.cdf(held * N, N, 0.95) > RISK)


def test_the_chosen_regimen_keeps_new_subjects_in_the_window():
    draws = posterior(typical=(np.log([*dosing.TYPICAL.values()]), 0.03), spread=[0.15] * 3)
    candidates = {amount: dosing.new_subject(draws, amount) for amount in (500, 300)}
    choice = cr.choose(candidates, dosing.window(), prob=0.9, n_samples=2000, random_seed=0)
    assert choice.label == 300

    rng, hours = np.random.default_rng(0), np.arange(0, 72.01, 0.05)
    logs = rng.normal(resampled(draws, 2000, rng)["typical"], 0.15)
    own = dict(zip(dosing.TYPICAL, np.exp(logs.T)[..., None], strict=True))
    for amount, result in choice.results.items():
        level = sum(dosing.concentration(own, amount, hours - given) for given in range(0, 72, 12))
        left = (level > dosing.WINDOW[1]) | ((level < dosing.WINDOW[0]) & (hours >= 48))
        missed = round(2000 * (1 - result.certificate.coverage))
        table = [[missed, 2000 - missed], [left.any(axis=1).sum(), (~left.any(axis=1)).sum()]]
        assert stats.fisher_exact(table).pvalue > RISK
