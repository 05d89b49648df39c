"""New values of observed variables, which forward simulation cannot be conditioned on."""

from collections.abc import Collection, Mapping, Sequence

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_confreg.arrays import is_placeholder
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.errors import ModelError, listing


def refuse_other_evidence(
    graph: ModelGraph, names: Sequence[str], given: Mapping[str, object], own: Collection[Variable]
) -> None:
    """Refuse ``given`` observations of another variable that would bear on those asked for.

    ``own`` has the random variables behind those that differ from row to row.
    """
    model = graph.model
    asked = {model[name] for name in names}
    outcomes = {v for v in model.observed_RVs if not asked.isdisjoint(ancestors([v]))}

    def given_for(variables: Collection[Variable]) -> list[str]:
        data = graph.sources(map(graph.observations, variables))
        return sorted(one.name for one in data & graph.data if one.name in given)

    for_outcomes = given_for(outcomes)
    are_real = [not is_placeholder(given[name]) for name in for_outcomes]
    for variable in model.observed_RVs:
        is_related = variable in own or not set(own).isdisjoint(ancestors([variable]))
        data = [name for name in given_for([variable]) if name not in for_outcomes]
        if not (is_related and data):
            continue
        # Values of a kind with those given for the outcome are placeholders, or a test set.
        if for_outcomes and (any(are_real) or all(is_placeholder(given[name]) for name in data)):
            continue
        raise ModelError(
            f"{listing(data)} holds observations of {variable.name!r}. Simulation draws that "
            f"variable anew, so its new values would not bear on {listing(names)}. To set it, pass "
            f"pm.do(model, {{{variable.name!r}: ...}}); to learn from it, fit the model with "
            "these rows; to ignore it, leave it out."
        )
