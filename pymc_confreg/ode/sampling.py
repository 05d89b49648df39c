"""Trajectories of an ODE: each has its own parameters, and its own sample of the solver's error."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pymc_confreg.compilation.graph import Value, apply
from pymc_confreg.compilation.noise import normal
from pymc_confreg.errors import ConfregError, ModelError
from pymc_confreg.layout.cells import output
from pymc_confreg.ode.filtering import Method
from pymc_confreg.ode.uncertain import Statement, Uncertain
from pymc_confreg.ode.verifying import Verdict, verify
from pymc_confreg.simulators.compiled import GraphSimulator, UserCode, as_tensor
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import Trace, TraceLike, read_trace

_EXTREMES = ("y_min", "y_max")
_BLOCK_SIZE = 512
# A step takes as long as so many multiplications, for each entry of the filter's covariance.
_COST_PER_ENTRY = 40


class OdeSimulator(GraphSimulator):
    """Gives ``y`` and its extremes. Calls that need no extremes get a twin that skips them."""

    def __init__(
        self, uncertain: Uncertain, verdict: Verdict, noise_sd: Value | None, trace: Trace
    ) -> None:
        shape = (len(verdict.filter.times), verdict.filter.problem.task.d)
        noise = None if noise_sd is None else noise_sd * normal(shape)

        def parts(names: Sequence[str]) -> tuple[dict[str, Value], Any, Trace]:
            sampled = apply(replace(verdict.filter, has_extremes=len(names) > 1), *uncertain.inputs)
            values = {name: sampled.take(i, 0) for i, name in enumerate(names)}
            values["y"] = values["y"] if noise is None else values["y"] + noise
            dims = ["time", "state"]
            outputs = {
                name: output(shape, dims, uncertain.labels, time_dim="time") for name in names
            }
            for name in names[1:]:
                outputs[name].attrs["is_extra"] = 1
            return values, combine_outputs(outputs), trace

        options: dict[str, Any] = {"notes": [_note(verdict)], "block_size": _BLOCK_SIZE}
        self.plain = GraphSimulator(*parts(["y"]), **options)
        super().__init__(*parts(["y", *_EXTREMES]), **options)
        n_values = (verdict.filter.method.order + 1) * shape[1]
        self.cost = _COST_PER_ENTRY * n_values**2 * verdict.steps

    def narrowed(self, names: Collection[str]) -> Simulator:
        """Skip the extremes, unless they are asked for."""
        return self.plain if set(names).isdisjoint(_EXTREMES) else self


def _note(verdict: Verdict) -> str:
    method, rtol = verdict.filter.method, verdict.filter.problem.control.rtol
    steps = f"fixed steps of {method.dt:g}" if method.dt else f"adaptive steps at rtol={rtol:g}"
    draws = f" at {verdict.n_checked} draws" * (verdict.n_checked > 1)
    return (
        "The solver's error follows the ODE filter's model of it "
        f"({method.method.upper()}, order {method.order}, {steps}). A finer solve{draws} differed "
        f"by up to {verdict.error:.0e} of a state's peak."
    )


def from_ode(
    idata: TraceLike,
    f: Callable[..., Any],
    *,
    y0: Any,
    times: Any,
    t0: float | None = None,
    params: Mapping[str, Any] | None = None,
    doses: Any = None,
    states: Sequence[str] | None = None,
    noise_sd: Any = None,
    order: int = 3,
    dt: float | None = None,
    max_step: float | None = None,
    rtol: float = 1e-6,
    atol: Any = None,
    method: str = "ek1",
    diffusion: float | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Simulator:
    """Simulate y′ = f(y, t, p), with one joint sample from the ODE filter's posterior for each parameter draw.

    A few draws are first solved again, more finely and by another method. Adaptive steps are refined
    until the two agree. A solve that blows up is NaN, and so outside every region.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        The posterior; None for a known system.
    f : callable
        ``f(y, t, p)``, written in PyTensor for one draw. ``y`` is a vector, and ``p`` maps names to
        parameters.
    y0 : value, distribution, mapping by state, or function of ``p``
        The state at ``t0``.
    times : array_like
        Rising output times. They do not affect the steps, except that the last one ends them.
    t0 : float, optional
        By default the first of all times and doses.
    params : mapping, optional
        Further parameters: values, distributions made with ``.dist()``, or functions of the trace's
        ``p``, such as a new subject's ``lambda p: pm.LogNormal.dist(p["mu"], p["sd"])``.
    doses : DataFrame or mapping of columns, optional
        ``time`` and ``amount``; optionally ``state`` (a name or number; the first by default) and
        ``duration`` (none or 0 for a bolus). A column may be one value, a distribution or a
        function of ``p``. An output at the time of a bolus is the value just before it.
    states : sequence of str, optional
        Names, for the results, for ``doses``, and for mappings in ``y0`` and from ``f``.
    noise_sd : value, name of a parameter, or function of ``p``, optional
        Adds normal observation noise to ``y``, but not to its extremes.
    order : int
        Of the integrated Wiener prior, 1 to 5.
    dt : float, optional
        A fixed step. By default steps adapt to ``rtol`` and ``atol``.
    max_step : float, optional
        The longest adaptive step. Switches and narrow bumps in ``f`` are found without it.
    rtol : float
        The relative tolerance of one step.
    atol : float or array_like, optional
        The absolute one, for all states or each. By default it follows each state's own size.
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
        Gives ``y`` (time, state). By name, it also gives ``y_min`` and ``y_max``: the extremes from
        the previous time to this one, on both sides of each bolus.

    Raises
    ------
    ModelError
        If the filter's error bars do not cover its difference from the finer solve.

    Examples
    --------
    >>> decay = cr.from_ode(None, lambda y, t, p: -y, y0=pm.Normal.dist(1, 0.1), times=[0, 0.5, 1])
    >>> cr.confidence_region(decay, random_seed=1).center["y"].values.round(2).ravel()
    array([1.  , 0.61, 0.37])
    """
    trace = read_trace(idata)
    code = UserCode(trace.posterior)
    stated = Statement(f, y0, times, t0, params, doses, states, coords, rtol, atol, max_step)
    uncertain = Uncertain(code, stated, Method(order, dt, method, diffusion))
    sd = None if noise_sd is None else _read_noise(code, uncertain, noise_sd)
    verdict = verify(uncertain, trace.n_draws)
    if verdict.fault:
        remedy = (
            "Use a smaller dt, or dt=None for steps that adapt."
            if dt
            else "Finer steps did not help. Shorten the time, or try another order."
        )
        raise ModelError(f"{verdict.fault} A region would not hold the solution. {remedy}")
    return OdeSimulator(uncertain, verdict, sd, trace)


def _read_noise(code: UserCode, uncertain: Uncertain, noise_sd: Any) -> Value:
    given = uncertain.p[noise_sd] if isinstance(noise_sd, str) else noise_sd
    sd = code.lower(as_tensor(noise_sd(uncertain.p) if callable(noise_sd) else given))
    d = uncertain.filter.problem.task.d
    if sd.shape not in ((), (1,), (d,)):
        raise ConfregError(
            f"noise_sd must be one sd, or one for each of the {d} states; it has shape {sd.shape}."
        )
    return sd
