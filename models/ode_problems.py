"""The problems of Yao, Tronarp and Bosch (2025): their four tests, the variance split, and the wrong way."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_confreg as cr


def gaussian(mean: list[float], variance: float) -> Any:
    """Make an isotropic Gaussian start."""
    return pm.MvNormal.dist(mean, variance * np.eye(len(mean)))


def lotka_volterra(y: Any, t: Any, p: Any) -> Any:
    """Prey and predator."""
    return [5 * y[0] - 0.5 * y[0] * y[1], -5 * y[1] + 0.5 * y[0] * y[1]]


ROBERTSON = {"slow": 0.04, "fast": 1e4, "fastest": 3e7}


def robertson(y: Any, t: Any, p: Any) -> Any:
    """Robertson's three reactions, the usual stiff test."""
    made, returned, paired = p["slow"] * y[0], p["fast"] * y[1] * y[2], p["fastest"] * y[1] ** 2
    return [returned - made, made - returned - paired, paired]


def binding(y: Any, t: Any, p: Any) -> Any:
    """Bind a drug to its target, while the free drug is lost. It is stiff if binding is fast."""
    net = p["on"] * y[0] * y[1] - p["off"] * y[2]
    return [-net - p["loss"] * y[0], -net, net]


def problems() -> dict[str, tuple[dict[str, Any], float]]:
    """Return the arguments of ``propagate`` for each problem, and the paper's step."""
    logistic = {
        "f": lambda y, t, p: 3 * y * (1 - y / p["b"]),
        "y0": 0.05,
        "params": {"b": pm.Normal.dist(3, 0.1)},
    }
    neuron = lambda y, t, p: [y[0] - y[0] ** 3 / 3 - y[1], (y[0] + 0.08 - 0.07 * y[1]) / 1.25]
    oscillator = lambda y, t, p: [y[1], 0.05 * (1 - y[0] ** 2) * y[1] - y[0]]
    until = lambda end: {"times": np.linspace(0, end, 101)}
    return {
        "logistic": (logistic | until(3), 0.01),
        "FitzHugh-Nagumo": ({"f": neuron, "y0": gaussian([0.5, 1], 0.1)} | until(7), 0.005),
        "Lotka-Volterra": ({"f": lotka_volterra, "y0": gaussian([5, 5], 0.3)} | until(2), 0.005),
        "Van der Pol": ({"f": oscillator, "y0": gaussian([5, 5], 2)} | until(10), 0.01),
    }


def compare_rules(n_reference: int = 2**17) -> pd.DataFrame:
    """Give the worst relative error of the sd, by the paper's method and by the default, against many solves."""
    rows = {}
    for name, (problem, dt) in problems().items():
        many = cr.ode.propagate(
            **problem, rule="sobol", n_nodes=n_reference, order=4, random_seed=1
        )
        reference = many["sd"][1:]
        paper = cr.ode.propagate(**problem, rule="cubature", order=1, dt=dt)
        default = cr.ode.propagate(**problem)
        error = lambda out, reference=reference: float(abs(out["sd"] / reference - 1).max())
        rows[name] = {"paper's method": error(paper), "default": error(default), **default.attrs}
        rows[name]["reference's error"] = many.attrs["error_estimate"]
    return pd.DataFrame(rows).T


def variance_split(diffusion: float | None = 1.0) -> pd.DataFrame:
    """Split the variance of y′ = y, y(0) ~ N(1, 0.01), at t = 3, for ten step sizes. The true one is 4.03."""
    rows = {}
    for dt in np.geomspace(0.01, 3, 10):
        options: dict[str, Any] = {"order": 1, "dt": dt, "diffusion": diffusion, "rule": "cubature"}
        out = cr.ode.propagate(
            lambda y, t, p: y, y0=pm.Normal.dist(1, 0.1), times=[0, 3], **options
        )
        rows[dt] = {part: out[f"cov_{part}"][-1].item() for part in ("model", "numerical")}
    return pd.DataFrame(rows).T.rename_axis("step")


def predator_variance_split() -> pd.DataFrame:
    """Do the same for the prey of Lotka–Volterra at t = 0.5."""
    rows = {}
    for dt in np.geomspace(0.01, 0.25, 10):
        out = cr.ode.propagate(
            lotka_volterra,
            y0=gaussian([5, 5], 1e-5),
            times=[0, 0.5],
            order=2,
            dt=dt,
            rule="cubature",
        )
        rows[dt] = {part: out[f"cov_{part}"][-1, 0, 0].item() for part in ("model", "numerical")}
    return pd.DataFrame(rows).T.rename_axis("step")


def oscillator() -> xr.Dataset:
    """Solve u″ = −100 u with u(0) ~ N(1, 1) and u′(0) = 1."""
    start, labels = [pm.Normal.dist(1, 1), 1.0], {"state": ["u", "u′"]}
    return cr.ode.propagate(
        lambda y, t, p: [y[1], -100 * y[0]], y0=start, times=np.linspace(0, 3, 301), coords=labels
    )


def wrong_way(dt: float = 0.05, end: float = 10.0, variance: float = 0.1) -> pd.DataFrame:
    """Put a damped oscillator's initial covariance into the filter itself. Do not do this.

    The filter then takes the start for a state to estimate, learns it from the ODE, and its spread
    collapses.
    """
    system, eye = np.array([[0, 1], [-1, -0.2]]), np.eye(2)
    times = dt * np.arange(round(end / dt) + 1)
    move = np.kron([[1, dt], [0, 1]], eye)
    noise = np.kron([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]], eye)
    residual, start = np.hstack([-system, eye]), np.vstack([eye, system])
    covariance, sds = variance * start @ start.T, []
    for _ in times:
        sds.append(np.sqrt(covariance[0, 0]))
        covariance = move @ covariance @ move.T + 0.01 * noise
        covariance -= (
            covariance
            @ residual.T
            @ np.linalg.solve(residual @ covariance @ residual.T, residual @ covariance)
        )
    right = cr.ode.propagate(lambda y, t, p: system @ y, y0=gaussian([1, 0], variance), times=times)
    return pd.DataFrame(
        {"covariance in the filter": sds, "propagated": right["sd"][:, 0]},
        pd.Index(times, name="time"),
    )


if __name__ == "__main__":
    print(compare_rules().to_string())
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
    variance_split().plot(
        ax=axes[0], loglog=True, style=["-", "--"], ylabel="variance of y(3)", title="y′ = y"
    )
    predator_variance_split().plot(
        ax=axes[1],
        loglog=True,
        style=["-", "--"],
        ylabel="variance of prey",
        title="Lotka–Volterra",
    )
    wrong_way().plot(ax=axes[2], style=["--", "-"], ylabel="sd of position", title="The wrong way")
    figure.savefig("ode_problems.png", dpi=130)
    cr.plot_propagation(oscillator()).savefig("ode_oscillator.png", dpi=130)
