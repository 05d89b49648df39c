"""Cutting a field's graph at its switches, and finding where a narrow bump could hide in it.

Each comparison, floor and the like of a quantity that moves with y or t becomes an input, its
*mode*. With the modes held, what is left is smooth, so a solver can step over a switch and then
look for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from pymc_confreg.compilation.inlining import Inliner, copied
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.compilation.walking import Walk
from pymc_confreg.errors import ModelError
from pymc_confreg.ode.events import Kind

# Operations by the names of their classes.
_COMPARISONS = ("GT", "LT", "GE", "LE")
_ROUNDINGS = ("Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero")
_JUMPS = (*_COMPARISONS, *_ROUNDINGS, "Sign", "Mod", "IntDiv", "SearchsortedOp", "Argmax")
_KINKS = ("Abs", "Maximum", "Minimum", "Clip", "Max", "Min", "ArcTan2")
_FLAT_FAR_AWAY = ("Exp", "Exp2", "Expm1", "Sigmoid", "Softplus", "Tanh", "Cosh", "Erf", "Erfc")
_WAVES = ("Sin", "Cos")
_SHAPES = ("Shape", "Shape_i")
# These are true, or false, only for an instant or for as long as nothing moves.
_POINT_TESTS = ("EQ", "NEQ", "IsNan", "IsInf", "Cast", "All", "Any")


class Watched(NamedTuple):
    """A quantity for the solver to watch. If it is a switch's, it has a ``mode``."""

    kind: Kind
    quantity: Variable
    mode: Variable | None = None


def _name(node: Apply) -> str:
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    return type(op.scalar_op if isinstance(op, Elemwise) else op).__name__


