"""PyTensor's own values of a graph at one point, with nothing to compile.

Each node is run by its own ``perform``, after PyTensor's own stabilising rewrites, so this shares
no rule of ours with the lowering that it checks.
Random variables are not drawn: they are zeros of the right shape.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.fallback import IfElse
from pymc_confreg.compilation.inlining import draws_by_rejection, is_labelled, plain_graph
from pymc_confreg.compilation.stabilising import StableWalk
from pymc_confreg.errors import ModelError

# What PyTensor's operations raise on inputs that do not fit.
_MISFITS = (ValueError, IndexError, AssertionError, TypeError)


class EvaluationError(ModelError):
    """A node cannot be computed from its inputs."""


def undrawn(node: Apply, inputs: list[Any]) -> Sequence[Any]:
    """Give a random variable zeros of the right shape."""
    op = node.op
    _, size, *parameters = inputs
    batches = []
    core_lengths: dict[str, int] = {}
    for parameter, core in zip(parameters, op.inputs_sig, strict=True):
        split = np.ndim(parameter) - len(core)
        batches.append(np.shape(parameter)[:split])
        core_lengths |= zip(core, np.shape(parameter)[split:], strict=True)
    if not core_lengths.keys() >= set(op.output_sig):
        return _run(node, inputs)
    batch = np.broadcast_shapes(*batches) if size is None else tuple(size)
    shape = (*batch, *(core_lengths[name] for name in op.output_sig))
    return [None, np.zeros(shape, node.outputs[1].dtype)]


class Reference(StableWalk[Any]):
    """Evaluates variables.

    ``point(variable)`` gives the value of those that are not computed, and ``draw(node, inputs)``
    the outputs of a random one.
    """

    def __init__(
        self,
        point: Callable[[Variable], Array | None] = lambda _: None,
        given: Mapping[Variable, Any] | None = None,
        draw: Callable[[Apply, list[Any]], Sequence[Any]] = undrawn,
    ) -> None:
        super().__init__(given)
        self.point = point
        self.draw = draw

    def __call__(self, variable: Variable) -> Any:
        """Return the value of a variable."""
        if variable in self.known:
            return self.known[variable]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return self.resolve(variable)

    def plain(self, given: dict[Variable, Any]) -> Reference:
        """Start an evaluation that reads nothing from the point."""
        return Reference(given=given, draw=self.draw)

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """Return the shape of a variable; () for one that is no array."""
        return getattr(self(variable), "shape", ())

    def stand_in(self, variable: Variable) -> Array | None:
        """Read a value from the point, in the variable's own type."""
        value = self.point(variable)
        if value is None:
            return None
        if variable.type.dtype.startswith("float"):
            return np.asarray(value, dtype=variable.type.dtype)
        return np.asarray(np.nan_to_num(value), dtype=variable.type.dtype)

    def leaf(self, variable: Variable) -> Any:
        """Read a constant or a shared variable."""
        if isinstance(variable.type, RandomType):
            return None
        return variable.data if isinstance(variable, Constant) else variable.get_value()

    def node(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        """Run a node."""
        op = node.op
        # Static lengths are those of the fit, and PyMC has failing checks on unused values.
        if isinstance(op, TypeCastingOp | SpecifyShape | CheckAndRaise):
            return inputs[:1]
        if isinstance(op, IfElse):
            return inputs[1 : 1 + op.n_outs] if inputs[0] else inputs[1 + op.n_outs :]
        if is_labelled(op):
            return self.inner(*plain_graph(node), inputs)
        if draws_by_rejection(op):
            return [np.zeros(inputs[1], node.outputs[0].dtype), None]
        if isinstance(op, OpFromGraph):
            return self.inner(op.inner_inputs, op.inner_outputs, inputs)
        if isinstance(op, Scan):
            return _scan(op, inputs, self)
        if isinstance(op, AllocEmpty):
            return [np.zeros(inputs, op.dtype)]
        try:
            return self.draw(node, inputs) if isinstance(op, RandomVariable) else _run(node, inputs)
        except _MISFITS as error:
            reason = str(error).splitlines()[0] if str(error) else type(error).__name__
            raise EvaluationError(f"The model cannot be evaluated at {op}: {reason}") from error

    def inner(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], values: Sequence[Any]
    ) -> list[Any]:
        """Evaluate the graph inside a node."""
        inner = self.plain(dict(zip(inputs, values, strict=True)))
        inner.stabilises = self.stabilises
        return [inner.resolve(output) for output in outputs]


def _run(node: Apply, inputs: list[Any]) -> list[Any]:
    cells: list[list[Any]] = [[None] for _ in node.outputs]
    generators = [isinstance(source.type, RandomType) for source in node.inputs]
    arguments = [
        np.random.default_rng(0) if g else x for g, x in zip(generators, inputs, strict=True)
    ]
    node.op.perform(node, arguments, cells)
    return [cell[0] for cell in cells]


def _scan(op: Scan, inputs: list[Any], outer: Reference) -> list[Any]:
    """Step in Python: Scan's own ``perform`` would compile its step first."""
    if op.info.n_mit_mot:
        raise EvaluationError("The model differentiates through a scan, which is not supported.")
    taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    traced = [list(buffer[: -min(lags)]) for buffer, lags in zip(buffers, taps, strict=True)]
    traced += [[] for _ in range(op.info.n_nit_sot)]
    untraced = op.outer_untraced_sit_sot(inputs)
    sequences = op.outer_seqs(inputs)
    if any(len(sequence) < inputs[0] for sequence in sequences):
        raise EvaluationError("The model has a scan with more steps than one of its sequences.")
    for t in range(inputs[0]):
        items = [sequence[t, ...] for sequence in sequences]
        lagged = [
            np.asarray(past[lag]) for past, own in zip(traced, taps, strict=False) for lag in own
        ]
        arguments = [*items, *lagged, *untraced, *op.outer_non_seqs(inputs)]
        results = outer.inner(op.inner_inputs, op.inner_outputs, arguments)
        for past, result in zip(traced, results, strict=False):
            past.append(result)
        untraced = results[len(traced) : len(traced) + len(untraced)]
        if op.info.as_while and results[-1]:
            break
    return [*map(np.array, traced), *untraced]
