"""Each operation gives PyTensor's values, in each type, in loops as outside them."""

import functools
import itertools

import numpy as np
import pytensor.tensor as pt
import pytest

from tests.compilation.running import SETTINGS, assert_same_values, by_lowering, by_pytensor

# These are written as they are in a step that is unrolled to scalar code.
FOR_ALL_TYPES = """
a + b; a * b; a + b + c; a / b; (a > 0) + (b > 0); (a > 0) * (b > 0); ((a > 0) + (b > 0)) * c
(a > 0) & (b > 0); (a > 0) | (b > 0); (a > 0) ^ (b > 0); ~(a > 0); (a > 0) * 100 + (b > 0) * 100
a < b; a >= b; pt.eq(a, b); pt.neq(a, b); pt.maximum(a, b); pt.minimum(a, b); pt.switch(a, b, c)
pt.clip(a, b, c); pt.clip(a, 2, 1); pt.clip(a, 0, 1); pt.clip(a, b, a); pt.clip(a, a, b)
abs(a); pt.isnan(a); pt.isinf(a)
a.astype('bool'); a.astype('float64'); a.astype('int64').astype('int8')
a.astype('int64').astype('uint8'); (a.astype('int64') * 999).astype('int16')
v.sum(); v.prod(); v.max(); v.min(); v.all(); v.any(); v[:1].any(); v[:1].sum(); v.mean()
v.cumsum(); v.cumprod(); v @ w; pt.outer(v[:2], w[:2]); pt.stack([v, w]) @ v; (v > 0) @ (w > 0)
(v > 0).cumsum(); v[::-1]; pt.concatenate([v, w])[2:4]; v[0].set(a); v[0].inc(a)
v[[1, 1]].inc(w[:2]); pt.stack([a, b]).T; pt.full((2,), a)
"""
FOR_NUMBERS = """
a - b; -(a // 2); a // 3; a % 3; a // pt.switch(b, b, 1); a % pt.switch(b, b, 1); pt.sqr(a)
pt.sign(a); pt.diff(v)
"""
FOR_FLOATS = """
a // b; a % b; a**b; a**3; a**-1; a**0.5; pt.floor(a); pt.ceil(a); pt.trunc(a); pt.round(a); pt.sqrt(a)
pt.exp(a); pt.expm1(a); pt.log(a); pt.log1p(a); pt.log2(a); pt.log10(a); pt.sigmoid(a); pt.tanh(a)
pt.softplus(a); pt.log1mexp(a); pt.erf(a); pt.erfc(a); pt.sin(a); pt.cos(a); pt.tan(a); pt.sinh(a)
pt.cosh(a); pt.arcsin(a); pt.arccos(a); pt.arctan(a); pt.arcsinh(a); pt.arctanh(a)
pt.arctan2(a, b); pt.reciprocal(a); pt.logaddexp(a, b); pt.logsumexp(v); pt.special.softmax(v)
v.var(); pt.isclose(a, b); v.astype('int64')[0].set(a)
"""
# These keep a loop in NumPy. Halving before a negation avoids -(-128), which overflows in PyTensor.
NOT_UNROLLED = """
v.argmax(); (v // 2).argmin(); pt.sort(v); v[(a > 0).astype('int64')]; pt.repeat(v, 2); pt.tile(v, 2)
v[[0, 0, 2]]; pt.roll(v, 1); pt.diag(v); pt.searchsorted(pt.sort(v), a)
pt.signal.convolve1d(v, w[:2])
pt.gammaln(abs(a.astype('float64')) + 1); pt.round(a.astype('float64'), 'half_away_from_zero')
a.astype('int64') & b.astype('int64'); ~a.astype('int8'); v[(a > 0).astype('int64')].set(b)
"""
EXAMPLES = {
    "bool": [False, True],
    "int8": [-128, -3, 0, 1, 100, 127],
    "uint8": [0, 1, 3, 200, 255],
    "int32": [-7, 0, 1, 3, 70_000],
    "int64": [-7, 0, 1, 3, 300],
    "float32": [-2.5, -0.5, 0, 1, 1.5, 3.25],
    "float64": [-30.7, -2.5, -0.5, 0, 1, 1.5, 20.1],
}


def expressions(*texts):
    return [one.strip() for text in texts for one in text.strip().replace("\n", ";").split(";")]


def evaluator(names):
    def function(a, b, c):
        scope = {"pt": pt, "a": a, "b": b, "c": c}
        scope |= {"v": pt.stack([a, b, c]), "w": pt.stack([c, a, a])}
        return [eval(name, scope) for name in names]

    return function


def triples(dtype):
    return list(np.array(list(itertools.product(EXAMPLES[dtype], repeat=3)), dtype).T)


@functools.cache
def expected(names, dtype):
    return by_pytensor(evaluator(names), triples(dtype))


def compare(names, dtype, setting):
    ours = by_lowering(evaluator(names), triples(dtype), setting)
    assert_same_values(names, ours, expected(tuple(names), dtype), floor=1.0)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", EXAMPLES)
def test_operations_with_scalar_code(dtype, setting):
    texts = [FOR_ALL_TYPES] if dtype == "bool" else [FOR_ALL_TYPES, FOR_NUMBERS]
    compare(expressions(*texts), dtype, setting)


@pytest.mark.parametrize("setting", SETTINGS)
def test_functions_of_floats(setting):
    compare(expressions(FOR_FLOATS), "float64", setting)


@pytest.mark.parametrize("setting", SETTINGS[:-1])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float64"])
def test_other_operations(dtype, setting):
    compare(expressions(NOT_UNROLLED), dtype, setting)
