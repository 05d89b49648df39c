"""PyTensor's stabilising rewrites, such as log(1 + eˣ) to softplus, applied as a graph is walked.

Rewriting a whole model would take seconds, and would replace variables that are known by their
identity. So only the arithmetic around an exponential or the like is cut out, as a *formula* of the
rest. PyTensor rewrites each distinct formula once. This module holds no rewrite of its own.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.compile import optdb
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.tensor import special
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.tensor.type import TensorType

from pymc_confreg.compilation.walking import Walk

# Functions that overflow or round to a limit, and so lose what later arithmetic needs.
_SATURATING = (ps.Exp, ps.Expm1, ps.Sigmoid, ps.Erf, ps.Erfc, ps.Ive, ps.Kve, special.Softmax)
_LOGARITHMS = (ps.Log, ps.Log1p)
_QUOTIENTS = (ps.TrueDiv, ps.Reciprocal)
_SUMS = (ps.Add, ps.Sub)
_COPIES = (ps.Identity, ViewOp)
_ARITHMETIC = (
    *(*_SUMS, *_QUOTIENTS, *_COPIES, ps.Mul, ps.Neg, ps.Abs, ps.Sqr, ps.Sqrt, ps.Pow, ps.Cast),
    *(DimShuffle, Sum, Subtensor, AdvancedSubtensor),
)
# In nodes. Without limits, a model unrolled in a Python loop would be rewritten at every step.
_LARGEST_FORMULA = 64
_LARGEST_PRODUCT = 8
# A saturating function, perhaps negated or given more axes.
_BARE = 2
# Rewrites look for these. Other numbers are arguments, so that formulas differing in them are one.
_KNOWN_NUMBERS = (0.5, 1, 2)


class Formula(NamedTuple):
    """A graph from ``inputs`` to one output."""

    inputs: Sequence[Variable]
    output: Variable


class StableWalk[T](Walk[T]):
    """A walk that computes the stable form of a node, where PyTensor knows one.

    Attributes
    ----------
    sizes : dict of Variable to int
        The number of nodes in the formula of each variable that has one; 0 for plain numbers.
        A variable that something stands in for has none, so no rewrite looks behind it.
    """

    stabilises = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sizes: dict[Variable, int] = {}
        self.constants: set[Variable] = set()

    def plain(self, given: dict[Variable, T]) -> StableWalk[T]:
        """Return a new walk of this kind, with nothing but ``given`` to stand in."""
        raise NotImplementedError

    def branch(self, given: dict[Variable, T]) -> StableWalk[T]:
        """Return a walk that goes on from all that this one has done, with more that is given."""
        other = self.plain(self.known | given)
        other.nodes = dict(self.nodes)
        other.sizes = dict(self.sizes)
        other.constants = set(self.constants)
        return other

    def read(self, variable: Variable) -> T:
        """Handle a leaf, and note it if a rewrite may rely on its value."""
        if isinstance(variable, Constant):
            self.constants.add(variable)
            if isinstance(variable.type, TensorType) and np.size(variable.data) == 1:
                self.sizes[variable] = 0
        return super().read(variable)

    def outputs(self, node: Apply, inputs: list[T]) -> Sequence[T]:
        """Handle a node, or its stable form."""
        if self.stabilises and self._note(node):
            arguments: list[Variable] = []
            if formula := _stable_form(self._term(node, arguments)):
                values = (self.known[argument] for argument in arguments)
                walk = self.plain(dict(zip(formula.inputs, values, strict=True)))
                # The stable form of a log-sum-exp has another one inside.
                walk.stabilises = False
                return [walk.resolve(formula.output)]
        return super().outputs(node, inputs)

    def _note(self, node: Apply) -> bool:
        """Record the size of a node's formula. Tell whether that formula may be unstable."""
        kind = _kind(node.op)
        if isinstance(kind, _SATURATING):
            self.sizes[node.outputs[0]] = 1
            return False
        if not isinstance(kind, _ARITHMETIC + _LOGARITHMS):
            return False
        sizes = [self.sizes.get(source) for source in node.inputs]
        parts = [size for size in sizes if size]
        total = 1 + sum(parts)
        if total > _LARGEST_FORMULA:
            return False
        if isinstance(kind, _LOGARITHMS):
            return bool(parts) or self._is_shifted(node.inputs[0])
        if parts:
            self.sizes[node.outputs[0]] = total
        elif self._is_number(node):
            self.sizes[node.outputs[0]] = 0
        if isinstance(kind, _QUOTIENTS):
            return bool(sizes[-1])
        if isinstance(kind, _SUMS):
            return 0 in sizes and bool(parts) and total <= 1 + _BARE
        return isinstance(kind, ps.Mul) and len(parts) > 1 and total <= _LARGEST_PRODUCT

    def _is_number(self, node: Apply) -> bool:
        """Tell whether a node only casts, negates or reshapes a number."""
        return node.nin == 1 and self.sizes.get(node.inputs[0]) == 0

    def _is_computed(self, variable: Variable) -> bool:
        return variable.owner in self.nodes

    def _is_shifted(self, variable: Variable) -> bool:
        """Tell whether a variable is something plus a number, as in log(1 + x)."""
        if not (self._is_computed(variable) and isinstance(_kind(variable.owner.op), _SUMS)):
            return False
        return any(self.sizes.get(source) == 0 for source in variable.owner.inputs)

    def _term(
        self, node: Apply, arguments: list[Variable], is_factor: bool = False
    ) -> tuple[Any, ...]:
        """Describe a formula in a form that can be hashed, and list what it is a function of.

        ``is_factor`` holds in a product under a logarithm, which is split if numbers are positive.
        """
        kind = _kind(node.op)
        is_logarithm = isinstance(kind, _LOGARITHMS)
        is_factor = is_logarithm or (is_factor and not isinstance(kind, _SUMS))
        terms = []
        for source in node.inputs:
            is_part = source in self.sizes or (is_logarithm and self._is_shifted(source))
            if isinstance(kind, _SATURATING):
                term = self._signed_argument(source, arguments)
            elif is_part and source.owner:
                term = self._term(source.owner, arguments, is_factor)
            elif is_part and (is_factor or abs(source.data.item()) in _KNOWN_NUMBERS):
                term = (_Number(source.type, source.data.item()),)
            else:
                term = self._argument(source, arguments)
            terms.append(term)
        return terms[0] if isinstance(kind, _COPIES) else (node.op, *terms)

    def _signed_argument(self, variable: Variable, arguments: list[Variable]) -> tuple[Any, ...]:
        """Keep a minus sign in the formula, since rewrites pair exp(x) with sigmoid(-x)."""
        if self._is_computed(variable) and isinstance(_kind(variable.owner.op), ps.Neg):
            return (variable.owner.op, self._argument(variable.owner.inputs[0], arguments))
        return self._argument(variable, arguments)

    def _argument(self, variable: Variable, arguments: list[Variable]) -> tuple[Any, ...]:
        same = (i for i, other in enumerate(arguments) if self._are_equal(variable, other))
        number = next(same, len(arguments))
        if number == len(arguments):
            arguments.append(variable)
        kind = variable.type
        if isinstance(kind, TensorType):
            # Static lengths are those of the fit, so no rewrite may rely on them.
            kind = kind.clone(shape=[1 if one else None for one in kind.broadcastable])
        return (_Argument(number, kind),)

    def _are_equal(self, first: Variable, second: Variable) -> bool:
        """Tell whether an expression was written twice, as in exp(a * x) / (1 + exp(a * x))."""
        pending = [(first, second)]
        for _ in range(_LARGEST_FORMULA):
            if not pending:
                return True
            a, b = pending.pop()
            if a is b or ({a, b} <= self.constants and a.equals(b)):
                continue
            if not (self._is_computed(a) and self._is_computed(b)):
                return False
            # Nodes with several outputs include all that are random.
            if a.owner.op != b.owner.op or a.owner.nout > 1 or a.owner.nin != b.owner.nin:
                return False
            pending += zip(a.owner.inputs, b.owner.inputs, strict=True)
        return False


