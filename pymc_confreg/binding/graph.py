"""A PyMC model as flat graphs, whose inputs are its random variables and its data."""

from collections.abc import Collection, Iterable

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from pymc_confreg.binding.kinds import time_axis
from pymc_confreg.compilation.inlining import Inliner, copied, downstream, draws_by_rejection
from pymc_confreg.compilation.settings import value_inputs

_ROW_BY_ROW = (Elemwise, DimShuffle, CAReduce, CheckAndRaise, TypeCastingOp, Alloc, MakeVector)


class ModelGraph:
    """The structure of a model, with no values.

    Attributes
    ----------
    data, free, observed : set of Variable
        A variable whose observations have gaps is one of ``observed``, as it was written.
    leaves : set of Variable
        All three together.
    """

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        self.gappy = {
            variable: _without_gaps(variable, model[f"{variable.name}_observed"])
            for variable in model.deterministics
            if {f"{variable.name}_observed", f"{variable.name}_unobserved"}
            <= model.named_vars.keys()
        }
        self.data = {variable for variable in model.data_vars if variable.owner is None}
        self.free = set(model.free_RVs)
        self.observed = {*model.observed_RVs, *self.gappy}
        self.random = self.free | self.observed
        self.leaves = self.random | self.data
        self.flat = Inliner(self.leaves)
        self._definitions: dict[Variable, Variable] = {}

    def dims(self, name: str) -> tuple[str, ...]:
        """Return a variable's dimensions, "" for each that has no name."""
        dims = self.model.named_vars_to_dims.get(name) or [None] * self.model[name].ndim
        return tuple(dim or "" for dim in dims)

    def root(self, name: str) -> Variable:
        """Return a random variable itself, and any other variable in flat form."""
        variable = self.model[name]
        return variable if variable in self.leaves else self.flat(variable)

    def definition(self, variable: Variable) -> Variable:
        """Return the flat graph that draws a random variable. A time series stays one node."""
        if variable not in self._definitions:
            written = self.gappy.get(variable, variable)
            if self.series_axis(variable) is None:
                self._definitions[variable] = self.flat.definition(written)
            else:
                node = copied(written.owner, [self.flat(v) for v in written.owner.inputs])
                self._definitions[variable] = node.outputs[written.index]
        return self._definitions[variable]

    def formula(self, variable: Variable) -> Variable:
        """Return the definition of a random variable, and anything else as it is."""
        return self.definition(variable) if variable in self.random else variable

    def series_axis(self, variable: Variable) -> int | None:
        """Return the axis of time, if a variable is a time series with a rule of its own."""
        written = self.gappy.get(variable, variable)
        return time_axis(written.owner.op, written) if written.owner else None

    def observations(self, variable: Variable) -> Variable:
        """Return the flat graph of an observed variable's values, imputed ones included."""
        if variable in self.gappy:
            return self.flat.definition(variable)
        return self.flat(self.model.rvs_to_values[variable])

    def outcome_data(self) -> set[Variable]:
        """Find the ``pm.Data`` from which observations are taken."""
        return self.data & self.sources(map(self.observations, self.model.observed_RVs))

    def upstream(self, variables: Iterable[Variable]) -> list[Variable]:
        """List flat variables and all whose entries reach them, back to the leaves."""

        def inputs(variable: Variable) -> list[Variable]:
            if variable in self.leaves or variable.owner is None:
                return []
            return value_inputs(variable.owner)

        return list(walk(variables, inputs))

    def sources(self, variables: Iterable[Variable]) -> set[Variable]:
        """Find the random variables and data whose entries reach some flat variables."""
        return self.leaves.intersection(self.upstream(variables))

    def noisy(self, variables: list[Variable]) -> set[Variable]:
        """Find the flat variables that hold noise which is no variable of the model."""
        drawn = [
            variable
            for variable in ancestors(variables, self.leaves)
            if variable not in self.leaves and variable.owner and _draws(variable)
        ]
        return downstream(
            drawn, variables, self.leaves, lambda node: not isinstance(node.op, Shape | Shape_i)
        )

    def is_computed_from_data(self, variable: Variable) -> bool:
        """Tell whether a flat variable is the same in every draw."""
        if not self.random.isdisjoint(self.sources([variable])):
            return False
        return variable not in self.noisy([variable])


def is_row_by_row(
    term: Variable, variables: Collection[Variable], blockers: Collection[Variable] = ()
) -> bool:
    """Tell whether, back to ``blockers``, a term only adds up functions of single rows."""
    reached = downstream(variables, [term], passes=lambda node: bool(value_inputs(node)))
    own = [one for one in ancestors([term], blockers) if one in reached and one not in blockers]
    computed = [one.owner.op for one in own if one not in variables]
    return all(isinstance(op, _ROW_BY_ROW) for op in computed)


def _draws(variable: Variable) -> bool:
    op = variable.owner.op
    if (
        isinstance(op, RandomVariable)
        or draws_by_rejection(op)
        or time_axis(op, variable) is not None
    ):
        return True
    return any(isinstance(source.type, RandomType) for source in variable.owner.inputs)


def _without_gaps(joined: Variable, observed: Variable) -> Variable:
    """Recover the distribution that PyMC split into its observed and missing entries."""
    if isinstance(observed.owner.op, PartialObservedRV):
        return observed.owner.inputs[0]
    update = joined
    while not isinstance(update.owner.op, AdvancedIncSubtensor):
        update = update.owner.inputs[0]
    template = update.owner.inputs[0].owner.inputs[0]
    op, parameters = observed.owner.op, []
    for parameter, core in zip(observed.owner.inputs[2:], op.ndims_params, strict=True):
        is_masked = parameter.owner and isinstance(parameter.owner.op, AdvancedSubtensor)
        shared = parameter.ndim > core and parameter.broadcastable[0]
        parameters.append(
            parameter.owner.inputs[0]
            if is_masked and not (shared and parameter.owner.inputs[1].dtype != "bool")
            else parameter
        )
    size = tuple(template.shape)[: template.ndim - op.ndim_supp]
    return op(*parameters, size=size, rng=pt.random.shared_rng(seed=None), return_next_rng=True)[1]


def is_set_by_do(variable: Variable) -> bool:
    """Tell data that ``pm.do`` made from ``pm.Data``. Only PyTensor's note of its origin shows it."""
    origins = getattr(variable.tag, "trace", [])
    return any(frames and frames[-1][2] == pm.do.__name__ for frames in origins)
