"""Formulas that overflow as they are written give the values of PyTensor's stable forms."""

import functools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor import exp, log

import pymc_confreg as cr
from pymc_confreg.compilation import stabilising
from pymc_confreg.compilation.graph import constant
from pymc_confreg.compilation.lowering import Lowering
from tests.compilation.running import (
    PYTENSOR,
    SETTINGS,
    assert_same_values,
    by_lowering,
    by_pytensor,
    by_reference,
)
from tests.helpers import posterior

FORMULAS = {
    "softplus": lambda x, v: log(1 + exp(x)),
    "softplus of a vector": lambda x, v: log(exp(2 * v) + 1.0),
    "softplus in a sum": lambda x, v: 3 + 2 * pt.log1p(exp(-x)),
    "softplus through a name": lambda x, v: log(1 + exp(x).copy(name="odds")),
    "logistic": lambda x, v: exp(x) / (1 + exp(x)),
    "logistic, written twice": lambda x, v: exp(2 * v[1] + x) / (1 + exp(2 * v[1] + x)),
    "logistic of two arguments": lambda x, v: exp(-abs(x)) / (1 + exp(-abs(v[1]))),
    "slope of softplus": lambda x, v: pt.grad(log(1 + exp(x)), x),
    "log of the logistic": lambda x, v: log(1 / (1 + exp(-x))),
    "log of a logistic curve": lambda x, v: log(5 / (1 + exp(-x))),
    "log of a scaled exp": lambda x, v: log(exp(x) / 3),
    "log sigmoid": lambda x, v: log(pt.sigmoid(x)),
    "log of 1 - sigmoid": lambda x, v: log(1 - pt.sigmoid(x)),
    "1 - sigmoid": lambda x, v: 1 - pt.sigmoid(x),
    "sigmoid times exp": lambda x, v: pt.sigmoid(-x) * exp(x),
    "log of 1 - exp": lambda x, v: log(1 - exp(-abs(x))),
    "log of 1 + x": lambda x, v: log(1 + abs(x)),
    "exp - 1": lambda x, v: exp(-abs(x)) - 1,
    "log of exp": lambda x, v: log(exp(x)),
    "ratio of exps": lambda x, v: exp(x) / exp(v[1]),
    "product of exps": lambda x, v: exp(x) * exp(-v[1]),
    "log of two exps": lambda x, v: log(exp(x) + exp(v[1])),
    "log of three exps": lambda x, v: log(exp(v[0]) + exp(v[1]) + exp(v[2])),
    "log of a difference": lambda x, v: log(exp(x + 1) - exp(x)),
    "logsumexp": lambda x, v: log(exp(v).sum()),
    "softmax": lambda x, v: exp(v) / exp(v).sum(),
    "softmax by rows": lambda x, v: (e := exp(pt.stack([v, -v]))) / e.sum(1, keepdims=True),
    "log softmax": lambda x, v: log(pt.special.softmax(v * [1, 0, -1])),
    "one log softmax": lambda x, v: log(pt.special.softmax(v * [1, 0, -1])[2]),
    "1 - erf": lambda x, v: 1 - pt.erf(x),
    "log erfc": lambda x, v: log(pt.erfc(x)),
}
# Errors are relative down to here, near where doubles lose digits.
TINY = 1e-290
X = np.array([-800, -40, -1e-20, 0.3, 7, 40, 800])
CASES = [X, X[:, None] + [0, 1, -2]]


def all_formulas(x, v):
    return [formula(x, v) for formula in FORMULAS.values()]


@functools.cache
def expected():
    # One at a time: PyTensor leaves some formulas alone if their parts have other uses.
    values = [by_pytensor(lambda x, v, f=f: [f(x, v)], CASES)[0] for f in FORMULAS.values()]
    assert [n for n, x in zip(FORMULAS, values, strict=True) if not np.isfinite(x).all()] == []
    return values


@pytest.mark.parametrize("setting", SETTINGS)
def test_stable_values(setting):
    assert_same_values(FORMULAS, by_lowering(all_formulas, CASES, setting), expected(), TINY)


def test_the_reference_is_stable_too():
    assert_same_values(FORMULAS, by_reference(all_formulas, CASES), expected(), TINY)


def test_the_field_of_an_ode_and_its_slope_are_stable():
    k = pt.dscalar()
    rate = lambda y, t, p: -p["k"] * log(1 + exp(y))
    end = cr.ode.solve(rate, y0=900.0, times=[0, 0.1], params={"k": k})[-1].sum()
    values = pytensor.function([k], [end, pt.grad(end, k)], mode=PYTENSOR)(1.0)
    np.testing.assert_allclose(values, 900 * np.exp(-0.1) * np.array([1, -0.1]), rtol=1e-5)


def test_no_rewrite_looks_behind_a_value_that_is_given():
    odds = exp(pt.dscalar())
    assert Lowering({odds: constant(3.0)})(log(1 + odds)).data == pytest.approx(np.log(4))


def test_two_draws_of_one_law_are_not_taken_for_one():
    def step(x, p):
        a, b = pm.Normal.dist(), pm.Normal.dist()
        return exp(a) / (1 + exp(b))

    paths = cr.simulate(cr.from_dynamics(None, step, x0=0.0, steps=1), 2000, random_seed=0)
    assert paths["x"].max() > 1


def test_a_model_unrolled_in_python_needs_few_rewrites():
    x = start = pt.dscalar()
    for rate in np.linspace(0.1, 0.2, 300):
        x = x + rate / (1 + exp(-x)) + log(1 + exp(x - 9)) * rate
    before = stabilising._stable_form.cache_info().misses
    Lowering({start: constant(-3.0)})(x)
    assert stabilising._stable_form.cache_info().misses - before < 10


@pytest.mark.parametrize("in_scan", [False, True])
def test_a_forecast_and_its_check_are_both_stable(in_scan):
    with pm.Model(coords={"time": range(6)}) as model:
        level = pm.Normal("level")
        x = level + pm.Data("x", np.arange(6.0), dims="time")
        softplus = lambda x: log(1 + exp(x))
        mean = pytensor.scan(softplus, [x], return_updates=False) if in_scan else softplus(x)
        pm.Normal("y", mean, 1e-9, observed=800 + np.arange(6.0), dims="time")
    simulator = cr.from_pymc(posterior(level=800.0), model, "y", steps=2, data={"x": [6.0, 7.0]})
    np.testing.assert_allclose(cr.simulate(simulator, 3)["y"], [[806, 807]] * 3)
