"""Trajectories of a GP state-space model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.compilation.graph import Program
from pymc_confreg.compilation.variates import standard_normal
from pymc_confreg.coupling import SharedNoise, stream_of
from pymc_confreg.draws import Draws
from pymc_confreg.errors import ConfregError, check_choice, check_count, listing
from pymc_confreg.gp.functions import ExactFunctions, Functions
from pymc_confreg.gp.identification.simulator import system_simulator
from pymc_confreg.gp.identification.system import IdentifiedSystem
from pymc_confreg.gp.pathwise import N_FREQUENCIES, PathwiseFunctions
from pymc_confreg.gp.policies import Policy
from pymc_confreg.gp.process import GaussianProcess
from pymc_confreg.gp.tables import in_order, name_order, state_in_order
from pymc_confreg.layout.cells import output
from pymc_confreg.simulators.compiled import UserCode, as_tensor
from pymc_confreg.simulators.dynamics import read_inputs
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Block, Pair, Simulator

_VALUES_PER_BLOCK = 40_000_000
_COST_PER_BLOCK = 4e9
# Lanes that share one set of hyperparameters' matrix products, and that are stepped together.
_GROUP_LANES = 128
_MOST_LANES = 4096
_METHODS: dict[str, type[Functions]] = {"exact": ExactFunctions, "pathwise": PathwiseFunctions}
# Under a linear mean, a state that is this many times the data's range from them has diverged.
_DIVERGED = 100


class GPSimulator(Simulator):
    """See :func:`from_gp`. ``observed`` is the state that each input of the observation GP reads."""

    def __init__(
        self,
        outputs: xr.Dataset,
        transition: GaussianProcess,
        observation: GaussianProcess | None,
        observed: Array,
        start: Program,
        steps: int,
        inputs: Array,
        policy: Policy | None,
        process_sd: Array | None,
        method: str,
    ) -> None:
        self.method = method
        self.transition = transition
        self.observation = observation
        self.start = start
        self.steps = steps
        self.observed = observed
        self.inputs, self.policy, self.process_sd = inputs, policy, process_sd
        models = [gp for gp in (transition, observation) if gp]
        sampled = [Draws.from_dataset(gp.posterior) for gp in models if gp.posterior is not None]
        if len({draws.grid.shape for draws in sampled}) > 1:
            raise ConfregError(
                "The two GPs have different numbers of chains or draws. Sample both alike."
            )
        if sampled:
            values = {
                name + " of the observation" * i: v
                for i, d in enumerate(sampled)
                for name, v in d.values.items()
            }
            self.draws = Draws(sampled[0].chain, sampled[0].draw, values)
        self.n_components = 1 if sampled else max(gp.n_draws for gp in models)
        notes = [note for gp in models for note in gp.assumptions]
        notes += [
            f"The GP's posterior is approximated with {gp.inducing} inducing points."
            for gp in models
            if gp.inducing
        ]
        if transition.mean == "linear":
            notes.append(
                f"A path that gets {_DIVERGED} times the training range away from the data and from "
                "its start has diverged, and counts as outside."
            )
        if method == "pathwise":
            notes.append(
                f"Functions are drawn pathwise: away from its data, the GP is approximated with "
                f"{N_FREQUENCIES} random frequencies for each trajectory."
            )
        self.assumptions = tuple(dict.fromkeys(notes))
        self.outputs = outputs
        # Two trial trajectories show the memory and the work that one takes.
        _, functions = self._roll(np.arange(2) * (self.draws is not None), np.random.default_rng(0))
        n_values = sum(function.n_values for function in functions)
        self.lanes = int(np.clip(_VALUES_PER_BLOCK // n_values, 1, _MOST_LANES))
        self.cost = steps * sum(function.cost for function in functions)
        # A block has a group for every component, unless that would leave a default run too few
        # blocks to share out.
        group = min(self.lanes, _GROUP_LANES)
        ample = max(group * self.n_components, self.lanes)
        affordable = int(_COST_PER_BLOCK / max(self.cost, 1))
        self.block_size = min(ample, max(group, 4 * self.n_components, affordable))

    def sample(self, index: Array, rng: np.random.Generator) -> Block:
        """Make one trajectory for each draw."""
        (block,) = self._by_component(index, rng, lambda own: [self._roll(own, rng)[0]], [self])
        return block

    @property
    def _source(self) -> tuple[GaussianProcess, GaussianProcess | None, str]:
        return self.transition, self.observation, self.method

    def pair(self, other: Simulator) -> Pair:
        """Let both rollouts reveal the same functions, with the same noise."""
        if not (isinstance(other, GPSimulator) and other._source == self._source):
            raise ConfregError(
                "Two GP rollouts must follow one function. Make both from the same GP objects and "
                "method, with other inputs, policies or starts."
            )

        def sample(index: Array, rng: np.random.Generator) -> tuple[Block, Block]:
            def roll(own: Array) -> list[Block]:
                leader = SharedNoise(int(rng.integers(1 << 63)))
                first, functions = self._roll(own, rng, leader)
                follower = leader.follower()
                second, _ = other._roll(own, rng, follower, functions)
                follower.require_in_step()
                return [first, second]

            first, second = self._by_component(index, rng, roll, [self, other])
            return first, second

        block_size = min(self.block_size, other.block_size)
        assumption = "The two scenarios follow one function of the GP, with the same noise."
        return Pair(sample, block_size, assumption)

    def _by_component(
        self,
        index: Array,
        rng: np.random.Generator,
        roll: Callable[[Array], list[Block]],
        scenarios: list[GPSimulator],
    ) -> list[Block]:
        """Run trajectories that pick the same hyperparameters together, to share matrix products."""
        if self.n_components > 1:
            index = rng.integers(self.n_components, size=len(index))
        order = np.argsort(index, kind="stable")
        # Twice the points make a factor four times as large.
        at_once = max(1, min(scenario.lanes for scenario in scenarios) // len(scenarios) ** 2)
        blocks = [
            {str(name): np.empty((*v.shape, len(index))) for name, v in scenario.outputs.items()}
            for scenario in scenarios
        ]
        for lanes in np.split(order, range(at_once, len(order), at_once)):
            for block, rolled in zip(blocks, roll(index[lanes]), strict=True):
                for name, paths in rolled.items():
                    block[name][..., lanes] = paths
        return [{name: np.moveaxis(x, -1, 0) for name, x in block.items()} for block in blocks]

    def _roll(
        self,
        index: Array,
        rng: np.random.Generator,
        noise: np.random.Generator | None = None,
        functions: list[Functions] | None = None,
    ) -> tuple[Block, list[Functions]]:
        """Roll out. ``rng`` reveals the functions, which may be earlier ones; ``noise`` is the rest."""
        gp, lanes, d = self.transition, len(index), self.transition.n_outputs
        noise = noise or rng
        functions = functions or [
            _METHODS[self.method](model, i, index, rng)
            for model in (gp, self.observation)
            if model
            for i in range(model.n_outputs)
        ]
        normals = standard_normal(rng, (self.steps, d, lanes))
        sd = _noise_sd(gp, index) if self.process_sd is None else self.process_sd[:, None]
        x = np.zeros((gp.lags + self.steps, d, lanes))
        x[: gp.lags] = self.start([], stream_of(noise, "x0"), lanes)[0]
        if sd.any():
            x[gp.lags :] = sd * standard_normal(stream_of(noise, "process"), normals.shape)
        u = np.repeat(self.inputs[..., None], lanes, axis=2)
        memory = self.policy.start(lanes) if self.policy else np.empty(0)
        with np.errstate(all="ignore"):
            for k in range(self.steps):
                now = k + gp.lags - 1
                if self.policy:
                    action, memory = self.policy(x[now], k, memory, stream_of(noise, "policy"))
                    u[k + gp.input_lags - 1] += action
                windows = (x[k : now + 1], u[k : k + gp.input_lags])
                point = np.concatenate([window[::-1].reshape(-1, lanes) for window in windows])
                for i, function in enumerate(functions[:d]):
                    x[now + 1, i] += function(point, normals[k, i])
            paths = {"x": _without_divergence(gp, x[gp.lags - 1 :])}
            if "u" in self.outputs:
                paths["u"] = np.concatenate([u[gp.input_lags - 1 :], u[-1:]])
            if self.observation:
                sensors = functions[d:]
                normals = standard_normal(rng, (self.steps + 1, len(sensors), lanes))
                seen = [
                    [h(state[self.observed], z) for h, z in zip(sensors, zs, strict=True)]
                    for state, zs in zip(paths["x"], normals, strict=True)
                ]
                errors = standard_normal(noise, normals.shape)
                paths["y"] = seen + _noise_sd(self.observation, index) * errors
        return paths, functions


def _without_divergence(gp: GaussianProcess, x: Array) -> Array:
    """Make paths, (time, state, lane), NaN from where a linear mean has blown them up."""
    if gp.mean != "linear":
        return x
    center = gp.y.mean(axis=0)[:, None]
    reach = _DIVERGED * (np.ptp(gp.y, axis=0)[:, None] + np.abs(x[0] - center))
    is_gone = np.logical_or.accumulate((np.abs(x - center) > reach).any(axis=1), axis=0)
    return np.where(is_gone[:, None], np.nan, x)


def _noise_sd(gp: GaussianProcess, index: Array) -> Array:
    return gp.tables["noise_sd"][index % gp.n_draws].T


def _check_state_order(gp: GaussianProcess, labels: Any) -> None:
    """Refuse orders that would put one state's values under another's name."""
    states = gp.output_names
    if states and {*states} <= {*gp.input_names} and gp.input_names[: len(states)] != states:
        raise ConfregError(
            f"The GP's inputs must begin with its states, {listing(states)}. Reorder their columns."
        )
    if any(label in states and states.index(label) != i for i, label in enumerate(labels)):
        raise ConfregError(
            f"The GP's states are {listing(states)}, in that order. Give coords the same order."
        )


def _read_controls(inputs: Any, n_rows: int, n_past: int, width: int, has_policy: bool) -> Array:
    """Return the open-loop part of the inputs, after the rows that came before the start."""
    if inputs is None:
        if has_policy and n_past and width > 0:
            raise ConfregError(
                f"The GP also reads inputs from before the start, which a policy does not give. "
                f"Pass the last {n_past} of them, oldest first, as inputs."
            )
        return np.zeros((n_rows, max(width, 0)))
    if has_policy and n_past and np.shape(inputs)[:1] == (n_past,):
        past = as_floats(read_inputs(inputs, n_past)).reshape(n_past, -1)
        return np.pad(past, ((0, n_rows - n_past), (0, 0)))
    return as_floats(read_inputs(inputs, n_rows))


def from_gp(
    transition: GaussianProcess | IdentifiedSystem,
    *,
    steps: int,
    x0: Any = None,
    past: Any = None,
    observation: GaussianProcess | None = None,
    inputs: Any = None,
    policy: Callable[..., Any] | None = None,
    memory: Any = None,
    process_sd: Any = None,
    method: str = "exact",
    coords: Mapping[str, Any] | None = None,
) -> Simulator:
    """Simulate x[k+1] = f(x[k], u[k]) + noise, with one function f from the GP for each whole trajectory.

    For a GaussianProcess, each value of f is exact to within 1e-5 of the GP's amplitude.

    Parameters
    ----------
    transition : GaussianProcess or IdentifiedSystem
        From the state, followed by any inputs, to the next state; or what :func:`gp.identify` made.
    steps : int
        The number of transitions, K.
    x0 : array_like, mapping by state, or distribution
        The start of a GaussianProcess. With ``lags``, that many states, oldest first.
    past : (y, u), optional
        The rows that an identified system goes on from; by default its own record, or the last one.
        For a system without inputs, ``y`` alone.
    observation : GaussianProcess, optional
        From the state to ``y``, which includes this GP's noise.
    inputs : array_like, optional
        One row for each transition; for a GP with ``input_lags``, preceded by ``input_lags − 1``
        earlier rows. With a ``policy``, those earlier rows alone will do.
    policy : callable, optional
        ``policy(x)``, written in PyTensor for one state, gives an input, which is added to any
        ``inputs``. ``policy(x, k)`` also gets the number of the step, from 0. For an identified
        system, ``x`` is the latest measured outputs.
    memory : array_like, optional
        The start of the policy's own state. ``policy(x, k, memory)`` then returns the input and the
        next memory.
    process_sd : float or array_like, optional
        By default the transition's fitted noise; 0 for none.
    method : {"exact", "pathwise"}
        ``"pathwise"`` approximates a GaussianProcess's functions, which is far quicker for long
        trajectories that keep visiting new points. The certificate says so.
    coords : mapping, optional
        Labels for ``time`` (K + 1 of them), ``state`` and ``output``.

    Returns
    -------
    Simulator
        Gives ``x`` (time, state) at ``time`` 0 to K, and ``y`` (time, output) with an observation
        model. By name, it also gives ``u`` (time, input), as applied; at time K the last one holds.
        An identified system gives ``y``, and by name ``u``, for the K rows that follow the past.

    Examples
    --------
    >>> x = np.linspace(-3, 3, 30)
    >>> gp = cr.gp.GaussianProcess(x, 2 * np.sin(x), lengthscale=1.5, amplitude=2, noise_sd=0.05)
    >>> cr.simulate(cr.from_gp(gp, x0=[1.0], steps=20), 100)["x"].shape
    (100, 21, 1)
    """
    steps, method = check_count("steps", steps), check_choice("method", method, _METHODS)
    if memory is not None and not policy:
        raise ConfregError("memory is the state of a policy. Pass the policy too.")
    if isinstance(transition, IdentifiedSystem):
        others = {"x0": x0, "observation": observation, "process_sd": process_sd}
        unwanted = [name for name, value in others.items() if value is not None]
        if unwanted := unwanted + ["method"] * (method != "exact"):
            raise ConfregError(
                f"An identified system has its own states, sensors and noise, so leave out "
                f"{listing(unwanted)}. To start elsewhere, pass the rows before as past=(y, u)."
            )
        return system_simulator(transition, steps, past, inputs, policy, memory, coords or {})
    if not all(isinstance(gp, GaussianProcess) for gp in (transition, observation or transition)):
        raise ConfregError(
            "from_gp takes what cr.gp.fit, cr.gp.identify, cr.gp.GaussianProcess or "
            "cr.gp.from_marginal makes."
        )
    if x0 is None or past is not None:
        raise ConfregError(
            "A GaussianProcess starts from x0. Only an identified system takes past."
        )
    d, code = transition.n_outputs, UserCode(None)
    # A state may go by the name of the target's column or of the input's.
    states, coords = [transition.output_names, transition.input_names[:d]], dict(coords or {})
    _check_state_order(transition, coords.get("state", ()))
    names = {"state": transition.output_names, "output": observation and observation.output_names}
    coords = {dim: labels for dim, labels in names.items() if labels} | coords
    x0, inputs = (
        state_in_order(x0, states),
        in_order(inputs, [transition.input_names[d:]], "inputs"),
    )
    observed = np.arange(d)
    variables = {"x": output((steps + 1, d), ["time", "state"], coords, time_dim="time")}
    if observation:
        if observation.n_inputs != d:
            raise ConfregError(
                f"The observation GP has {observation.n_inputs} inputs, but the state has {d} "
                "values."
            )
        observed = np.argsort(
            observed[name_order(observation.input_names, states, "The observation GP")]
        )
        variables["y"] = output(
            (steps + 1, observation.n_outputs), ["time", "output"], coords, time_dim="time"
        )
    start = code.lower(as_tensor(x0))
    if start.size != transition.lags * d or not np.isfinite(start.probe).all():
        raise ConfregError(
            f"x0 needs {transition.lags * d} finite values, {d} for each lag; it has shape "
            f"{start.shape}."
        )

    n_controls = (transition.n_inputs - transition.lags * d) // transition.input_lags
    n_rows = steps + transition.input_lags - 1
    controls = _read_controls(inputs, n_rows, transition.input_lags - 1, n_controls, bool(policy))
    controls = controls.reshape(n_rows, controls[0].size)
    if controls.shape[1] != n_controls or (n_controls > 0) != (
        inputs is not None or policy is not None
    ):
        raise ConfregError(
            f"The GP maps {transition.n_inputs} inputs to {d} states, which leaves {n_controls} "
            "controls. Pass exactly that many, through inputs or policy."
        )
    feedback = Policy(policy, d, n_controls, memory) if policy else None
    if n_controls:
        labels = {"input": transition.input_names[d:]} if transition.input_names[d:] else {}
        shape, attrs = (steps + 1, n_controls), {"time_dim": "time", "is_extra": 1}
        variables["u"] = output(shape, ["time", "input"], labels | coords, **attrs)
    if process_sd is not None:
        process_sd = as_floats(process_sd).ravel()
        if len(process_sd) not in (1, d) or not (np.isfinite(process_sd) & (process_sd >= 0)).all():
            raise ConfregError(f"process_sd must be one sd, or {d}, from 0 up; got {process_sd}.")
    first = Program([], [start.reshape((transition.lags, d))])
    outputs = combine_outputs(variables)
    return GPSimulator(
        outputs,
        transition,
        observation,
        observed,
        first,
        steps,
        controls,
        feedback,
        process_sd,
        method,
    )
