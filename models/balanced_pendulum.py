"""The pendulum held upright by a feedback law, certified on a Gaussian process learned from random pushes."""

import numpy as np
import pymc as pm

import pymc_confreg as cr
from models import pendulum, report

GAIN, MOST_TORQUE = np.array([1.6, 0.25]), 1.0


def run(seed: int = 1) -> cr.CertifiedRegion:
    """Certify two seconds from a random tilt."""
    rng = np.random.default_rng(seed)
    x, torque = rng.normal(0, [0.4, 1.5], (300, 2)), rng.uniform(-MOST_TORQUE, MOST_TORQUE, 300)
    gp = cr.gp.fit(x, rng.normal(pendulum.step(x, torque), [0.002, 0.02]), torque, mean="identity")
    simulator = cr.from_gp(
        gp,
        x0=pm.Normal.dist([0.3, 0], [0.05, 0.1]),
        steps=40,
        policy=lambda x: pm.math.clip(-GAIN @ x, -MOST_TORQUE, MOST_TORQUE),
        coords=pendulum.LABELS,
    )
    return cr.confidence_region(simulator, prob=0.99, random_seed=seed)


if __name__ == "__main__":
    report(run(), "balanced_pendulum")
