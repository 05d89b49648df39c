"""Offsets, controllers and divergence in GP state-space models."""

import numpy as np
import pytensor.tensor as pt
import pytest

import pymc_confreg as cr


@pytest.mark.parametrize(("mean", "offset"), [("zero", 1e5), ("linear", 5.4e6), ("identity", 1e5)])
def test_offsets_and_units_do_not_matter(mean, offset):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 80)
    y = rng.normal(np.sin(x), 0.05)

    def edges(c, unit):
        gp = cr.gp.fit(c + unit * x, c + unit * y, mean=mean)
        simulator = cr.from_gp(gp, x0=c + unit, steps=10)
        result = cr.confidence_region(simulator, n_samples=4000, random_seed=0)
        return (np.array([result.lower["x"], result.upper["x"]]) - c) / unit

    np.testing.assert_allclose(edges(offset, 7.0), edges(0, 1), atol=0.03)


def linear_plant(**options):
    """Learn x′ = 0.8 x + 0.5 u, all but exactly."""
    rng, x = np.random.default_rng(0), [0.0]
    u = rng.normal(size=60)
    for value in u[:-1]:
        x.append(0.8 * x[-1] + 0.5 * value + 1e-6 * rng.normal())
    return cr.gp.fit(np.array(x), u=u, mean="linear", method="ml", **options)


def test_a_controller_with_a_memory_and_a_moving_set_point():
    def control(x, k, total, where=pt.where, clip=pt.clip):
        error = where(k < 5, 1.0, -1.0) - x[0]
        return clip(error + 0.3 * total, -1.5, 1.5), total + error

    simulator = cr.from_gp(linear_plant(), x0=0.0, steps=12, policy=control, memory=0)
    x, total, applied = [0.0], 0.0, []
    for k in range(12):
        u, total = control(x[-1:], k, total, np.where, np.clip)
        applied.append(u)
        x.append(0.8 * x[-1] + 0.5 * u)
    paths = cr.simulate(simulator, 1, var_names=["x", "u"]).squeeze()
    np.testing.assert_allclose(paths["x"], x, atol=1e-4)
    np.testing.assert_allclose(paths["u"], [*applied, applied[-1]], atol=1e-4)
    assert list(cr.simulate(simulator, 1)) == ["x"]
    assert cr.certify(simulator, cr.Band(lower={"u": -1.4}), prob=0.9).verdict == "disproved"


def test_a_policy_sees_the_step_only_if_it_asks():
    plant = linear_plant()
    for policy, expected in [(lambda x, k: k, [0, 1, 2, 2]), (lambda x, gain=3: gain, [3] * 4)]:
        paths = cr.simulate(cr.from_gp(plant, x0=0.0, steps=3, policy=policy), 1, var_names="u")
        assert paths["u"].values.ravel().tolist() == expected


def test_past_inputs_are_never_assumed():
    rng = np.random.default_rng(0)
    u = rng.normal(size=60)
    delayed = cr.gp.fit(
        np.roll(u, 3) + 1e-6 * rng.normal(size=60), u=u, input_lags=3, mean="linear"
    )
    options = {"x0": 0.0, "steps": 3, "policy": lambda x: 0.5}
    with pytest.raises(cr.ConfregError, match="last 2 of them"):
        cr.from_gp(delayed, **options)
    paths = cr.simulate(cr.from_gp(delayed, inputs=[1, -1], **options), 1)
    np.testing.assert_allclose(paths["x"].values.ravel(), [0, 1, -1, 0.5], atol=1e-4)


@pytest.mark.parametrize("name", ["amplitude", "lengthscale", "noise_sd"])
def test_hyperparameters_cannot_be_set(name):
    gp = cr.gp.GaussianProcess([0, 1], [0, 1], lengthscale=1, amplitude=1, noise_sd=0.1)
    with pytest.raises(AttributeError):
        setattr(gp, name, 2)
    with pytest.raises(ValueError, match="read-only"):
        getattr(gp, name)[...] = 2


def test_divergence_is_named():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 12)
    gp = cr.gp.fit(x, rng.normal(0.95 * x, 0.3), mean="linear")
    with pytest.raises(cr.NotCertifiableError, match="diverging"):
        cr.confidence_region(cr.from_gp(gp, x0=1.0, steps=200), n_samples=1000, random_seed=0)
