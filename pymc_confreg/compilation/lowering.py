"""Translating a PyTensor graph, and the graphs inside its nodes, to a lowered one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import applys_between
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, special
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.fallback import LaneByLane, Unbox, boxed
from pymc_confreg.compilation.graph import (
    Value,
    Varies,
    ancestors,
    apply,
    constant,
    elementwise,
    guard,
    join,
)
from pymc_confreg.compilation.inlining import (
    downstream,
    draws_by_rejection,
    is_labelled,
    plain_graph,
)
from pymc_confreg.compilation.noise import Draw, Rejection
from pymc_confreg.compilation.recurrence import recur, unrolled
from pymc_confreg.compilation.rules.distributions import batch_shape, has_formula, lower_draw
from pymc_confreg.compilation.rules.registry import (
    NotFixedError,
    is_boxed,
    lower_operation,
    rule,
    whole,
)
from pymc_confreg.compilation.settings import length_inputs
from pymc_confreg.compilation.stabilising import StableWalk
from pymc_confreg.compilation.validity import allowed, checked_outputs
from pymc_confreg.errors import ModelError, listing

_REMEDIES = {
    ValueError: "Check that the trace and any new data or coords have the shapes that the model needs. "
    "An observed variable follows new data if it has dims, or shape=x.shape[0].",
    IndexError: "An index is past the entries that exist. If it is a new group's, pass all the groups' labels in "
    "coords, and the group effects in sample_vars.",
}


class Lowering(StableWalk[Value]):
    """Lowers variables. ``bind(variable)`` may supply a value in place of a definition."""

    def __init__(
        self,
        given: Mapping[Variable, Value] | None = None,
        bind: Callable[[Variable], Value | None] = lambda _: None,
    ) -> None:
        super().__init__(given)
        self.bind = bind

    def __call__(self, variable: Variable) -> Value:
        """Return the value of a variable."""
        value = self.resolve(variable)
        is_ragged = is_boxed(value) and hasattr(variable.type, "shape")
        return apply(Unbox(), value) if is_ragged else value

    def plain(self, given: dict[Variable, Value]) -> Lowering:
        """Start a lowering that binds nothing."""
        return Lowering(given)

    def stand_in(self, variable: Variable) -> Value | None:
        """Ask ``bind``."""
        return self.bind(variable)

    def leaf(self, variable: Variable) -> Value:
        """Read a constant or a shared variable."""
        return _leaf(variable)

    def node(self, node: Apply, inputs: list[Value]) -> Sequence[Value]:
        """Lower a node, and say what it uses if its inputs do not fit."""
        try:
            return _lower_node(node, inputs)
        except (ValueError, IndexError) as error:
            if type(error) not in _REMEDIES:
                raise
            names = {value.name for value in ancestors(inputs) if value.name}
            raise ModelError(
                f"The model cannot be evaluated at {node.op}, which uses "
                f"{listing(sorted(names))}: {error}. {_REMEDIES[type(error)]}"
            ) from error


def _opaque(item: Any) -> Value:
    return Value(boxed([item]), Varies.NEVER)


def _leaf(variable: Variable) -> Value:
    if isinstance(variable.type, RandomType):
        return _opaque(None)
    if not isinstance(variable, Constant | SharedVariable):
        raise ModelError(
            f"The graph has an input, {variable}, that is neither data nor a parameter. Give it a "
            "value."
        )
    data = variable.data if isinstance(variable, Constant) else variable.get_value()
    value = (
        constant(data) if isinstance(data, np.ndarray | np.generic | int | float) else _opaque(data)
    )
    value.name = variable.name if isinstance(variable, SharedVariable) else None
    return value


def _lower_node(node: Apply, inputs: list[Value]) -> Sequence[Value]:
    if is_labelled(node.op):
        return _lower_graph(*plain_graph(node), inputs)
    ragged = any(
        is_boxed(v) and hasattr(s.type, "dtype") for v, s in zip(inputs, node.inputs, strict=True)
    )
    if not ragged:
        try:
            lowered = lower_operation(node.op, node, *inputs)
        except NotFixedError:
            lowered, ragged = None, True
        if lowered is not None:
            return [lowered] if isinstance(lowered, Value) else lowered
    ragged |= isinstance(node.op, basic.Nonzero | extra_ops.Unique)
    ragged &= any(
        v.varies != Varies.NEVER or isinstance(s.type, RandomType)
        for v, s in zip(inputs, node.inputs, strict=True)
    )
    unknown = [ragged and None in getattr(output.type, "shape", ()) for output in node.outputs]
    together = apply(LaneByLane(node, unknown), *inputs)
    return [
        _opaque(None) if isinstance(output.type, RandomType) else apply(ops.Pick(i), together)
        for i, output in enumerate(node.outputs)
    ]


def _lower_graph(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    values: Sequence[Value],
    stabilises: bool = True,
) -> list[Value]:
    inner = Lowering(dict(zip(inputs, values, strict=True)))
    inner.stabilises = stabilises
    return [inner.resolve(output) for output in outputs]


@rule(OpFromGraph)
def _inline(op: Op, node: Apply, *inputs: Value) -> list[Value]:
    return _lower_graph(op.inner_inputs, checked_outputs(op), inputs)


@rule(special.Softmax, special.LogSoftmax, special.LogSumExp, special.LogAddExp)
def _inline_as_written(op: Op, node: Apply, *inputs: Value) -> list[Value]:
    """Lower a stable form, in which PyTensor would find that same form again."""
    return _lower_graph(op.inner_inputs, op.inner_outputs, inputs, stabilises=False)


def _checked(op: Op, sources: Sequence[Variable], parameters: Sequence[Value]) -> list[Value]:
    """Make a parameter NaN where PyMC's checks fail, so that the sampler leaves that lane out."""
    checked = list(parameters)
    if formula := allowed(op, tuple(source.type for source in sources)):
        (holds,) = _lower_graph(formula.inputs, [formula.output], parameters)
        shapes = [
            holds.shape + value.shape[len(value.shape) - core :]
            for value, core in zip(parameters, op.ndims_params, strict=True)
        ]
        # A user's sampler may count on the shapes of its parameters, so prefer one that keeps its.
        which = next((i for i, value in enumerate(parameters) if value.shape == shapes[i]), 0)
        holds = holds.reshape(holds.shape + (1,) * op.ndims_params[which])
        checked[which] = guard(checked[which], holds)
    return checked


