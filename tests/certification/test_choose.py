"""The confidence of a search holds over all of its candidates."""

import numpy as np
import pytest
from scipy import stats

import pymc_confreg as cr
from tests.helpers import RISK, noise

SAFE = cr.Band(upper=0.5)


def failing(rate):
    return cr.from_function(None, lambda p, rng, size: 1.0 * (rng.random((size, 1)) < rate))


def test_the_first_that_is_proved_ends_the_search():
    rates = {"high": 0.2, "near": 0.05, "middle": 0.01, "low": 0.0}
    candidates = {label: failing(rate) for label, rate in rates.items()}
    best = cr.choose(candidates, SAFE, n_samples=5000, random_seed=0)
    assert best.label == "middle"
    assert [one.verdict for one in best.results.values()] == ["disproved", "undecided", "proved"]
    assert best.result.delta <= 0.05
    assert best.result.confidence == pytest.approx(1 - 0.01 / 4)


def test_none_is_proved():
    best = cr.choose({1: failing(0.5)}, SAFE)
    assert best.label is None
    assert best.result is None
    assert "No candidate" in repr(best)


def test_many_unsafe_candidates_do_not_add_up_to_a_false_choice():
    rng, n_searches, confidence = np.random.default_rng(0), 40, 0.8

    def unsafe():
        paths = rng.random((100, 1)) + (rng.random((100, 1)) < 0.2)
        return cr.from_paths(paths, independent=True)

    options = {"prob": 0.8, "confidence": confidence, "cores": 1}
    choices = [
        cr.choose({i: unsafe() for i in range(15)}, cr.Band(upper=1), **options)
        for _ in range(n_searches)
    ]
    wrong = sum(choice.label is not None for choice in choices)
    assert stats.binom.sf(wrong - 1, n_searches, 1 - confidence) > RISK


def test_every_group_must_be_proved():
    def groups(rates):
        paths = lambda p, rng, size: 1.0 * (rng.random((size, 1, 2)) < rates)
        return cr.from_function(None, paths, dims=["time", "group"])

    candidates = {"one fails": groups([0, 0.3]), "both hold": groups([0, 0.01])}
    assert cr.choose(candidates, SAFE, by="group").label == "both hold"


@pytest.mark.parametrize("candidates", [{}, [noise()], {None: noise()}, {1: failing(0), 2: "no"}])
def test_bad_candidates(candidates):
    with pytest.raises(cr.ConfregError, match="simulator"):
        cr.choose(candidates, SAFE)
