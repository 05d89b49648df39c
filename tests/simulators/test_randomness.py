"""Randomness that bypasses a simulator's generator is caught."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_confreg as cr
from tests.helpers import posterior

OWN = np.random.default_rng(0)


def seeded(*shape):
    return np.random.default_rng(1).normal(size=shape)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, rng, size: seeded(size, 1),
        lambda p, rng, size: p["mu"][:, None] + seeded(size, 10).cumsum(1),
        lambda p, rng, size: rng.normal(size=(size, 10)) + seeded(size, 10),
        lambda p, rng, size: seeded(size, 10) > 1,
        lambda p, rng, size: OWN.normal(size=(size, 10)),
    ],
)
def test_a_function_with_noise_of_its_own(fn):
    with pytest.raises(cr.ModelError, match="noise from the `rng`"):
        cr.from_function(posterior(mu=(0.0, 1)), fn)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, rng, size: rng.normal() + rng.normal(size=(size, 10)),
        lambda p, rng, size: rng.lognormal() * rng.normal(size=(size, 10)),
        lambda p, rng, size: p["mu"][:, None] + rng.normal(size=10).cumsum(),
        lambda p, rng, size: rng.poisson(rng.gamma(2), (size, 10)),
    ],
    ids=["level", "scale", "path", "rate"],
)
def test_noise_that_is_drawn_once_for_a_whole_block(fn):
    with pytest.raises(cr.ModelError, match="once for each trajectory"):
        cr.from_function(posterior(mu=(0.0, 1)), fn)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, rng, size: p["mu"][:, None] * seeded(10),
        lambda p, rng, size: np.random.default_rng(rng.integers(1 << 63)).normal(size=(size, 10)),
        lambda p, rng, size: rng.random((size, 10)) < 0.001,
        lambda p, rng, size: rng.standard_cauchy((size, 1)) * np.ones(500),
        lambda p, rng, size: np.full((size, 10), np.nan),
    ],
)
def test_sound_functions_pass(fn):
    assert cr.simulate(cr.from_function(posterior(mu=(0.0, 1)), fn), 3).sizes["sample"] == 3


def test_a_simulator_class_that_seeds_itself():
    class Walk(cr.Simulator):
        outputs = xr.Dataset({"x": ("time", np.zeros(10))})

        def sample(self, index, rng):
            return {"x": seeded(len(index), 10)}

    with pytest.raises(cr.ModelError, match="seeds its own"):
        cr.certify(Walk(), cr.Band(-5, 5))


@pytest.mark.parametrize("where", ["transition", "observation", "x0"])
def test_numpy_noise_in_traced_functions(where):
    sound = {"transition": lambda x, p: x + pm.Normal.dist(), "observation": None, "x0": 0.0}
    faulty = {
        "transition": lambda x, p: x + OWN.normal(),
        "observation": lambda x, p: pm.Normal.dist(x + OWN.normal()),
        "x0": lambda p: OWN.normal(),
    }
    with pytest.raises(cr.ModelError, match=f"{where} draws random numbers.*pm.Normal.dist"):
        cr.from_dynamics(None, steps=3, **sound | {where: faulty[where]})
