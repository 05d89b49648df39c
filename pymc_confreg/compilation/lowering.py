"""Translating a PyTensor graph, and the graphs inside its nodes, to a lowered one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors as graph_ancestors
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.fallback import LaneByLane, Unbox, boxed
from pymc_confreg.compilation.graph import Value, Varies, apply, constant, join
from pymc_confreg.compilation.noise import Draw, Rejection
from pymc_confreg.compilation.recurrence import recur
from pymc_confreg.compilation.rules.distributions import batch_shape
from pymc_confreg.compilation.rules.registry import (
    NotFixedError,
    is_boxed,
    lower_operation,
    rule,
    whole,
)
from pymc_confreg.errors import ModelError, listing

_REMEDIES = {
    ValueError: "Check that the trace and any new data or coords have the shapes that the model needs. "
    "An observed variable follows new data if it has dims, or shape=x.shape[0].",
    IndexError: "An index is past the entries that exist. If it is a new group's, pass all the groups' labels in "
    "coords, and the group effects in sample_vars.",
}


class Lowering:
    """Lowers variables, each once. ``bind(variable)`` may supply a value in place of a variable's definition."""

    def __init__(
        self,
        given: Mapping[Variable, Value] | None = None,
        bind: Callable[[Variable], Value | None] = lambda _: None,
    ) -> None:
        self.known, self.bind = dict(given or {}), bind
        self.nodes: dict[Apply, Sequence[Value]] = {}

    def __call__(self, variable: Variable) -> Value:
        """Return the value of a variable."""
        value = self._resolve(variable)
        return (
            apply(Unbox(), value) if is_boxed(value) and hasattr(variable.type, "shape") else value
        )

    def definition(self, variable: Variable) -> Value:
        """Return what a variable is defined as, even if it is bound to something else."""
        node = variable.owner
        if node not in self.nodes:
            inputs = [self._resolve(source) for source in node.inputs]
            try:
                self.nodes[node] = _lower_node(node, inputs)
            except (ValueError, IndexError) as error:
                if type(error) not in _REMEDIES:
                    raise
                names = {
                    v.name
                    for v in graph_ancestors([variable])
                    if v.name and hasattr(v.type, "dtype")
                }
                raise ModelError(
                    f"The model cannot be evaluated at {node.op}, which uses "
                    f"{listing(sorted(names))}: {error}. " + _REMEDIES[type(error)]
                ) from error
        return self.nodes[node][variable.index]

    def _resolve(self, variable: Variable) -> Value:
        # A stack, not recursion: models unrolled in a Python loop are thousands of nodes deep.
        pending, opened = [variable], set()
        while pending:
            current = pending[-1]
            if current in self.known:
                pending.pop()
            elif current in opened:
                self.known[current] = self.definition(current)
            elif (bound := self.bind(current)) is not None:
                self.known[current] = bound
            elif current.owner is None:
                self.known[current] = _leaf(current)
            else:
                opened.add(current)
                pending.extend(current.owner.inputs)
        return self.known[variable]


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
    if type(node.op).__module__.startswith("pytensor.xtensor"):
        return _lower_labelled(node, inputs)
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


def _lower_labelled(node: Apply, inputs: list[Value]) -> Sequence[Value]:
    """Lower a node of ``pymc.dims`` through PyTensor's own translation to plain tensors."""
    from pytensor.xtensor.basic import (
        Rename,
        TensorFromXTensor,
        XTensorFromTensor,
        xtensor_from_tensor,
    )

    only_rng = all(isinstance(output.type, RandomType) for output in node.outputs)
    if only_rng or isinstance(node.op, TensorFromXTensor | XTensorFromTensor | Rename):
        return inputs[:1]
    given, arguments = {}, []
    for source, value in zip(node.inputs, inputs, strict=True):
        dims = getattr(source.type, "dims", None)
        plain = (
            source.type()
            if dims is None
            else pt.tensor(dtype=source.type.dtype, shape=source.type.shape)
        )
        plain = source if isinstance(source, Constant) and dims is None else plain
        given[plain] = value
        arguments.append(plain if dims is None else xtensor_from_tensor(plain, dims))
    outputs = [
        getattr(output, "values", output) for output in node.op.make_node(*arguments).outputs
    ]
    inner = Lowering(given)
    return [
        inner._resolve(output)
        for output in rewrite_graph(outputs, include=("lower_xtensor",), clone=False)
    ]


@rule(OpFromGraph)
def _inline(op: Any, node: Apply, *inputs: Value) -> list[Value]:
    inner = Lowering(dict(zip(op.inner_inputs, inputs, strict=True)))
    return [inner._resolve(output) for output in op.inner_outputs]


@rule(TruncatedRV)
def _truncated(op: Any, node: Apply, *inputs: Value) -> list[Value]:
    base = op.base_rv_op
    if not isinstance(base, RandomVariable) or not any(
        isinstance(n.op, Scan) for n in op.fgraph.apply_nodes
    ):
        return _inline(op, node, *inputs)
    rng, size, *given = inputs
    batch = batch_shape(node, size, given, [0] * len(given))
    padded = [
        value.reshape((1,) * (len(batch) - len(value.shape)) + value.shape) for value in given
    ]
    draw = Draw(
        batch,
        Rejection(base.rng_fn, op.max_n_steps),
        tuple(source.dtype for source in node.inputs[2:]),
    )
    return [apply(draw, *padded), rng]


@rule(Scan)
def _scan(op: Any, node: Apply, n_steps: Value, *inputs: Value) -> list[Value]:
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
        results = _inline(op, None, *items, *lagged, *others, *op.outer_non_seqs(outer))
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
    rolled = recur(step, first, op.outer_seqs(outer), whole([n_steps])[0])
    finals = iter(rolled[n_traced:])
    return [
        *(join([start, states], 0) for start, states in zip(starts, rolled, strict=False)),
        *rolled[len(starts) : n_traced],
        *(next(finals).take(-1, 0) if i in carried else value for i, value in enumerate(untraced)),
    ]
