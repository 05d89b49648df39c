"""Trajectories of an ODE: each has its own parameters, and its own sample of the solver's error."""

from collections.abc import Callable, Mapping
from typing import Any

from pymc_confreg.compilation.graph import apply
from pymc_confreg.compilation.noise import normal
from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.cells import output
from pymc_confreg.ode.problem import Problem, Solver
from pymc_confreg.simulators.compiled import GraphSimulator, UserCode, as_tensor
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import TraceLike, read_trace


def from_ode(
    idata: TraceLike,
    f: Callable[..., Any],
    *,
    y0: Any,
    times: Any,
    t0: float | None = None,
    params: Mapping[str, Any] | None = None,
    noise_sd: Any = None,
    order: int = 3,
    dt: float | None = None,
    max_step: float | None = None,
    rtol: float = 1e-6,
    atol: float = 1e-9,
    method: str = "ek1",
    diffusion: float | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Simulator:
    """Simulate y′ = f(y, t, p), with one joint sample from the ODE filter's posterior for each parameter draw.

    A solve that blows up, or needs over 100,000 steps, is NaN and so outside every region.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        The posterior; None for a known system.
    f : callable
        ``f(y, t, p)``, written in PyTensor for one draw. ``y`` is a vector, and ``p`` maps names to
        parameters.
    y0 : value, distribution or function of ``p``
        The state at ``t0``.
    times : array_like
        Rising output times. They do not affect the steps, except that the last one ends them.
    t0 : float, optional
        By default ``times[0]``.
    params : mapping, optional
        Further parameters: values, or distributions made with ``.dist()``.
    noise_sd : value, name of a parameter, or function of ``p``, optional
        Adds normal observation noise to ``y``.
    order : int
        Of the integrated Wiener prior, 1 to 5.
    dt : float, optional
        A fixed step. By default steps adapt to ``rtol`` and ``atol``.
    max_step : float, optional
        The longest adaptive step. If ``f`` uses ``t``, the default is 1/256 of the whole time, or
        less where a scan of ``f`` at 32,768 times finds briefer events. Set it for still briefer
        ones.
    rtol, atol : float
        The tolerances of one step.
    method : {"ek1", "ek0"}
        EK1 uses the Jacobian, and suits stiff problems.
    diffusion : float, optional
        Fixes the prior's diffusion σ². By default it is calibrated: at each step if steps adapt,
        else once, by maximum likelihood.
    coords : mapping, optional
        Labels for ``state``, or others for ``time``.

    Returns
    -------
    Simulator
        Gives ``y`` (time, state).

    Examples
    --------
    >>> decay = cr.from_ode(None, lambda y, t, p: -y, y0=pm.Normal.dist(1, 0.1), times=[0, 0.5, 1])
    >>> cr.confidence_region(decay, random_seed=1).center["y"].values.round(2).ravel()
    array([1.  , 0.61, 0.37])
    """
    trace = read_trace(idata)
    code = UserCode(trace.posterior)
    problem = Problem(
        code, f, y0, times, t0, params, Solver(order, dt, max_step, rtol, atol, method, diffusion)
    )
    y = apply(problem.filter, *problem.inputs)
    if noise_sd is not None:
        given = problem.p[noise_sd] if isinstance(noise_sd, str) else noise_sd
        sd = code.lower(as_tensor(noise_sd(problem.p) if callable(noise_sd) else given))
        if sd.shape not in ((), (1,), (problem.d,)):
            raise ConfregError(
                f"noise_sd must be one sd, or one for each of the {problem.d} states; it has "
                f"shape {sd.shape}."
            )
        y = y + sd * normal(y.shape)
    outputs = combine_outputs(
        {"y": output(y.shape, ["time", "state"], problem.labels(coords), time_dim="time")}
    )
    steps = (
        f"fixed steps of {dt:g}, on which it can be far too small"
        if dt
        else f"adaptive steps at rtol={rtol:g}"
    )
    note = f"The solver's error follows the ODE filter's model of it ({method.upper()}, order {order}, {steps})."
    if not dt and (longest := problem.filter.settings.max_step) < float("inf"):
        note += f" Events in time last longer than its longest step, {longest:.3g}."
    return GraphSimulator({"y": y}, outputs, trace, notes=[note], block_size=512)
