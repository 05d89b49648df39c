"""Trajectories of an identified system, with given inputs or under a controller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import signal

from pymc_confreg.arrays import Array, as_floats, kernel
from pymc_confreg.compilation.variates import standard_normal
from pymc_confreg.coupling import stream_of
from pymc_confreg.errors import ConfregError
from pymc_confreg.gp.identification.model import Record
from pymc_confreg.gp.identification.posterior import FreeRun, Posterior, Start
from pymc_confreg.gp.identification.reading import (
    Table,
    as_table,
    delayed,
    read_tables,
    unbroken_runs,
)
from pymc_confreg.gp.identification.stability import largest_pole
from pymc_confreg.gp.identification.system import IdentifiedSystem
from pymc_confreg.gp.policies import Policy
from pymc_confreg.gp.tables import in_order, row_labels
from pymc_confreg.layout.calendar import are_later, follows, next_labels
from pymc_confreg.layout.cells import check_cells, output
from pymc_confreg.layout.labels import is_dated
from pymc_confreg.simulators.dynamics import read_inputs
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Block, Pair, Simulator
from pymc_confreg.threads import one_blas_thread

# The state is filtered from this many rows of the past.
_PAST_ROWS = 300
# A past whose typical residual is this many sds is not of this system.
_STRANGE_RESIDUAL = 6.0
# Months differ in length by this share.
_STEP_TOLERANCE = 0.11
# Past the range of its record, the system's gain is uncertain by this share (one sd).
_GAIN_DOUBT = 0.5
# That doubt fades as the model's slowest pole does, within these shares for each row.
_FADING = (0.9, 0.98)
# An output that is this many times the record's range outside it has diverged.
_DIVERGED = 5
# A block holds the weights of all its lanes.
_WEIGHTS_PER_BLOCK = 1 << 20


class Member(NamedTuple):
    """One model of the mixture, its beliefs in the first state, and their shares."""

    posterior: Posterior
    start: Start
    shares: Array


@dataclass(eq=False, repr=False, kw_only=True)
class SystemSimulator(Simulator):
    """See :func:`from_gp`. ``inputs`` begins with the past rows whose inputs have yet to act."""

    system: IdentifiedSystem
    outputs: xr.Dataset
    history: xr.Dataset | None
    past: Table
    members: list[Member]
    inputs: Array
    policy: Policy | None

    def __post_init__(self) -> None:
        self.steps = self.outputs.sizes["time"]
        self.assumptions = _assumptions(self.system, self.policy is not None)
        posteriors = self.system.findings.members
        n_weights = max(len(posterior.root) for posterior in posteriors)
        self.cost = n_weights**2 + self.steps * float(np.mean([one.cost for one in posteriors]))
        self.block_size = min(Simulator.block_size, _WEIGHTS_PER_BLOCK // n_weights)

    def sample(self, index: Array, rng: np.random.Generator) -> Block:
        """Make trajectories, each of one model of the mixture."""
        blocks = {
            str(name): np.empty((*variable.shape, len(index)))
            for name, variable in self.outputs.items()
        }
        picks = (stream_of(rng, "model").random(len(index)) * len(self.members)).astype(int)
        for number in np.unique(picks):
            lanes = np.flatnonzero(picks == number)
            with np.errstate(all="ignore"):
                paths = self._roll(self.members[number], len(lanes), rng)
            for name, block in blocks.items():
                block[..., lanes] = paths[name]
        return {name: np.moveaxis(block, -1, 0) for name, block in blocks.items()}

    def pair(self, other: Simulator) -> Pair:
        """Share the noise, which here includes the function."""
        if not (isinstance(other, SystemSimulator) and other.system is self.system):
            raise ConfregError(
                "Two rollouts must follow one function. Make both from the same identified system, "
                "with other inputs, policies or pasts."
            )
        shared = super().pair(other)
        assumption = "The two scenarios follow one function of the system, with the same noise."
        return Pair(shared.sample, shared.block_size, assumption)

    def _roll(self, member: Member, lanes: int, rng: np.random.Generator) -> Block:
        system, luck = self.system, stream_of(rng, "system")
        beliefs = np.searchsorted(np.cumsum(member.shares[:-1]), luck.random(lanes))
        run = FreeRun(member.posterior, member.start, beliefs, self.steps, luck)
        shapes = system.findings.noise_shapes
        noise = [shape.with_tails(run.sensor_noise[:, i], luck) for i, shape in enumerate(shapes)]
        discrepancy = self._discrepancy(lanes, luck)
        input_doubt = _GAIN_DOUBT * standard_normal(luck, (len(system.delays), lanes))
        output_doubt = _GAIN_DOUBT * standard_normal(luck, (len(shapes), lanes))
        u = np.repeat(self.inputs[..., None], lanes, axis=2)
        n_waiting = len(u) - self.steps

        def apply(first: int, stop: int) -> None:
            acting = delayed(u[first : stop + n_waiting], system.delays)
            acting = system.inputs.standard(acting, axis=1)
            run.apply(first, acting + input_doubt * system.inputs.novelty(acting))

        y = np.empty_like(discrepancy)
        fading = np.clip(largest_pole(run.model), *_FADING)
        excursion = np.zeros(y.shape[1:])

        def measure(first: int, stop: int) -> None:
            values = run.outputs(first, stop)
            excess = system.outputs.excess(values)
            _linger(excess, fading, excursion)
            values += output_doubt * excess + discrepancy[first:stop]
            for i, shape in enumerate(shapes):
                values[:, i] += shape.applied(noise[i][first:stop], values[:, i])
            y[first:stop] = system.outputs.natural(values)

        if self.policy is None:
            apply(0, self.steps)
            measure(0, self.steps)
        else:
            memory = self.policy.start(lanes)
            seen = np.repeat(self.past.y[-1][:, None], lanes, axis=1)
            for k in range(self.steps):
                if not system.has_feedthrough:
                    measure(k, k + 1)
                    seen = y[k]
                action, memory = self.policy(seen, k, memory, stream_of(rng, "policy"))
                u[n_waiting + k] += action
                apply(k, k + 1)
                if system.has_feedthrough:
                    measure(k, k + 1)
                    seen = y[k]
        return {"y": self._without_divergence(y), "u": u[n_waiting:]}

    def _discrepancy(self, lanes: int, rng: np.random.Generator) -> Array:
        """Draw the error that the models do not explain. It starts from 0, as the past is known."""
        sds, persistences = self.system.findings.discrepancy
        errors = np.zeros((self.steps, len(sds), lanes))
        for i in np.flatnonzero(sds):
            shocks = standard_normal(rng, (self.steps, lanes))
            size = sds[i] * np.sqrt(1 - persistences[i] ** 2)
            errors[:, i] = signal.lfilter([size], [1, -persistences[i]], shocks, axis=0)
        return errors

    def _without_divergence(self, y: Array) -> Array:
        """Make paths, (time, output, lane), NaN from where they have run away."""
        inputs, outputs = self.system.inputs, self.system.outputs
        # Inputs past their range may take the outputs as far past theirs.
        excess = inputs.excess(inputs.standard(self.inputs).T).T / (inputs.high - inputs.low)
        stretch = 0 if self.policy else np.abs(excess).max(initial=0)
        reach = _DIVERGED * (1 + stretch) * (outputs.high - outputs.low)
        low = outputs.natural((outputs.low - reach)[:, None])
        high = outputs.natural((outputs.high + reach)[:, None])
        is_gone = ((y < low) | (y > high)).any(axis=1, keepdims=True)
        if is_gone.any():
            return np.where(np.logical_or.accumulate(is_gone, axis=0), np.nan, y)
        return y


@kernel
def _linger(excess: Array, fading: float, excursion: Array) -> None:
    """Let each excess, (row, output, lane), fade rather than end: an error made out there lasts.

    ``excursion`` is what is left from earlier rows, and is updated.
    """
    for k in range(len(excess)):
        for i in range(excess.shape[1]):
            for lane in range(excess.shape[2]):
                left = fading * excursion[i, lane]
                if abs(left) > abs(excess[k, i, lane]):
                    excess[k, i, lane] = left
                excursion[i, lane] = excess[k, i, lane]


def _assumptions(system: IdentifiedSystem, has_policy: bool) -> tuple[str, ...]:
    notes = [
        f"The system is a mixture of {len(system.findings.members)} fitted state-space models. "
        "Their GPs have a finite basis, their states come from an extended Kalman filter, and "
        "their weights from a Laplace approximation. The noise levels are taken as given.",
        f"Past the range of the record, the system's gain is taken as known to {_GAIN_DOUBT:.0%}. "
        f"A path that gets {_DIVERGED} times that range outside it has diverged, and counts as "
        "outside.",
        *system.remarks,
    ]
    if has_policy:
        row = "the row before" if system.has_feedthrough else "its own row"
        notes.append(f"The policy sees the measured outputs of {row}.")
    return tuple(notes)


def _read_past(system: IdentifiedSystem, past: Any) -> Table:
    """Read the rows to go on from, and check that they give all the inputs that still matter."""
    table = system.last_record
    if past is not None:
        is_pair = isinstance(past, tuple | list) and len(past) == 2
        if len(system.delays) and not is_pair:
            raise ConfregError("past must be the pair (y, u), for the rows before the start.")
        is_pair = is_pair and (len(system.delays) > 0 or past[1] is None)
        y, u = map(as_table, past if is_pair else (past, None))
        *others, table = read_tables(y, u, system.output_names, system.input_names)
        widths = (len(system.outputs.mean), len(system.delays))
        if others or (table.y.shape[1], table.u.shape[1]) != widths:
            raise ConfregError(
                f"past must be one record, with time down the rows, {widths[0]} columns of y and "
                f"{widths[1]} of u."
            )
        _check_same_step(table.labels, system.last_record.labels)
    needed = system.delays.max(initial=0) + 1
    if len(table.u) < needed or np.isnan(table.u[-needed:]).any():
        raise ConfregError(
            f"The system's state depends on the inputs of the last {needed} rows of the past, and "
            "some are missing. Pass past=(y, u) with those inputs, or ending at an earlier row."
        )
    return table


def _check_same_step(past: pd.Index, fitted: pd.Index) -> None:
    if past.dtype.kind == fitted.dtype.kind == "M" and min(len(past), len(fitted)) > 2:
        step, fitted_step = (labels.diff().median() for labels in (past, fitted))
        if abs(step / fitted_step - 1) > _STEP_TOLERANCE:
            raise ConfregError(
                f"The rows of past are {step} apart, but the system was identified at {fitted_step}. "
                "Resample them."
            )


def _members(system: IdentifiedSystem, past: Table) -> list[Member]:
    """Filter the end of the past with each model."""
    y, u = system.outputs.standard(past.y), system.inputs.standard(past.u)
    y, u, doubt = (part[-_PAST_ROWS:] for part in unbroken_runs(y, u, system.delays)[-1])
    if np.isnan(y).all():
        raise ConfregError(
            "The end of the past has no measured output to find the state from. Pass past=(y, u) "
            "with some."
        )
    # One more row, for the state that is predicted there.
    one_more = ((0, 1), (0, 0))
    y = np.pad(y, one_more, constant_values=np.nan)
    run = Record.of([(y, np.pad(u, one_more), np.pad(doubt, one_more))])
    strange = ConfregError(
        "The past does not behave as the identified system does. Check its units and the order of "
        "its columns, or identify the system from a record that includes it."
    )
    members = []
    for posterior in system.findings.members:
        try:
            with np.errstate(all="ignore"), one_blas_thread():
                start, shares, residual = posterior.start_after(run)
        except np.linalg.LinAlgError as error:
            raise strange from error
        if residual > _STRANGE_RESIDUAL:
            raise strange
        members.append(Member(posterior, start, shares))
    return members


def _read_plan(system: IdentifiedSystem, inputs: Any, steps: int, has_policy: bool) -> Array:
    """Return the open-loop part of the coming inputs."""
    width = len(system.delays)
    if inputs is None:
        plan = np.zeros((steps, width * has_policy))
    else:
        plan = as_floats(read_inputs(in_order(inputs, [system.input_names], "inputs"), steps))
        plan = plan.reshape(steps, plan[0].size)
    if plan.shape[1] != width or (has_policy and not width):
        raise ConfregError(
            f"The system has {width} inputs. Pass exactly that many, through inputs or policy."
        )
    return plan


def _time_labels(past: pd.Index, planned: pd.Index, steps: int) -> pd.Index | None:
    """Label the coming rows, if the past's labels have a rhythm or the inputs have dates."""
    if not (is_dated(past) and is_dated(planned)):
        return next_labels(past, steps)
    if not (are_later(past, planned) and follows(past, planned)):
        raise ConfregError(
            f"The past ends at {past[-1]}, but inputs, from {planned[0]}, do not follow it row by "
            "row. Pass the rows before them as past=(y, u), or pass inputs.to_numpy()."
        )
    return planned


