"""Size of each shape relative to sup-t, at the same certificate. Run: python -m benchmarks.shapes"""

import time

import numpy as np
import pandas as pd

import pymc_confreg as cr

STEPS = 50


def recursion(step, start):
    def paths(params, rng, size):
        x, path = np.tile(np.array(start, dtype=float), (size, 1)), []
        for _ in range(STEPS):
            x = step(x, rng)
            path.append(x)
        return np.stack(path, axis=1)

    return paths


def walk(params, rng, size):
    return rng.normal(size=(size, STEPS)).cumsum(axis=1)


ROTATION = 0.98 * np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]])
oscillator = recursion(lambda x, rng: x @ ROTATION + 0.1 * rng.normal(size=x.shape), [2, 0])

PROCESSES = {
    "random walk": walk,
    "exp(0.15 walk)": lambda *arguments: np.exp(0.15 * walk(*arguments)),
    "double well": recursion(
        lambda x, rng: x + 0.25 * (x - x**3) + 0.1 * rng.normal(size=x.shape), [0]
    ),
    "correlated oscillator": lambda *arguments: (
        oscillator(*arguments) @ np.linalg.cholesky([[1, 0.85], [0.85, 1]]).T
    ),
    "Student-t AR": recursion(lambda x, rng: 0.8 * x + rng.standard_t(3, x.shape), [0]),
    "branching counts": lambda params, rng, size: recursion(
        lambda x, rng: rng.poisson(2 + 0.8 * x), [5]
    )(params, rng, size),
    "logistic growth": recursion(
        lambda x, rng: x * np.exp(0.3 * (1 - x) + 0.1 * rng.normal(size=x.shape)), [0.02]
    ),
    "position and speed": recursion(
        lambda x, rng: x @ [[1, 0], [1, 0.9]] + rng.normal(0, [0.1, 1], x.shape), [0, 0]
    ),
    "one jump": lambda params, rng, size: (
        0.1 * walk(params, rng, size) + 8 * (np.arange(STEPS) > rng.exponential(40, (size, 1)))
    ),
}
SHAPES = ["sup-t", "band", "union", "ellipsoid", "rank", "bonferroni", "envelope", "smallest"]


def relative_sizes(simulator, shapes=SHAPES, seed=0):
    sizes = pd.Series(
        {s: cr.confidence_region(simulator, shape=s, random_seed=seed).size for s in shapes}
    )
    return sizes / sizes["sup-t"]


if __name__ == "__main__":
    from pymc_confreg.layout.cells import Layout
    from pymc_confreg.regions.shapes import SHAPES as FAMILIES

    simulators = {name: cr.from_function(None, process) for name, process in PROCESSES.items()}
    print(
        pd.DataFrame({name: relative_sizes(simulator) for name, simulator in simulators.items()})
        .T.round(3)
        .to_string()
    )

    print(
        "\nSeconds to shape on 10,000 trajectories of 100 steps; million values scored per "
        "second on one core"
    )
    long_walk = cr.from_function(
        None, lambda params, rng, size: rng.normal(size=(size, 100)).cumsum(axis=1)
    )
    values = np.ascontiguousarray(cr.simulate(long_walk, 10_000)["y"].values.T)
    block = values[:, :2560].copy()
    for name, family in FAMILIES.items():
        began = time.perf_counter()
        region = family(cr.Design.clean(values, Layout(long_walk.outputs), 0.05))
        shaped = time.perf_counter()
        for _ in range(50):
            region.largest_scores(block, np.zeros(len(block), dtype=int), 1)
        print(
            f"{name:12}{shaped - began:6.2f}{50e-6 * block.size / (time.perf_counter() - shaped):8.0f}"
        )
