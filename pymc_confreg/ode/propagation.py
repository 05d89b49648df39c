"""Mean and covariance of an ODE's solution under uncertain inputs (Yao, Tronarp and Bosch 2025).

The filter solves at each node of a quadrature rule. The result is the mixture of those Gaussians:
the mean of their covariances is the numerical part, and the covariance of their means the model's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg.engine.runner import Runner
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import ModelError, check_choice, check_count
from pymc_confreg.ode.filtering import Method
from pymc_confreg.ode.nodes import ByInversion, Nodes
from pymc_confreg.ode.quadrature import Mixture, Quadrature, check_nodes
from pymc_confreg.ode.reading import check_positive
from pymc_confreg.ode.uncertain import Statement, Uncertain
from pymc_confreg.ode.verifying import verify
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.trace import read_trace

_RULES = ("auto", "cubature", "gauss-hermite", "sobol", "draws")


def propagate(
    f: Callable[..., Any],
    *,
    y0: Any,
    times: Any,
    params: Mapping[str, Any] | None = None,
    doses: Any = None,
    states: Sequence[str] | None = None,
    idata: Any = None,
    t0: float | None = None,
    rule: str = "auto",
    n_nodes: int | None = None,
    tolerance: float = 0.01,
    components: bool = False,
    order: int = 3,
    dt: float | None = None,
    max_step: float | None = None,
    rtol: float = 1e-6,
    atol: Any = None,
    method: str = "ek1",
    diffusion: float | None = None,
    coords: Mapping[str, Any] | None = None,
    random_seed: Seed = 0,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Propagate uncertain parameters and initial values through an ODE filter.

    Parameters
    ----------
    f, y0, times, params, doses, states, idata, t0
        As for :func:`pymc_confreg.from_ode`. Distributions may be correlated, or built from one
        another.
    rule : {"auto", "cubature", "gauss-hermite", "sobol", "draws"}
        ``"auto"`` uses all draws of a posterior. Otherwise it refines Gauss–Hermite, then Sobol,
        until its error estimate is under ``tolerance`` or it has used 131,072 nodes. ``"cubature"``
        is the paper's rule of 2d nodes, which can be far off.
    n_nodes : int, optional
        For ``"gauss-hermite"``, per input (7); for ``"sobol"`` (4,096) and ``"draws"``, in all.
    tolerance : float
        Of the mean and the sd, at every time, as a share of the sd.
    components : bool
        Also return each node's ``weight``, ``component_mean`` and ``component_cov``.
    order, dt, max_step, rtol, atol, method, diffusion, coords
        As for :func:`pymc_confreg.from_ode`.
    random_seed, cores, executor, progressbar
        As for :func:`pymc_confreg.confidence_region`.

    Returns
    -------
    Dataset
        ``mean`` and ``sd`` (time, state); ``cov``, and its parts ``cov_numerical`` and
        ``cov_model`` (time, state, other_state). Its attrs give the ``rule``, ``n_nodes`` and
        ``error_estimate``, NaN if the rule has none. ``solver_error`` is the filter's largest
        difference from a finer solve at a few draws, as a share of a state's peak, and
        ``solver_error_is_covered`` is 0 if the filter's own error bars miss it.

    Examples
    --------
    >>> out = cr.ode.propagate(lambda y, t, p: -y, y0=pm.Normal.dist(1, 0.1), times=[0, 1])
    >>> round(out["mean"][1].item(), 5), round(out["sd"][1].item(), 6)
    (0.36788, 0.036788)
    """
    check_choice("rule", rule, _RULES)
    check_positive(tolerance=tolerance)
    check_nodes(0 if n_nodes is None else (n_nodes := check_count("n_nodes", n_nodes)))
    trace = read_trace(idata)
    stated = Statement(f, y0, times, t0, params, doses, states, coords, rtol, atol, max_step)
    uncertain = Uncertain(
        ByInversion(trace.posterior), stated, Method(order, dt, method, diffusion)
    )
    verdict = verify(uncertain, trace.n_draws)
    nodes = Nodes(uncertain, verdict.filter)
    quadrature = Quadrature(
        nodes, Runner(cores, executor, progressbar), read_seed(random_seed), components
    )
    rule, (mixture, error) = quadrature.run(rule, n_nodes, tolerance)
    if not np.isfinite(mixture.mean).all():
        raise ModelError(
            "The solve fails at some values of the inputs: the solution blows up, or needs too "
            "many steps. It then has no mean. Narrow the inputs or shorten the time, or use "
            "cr.from_ode, which counts such solves as outside."
        )
    return _labelled(mixture, nodes.outputs).assign_attrs(
        rule=rule,
        n_nodes=mixture.count,
        error_estimate=error,
        solver_error=verdict.error,
        solver_error_is_covered=int(not verdict.fault),
    )


def _labelled(mixture: Mixture, outputs: xr.Dataset) -> xr.Dataset:
    vector, matrix = outputs["mean"].dims, outputs["cov"].dims
    variables = {
        "mean": (vector, mixture.mean),
        "sd": (vector, mixture.sd),
        "cov": (matrix, mixture.numerical + mixture.model),
        "cov_numerical": (matrix, mixture.numerical),
        "cov_model": (matrix, mixture.model),
    }
    if mixture.components:
        weights, means, covariances = (
            np.moveaxis(np.concatenate(x, -1), -1, 0) for x in zip(*mixture.components, strict=True)
        )
        variables["weight"] = (("node",), weights / weights.sum())
        variables |= {
            "component_mean": (("node", *vector), means),
            "component_cov": (("node", *matrix), covariances),
        }
    return xr.Dataset(variables, outputs.coords)