def system_simulator(
    system: IdentifiedSystem,
    steps: int,
    past: Any,
    inputs: Any,
    policy: Callable[..., Any] | None,
    memory: Any,
    coords: Mapping[str, Any],
) -> Simulator:
    """Check the arguments of :func:`from_gp` for an identified system, and make its simulator."""
    check_cells(steps)
    table, inputs = _read_past(system, past), as_table(inputs)
    plan = _read_plan(system, inputs, steps, policy is not None)
    n_outputs, n_inputs = table.y.shape[1], table.u.shape[1]
    if policy and system.has_feedthrough and np.isnan(table.y[-1]).any():
        raise ConfregError(
            "The policy first sees the last outputs of the past, and some are missing. Pass "
            "past=(y, u) that ends at a measured row."
        )
    feedback = Policy(policy, n_outputs, n_inputs, memory) if policy else None

    past_times, times = table.labels, _time_labels(table.labels, row_labels(inputs), steps)
    if times is None:
        past_times, times = pd.RangeIndex(len(table.y)), len(table.y) + pd.RangeIndex(steps)
    names = {"output": system.output_names, "input": system.input_names}
    labels = {dim: own for dim, own in names.items() if own} | {"time": times} | dict(coords)
    variables = {"y": output((steps, n_outputs), ["time", "output"], labels, time_dim="time")}
    if n_inputs:
        attrs = {"time_dim": "time", "is_extra": 1}
        variables["u"] = output((steps, n_inputs), ["time", "input"], labels, **attrs)
    history = xr.Dataset(
        {"y": (("time", "output"), table.y)},
        {"time": past_times.rename("time"), "output": variables["y"]["output"]},
    )
    waiting = table.u[len(table.u) - system.delays.max(initial=0) :]
    return SystemSimulator(
        system=system,
        outputs=combine_outputs(variables),
        history=None if "time" in coords else history,
        past=table,
        members=_members(system, table),
        inputs=np.vstack([waiting, plan]),
        policy=feedback,
    )
