"""What a model says about new values outside their own distribution, which simulation would miss."""

from collections.abc import Collection, Iterable

import numpy as np
from pymc.distributions.transforms import _default_transform
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.subtensor import Subtensor

from pymc_confreg.binding.graph import ModelGraph, is_row_by_row
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.compilation.settings import value_inputs
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.forecasting.longer import refusal
from pymc_confreg.forecasting.patterns import find_pattern

_AS_A_DISTRIBUTION = "Write it as a distribution, such as pm.GaussianRandomWalk or pm.Truncated."


def check_other_terms(
    graph: ModelGraph, values: Reference, fresh: Collection[Variable], read: Collection[Variable]
) -> list[str]:
    """Refuse each other term of the log-density that would touch the new rows of ``fresh``.

    ``read`` has the flat variables that the simulation itself uses. Return notes on what is let be.
    """
    model, notes = graph.model, []
    for variable in graph.free.intersection(fresh):
        transform = model.rvs_to_transforms.get(variable)
        default = _default_transform(variable.owner.op, variable)
        if transform is not None and type(transform) is not type(default):
            raise refusal(
                variable.name,
                f"its transform, {type(transform).__name__}, restricts its values, and new ones "
                f"would ignore that. {_AS_A_DISTRIBUTION}",
            )
    for potential in model.potentials:
        term = graph.flat(potential)
        touched = _touched(graph, values, term, fresh)
        if touched and not _is_a_likelihood(graph, values, term, touched, read):
            raise ModelError(
                f"The Potential {potential.name!r} reweights {listing(_names(touched))}, which "
                f"simulation of new rows cannot do. {_AS_A_DISTRIBUTION} If it is a likelihood, "
                "write it with pm.CustomDist and observed=."
            )
        if touched:
            notes.append(
                f"The Potential {potential.name!r} is a likelihood of the fitted rows only."
            )
    for variable in model.observed_RVs:
        observations = values(variable)
        if variable in fresh or not observations.size or np.ptp(observations * 1.0):
            continue
        mean = value_inputs(graph.definition(variable).owner)[:1]
        touched = {one for term in mean for one in _touched(graph, values, term, fresh)}
        shared = [one for one in read if one is not mean[0]] if touched else []
        if touched and not is_row_by_row(mean[0], touched, shared):
            raise ModelError(
                f"{variable.name!r} observes one constant, and so acts as a penalty on "
                f"{listing(_names(touched))} that new rows would ignore. {_AS_A_DISTRIBUTION}"
            )
    return notes


def _names(variables: Iterable[Variable]) -> list[str]:
    return sorted(variable.name for variable in variables)


def _touched(
    graph: ModelGraph, values: Reference, term: Variable, fresh: Collection[Variable]
) -> set[Variable]:
    """Find the variables of which a term reads more than a fixed early row."""
    upstream = graph.upstream([term])
    readers = [v.owner for v in upstream if v.owner and v not in graph.leaves]
    touched = {term} & set(fresh)
    for node in readers:
        if not _takes_first_row(node, values):
            touched.update(source for source in value_inputs(node) if source in fresh)
    return touched


def _takes_first_row(node: Apply, values: Reference) -> bool:
    is_index = isinstance(node.op, Subtensor) and node.op.idx_list == (0,)
    return is_index and node.inputs[0].ndim == 1 and values(node.inputs[1]) == 0


def _is_a_likelihood(
    graph: ModelGraph,
    values: Reference,
    term: Variable,
    touched: Collection[Variable],
    read: Collection[Variable],
) -> bool:
    """Tell whether a term weighs each row against a measurement that only the term reads."""
    lengths = {length for variable in touched for length in values.shape(variable)}
    own = [v for v in graph.upstream([term]) if v.owner is None and v not in read]
    arrays = [values(v) for v in own if lengths & set(values.shape(v))]
    has_measurements = any(find_pattern(np.ravel(array), 1, None) is None for array in arrays)
    return has_measurements and is_row_by_row(term, touched, read)
