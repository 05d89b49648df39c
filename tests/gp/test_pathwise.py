"""Pathwise functions, against the GP's exact posterior."""

import numpy as np
import pytest

import pymc_confreg as cr
from pymc_confreg.gp.pathwise import PathwiseFunctions

LANES = 4000


@pytest.mark.parametrize("kernel", ["se", "matern32", "matern52"])
def test_one_function_with_the_moments_of_the_posterior(kernel):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (40, 2))
    options = {"lengthscale": [1, 2], "amplitude": 2, "noise_sd": 0.1, "mean": "linear"}
    gp = cr.gp.GaussianProcess(x, np.sin(x).sum(axis=1), kernel=kernel, **options)
    function = PathwiseFunctions(gp, 0, np.zeros(LANES, int), rng)
    points = np.array([x[0], [0.3, 0.3], [2.5, -1], [9, 9], [0.3, 0.3]])
    values = np.array([function(np.tile(point[:, None], LANES), None) for point in points])
    mean, sd = (part[:, 0] for part in gp.predict(points))
    assert (np.abs(values.mean(axis=1) - mean) < 5 * sd / np.sqrt(LANES)).all()
    np.testing.assert_allclose(values.std(axis=1), sd, rtol=5 / np.sqrt(2 * LANES))
    np.testing.assert_array_equal(values[1], values[-1])


def test_rollouts_agree_with_exact_ones_and_the_certificate_names_the_method():
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, 30)
    gp = cr.gp.fit(x, np.sin(x) + rng.normal(0, 0.1, 30))
    exact, pathwise = (cr.from_gp(gp, x0=1.5, steps=6, method=m) for m in ("exact", "pathwise"))
    a, b = (cr.simulate(one, LANES, random_seed=0)["x"][:, -1] for one in (exact, pathwise))
    assert abs(a.mean() - b.mean()) < 5 * a.std() * np.sqrt(2 / LANES)
    assert any("pathwise" in note for note in pathwise.assumptions)
    with pytest.raises(cr.ConfregError, match="one function"):
        cr.contrast(exact, pathwise)
