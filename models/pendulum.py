"""The inverted pendulum of Lederer et al. (2020), section V-B and Fig. 2, learned by a Gaussian process."""

from typing import Any

import numpy as np
import pandas as pd

import pymc_confreg as cr

GRAVITY, LENGTH, MASS, FRICTION = 9.81, 0.5, 0.15, 0.1
DT, STEPS = 0.05, 100
LABELS = {"state": ["angle", "velocity"]}


def step(x: np.ndarray, torque: Any = 0.0) -> np.ndarray:
    """Advance states (..., 2) by one time step, with RK4. The angle is 0 upright."""

    def rate(x: np.ndarray) -> np.ndarray:
        push = (torque - FRICTION * x[..., 1]) / (MASS * LENGTH**2)
        return np.stack([x[..., 1], GRAVITY / LENGTH * np.sin(x[..., 0]) + push], axis=-1)

    h = DT / 4
    for _ in range(4):
        a = rate(x)
        b = rate(x + h / 2 * a)
        c = rate(x + h / 2 * b)
        x = x + h / 6 * (a + 2 * b + 2 * c + rate(x + h * c))
    return x


def trajectory(start: Any) -> np.ndarray:
    """Simulate the true system, with time first."""
    states = [np.asarray(start, dtype=float)]
    for _ in range(STEPS):
        states.append(step(states[-1]))
    return np.array(states)


def training_pairs(seed: int, n_runs: int = 5) -> tuple[np.ndarray, np.ndarray]:
    """Record runs from near upright, with exact inputs and noisy targets."""
    rng = np.random.default_rng(seed)
    runs = trajectory(rng.normal(0, 0.5, (n_runs, 2)))
    return runs[:-1].reshape(-1, 2), rng.normal(runs[1:], 0.05).reshape(-1, 2)


def robust_baseline(
    gp: cr.gp.GaussianProcess, beta: float = 2**0.5, lipschitz: float = 1.7
) -> cr.Band:
    """Grow a box around the iterated mean by r ← β σ + L r, after Koller et al. (2018)."""
    means, radii = [np.zeros(2)], [np.zeros(2)]
    for _ in range(STEPS):
        mean, sd = gp.predict(means[-1][None])
        means.append(mean[0])
        radii.append(beta * sd[0] + lipschitz * radii[-1])
    return cr.Band(np.subtract(means, radii), np.add(means, radii))


def run(seed: int = 1) -> tuple[dict[str, cr.CertifiedRegion], pd.DataFrame]:
    """Certify the paper's region and the baseline's on the paper's number of trajectories, and ours."""
    gp = cr.gp.fit(*training_pairs(seed), method="ml")
    simulator = cr.from_gp(gp, x0=[0, 0], steps=STEPS, process_sd=0, coords=LABELS)
    design = cr.simulate(simulator, 100, random_seed=seed)["x"]
    center = design.mean("sample")
    reach = 3 * abs(design - center).max("sample")
    options: dict[str, Any] = {
        "n_samples": cr.bounds.required_samples(0.05, method="lederer"),
        "random_seed": seed,
        "progressbar": False,
    }
    results = {
        "paper": cr.certify(
            simulator, cr.Band(center - reach, center + reach), method="lederer", **options
        ),
        "baseline": cr.certify(simulator, robust_baseline(gp), method="lederer", **options),
        "band": cr.confidence_region(simulator, random_seed=seed, progressbar=False),
        "union": cr.confidence_region(
            simulator, shape="union", random_seed=seed, progressbar=False
        ),
    }
    # At rest exactly upright, the true pendulum stays there. Nearly every function that the GP
    # allows falls.
    truth = trajectory([0, 0])
    rows = {
        name: {
            "trajectories": result.certificate.n_samples,
            "P̂": result.certificate.coverage,
            "δ": result.delta,
            "true path inside": bool(result.contains(truth)),
            "mean width": cr.summary(result).loc["x", "mean_width"],
        }
        for name, result in results.items()
    }
    return results, pd.DataFrame(rows).T


def plot(results: dict[str, cr.CertifiedRegion]) -> Any:
    """Draw the regions, cutting off the baseline where it leaves the page."""
    others = {"the paper's region": results["paper"], "robust propagation": results["baseline"]}
    figure = cr.plot_region(results["union"], compare=others, pointwise=False)
    for axes, state in zip(figure.viz["figure"].item().axes, LABELS["state"], strict=True):
        low, high = (
            edge["x"].sel(state=state) for edge in (results["paper"].lower, results["paper"].upper)
        )
        axes.set_ylim(1.1 * low.min(), 1.1 * high.max())
    return figure


if __name__ == "__main__":
    results, table = run()
    print(table.to_string())
    plot(results).savefig("pendulum.png", dpi=130)
