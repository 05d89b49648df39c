"""Rolling a hidden Markov model forward: states first, then one emission for each step."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_confreg.arrays import Array, kernel, read_only
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.kinds import time_axis, with_aligned_draws
from pymc_confreg.compilation import machine
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import (
    Value,
    apply,
    constant,
    elementwise,
    guard,
    join,
    required,
)
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.noise import categorical, uniform
from pymc_confreg.compilation.rules.arithmetic import as_float
from pymc_confreg.errors import ConfregError, ModelError, check_count, listing
from pymc_confreg.forecasting.growth import Axis, Ties, connect_series
from pymc_confreg.forecasting.series import HiddenStates, Series, continue_series
from pymc_confreg.hmm import recursions
from pymc_confreg.hmm.decoding import as_stack, chain_inputs, find_variable
from pymc_confreg.hmm.distribution import HiddenMarkovRV
from pymc_confreg.hmm.emissions import IndependentRV
from pymc_confreg.layout.cells import check_cells, output
from pymc_confreg.simulators.compiled import GraphSimulator
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import TraceLike, read_trace

_TILE = 64

# Gives the rows of a parameter, along an axis, that go with the steps being simulated.
type Ahead = Callable[[Value, int], Value]

time_axis.register(HiddenMarkovRV, lambda op, variable: variable.ndim - op.ndim_supp)


def _last_filtered(ends: Array, log_lik: Array, P: Array, first: Array) -> Array:
    """Return the filtered law of each sequence at its step in ``ends``."""
    stack = as_stack(log_lik, P, first)
    last = recursions.filtered_at(*stack, np.resize(ends, len(stack[0])))
    return last.reshape(-1, *log_lik.shape[1:-2], log_lik.shape[-1])


def _smoothed(log_lik: Array, P: Array, first: Array) -> Array:
    smoothed = recursions.forward_backward(*as_stack(log_lik, P, first))[1]
    return smoothed.reshape(-1, *log_lik.shape[1:])


def _by_sequence(x: Array, batch: tuple[int, ...], core: int, lanes: int) -> Array:
    """Shape an array as (sequence, *core axes, lane)."""
    shape = (*batch, *x.shape[-1 - core : -1], lanes)
    full = x if x.shape == shape else np.broadcast_to(x, shape)
    return read_only(full).reshape(math.prod(batch), *full.shape[len(batch) :])


class _Walk(ops.Operation):
    """The states that follow ``start``, given each row's running sums and one uniform per step."""

    def __call__(self, start: Array, running: Array, uniforms: Array) -> Array:
        batch, lanes = uniforms.shape[:-2], uniforms.shape[-1]
        arrays = [
            _by_sequence(x, batch, core, lanes)
            for x, core in ((start, 0), (running, 3), (uniforms, 1))
        ]
        states = np.empty(arrays[-1].shape)
        _walk(*arrays, states)
        return states.reshape(uniforms.shape)


