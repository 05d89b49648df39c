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
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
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
_EXPONENTIALS = ("Exp", "Exp2", "Expm1", "Softplus", "Log1mexp", "Cosh", "Sinh")
_SIGMOIDS = ("Sigmoid", "Tanh", "Erf", "Erfc", "Erfcx", "ArcTan", "ArcSinh")
_FLAT_FAR_AWAY = (*_EXPONENTIALS, *_SIGMOIDS)
_DISTRIBUTION_FUNCTIONS = ("GammaInc", "GammaIncC", "BetaInc")
_WAVES = ("Sin", "Cos")
_SHAPES = ("Shape", "Shape_i")
# These are true, or false, only for an instant or for as long as nothing moves.
_POINT_TESTS = ("EQ", "NEQ", "IsNan", "IsInf", "Cast", "All", "Any")
# A higher power rises from next to nothing where its base nears 1, as an exponential does.
_STEEP_POWER = 8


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
        self._watch_bumps(copy)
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
            # The angle turns fast where the point passes near the origin.
            self.watched.append(Watched(Kind.DIVISOR, x**2 + inputs[1] ** 2))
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

    def _watch_bumps(self, node: Apply) -> None:
        """Watch the argument of a smooth operation that can be flat on both sides of a bump."""
        name, first, last = _name(node), node.inputs[0], node.inputs[-1]
        if name in _FLAT_FAR_AWAY:
            self.watched.append(Watched(Kind.EXPONENT, first))
        elif name in _DISTRIBUTION_FUNCTIONS:
            self.watched.append(Watched(Kind.EXPONENT, _standard_score(*node.inputs)))
        elif name in ("TrueDiv", "Reciprocal") and last in self.moving:
            self.watched.append(Watched(Kind.DIVISOR, last))
        elif name in ("Sqrt", "Log") and self._behind(first, ("Add",)):
            # As in √(x² + ε), which is |x| with its corner rounded.
            self.watched.append(Watched(Kind.DIVISOR, first))
        elif name == "Pow":
            self._watch_power(first, last)
        elif isinstance(node.op, OpFromGraph):
            self._watch_inside(node)

    def _watch_power(self, base: Variable, exponent: Variable) -> None:
        if exponent in self.moving:
            self.watched.append(Watched(Kind.EXPONENT, exponent * pt.log(abs(base) + 1e-300)))
            return
        if self._behind(base, _WAVES):
            self.watched.append(Watched(Kind.EXPONENT, exponent * (base**2 - 1) / 2))
            return
        number = _number(exponent)
        if number is None or np.any(np.abs(number) > _STEEP_POWER):
            self.watched.append(Watched(Kind.EXPONENT, exponent * (abs(base) - 1)))
        if number is None or np.any(number <= 0):
            is_watched = self._behind(base, ("Sub", "Add"))  # It divides, as (K + y) ** -1 does.
        else:
            is_watched = self._behind(base, ("Add",)) if np.any(number % 1) else []  # A root.
        if is_watched:
            self.watched.append(Watched(Kind.DIVISOR, base))

    def _watch_inside(self, node: Apply) -> None:
        """Watch the inner graph of a node that stays whole, such as a softmax."""
        outputs = Inliner().node(node, node.inputs)
        for inner in toposort(outputs, node.inputs):
            if not self.moving.isdisjoint(inner.inputs) and _name(inner) not in _SHAPES:
                self._watch_bumps(inner)
                self.moving.update(inner.outputs)

    def _behind(self, variable: Variable, names: Sequence[str]) -> list[Apply]:
        """List the moving operations of some kinds that a variable is computed from."""
        found = [one.owner for one in ancestors([variable]) if one.owner]
        return [node for node in found if _name(node) in names and self.moving & set(node.inputs)]


def _standard_score(*arguments: Variable) -> Variable:
    """Say how many sds the last argument of a gamma or beta CDF lies from the mean."""
    if len(arguments) == 2:
        shape, x = arguments
        return (x - shape) / pt.sqrt(shape)
    a, b, x = arguments
    return ((a + b) * x - a) * pt.sqrt((a + b + 1) / (a * b))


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
