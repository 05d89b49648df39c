"""The contract that every shape keeps, and how small each is."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pymc_confreg as cr
from benchmarks.shapes import PROCESSES, SHAPES, relative_sizes
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.candidates import Candidates
from tests.helpers import RISK, assert_share, noise, walk


def awkward(params, rng, size):
    """A known start, a branch, skew, and counts with many ties."""
    x = rng.normal(size=(size, 6, 2)).cumsum(1) + 9 * rng.choice([-1, 1], (size, 1, 1))
    x[..., 1] = np.exp(0.1 * x[..., 1])
    x[:, 0] = 0.1
    return {"x": x, "n": rng.poisson([0, 0, 0.3, 2, 50, 50], (size, 6))}


def with_states(params, rng, size):
    state = (rng.random((size, 6)) < 0.1).cumsum(1) % 3
    return {"state": state, "y": 5 * state + rng.normal(size=(size, 6))}


def simulator_of(process):
    simulator = cr.from_function(None, process)
    if "state" in simulator.outputs:
        simulator.outputs["state"].attrs["n_states"] = 3
    return simulator


@pytest.mark.parametrize("process", [awkward, with_states])
@pytest.mark.parametrize("shape", SHAPES)
def test_contract(shape, process, tmp_path):
    simulator = simulator_of(process)
    result = cr.confidence_region(
        simulator, shape=shape, prob=0.9, confidence=1 - RISK, n_samples=20_000, random_seed=0
    )
    paths = cr.simulate(simulator, 20_000, random_seed=0)
    inside = result.contains(paths)
    assert stats.binom.cdf(int(inside.sum()), 20_000, 0.9) > RISK
    within_edges = ((paths >= result.lower) & (paths <= result.upper)).isel(sample=inside.values)
    assert all(variable.all() for variable in within_edges.values())
    assert (result.first_exit(paths).isnull() == inside).all()
    assert np.isfinite(result.size) and result.size > 0

    family = result.region.geometry
    values = result.region.layout.matrix({name: v.values for name, v in paths.items()})
    scores = family.scores(values).max(axis=0)
    for threshold in np.quantile(scores, [0.3, 0.8, 1], method="lower"):
        outside = family.at(np.full(len(values), threshold)).outside(values).any(axis=0)
        assert not outside[scores <= threshold].any()
        assert shape == "bonferroni" or outside[scores > threshold * (1 + 1e-9)].all()

    result.to_netcdf(tmp_path / "result.nc")
    loaded = cr.load(tmp_path / "result.nc")
    assert repr(loaded) == repr(result) and cr.summary(loaded).equals(cr.summary(result))
    assert loaded.contains(paths).equals(inside) and loaded.intervals.identical(result.intervals)
    cr.plot_region(loaded)


@pytest.mark.parametrize("shape", SHAPES)
def test_rescaling_a_variable_only_rescales_its_region(shape):
    def region(unit):
        process = lambda *arguments: awkward(*arguments)["x"] * [1, unit]
        return cr.confidence_region(
            cr.from_function(None, process), shape=shape, n_samples=5000, random_seed=0
        )

    np.testing.assert_allclose(region(1000).upper["y"] / [1, 1000], region(1).upper["y"], rtol=1e-5)


def test_edges_and_contains_agree_to_the_last_bit():
    result = cr.confidence_region(walk(), random_seed=0)
    for edge, away in ((result.upper["y"].values, np.inf), (result.lower["y"].values, -np.inf)):
        assert result.contains(edge)
        assert not result.contains(np.where(np.eye(20), np.nextafter(edge, away), edge)).any()


def test_known_steps_have_no_width_but_may_still_differ():
    result = cr.confidence_region(simulator_of(awkward), random_seed=0)
    assert (result.lower["x"][0] == 0.1).all() and (result.upper["x"][0] == 0.1).all()
    assert result.lower["n"].values[:4].tolist() == [0] * 4 and result.upper["n"].values[
        :2
    ].tolist() == [0, 0]
    rare = cr.from_function(
        None, lambda p, rng, size: rng.random((size, 2)) * (rng.random((size, 2)) < [3e-5, 1])
    )
    assert np.isfinite(cr.confidence_region(rare, prob=1 - 1e-5, random_seed=0).size)


@pytest.mark.parametrize(
    ("process", "shape", "most"),
    [
        ("random walk", "band", 0.97),
        ("exp(0.15 walk)", "band", 0.62),
        ("double well", "smallest", 0.52),
        ("correlated oscillator", "smallest", 0.46),
    ],
)
def test_size_relative_to_sup_t(process, shape, most):
    assert (
        relative_sizes(cr.from_function(None, PROCESSES[process]), ["sup-t", shape])[shape] <= most
    )


def test_ellipsoid_matches_the_chi_square():
    root = np.array([[2, 0], [1.5, 0.5]])
    result = cr.confidence_region(
        cr.from_function(None, lambda p, rng, size: rng.normal(size=(size, 1, 2)) @ root.T),
        shape="ellipsoid",
        random_seed=0,
    )
    assert result.size == pytest.approx(
        np.pi * stats.chi2.ppf(0.952, 2) * np.linalg.det(root), rel=0.04
    )
    assert not result.contains([[4.0, -3.0]]) and result.contains([[4.0, np.nan]], partial=True)


def test_labels_decide_the_axes():
    paths = np.arange(50) + np.random.default_rng(0).normal(size=(50, 50))
    labelled = xr.DataArray(paths.T, dims=["time", "run"])
    dated = pd.DataFrame(paths.T, pd.date_range("2020", periods=50))
    for form in (paths, paths.tolist(), labelled, dated):
        result = cr.certify(cr.from_paths(form, independent=True), cr.Band(upper=99))
        np.testing.assert_allclose(result.center["y"], paths.mean(axis=0))


def test_forms_of_paths_and_monitoring():
    result = cr.certify(
        walk(4, dims=["year"], coords={"year": range(2001, 2005)}),
        cr.Band(upper=[1, 2, 3, 4]),
        n_samples=100,
    )
    series = pd.Series([9, 0, 3, 0, 9], [2000, 2001, 2003, 2002, 2004])
    assert not result.contains(series) and result.first_exit(series) == 2004
    for form in (
        [1, 2, 3, 4],
        np.float32([1, 2, 3, 4]),
        pd.Series([1, 2, 3, 4]),
        pd.DataFrame({"y": [1, 2, 3, 4]}),
        {"y": (1, 2, 3, 4)},
    ):
        assert result.contains(form)
    assert not result.contains([1, np.nan, 3, 4]) and not result.contains(
        np.ma.masked_equal([1, 2, 3, 4], 2)
    )
    assert (
        result.contains(series[:4], partial=True)
        and result.first_exit([0, 5], partial=True) == 2002
    )
    with pytest.raises(ValueError, match="lacks the labels '2004'.*partial=True"):
        result.contains(series[:4])
    with pytest.raises(ValueError, match="shares no point"):
        result.contains(series[:1], partial=True)


COINS = cr.from_function(None, lambda p, rng, size: rng.integers(3, size=(size, 4)))
ALL_PATHS = np.array(list(itertools.product(range(3), repeat=4)))


@pytest.mark.parametrize(
    ("question", "holds"),
    [
        (cr.always(lambda paths: paths["y"] > 0), lambda path: path.min() > 0),
        (cr.Constraint(lambda paths: paths["y"].values.sum(1) < 5), lambda path: path.sum() < 5),
        (
            cr.Constraint(lambda paths: abs(paths["y"].diff("time")) < 2),
            lambda path: abs(np.diff(path)).max() < 2,
        ),
        (cr.eventually(cr.Band(lower=2)), lambda path: 2 in path),
        (cr.eventually(lambda paths: paths.sel(time=[2, 3]) == 2), lambda path: 2 in path[2:]),
        (
            cr.reach_avoid(lambda paths: paths["y"] == 2, cr.Band(upper=0)),
            lambda path: 2 in path and 0 not in path[: path.argmax()],
        ),
    ],
)
def test_questions_against_enumeration(question, holds):
    result = cr.certify(COINS, question, random_seed=0)
    expected = [holds(path) for path in ALL_PATHS]
    assert result.contains(ALL_PATHS).values.tolist() == expected
    assert_share(round(result.certificate.coverage * 50_000), 50_000, np.mean(expected))
    loaded = cr.load(result.to_datatree())
    assert loaded.region.name == question.name and loaded.delta == result.delta
    with pytest.raises(ValueError, match="only its name"):
        loaded.contains(ALL_PATHS)


def test_exit_times_are_geometric():
    exits = cr.exit_times(COINS, cr.Band(upper=1), random_seed=0)
    for step, share in enumerate(exits.distribution["y"].values):
        assert_share(round(share * exits.n_samples), exits.n_samples, (2 / 3) ** step / 3)
    assert [exits.longest_horizon(prob) for prob in (0.9, 0.6, 0.4, 0.1)] == [None, 0, 1, 3]


def test_wrong_model_is_flagged_and_recalibrated():
    rng = np.random.default_rng(0)
    real = lambda n: rng.standard_t(3, (n, 10)) / np.sqrt(3)
    result = cr.confidence_region(noise(10), random_seed=0)
    assert cr.check(result, real(400)).contradicted
    assert not cr.check(result, rng.normal(size=(400, 10)), confidence=1 - RISK).contradicted
    repaired = cr.recalibrate(result, real(2000), confidence=1 - RISK)
    inside = np.prod(
        stats.t.cdf(np.sqrt(3) * repaired.upper["y"], 3)
        - stats.t.cdf(np.sqrt(3) * repaired.lower["y"], 3)
    )
    assert 0.95 < inside < 0.99 and repaired.certificate.given == "data"
    with pytest.raises(cr.NotCertifiableError, match="Bring 30 more"):
        cr.recalibrate(result, real(60))


def test_overlapping_windows_are_not_independent():
    series = pd.Series(np.zeros(40), pd.Index(range(100, 140)))
    window = lambda start: cr.certify(
        walk(10, coords={"time": range(start, start + 10)}), cr.Band(-9, 9), n_samples=200
    )
    rolling, disjoint = (
        cr.check([window(start) for start in range(100, 131, gap)], series) for gap in (1, 10)
    )
    assert (rolling.n_effective, disjoint.n_effective) == (3.1, 4)
    assert rolling.interval[0] < disjoint.interval[0] == pytest.approx(0.025 ** (1 / 4))


def test_questions_that_would_be_answered_wrongly_are_refused():
    whole = cr.Constraint(lambda paths: paths["y"].max("time") < 1)
    with pytest.raises(ValueError, match="judges whole trajectories"):
        cr.exit_times(COINS, whole)
    with pytest.raises(ValueError, match="judges whole trajectories"):
        cr.certify(COINS, cr.eventually(whole))
    with pytest.raises(ValueError, match="booleans"):
        cr.certify(COINS, cr.Constraint(lambda paths: paths - 100))
    with pytest.raises(ValueError, match="fractions"):
        cr.recalibrate(cr.confidence_region(COINS), np.full((99, 4), 0.5))


def test_old_paths_are_recognised_but_common_values_are_not_dropped():
    rng = np.random.default_rng(0)
    old, new = (
        np.where(rng.random((2000, 1)) < share, np.nan, rng.poisson(9, (2000, 9)))
        for share in (0.01, 0.3)
    )
    result = cr.confidence_region(cr.from_paths(old, independent=True), random_seed=0)
    certificate = cr.certify(cr.from_paths(new, independent=True), result).certificate
    assert certificate.n_samples == 2000 and certificate.delta > 0.3
    for again in (old[::-1], old[1:-1]):
        with pytest.raises(cr.NotCertifiableError, match="no fresh evidence"):
            cr.certify(cr.from_paths(again, independent=True), result)
        with pytest.raises(cr.NotCertifiableError, match="never saw"):
            cr.recalibrate(result, again)


def test_monitoring_leaves_no_value_unchecked():
    days = pd.date_range("2025-01-01", periods=3)
    panel = cr.from_function(
        None,
        lambda p, rng, size: rng.normal(size=(size, 3, 2)),
        dims=["day", "store"],
        coords={"day": days, "store": ["Lima", "Oslo"]},
    )
    result = cr.confidence_region(panel, by="store")
    seen = pd.DataFrame({"Oslo": [0, 0], "Lima": [0, 99]}, days[:2])
    assert result.contains(
        seen.set_axis(["2025-01-01", "2025-01-02"]), partial=True
    ).values.tolist() == [False, True]
    for wrong in (
        seen.rename(columns={"Lima": "lima"}),
        seen.set_axis(pd.to_datetime(["2025-01-01 00:00", "2025-01-02 09:00"])),
    ):
        with pytest.raises(ValueError, match="would go unchecked"):
            result.contains(wrong, partial=True)


def wide_design(monkeypatch):
    monkeypatch.setattr("pymc_confreg.regions.design._PIECE_VALUES", 1000)
    monkeypatch.setattr("pymc_confreg.regions.design._MOST_SORTED_VALUES", 0)
    layout = Layout(xr.Dataset({"y": (("firm", "time"), np.zeros((3, 20)))}), by=["firm"])
    return cr.Design.clean(np.random.default_rng(0).normal(size=(60, 200)), layout, 0.05)


def test_a_large_design_has_the_ranks_of_a_sort(monkeypatch):
    design = wide_design(monkeypatch)
    for rank in (0, 2, 37, 100, 199):
        np.testing.assert_array_equal(design.at_rank(rank), np.sort(design.values)[:, rank])


def test_candidates_give_the_worst_scores_under_any_weights(monkeypatch):
    design, rng = wide_design(monkeypatch), np.random.default_rng(1)
    values = design.values
    largest = np.abs(values).reshape(3, 20, -1).max(axis=1)
    candidates = Candidates(design, lambda cells: values[cells], largest, count=25)
    edge = 2 * np.arange(60)[:, None] + (values > 0)
    for spread in (0.0, 0.1, 2.0, 0.1):
        weights = np.exp(spread * rng.normal(size=(60, 2)))
        scores = (np.abs(values) / weights.ravel()[edge]).reshape(3, 20, -1)
        worst = np.argsort(-scores.max(axis=1))[:, :25]
        setting = np.take_along_axis(edge.reshape(3, 20, -1), scores.argmax(axis=1)[:, None], 1)
        falling, edges = candidates.worst(weights)
        np.testing.assert_allclose(falling, np.take_along_axis(scores.max(axis=1), worst, 1), 1e-6)
        np.testing.assert_array_equal(edges, np.take_along_axis(setting[:, 0], worst, 1))