@kernel
def _walk(start: Array, running: Array, uniforms: Array, states: Array) -> None:
    """Go a tile of lanes at a time, so that their matrices stay in the cache."""
    k, lanes = running.shape[2], start.shape[1]
    # Rows are padded to fours, so that comparisons go four at a time with no loop for up to five
    # states.
    width = 4 * ((k + 2) // 4)
    tile, now = np.full(_TILE * k * width + 4, np.inf), np.zeros(_TILE, np.int64)
    for sequence in range(len(start)):
        for first in range(0, lanes, _TILE):
            count, origin = min(_TILE, lanes - first), start[sequence, first:]
            for lane in range(count):
                now[lane] = int(origin[lane]) if origin[lane] >= 0 else 0
            for t in range(uniforms.shape[1]):
                for i in range(k if t < running.shape[1] else 0):
                    for j in range(k - 1):
                        for lane in range(count):
                            tile[(lane * k + i) * width + j] = running[
                                sequence, t, i, j, first + lane
                            ]
                u, after = uniforms[sequence, t, first:], states[sequence, t, first:]
                for lane in range(count):
                    row = (lane * k + now[lane]) * width
                    state = machine.count_four_at_most(tile, row, u[lane])
                    if machine.is_rare(width > 4):
                        for more in range(4, width, 4):
                            state += machine.count_four_at_most(tile, row + more, u[lane])
                    now[lane] = state
                for lane in range(count):
                    after[lane] = np.int32(now[lane]) + 0.0 * origin[lane]


class _ByState(ops.Operation):
    """From a table (..., time or 1, state, value), each step's entry for its state."""

    def __call__(self, table: Array, states: Array) -> Array:
        batch, lanes = states.shape[:-2], states.shape[-1]
        picked = np.empty((math.prod(batch), states.shape[-2], table.shape[-2], lanes))
        _pick(_by_sequence(table, batch, 3, lanes), _by_sequence(states, batch, 1, lanes), picked)
        return picked.reshape(*states.shape[:-1], -1, lanes)

    def along(self, axis: int, shape: ops.Shape, inputs: Sequence[ops.Shape]) -> ops.Axes | None:
        if axis != len(shape) - 2:
            return None
        return [axis if inputs[0][axis] > 1 else None, axis]


@kernel
def _pick(table: Array, states: Array, picked: Array) -> None:
    for sequence in range(len(states)):
        for t in range(states.shape[1]):
            entries, state = table[sequence, t % table.shape[1]], states[sequence, t]
            for i in range(picked.shape[2]):
                target = picked[sequence, t, i]
                for lane in range(len(state)):
                    target[lane] = (
                        entries[np.uint64(int(state[lane])), i, lane]
                        if state[lane] >= 0
                        else np.nan
                    )


def _by_state(table: Value, states: Value) -> Value:
    axis = len(states.shape)
    core = table.shape[axis + 1 :]
    if table.shape[axis] == 1:
        return table.take(0, axis)
    return apply(
        _ByState(), table.reshape((*table.shape[: axis + 1], math.prod(core))), states
    ).reshape(states.shape + core)


def _states(start: Value, P: Value, steps: int) -> Value:
    every_axis = tuple(range(len(P.shape)))
    running = apply(ops.Accumulate(np.add, every_axis[-1]), P)
    row_error = elementwise(np.abs, running.take(slice(-1, None)) - 1)
    sound = elementwise(
        np.logical_and, elementwise(np.greater_equal, P, 0), elementwise(np.less, row_error, 1e-3)
    )
    start = required(guard(start, apply(ops.Reduce(np.logical_and, every_axis), sound)))
    return apply(
        _Walk(), start, running / running.take(slice(-1, None)), uniform((*start.shape, steps))
    )


def _emit(emission: Variable, states: Value, lower: Lowering, ahead: Ahead) -> Value:
    op, axis = emission.owner.op, len(states.shape) - 1
    if isinstance(op, IndependentRV):
        parts = [_emit(part, states, lower, ahead) for part in emission.owner.inputs]
        return join([elementwise(as_float, part).expand(-1) for part in parts], -1)
    if not isinstance(op, RandomVariable):
        return _by_state(ahead(lower(emission), axis), states)
    symbols = []
    for parameter in op.dist_params(emission.owner):
        picked = _by_state(ahead(lower(parameter), axis), states)
        symbols.append(pt.tensor(dtype=parameter.dtype, shape=picked.shape))
        lower.known[symbols[-1]] = picked
    return lower(
        op(*symbols, size=states.shape, rng=pt.random.shared_rng(seed=None), return_next_rng=True)[
            1
        ]
    )


@connect_series.register
def _connect(op: HiddenMarkovRV, node: Apply, time: Axis, ties: Ties) -> None:
    P, _, emission = node.inputs[:3]
    ties.tie(time, Axis(emission, time.number))
    if ties.length(Axis(P, time.number)) > 1:
        ties.tie(time, Axis(P, time.number))


@continue_series.register
def _continue(op: HiddenMarkovRV, series: Series) -> Value:
    inputs = chain_inputs(series.written, series.past, series.lower)
    ends = np.array(op.lengths or [0]) - 1
    filtered = apply(ops.Stacked(functools.partial(_last_filtered, ends)), *inputs)
    last = categorical(filtered.shape[:-1], filtered)
    P, _, emission = series.inputs[:3]
    if op.lengths:
        _require_no_clock(series)
        series.lengths = op.lengths
        series.notes.append(
            f"Each sequence of {series.written.name!r} goes on from its own end; the labels of time "
            "are those of the longest."
        )
    states = _states(last, series.ahead(series.lower(P), series.axis), series.steps)
    series.states["_state"] = HiddenStates(states, apply(ops.Stacked(_smoothed), *inputs))
    series.dtype = emission.dtype
    return _emit(emission, states, series.lower, series.ahead)


def _require_no_clock(series: Series) -> None:
    """Refuse sequences of unequal length whose parameters vary in time."""
    everywhere = np.nanmax(series.past.data, axis=(0, series.axis))
    same = constant(np.broadcast_to(everywhere, series.past.shape))
    log_lik, P, _ = chain_inputs(series.written, same, series.lower)
    tables = (np.moveaxis(one.data, series.axis, 0) for one in (log_lik, P))
    if any((table != table[:1]).any() for table in tables):
        raise ModelError(
            f"The sequences of {series.written.name!r} end at different times, but its parameters "
            "vary in time, so it is unclear which go with each one's next steps. Forecast one "
            "sequence at a time, or pass an array padded with NaN for a common clock."
        )


def from_state(
    idata: TraceLike,
    model: pm.Model | None = None,
    var_name: str | None = None,
    *,
    state: int,
    steps: int,
) -> Simulator:
    """Simulate a hidden Markov model from a given state, as Lederer et al. (2020) do.

    To go on from the end of the data instead, use :func:`pymc_confreg.from_pymc` with ``steps``.

    Parameters
    ----------
    idata, model, var_name
        As for :func:`state_probabilities`.
    state : int
        The state at time 0, numbered from 0.
    steps : int
        The number of transitions, K.

    Returns
    -------
    Simulator
        Gives the variable and its ``_state`` at ``time`` 0 to K.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     y = cr.HiddenMarkov("y", [[0, 1], [1, 0]], pm.Normal.dist([0, 3], 1))
    >>> cr.simulate(cr.hmm.from_state(None, model, state=1, steps=3), 1)["y_state"].values
    array([[1, 0, 1, 0]])
    """
    check_cells(steps := check_count("steps", steps))
    model = pm.modelcontext(model)
    variable = find_variable(model, var_name)
    trace = with_aligned_draws(read_trace(idata), [variable], model)
    bound = BoundModel.as_fitted(model, trace.posterior)
    matrices, _, emission = variable.owner.inputs[:3]
    P, name = bound.lower(matrices), variable.name
    *batch, _, n_states = bound.lower(emission).shape[: matrices.ndim - 1]
    if check_count("state", state, least=0) >= n_states:
        raise ConfregError(f"States are numbered 0 to {n_states - 1}; got state={state}.")

    def ahead(parameter: Value, axis: int) -> Value:
        if parameter.shape[axis] > 1:
            raise ModelError(f"{name!r} varies in time. Use cr.from_pymc with steps= instead.")
        return parameter

    start = constant(np.full(batch, float(state)))
    later = _states(start, ahead(P, len(batch)), steps)
    states = join([start.expand(-1), later], -1)
    values = {name: _emit(emission, states, bound.lower, ahead), f"{name}_state": states}
    fresh = [v.name for v in bound.drawn(list(values.values()))]
    if fresh and trace.posterior is not None:
        raise ModelError(
            f"The trace has no {listing(fresh)}, so it would be drawn from its prior. Pass this "
            "model's trace."
        )
    dims = [
        "time" if i == len(batch) else dim or f"{name}_dim_{i}"
        for i, dim in enumerate(bound.graph.dims(name))
    ]
    labels = {dim: index for dim, index in bound.data.labels.items() if dim != "time"}
    outputs = {
        name: output(values[name].shape, dims, labels, emission.dtype, time_dim="time"),
        f"{name}_state": output(
            states.shape, dims[: len(states.shape)], labels, int, time_dim="time", n_states=n_states
        ),
    }
    return GraphSimulator(values, combine_outputs(outputs), trace, fresh=(*fresh, name))
