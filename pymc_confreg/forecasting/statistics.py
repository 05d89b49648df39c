"""Values that a model computes from all of its rows, such as a covariate's mean."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.scalar import basic as scalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Max, Min, Sum

from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.compilation.settings import value_inputs
from pymc_confreg.errors import listing

# These do not grow with the number of rows, so new rows can be held against the fitted ones.
SCALES = ("mean", "sd", "minimum", "maximum")


@dataclass(frozen=True)
class Statistic:
    """A variable with no axis along the rows that is computed from one that has.

    Its ``kind`` is one of ``SCALES``, "sum", or "summary" for any other.
    """

    variable: Variable
    kind: str
    names: tuple[str, ...]
    is_of_data: bool

    def __str__(self) -> str:
        return f"the {self.kind} of {listing(self.names) if self.names else 'a fixed array'}"


def find_statistics(
    graph: ModelGraph,
    roots: Sequence[Variable],
    along_rows: Collection[Variable],
    values: Reference,
) -> list[Statistic]:
    """List the statistics behind some flat variables, but not those inside a statistic of data."""
    found = []

    def inputs(variable: Variable) -> list[Variable]:
        if variable in graph.leaves or variable.owner is None:
            return []
        if variable not in along_rows and (kind := _kind(variable, along_rows, values)):
            names = tuple(sorted(source.name for source in graph.sources([variable])))
            found.append(Statistic(variable, kind, names, graph.is_computed_from_data(variable)))
            if found[-1].is_of_data:
                return []
            if kind in ("mean", "sd"):
                return list(_total_behind(variable)[0].owner.inputs)
        return value_inputs(variable.owner)

    list(walk(roots, inputs))
    return found


def find_lengths(
    graph: ModelGraph, roots: Sequence[Variable], skipped: Collection[Variable]
) -> list[Variable]:
    """List the lengths that enter arithmetic, as in ``t / t.shape[0]``, outside ``skipped``."""

    def inputs(variable: Variable) -> list[Variable]:
        if variable in graph.leaves or variable.owner is None:
            return []
        if variable in skipped:
            return [] if graph.is_computed_from_data(variable) else [_total_behind(variable)[0]]
        return value_inputs(variable.owner)

    def is_length(variable: Variable) -> bool:
        is_single = _kind_of(variable) == "i" and all(variable.type.broadcastable)
        return is_single and not graph.sources([variable])

    floats = [variable for variable in walk(roots, inputs) if _kind_of(variable) == "f"]
    arithmetic = [one for one in floats if one.owner and isinstance(one.owner.op, Elemwise)]
    return [source for one in arithmetic for source in inputs(one) if is_length(source)]


def _kind_of(variable: Variable) -> str:
    return np.dtype(getattr(variable.type, "dtype", object)).kind


def kept_note(statistics: Sequence[Statistic]) -> list[str]:
    """Say which statistics keep their fitted values."""
    words = list(dict.fromkeys(str(one) for one in statistics if one.kind != "summary"))
    return [f"These keep their fitted values: {'; '.join(words)}."] if words else []


def _kind(variable: Variable, along_rows: Collection[Variable], values: Reference) -> str | None:
    op = variable.owner.op
    total, factors = _total_behind(variable)
    if factors and total.owner and isinstance(total.owner.op, Sum):
        (terms,) = total.owner.inputs
        count = np.size(values(terms)) / max(np.size(values(total)), 1)
        divisor = np.prod([np.ravel(values(factor))[0] ** power for factor, power in factors])
        if terms in along_rows and np.isclose(divisor, [count, count - 1], rtol=1e-6).any():
            return "sd" if _is(terms, scalar.Pow, scalar.Sqr) else "mean"
    if not any(source in along_rows for source in value_inputs(variable.owner)):
        return None
    if isinstance(op, Max | Min):
        return "maximum" if isinstance(op, Max) else "minimum"
    is_sum = isinstance(op, CAReduce) or isinstance(getattr(op, "core_op", op), Dot)
    return "sum" if is_sum and variable.dtype != "bool" else "summary"


def _total_behind(variable: Variable) -> tuple[Variable, list[tuple[Variable, int]]]:
    """Strip divisions and products by single numbers. Return the rest, and each number's power."""
    factors = []
    while node := variable.owner:
        is_scaled = len(node.inputs) == 2 and all(
            getattr(node.inputs[1].type, "broadcastable", [0])
        )
        if is_scaled and _is(variable, scalar.TrueDiv, scalar.Mul):
            factors.append((node.inputs[1], 1 if _is(variable, scalar.TrueDiv) else -1))
        elif not (isinstance(node.op, DimShuffle | TypeCastingOp) or _is(variable, scalar.Cast)):
            break
        variable = node.inputs[0]
    return variable, factors


def _is(variable: Variable, *kinds: type) -> bool:
    return bool(variable.owner) and isinstance(getattr(variable.owner.op, "scalar_op", None), kinds)
