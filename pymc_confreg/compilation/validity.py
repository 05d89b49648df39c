"""Which parameters a distribution allows, read from the checks in PyMC's log-density."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.abstract import _logprob
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import applys_between, graph_inputs
from pytensor.scan.op import Scan
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type_other import NoneConst

from pymc_confreg.compilation.stabilising import Formula


class Required(ps.Identity):
    """Marks a draw in a PyTensor graph, as :func:`graph.required` does in a lowered one."""


@functools.lru_cache(maxsize=256)
def allowed(op: Op, types: tuple[Any, ...]) -> Formula | None:
    """Return whether parameters of these types are valid, for each independent draw.

    None if PyMC states no condition on the parameters alone.
    """
    cores = [
        pt.tensor(dtype=kind.dtype, shape=(None,) * ndim)
        for kind, ndim in zip(types, op.ndims_params, strict=True)
    ]
    conditions = [
        condition.all() if condition.ndim else condition
        for condition in _conditions(op, cores)
        if _is_cheap_function_of(condition, cores)
    ]
    if not conditions:
        return None
    inputs = [kind() for kind in types]
    holds = functools.reduce(pt.and_, conditions)
    return Formula(inputs, vectorize_graph(holds, dict(zip(cores, inputs, strict=True))))


def _conditions(op: Op, parameters: Sequence[Variable]) -> Iterator[Variable]:
    dtype = op.inner_outputs[op.default_output].dtype if isinstance(op, OpFromGraph) else op.dtype
    value = pt.tensor(dtype=dtype, shape=(None,) * op.ndim_supp)
    try:
        with warnings.catch_warnings(action="ignore"):
            density = _logprob(op, [value], *_all_inputs(op, parameters))
    except Exception:
        # It has no density, or one that needs more than plain parameters: that of a mixture needs
        # its components, which are checked where they are drawn. A user's may raise anything.
        return
    for node in applys_between([], [density]):
        if isinstance(node.op, CheckParameterValue):
            for condition in node.inputs[1:]:
                yield from _terms(condition)


def _all_inputs(op: Op, parameters: Sequence[Variable]) -> list[Variable]:
    if not isinstance(op, OpFromGraph):
        return [pt.random.rng(), NoneConst, *parameters]
    own = dict(zip(_places(op), parameters, strict=True))
    return [own.get(i, variable) for i, variable in enumerate(op.inner_inputs)]


def _places(op: SymbolicRandomVariable) -> Sequence[int]:
    """Return the numbers of the inputs that are neither a generator nor the size."""
    (_, _, places), _ = op.get_input_output_type_idxs(op.extended_signature)
    return places


def _terms(condition: Variable) -> Iterator[Variable]:
    """Take apart the conjunction that ``check_parameters`` makes."""
    node = condition.owner
    if node and isinstance(node.op, All | MakeVector | pt.basic.ScalarFromTensor):
        for source in node.inputs:
            yield from _terms(source)
    else:
        yield condition


def _is_cheap_function_of(condition: Variable, parameters: Sequence[Variable]) -> bool:
    # A check that factors a matrix is left to the sampler, which does so too, and then fails.
    if any(isinstance(node.op, Blockwise) for node in applys_between([], [condition])):
        return False
    return all(isinstance(one, Constant) or one in parameters for one in graph_inputs([condition]))


def checked_outputs(op: OpFromGraph) -> list[Variable]:
    """Return the inner outputs of an operation. A draw is NaN where its parameters are invalid."""
    outputs = list(op.inner_outputs)
    if not _has_plain_parameters(op):
        return outputs
    parameters = [op.inner_inputs[i] for i in _places(op)]
    formula = allowed(op, tuple(parameter.type for parameter in parameters))
    if formula is None:
        return outputs
    holds = vectorize_graph(formula.output, dict(zip(formula.inputs, parameters, strict=True)))
    draw = outputs[op.default_output]
    fault = pt.switch(pt.shape_padright(holds, op.ndim_supp), 0.0, np.nan)
    # Whole numbers are lowered to floats, so the cast keeps the NaN.
    outputs[op.default_output] = Elemwise(Required())(draw + fault.astype(draw.dtype))
    return outputs


def _has_plain_parameters(op: OpFromGraph) -> bool:
    if not isinstance(op, SymbolicRandomVariable) or not op.extended_signature:
        return False
    draws = [output for output in op.inner_outputs if not isinstance(output.type, RandomType)]
    # The steps of a time series are checked one by one.
    is_series = any(isinstance(node.op, Scan) for node in op.fgraph.apply_nodes)
    return len(draws) == 1 and op.default_output is not None and not is_series
