"""Variates and elementary functions against exact answers and independent peers."""

import numba
import numpy as np
import pytest
from scipy import stats

from pymc_confreg.compilation import machine, variates
from tests.helpers import RISK, assert_share


def test_normals_are_normal_into_the_tails():
    rng = np.random.default_rng(0)
    edges = np.array([-np.inf, -4.6, -4.2, *np.linspace(-4, 4, 81), 4.2, 4.6, np.inf])
    x = [variates.standard_normal(rng, (2_000_000,)) for _ in range(15)]
    seen = sum(np.histogram(part, edges)[0] for part in x)
    assert stats.chisquare(seen, seen.sum() * np.diff(stats.norm.cdf(edges))).pvalue > RISK
    assert_share(seen[[0, 1, -2, -1]].sum(), int(seen.sum()), 2 * stats.norm.sf(4.2))
    assert abs(np.mean(x[0][1:] * x[0][:-1])) < 6 / np.sqrt(2e6)


def test_ziggurat_closes():
    areas = variates._EDGES[1:-1] * np.diff(np.exp(-(variates._EDGES[1:] ** 2) / 2))
    np.testing.assert_allclose(areas, areas[0], rtol=1e-9)


def test_elementary_functions():
    x = np.concatenate(
        [np.linspace(-700, 700, 2001), np.geomspace(1e-300, 30, 999), [np.nan, np.inf, -np.inf, 0]]
    )
    np.testing.assert_allclose([machine.exp(v) for v in x], np.exp(x), rtol=1e-15)
    np.testing.assert_allclose([machine.tanh(v) for v in x], np.tanh(x), rtol=1e-15)


@pytest.mark.parametrize("parameter", [0.01, 0.7, 1.0, 4.5, 29.9, 30.0, 1e4])
def test_gamma_and_poisson(parameter):
    rng, n = np.random.default_rng(0), 400_000
    assert (
        stats.kstest(
            variates.standard_gamma(rng, (n,), parameter), stats.gamma(parameter).cdf
        ).pvalue
        > RISK
    )
    counts = variates.poisson(rng, (n,), parameter)
    for level in stats.poisson.ppf([0.001, 0.3, 0.7, 0.9999], parameter):
        assert_share((counts <= level).sum(), n, stats.poisson.cdf(level, parameter))


def test_invalid_parameters_give_nan():
    rng, bad = np.random.default_rng(0), np.array([-1, np.nan, 2])
    for sampler in (variates.standard_gamma, variates.poisson):
        assert np.isnan(sampler(rng, (3,), bad)).tolist() == [True, True, False]


def test_streams_are_numpys_sfc64():
    streams = variates.new_streams(np.random.default_rng(0)).reshape(4, -1).T
    peers = [np.random.SFC64() for _ in streams]
    for peer, own in zip(peers, streams, strict=True):
        peer.state = peer.state | {"state": {"state": own}}
    values = variates.uniform(np.random.default_rng(0), (100, len(streams)))
    np.testing.assert_array_equal(
        values.T, [(peer.random_raw(len(values)) >> 12) / 2**52 for peer in peers]
    )


def test_a_row_of_normals_is_its_words_placed_in_their_layers():
    streams = variates.new_streams(np.random.default_rng(0))
    fill = numba.njit(lambda *arguments: variates.fill_normal_row(*arguments))
    words = np.empty((400, variates.ROW), dtype=np.uint64)
    normals = np.empty(words.shape)
    for pair in zip(words, normals, strict=True):
        fill(streams, *pair)
    layers = (words % variates._LAYERS).astype(int)
    points = ((words >> 12) / 2**51 - (1 - 2**-52)) * variates._EDGES[layers]
    is_sure = np.abs(points) < variates._EDGES[layers + 1]
    np.testing.assert_array_equal(normals[is_sure], points[is_sure])
    # About half of a wedge is under the curve, so each place in the row has to have been tested.
    is_redrawn = normals != points
    assert all(is_redrawn[:, place::8].any() for place in range(8))
    assert not is_redrawn[~is_sure].all()


@pytest.mark.parametrize("limits", [(0, np.inf), (-1, 0.5), (5, np.inf), (-np.inf, -30), (2, 2.01)])
def test_truncated_normals(limits):
    parameters = [np.array([value], dtype=float) for value in (1, 2, *limits)]
    law = stats.truncnorm(*(np.array(limits) - 1) / 2, loc=1, scale=2)
    values = variates.truncated_normal(np.random.default_rng(0), (50_000,), *parameters)
    assert stats.kstest(values, law.cdf).pvalue > RISK
    shares = np.linspace(0.001, 0.999, 20)
    quantiles = variates._truncated_quantiles(shares, *parameters)
    np.testing.assert_allclose(quantiles, law.ppf(shares), rtol=1e-9)


def test_a_sliver_of_a_wide_normal_is_uniform():
    values = variates.truncated_normal(
        np.random.default_rng(0), (5000,), *np.array([0, 1e17, 0, 1])
    )
    assert stats.kstest(values, stats.uniform.cdf).pvalue > RISK


@pytest.mark.parametrize("size", [3, 5000])
def test_invalid_truncated_normals_are_nan(size):
    rng = np.random.default_rng(0)
    laws = [(0, -1, -1, 1), (0, 0, -1, 1), (0, 1, 1, -1), (0, 1, np.nan, 1), (np.inf, 1, 0, 1)]
    with np.errstate(all="ignore"):
        for law in laws:
            assert np.isnan(variates.truncated_normal(rng, (size,), *np.array(law, float))).all()