@rule(RandomVariable)
def _random(op: Op, node: Apply, rng: Value, size: Value, *parameters: Value) -> list[Value]:
    checked = parameters if has_formula(op) else _checked(op, node.inputs[2:], parameters)
    return [rng, lower_draw(node, size, parameters, checked)]


@rule(TruncatedRV)
def _truncated(op: Op, node: Apply, *inputs: Value) -> list[Value]:
    if not draws_by_rejection(op):
        return _inline(op, node, *inputs)
    rng, size, *given = inputs
    base = op.base_rv_op
    cores = (*base.ndims_params, 0, 0)
    batch = batch_shape(node, size, given, cores)
    *parameters, low, high = (
        value.reshape((1,) * (len(batch) + core - len(value.shape)) + value.shape)
        for value, core in zip(given, cores, strict=True)
    )
    parameters = _checked(base, node.inputs[2:-2], parameters)
    # Crossed limits would use up all attempts.
    low = guard(low, elementwise(np.less_equal, low, high))
    dtypes = (*(source.dtype for source in node.inputs[2:-2]), "float64", "float64")
    draw = Draw(batch, Rejection(base.rng_fn, op.max_n_steps), dtypes)
    return [apply(draw, *parameters, low, high), rng]


def _has_moving_lengths(op: Scan) -> bool:
    """Tell whether the shapes in a step may differ from step to step, as in ``x[: i + 1]``."""
    held = op.inner_non_seqs(op.inner_inputs)
    moving = downstream(
        [variable for variable in op.inner_inputs if variable not in held],
        op.inner_outputs,
        passes=lambda node: not isinstance(node.op, Shape | Shape_i),
    )
    nodes = applys_between(op.inner_inputs, op.inner_outputs)
    return any(node.inputs[i] in moving for node in nodes for i in length_inputs(node))


@rule(Scan)
def _scan(op: Op, node: Apply, n_steps: Value, *inputs: Value) -> list[Value]:
    if op.info.as_while or op.info.n_mit_mot or not whole([n_steps])[0]:
        raise NotFixedError
    outer = [n_steps, *inputs]
    buffers = [*op.outer_mitsot(outer), *op.outer_sitsot(outer)]
    taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    starts = [
        buffer.take(slice(None, -min(lags)), 0) for buffer, lags in zip(buffers, taps, strict=True)
    ]
    untraced = op.outer_untraced_sit_sot(outer)
    carried = [i for i, value in enumerate(untraced) if not is_boxed(value)]
    n_traced = len(taps) + op.info.n_nit_sot

    def step(states: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        remaining = iter(states)
        windows = [[next(remaining) for _ in range(start.shape[0])] for start in starts]
        lagged = [window[lag] for window, lags in zip(windows, taps, strict=True) for lag in lags]
        others = [next(remaining) if i in carried else value for i, value in enumerate(untraced)]
        arguments = [*items, *lagged, *others, *op.outer_non_seqs(outer)]
        results = _lower_graph(op.inner_inputs, op.inner_outputs, arguments)
        shifted = [
            value
            for window, new in zip(windows, results, strict=False)
            for value in (*window[1:], new)
        ]
        kept = [results[n_traced + i] for i in carried]
        return shifted + kept, results[:n_traced] + kept

    first = [start.take(i, 0) for start in starts for i in range(start.shape[0])] + [
        untraced[i] for i in carried
    ]
    repeat = unrolled if _has_moving_lengths(op) else recur
    rolled = repeat(step, first, op.outer_seqs(outer), whole([n_steps])[0])
    finals = iter(rolled[n_traced:])
    return [
        *(join([start, states], 0) for start, states in zip(starts, rolled, strict=False)),
        *rolled[len(starts) : n_traced],
        *(next(finals).take(-1, 0) if i in carried else value for i, value in enumerate(untraced)),
    ]
