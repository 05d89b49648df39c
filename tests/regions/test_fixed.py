"""A real path may be a rounding error off a known start."""

import numpy as np
import pytest

import pymc_confreg as cr

QUICK = {"prob": 0.9, "n_samples": 2000, "random_seed": 0}


def walk_from(start, growth=1.0):
    def paths(params, rng, size):
        steps = rng.normal(size=(size, 3)) * [0, 1, growth]
        return start + steps.cumsum(axis=1)

    return cr.from_function(None, paths)


def starting_at(result, starts):
    paths = np.tile(result.center["y"].values, (len(starts), 1))
    paths[:, 0] = starts
    return paths


@pytest.mark.parametrize(
    "options",
    [{"shape": shape} for shape in ("band", "ellipsoid", "union", "sup-t", "rank")]
    + [{"side": "lower"}, {"side": "upper"}],
    ids=str,
)
def test_roundings_are_inside_and_other_starts_are_not(options):
    result = cr.confidence_region(walk_from(0.3), **QUICK | options)
    loaded = cr.load(result.to_datatree())
    rounded = starting_at(result, [np.nextafter(0.3, 0), 0.1 + 0.2, np.float32(0.3)])
    wrong = starting_at(result, [0.30001 if options.get("side") == "upper" else 0.29999, np.nan])
    for one in (result, loaded):
        assert one.contains(rounded).all()
        assert one.first_exit(rounded).isnull().all()
        assert not one.contains(wrong).any()


@pytest.mark.parametrize(
    ("start", "growth", "rounded", "wrong"),
    [(0.0, 1, 0.1 + 0.2 - 0.3, 1e-5), (1e9, 1, 1e9 + 1e-7, 1e9 + 1), (1.0, 1e20, 1 + 3e-16, 1.001)],
    ids=["zero", "far from zero", "exploding"],
)
def test_the_allowance_suits_the_series(start, growth, rounded, wrong):
    result = cr.confidence_region(walk_from(start, growth), **QUICK)
    assert result.contains(starting_at(result, [rounded, wrong])).values.tolist() == [True, False]


def test_a_start_that_the_simulator_itself_rounds():
    def paths(params, rng, size):
        values = rng.random((size, 2))
        values[:, 0] = (0.3 + values[:, 1]) - values[:, 1]
        return values

    result = cr.confidence_region(cr.from_function(None, paths), **QUICK)
    assert result.contains([np.float32(0.3), 0.5])


def test_rounding_changes_no_recalibration():
    result = cr.confidence_region(walk_from(0.3), **QUICK)
    exact = cr.simulate(walk_from(0.3), 500)["y"].values
    rounded = exact.copy()
    rounded[:, 0] = 0.1 + 0.2
    assert cr.recalibrate(result, rounded).upper.equals(cr.recalibrate(result, exact).upper)
    assert cr.check(result, rounded).coverage == cr.check(result, exact).coverage


def test_a_certificate_is_for_the_exact_edges():
    result = cr.confidence_region(walk_from(0.3), **QUICK)
    assert result.lower["y"][0] == result.upper["y"][0] == 0.3
    assert cr.certify(walk_from(0.1 + 0.2), result, n_samples=100).delta == 1


def test_limits_of_the_users_own_stay_exact():
    result = cr.certify(walk_from(0.3), cr.Band(upper=[0.3, 9, 9]), n_samples=100)
    assert not result.contains([0.1 + 0.2, 0, 0])
