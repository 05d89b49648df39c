"""Each way in which trajectories would silently not follow the posterior, as a refusal."""

from collections.abc import Collection, Sequence

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, walk
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp

from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.compilation.graph import Value
from pymc_confreg.compilation.settings import value_inputs
from pymc_confreg.errors import ModelError, listing


def require_draws(bound: BoundModel, values: Sequence[Value], allowed: Collection[str]) -> None:
    """Refuse to draw a free variable from its prior, unless it is ``allowed``."""
    drawn = [variable.name for variable in bound.drawn(values) if variable in bound.graph.free]
    missing = [name for name in drawn if name not in allowed]
    if not missing:
        return
    stored = [str(name) for name in bound.posterior]
    transformed = [name for name in stored if name.endswith("__") and name.startswith((*missing,))]
    only = f", only the transformed {listing(transformed)}" if transformed else ""
    raise ModelError(
        f"The trace has no {listing(missing)}{only}, so it would be drawn from its prior. The "
        f"trace has {listing(stored)}. Pass the trace of this model or, if it is new to the "
        f"forecast, sample_vars={missing}."
    )


def refuse_restarts(bound: BoundModel, values: Sequence[Value]) -> None:
    """Refuse to draw an observed time series from its start, unless that is asked for."""
    graph = bound.graph
    for variable in bound.drawn(values):
        is_replicated = variable in graph.observed and variable.name not in bound.redrawn
        if is_replicated and _is_a_series(graph, variable):
            raise ModelError(
                f"{variable.name!r} is a time series, and would restart from its initial "
                "distribution. Pass steps= to forecast it, or "
                f"sample_vars=[{variable.name!r}] to replicate it from the start."
            )


def _is_a_series(graph: ModelGraph, variable: Variable) -> bool:
    if graph.series_axis(variable) is not None:
        return True
    noisy = graph.noisy([graph.definition(variable)])
    return any(_carries_a_state(one.owner.op) for one in noisy)


def _carries_a_state(op: object) -> bool:
    if isinstance(op, Scan):
        return bool(op.info.n_sit_sot or op.info.n_mit_sot) and not op.info.as_while
    return isinstance(op, CumOp)


def refuse_stale_draws(
    bound: BoundModel,
    values: Sequence[Value],
    changed: Collection[Variable],
    kept: Collection[Variable] = (),
) -> None:
    """Refuse draws whose prior reads something that has ``changed``, or that is drawn anew.

    What is read only through the flat variables in ``kept`` keeps its fitted effect.
    """
    graph = bound.graph
    names = {graph.root(variable.name): variable.name for variable in changed}
    names |= {variable: variable.name for variable in bound.drawn(values)}

    def inputs(variable: Variable) -> list[Variable]:
        is_end = variable in graph.leaves or variable in kept or variable.owner is None
        return [] if is_end else value_inputs(variable.owner)

    for variable in filter(bound.reads_trace, bound.used(values).values() if names else ()):
        parents = walk([graph.definition(variable)], inputs)
        if stale := sorted(names[parent] for parent in parents if parent in names):
            raise ModelError(
                f"The draws of {variable.name!r} were made for other values of {listing(stale)}. "
                f"Add {variable.name!r} to sample_vars to draw it afresh, or pass steps= to "
                "continue it."
            )


def refuse_potentials(bound: BoundModel, values: Sequence[Value]) -> None:
    """Refuse a Potential on a free variable that is drawn anew."""
    drawn = bound.graph.free.intersection(bound.drawn(values))
    for potential in bound.model.potentials:
        if weighted := [one.name for one in ancestors([potential]) if one in drawn]:
            raise ModelError(
                f"The Potential {potential.name!r} reweights {listing(weighted)}, which forward "
                "simulation cannot do. Sample it with pm.sample and pass that trace."
            )