def _is_real(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", "").startswith("float")


def _has_jumps(op: HasInnerGraph) -> bool:
    nodes = {one.owner for one in ancestors(op.inner_outputs) if one.owner}
    return any(
        _has_jumps(node.op)
        if isinstance(node.op, HasInnerGraph)
        else _name(node) in _JUMPS and _is_real(node.inputs[0])
        for node in nodes
    )


class _Opener(Inliner):
    """Writes out the inner graphs that have jumps. Others keep their own stable derivatives."""

    def node(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, OpFromGraph) and _has_jumps(node.op):
            return super().node(node, inputs)
        return copied(node, inputs).outputs


class Cutter(Walk[Variable]):
    """Copies a field's graph with modes in place of its switches.

    Attributes
    ----------
    watched : list of Watched
        Each after those whose modes it is computed from.
    moving : set of Variable
        What changes with y or t while the modes are held.
    """

    def __init__(
        self, y: Variable, t: Variable, shape_of: Callable[[Variable], Sequence[int]]
    ) -> None:
        super().__init__()
        self.y, self.t, self.shape_of = y, t, shape_of
        self.watched: list[Watched] = []
        self.moving = {y, t}

    def cut(self, rate: Variable) -> Variable:
        """Return the rate with its modes as inputs."""
        held = self(_Opener()(rate))
        waves = {node for one in self.watched for node in self._behind(one.quantity, _WAVES)}
        for node in sorted(waves, key=lambda node: node.outputs[0].auto_name):
            self.watched.append(Watched(Kind.PHASE, node.inputs[0]))
        return held

    def leaf(self, variable: Variable) -> Variable:
        """Keep an input."""
        return variable

    def node(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        """Copy a node, or put modes in its place."""
        name = _name(node)
        copy = copied(node, inputs)
        if self.moving.isdisjoint(inputs) or name in _SHAPES:
            return copy.outputs
        is_whole = not all(map(_is_real, node.outputs))
        is_truncation = name == "Cast" and is_whole and node.outputs[0].dtype != "bool"
        if (name in _JUMPS and name != "Argmax") or is_truncation:
            held = self._held("Trunc" if is_truncation else name, node, inputs)
            if name == "Mod":
                self.moving.add(held := held.astype(node.outputs[0].dtype))
            return [held.astype(node.outputs[0].dtype)]
        if name in _KINKS and not is_whole:
            held = self._branch(name, node, inputs).astype(node.outputs[0].dtype)
            self.moving.add(held)
            return [held]
        if is_whole and name in _POINT_TESTS:
            self._refuse_instants(name, inputs)
            return copy.outputs
        if isinstance(node.op, HasInnerGraph) and _has_jumps(node.op):
            raise _unlocatable(f"a comparison or rounding inside {node.op}")
        if is_whole and not isinstance(node.op, HasInnerGraph):
            raise _unlocatable(f"{node.op} of the state or the time")
        self._watch_bumps(name, inputs[0], inputs[-1])
        outputs = [_with_finite_slopes(copy)] if name in ("Pow", "Sqrt") else copy.outputs
        self.moving.update(outputs)
        return outputs

    def _mode(self, kind: Kind, quantity: Variable, shape: Sequence[int]) -> Variable:
        mode = pt.tensor(dtype="float64", shape=tuple(shape))
        self.watched.append(Watched(kind, pt.broadcast_to(quantity, shape).astype("float64"), mode))
        return mode

    def _held(self, name: str, node: Apply, inputs: list[Variable]) -> Variable:
        """Write a jump in terms of new modes."""
        shape = self.shape_of(node.outputs[0])
        a, b = inputs[0], inputs[-1]

        def above(quantity: Variable) -> Variable:
            return self._mode(Kind.ABOVE, quantity, shape)

        def floor(quantity: Variable) -> Variable:
            return self._mode(Kind.FLOOR, quantity, shape)

        match name:
            case "GT" | "LT":
                return above(a - b if name == "GT" else b - a)
            case "GE" | "LE":
                return 1 - above(b - a if name == "GE" else a - b)
            case "Sign":
                return above(a) - above(-a)
            case "Floor":
                return floor(a)
            case "Ceil":
                return -floor(-a)
            case "Trunc":
                return pt.where(above(-a), -floor(-a), floor(a))
            case "IntDiv":
                return floor(a / b)
            case "Mod":
                return a - b * floor(a / b)
            case "SearchsortedOp":
                return self._position(node, inputs[0].flatten(), inputs[1], shape)
        return floor(a + 0.5)

    def _branch(self, name: str, node: Apply, inputs: list[Variable]) -> Variable:
        """Write an operation that has corners as a choice between smooth branches."""
        shape = self.shape_of(node.outputs[0])

        def larger(a: Variable, b: Variable) -> Variable:
            return pt.where(self._mode(Kind.ABOVE, a - b, shape), a, b)

        def smaller(a: Variable, b: Variable) -> Variable:
            return -larger(-a, -b)

        x = inputs[0]
        if name == "Abs":
            return larger(x, -x)
        if name == "Clip":
            return larger(smaller(x, inputs[2]), inputs[1])
        if name == "ArcTan2":
            angle, is_below = pt.arctan2(*inputs), self._mode(Kind.ABOVE, -x, shape)
            turns = pt.where(is_below, -1.0 * (angle > np.pi / 2), angle < -np.pi / 2)
            return angle + 2 * np.pi * turns
        if name in ("Max", "Min"):
            axes = range(x.ndim) if node.op.axis is None else node.op.axis
            count = int(np.prod([self.shape_of(node.inputs[0])[axis] for axis in axes]))
            rows = pt.moveaxis(x, list(axes), list(range(len(axes)))).reshape((count, *shape))
            inputs = [rows[i] for i in range(count)]
        return functools.reduce(larger if name.startswith("Max") else smaller, inputs)

    def _position(
        self, node: Apply, knots: Variable, x: Variable, shape: Sequence[int]
    ) -> Variable:
        """Count the knots that each value has passed."""
        op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
        n_knots = self.shape_of(node.inputs[0])[-1]
        gaps = x[..., None] - knots
        if op.side == "left":
            return self._mode(Kind.ABOVE, gaps, (*shape, n_knots)).sum(axis=-1)
        return n_knots - self._mode(Kind.ABOVE, -gaps, (*shape, n_knots)).sum(axis=-1)

    def _refuse_instants(self, name: str, inputs: list[Variable]) -> None:
        """Refuse ``t == 24``, which no step meets. A guard against t = 0 is another matter."""
        is_of_time = self.y not in ancestors([one for one in inputs if one in self.moving])
        numbers = [one.data for one in inputs if isinstance(one, Constant)]
        is_guard = self.t in inputs and bool(numbers) and not np.any(numbers[0])
        if name == "EQ" and is_of_time and not is_guard:
            raise ModelError(
                "f tests whether the time equals a value. That holds only for an instant, in which "
                "no rate changes anything. Give a dose with doses=, or compare with < and >."
            )

    def _watch_bumps(self, name: str, first: Variable, last: Variable) -> None:
        """Watch the argument of a smooth operation that can be flat on both sides of a bump."""
        if name in _FLAT_FAR_AWAY:
            self.watched.append(Watched(Kind.EXPONENT, first))
        elif name in ("TrueDiv", "Reciprocal") and last in self.moving:
            self.watched.append(Watched(Kind.DIVISOR, last))
        elif name == "Pow" and last in self.moving:
            self.watched.append(Watched(Kind.EXPONENT, last * pt.log(abs(first) + 1e-300)))
        elif name == "Pow" and self._behind(first, _WAVES):
            self.watched.append(Watched(Kind.EXPONENT, last * (first**2 - 1) / 2))
        elif name == "Pow" and self._may_divide(first, last):
            self.watched.append(Watched(Kind.DIVISOR, first))

    def _behind(self, variable: Variable, names: Sequence[str]) -> list[Apply]:
        """List the moving operations of some kinds that a variable is computed from."""
        found = [one.owner for one in ancestors([variable]) if one.owner]
        return [node for node in found if _name(node) in names and self.moving & set(node.inputs)]

    def _may_divide(self, base: Variable, exponent: Variable) -> bool:
        """Tell a power of a sum that may be negative, as in (K + y) ** -1."""
        is_positive = (number := _number(exponent)) is not None and bool(np.all(number > 0))
        return not is_positive and bool(self._behind(base, ("Sub", "Add")))


def _number(variable: Variable) -> Any:
    """Return the value of a variable that is computed from constants alone, or else None."""
    is_fixed = all(isinstance(one, Constant) for one in graph_inputs([variable]))
    return Reference()(variable) if is_fixed else None


def _with_finite_slopes(node: Apply) -> Variable:
    """Give a power of exactly 0 the slopes of its limit, or 0, where PyTensor's would be NaN."""
    base = node.inputs[0]
    exponent = node.inputs[1] if len(node.inputs) > 1 else pt.constant(0.5, dtype="float64")
    if (number := _number(exponent)) is not None and not np.any(number % 1):
        return node.outputs[0]
    is_zero = pt.eq(base, 0)
    safe = copied(node, [pt.where(is_zero, pt.ones_like(base), base), *node.inputs[1:]]).outputs[0]
    at_zero = pt.where(exponent < 0, np.inf, pt.eq(exponent, 0) + base * pt.eq(exponent, 1))
    return pt.where(is_zero, at_zero, safe).astype(node.outputs[0].dtype)


def _unlocatable(what: str) -> ModelError:
    return ModelError(
        f"f has {what}, whose jumps cannot be located, so a solver might step over them. Write it "
        "with comparisons, pt.where, pt.floor and the like, outside any scan."
    )
