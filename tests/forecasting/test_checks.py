"""Rules are broken on purpose, and the check in each call has to refuse the result."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_confreg as cr
from pymc_confreg.compilation import running
from pymc_confreg.compilation.graph import constant
from pymc_confreg.forecasting import continuation, resuming, series, stretching
from pymc_confreg.forecasting.futures import Futures
from tests.helpers import posterior

T = 12
PAST = np.random.default_rng(0).normal(size=T).cumsum()
DRAWS = posterior(a=(0.6, 0.05), e=(np.linspace(1, 2, T), 0.1))


def walk():
    pm.Normal("y", pm.Normal("e", shape=T).cumsum(), observed=PAST)


def trend():
    pm.Normal("y", pm.Normal("a") * pt.arange(T), observed=PAST)


def moving_average():
    e = pm.Normal("e", shape=T)
    pm.Normal("y", e[1:] + pm.Normal("a") * e[:-1], observed=PAST[1:])


def autoregression():
    pm.AR("y", [pm.Normal("a"), -0.3], init_dist=pm.Normal.dist(), observed=PAST)


def garch():
    pm.GARCH11("y", 0.2, pm.Uniform("a"), 0.3, initial_vol=0.5, observed=PAST)


def observed_scan():
    def step(x, rng, a):
        return pm.Normal.dist(a * x, 0.5, rng=rng, return_next_rng=True)[::-1]

    def path(a, size):
        start = [pt.ones(()), pt.random.shared_rng(seed=None)]
        return pytensor.scan(step, None, start, [a], n_steps=T, return_updates=False)[0]

    pm.CustomDist("y", pm.Normal("a"), dist=path, observed=PAST)


def gaussian_process():
    gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 5 * pm.HalfNormal("a")))
    gp.marginal_likelihood("y", np.arange(T)[:, None] * 1.0, PAST, sigma=0.3)


def lagged():
    d = pm.Data("d", PAST)
    pm.Normal("y", pm.Normal("a") * d[:-1], observed=d[1:])


def wrap(monkeypatch, owner, name, change):
    """Pass a function's result, and then its arguments, through ``change``."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(original(*args), *args))


def sums_forget_their_past(monkeypatch):
    original = running.Run.advance

    def advance(self, *args):
        self.states[-1] = None
        original(self, *args)

    monkeypatch.setattr(running.Run, "advance", advance)


def counters_shift(monkeypatch):
    def change(outputs, _, node, inputs):
        return [outputs[0] + 1] if isinstance(node.op, pt.basic.ARange) else outputs

    wrap(monkeypatch, stretching.Stretching, "_longer_outputs", change)


def slices_shift(monkeypatch):
    wrap(monkeypatch, stretching, "longer_indexing", lambda result, *_: pt.roll(result, 1))


def lags_are_one_too_old(monkeypatch):
    monkeypatch.setattr(series.Series, "lagged", lambda self, lag: self.past.take(-lag - 1))


def scans_resume_from_zero(monkeypatch):
    wrap(monkeypatch, resuming, "_last_states", lambda states, *_: [constant(0.0)])


def conditioning_is_left_out(monkeypatch):
    original = series._conditional
    monkeypatch.setattr(series, "_conditional", lambda cov, residual: original(cov, 0 * residual))


def feedback_is_not_stepwise(monkeypatch):
    def change(value, self, grown, rows):
        is_feedback = bool(self._under_way)
        return constant(self.longer.examples[grown.fresh][rows]) if is_feedback else value

    wrap(monkeypatch, continuation.Continuation, "supply", change)


def observations_are_reordered(monkeypatch):
    wrap(monkeypatch, Futures, "_joined", lambda joined, *_: joined[::-1])


@pytest.mark.parametrize(
    ("build", "fault", "message"),
    [
        (walk, sums_forget_their_past, "disagrees with PyTensor's evaluation"),
        (lagged, feedback_is_not_stepwise, "disagrees with PyTensor's evaluation"),
        (trend, counters_shift, "the fitted ones change"),
        (moving_average, slices_shift, "the fitted ones change"),
        (lagged, observations_are_reordered, "the fitted ones change"),
        (autoregression, lags_are_one_too_old, "PyTensor's own path"),
        (garch, lags_are_one_too_old, "PyTensor's own path"),
        (observed_scan, scans_resume_from_zero, "PyTensor's own path"),
        (gaussian_process, conditioning_is_left_out, "PyTensor's own path"),
    ],
)
def test_a_broken_rule_is_caught(build, fault, message, monkeypatch):
    with pm.Model() as model:
        build()
    assert cr.from_pymc(DRAWS, model, "y", steps=3).outputs["y"].shape == (3,)
    fault(monkeypatch)
    with pytest.raises(cr.ModelError, match=message):
        cr.from_pymc(DRAWS, model, "y", steps=3)


def test_a_new_operation_is_refused_along_time():
    @pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
    def running_maximum(x):
        return np.maximum.accumulate(x)

    def build(n):
        with pm.Model() as model:
            pm.Deterministic("y", running_maximum(pm.Normal("e", shape=n)))
        return model

    with pytest.raises(cr.ModelError, match="no continuation.*future="):
        cr.from_pymc(DRAWS, build(T), "y", steps=3)
    paths = cr.simulate(cr.from_pymc(DRAWS, build(T), ["y", "e"], future=build(T + 3)), 50)
    fitted = DRAWS["e"].sel(chain=paths["chain"], draw=paths["draw"]).values.max(axis=1)
    expected = np.maximum(fitted[:, None], np.maximum.accumulate(paths["e"].values, axis=1))
    np.testing.assert_allclose(paths["y"], expected)


def test_an_index_out_of_range_breaks_only_its_trajectory():
    with pm.Model() as model:
        pm.Deterministic("y", pt.as_tensor([1.0, 2.0])[pm.Poisson("k", 0.3, shape=3)])
    paths = cr.simulate(cr.from_pymc(None, model, ["y", "k"]), 500, random_seed=0)
    expected = np.where(paths["k"] < 2, paths["k"] + 1, np.nan)
    np.testing.assert_array_equal(paths["y"], expected)