class _Argument(NamedTuple):
    number: int
    type: Any


class _Number(NamedTuple):
    type: TensorType
    value: float


def _kind(op: Op) -> Any:
    return op.scalar_op if isinstance(op, Elemwise) else op


@functools.cache
def _rewriters() -> list[Any]:
    """Return the stages of PyTensor's default mode that change formulas."""
    # That one only saves time, and makes a fused operation that has no rule.
    query = RewriteDatabaseQuery(include=["fast_run"], exclude=["local_pow_to_nested_squaring"])
    # Stabilising comes first too: a softmax that was written out must be found before it is split.
    stages = ("merge1", "stabilize", "canonicalize", "merge1.2", "stabilize", "specialize")
    found = [optdb[stage] for stage in stages]
    return [stage.query(query) if hasattr(stage, "query") else stage for stage in found]


@functools.lru_cache(maxsize=1024)
def _stable_form(term: tuple[Any, ...]) -> Formula | None:
    """Rewrite a formula. None if its functions stay the same, and only arithmetic is reordered."""
    inputs: dict[int, Variable] = {}

    def build(head: Any, *terms: tuple[Any, ...]) -> Variable:
        if isinstance(head, _Argument):
            return inputs.setdefault(head.number, head.type())
        if isinstance(head, _Number):
            data = np.full((1,) * head.type.ndim, head.value, head.type.dtype)
            return head.type.make_constant(data)
        return head.make_node(*(build(*own) for own in terms)).outputs[0]

    output = build(*term)
    graph = FunctionGraph(list(inputs.values()), [output], clone=False)
    merge, *stages = _rewriters()
    merge.rewrite(graph)
    before = _functions(graph)
    for stage in stages:
        stage.rewrite(graph)
    return None if _functions(graph) == before else Formula(graph.inputs, graph.outputs[0])


def _functions(graph: FunctionGraph) -> Counter[tuple[type, bool]]:
    """Count the functions that are no arithmetic, and note which are of a bare argument."""
    return Counter(
        (type(_kind(node.op)), node.inputs[-1] in graph.inputs)
        for node in graph.apply_nodes
        if isinstance(_kind(node.op), _SATURATING + _LOGARITHMS)
    )
