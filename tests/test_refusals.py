"""Each refusal that the manual explains is worded as it says."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_confreg as cr

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
N = 30
Y, X = np.random.default_rng(0).normal(size=(2, N))
DRAWS = np.random.default_rng(1).normal(size=(4, 500))
ROLLING_MEAN = pd.Series(Y).rolling(3).mean().shift(1).fillna(0).to_numpy()
NEXT_PRICES = {"price": X[:3]}


def ask(term=lambda: 1, labels=range(N), draws=DRAWS, fitted_to=Y, steps=3, **options):
    """Certify a regression on one term."""
    with pm.Model(coords={"t": labels}) as model:
        pm.Normal("y", pm.Normal("a") * term(), observed=Y, dims="t")
    idata = None
    if draws is not None:
        posterior = xr.Dataset({"a": (("chain", "draw"), draws)})
        observed = xr.Dataset({"y": ("t", fitted_to)}, {"t": labels})
        idata = xr.DataTree.from_dict({"posterior": posterior, "observed_data": observed})
    cr.posterior_to_confidence(idata, model, steps=steps, **options)


def price():
    return pm.Data("price", X, dims="t")


def shares():
    return pt.special.softmax(pm.Normal("b") * price(), axis=0)


def penalised():
    z = pm.Normal("z", dims="t")
    pm.Potential("penalty", -(z**2).sum())
    return z


def narrow_hsgp():
    gp = pm.gp.HSGP(m=[10], c=1.2, cov_func=pm.gp.cov.ExpQuad(1, 5))
    return gp.prior("f", X=np.arange(float(N))[:, None])


def series_without_steps():
    with pm.Model() as model:
        pm.GaussianRandomWalk("y", pm.Normal("a"), init_dist=pm.Normal.dist(), observed=Y)
    cr.from_pymc(xr.Dataset({"a": (("chain", "draw"), DRAWS)}), model)


def lagged_rate():
    def build(y):
        with pm.Model() as model:
            pm.Normal("y", (y / np.resize(10 + X, len(y)))[:-1], observed=y[1:])
        return model

    cr.from_pymc(None, build(Y), future=build(np.r_[Y, 0, 0, 0]))


OF_THE_MODEL = {
    "has no future values": lambda: ask(price),
    "neither a straight line nor a repeat": lambda: ask(lambda: X),
    "has no continuation in time": lambda: ask(lambda: pt.sort(price()), data=NEXT_PRICES),
    "was computed from earlier observations": lambda: ask(lambda: ROLLING_MEAN),
    "may be made from the placeholders": lagged_rate,
    "with more rows, the fitted ones change": lambda: ask(lambda: price()[::-1], data=NEXT_PRICES),
    "over all of time": lambda: ask(shares, draws=None, data=NEXT_PRICES),
    "share noise with the past": lambda: ask(lambda: pm.ZeroSumNormal("z", dims="t"), draws=None),
    "reweights": lambda: ask(penalised, draws=None),
    "past the boundary of the model's HSGP": lambda: ask(narrow_hsgp, draws=None, steps=20),
    "too near the boundary": lambda: ask(narrow_hsgp, draws=None, steps=2),
    "are not evenly spaced": lambda: ask(labels=np.arange(N) ** 2),
    "does not end at its newest point": lambda: ask(labels=pd.date_range("2020", periods=N)[::-1]),
    "would restart from its initial distribution": series_without_steps,
    "it matters which rows these are": lambda: ask(
        lambda: price().cumsum(), steps=None, data=NEXT_PRICES
    ),
    "would be drawn from its prior": lambda: ask(lambda: pm.Normal("b")),
    "fitted to other observations": lambda: ask(fitted_to=Y + 1),
}
OF_THE_EVIDENCE = {
    "have not converged": lambda: ask(draws=DRAWS + np.arange(4)[:, None]),
    "draws that can serve as evidence": lambda: ask(prob=0.9999),
    "can be in no region": lambda: ask(lambda: pt.log(pm.Normal("b")), draws=None),
}


def test_the_page_quotes_these_refusals():
    quoted = re.findall(r'^\| "(.*?)" \|', PAGE.read_text(), re.MULTILINE)
    assert quoted == [*OF_THE_MODEL, *OF_THE_EVIDENCE]


@pytest.mark.parametrize("words", OF_THE_MODEL)
def test_refusal_of_the_model(words):
    with pytest.raises(cr.ModelError, match=words):
        OF_THE_MODEL[words]()


@pytest.mark.parametrize("words", OF_THE_EVIDENCE)
def test_refusal_of_the_evidence(words):
    with pytest.raises(cr.NotCertifiableError, match=words):
        OF_THE_EVIDENCE[words]()
