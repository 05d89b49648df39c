"""Each forecast is held against PyTensor's own evaluation, at a few draws.

The longer model must reproduce the fitted past, which shows that it is the same model. And what
the simulation computes for the new rows must be what that longer model computes.
"""

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.comparing import disagreement
from pymc_confreg.compilation.graph import Varies
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.forecasting.continuation import Continuation, Witness
from pymc_confreg.forecasting.futures import describe
from pymc_confreg.forecasting.lags import as_table
from pymc_confreg.forecasting.longer import BY_HAND, LongerModel, past_of, refusal
from pymc_confreg.simulators.compiled import at_draws

DRAWS_CHECKED = 3


def check_past(longer: LongerModel, values: Reference) -> None:
    """Refuse a longer model in which the fitted rows have other parameters than in the fit."""
    wholes = {grown.whole for grown in longer.needed}
    for name, formula in longer.formulas:
        for parameter in () if formula in wholes else longer.parameters(formula):
            is_count = parameter.ndim == 0 and parameter.dtype.startswith("int")
            if not is_count and _change(longer, parameter, values):
                raise _other_past(longer, name, parameter, values)


def _change(longer: LongerModel, variable: Variable, values: Reference) -> str | None:
    """Say how the past of a variable differs from its twin, if it does."""
    fitted = longer.twins[variable]
    before = np.asarray(values(fitted))
    after = past_of(np.asarray(values(variable)), longer.growing_axes(variable))
    return disagreement(after, before, [fitted], longer.graph.leaves)


def _other_past(
    longer: LongerModel, name: str, parameter: Variable, values: Reference
) -> ModelError:
    """Name the first term that differs."""
    upstream = set(longer.graph.upstream([parameter]))
    nodes = toposort([parameter], longer.graph.leaves)
    in_order = [one for node in nodes for one in (*node.inputs, *node.outputs) if one in upstream]
    candidates = [one for one in in_order if one in longer.twins and hasattr(one.type, "dtype")]
    inputs = [one for one in candidates if one.owner is None and one.dtype.startswith("float")]
    culprit = next(one for one in (*inputs, *candidates, parameter) if _change(longer, one, values))
    fitted = longer.twins[culprit]
    if fitted.owner:
        names = sorted(source.name for source in longer.graph.sources([fitted]))
        term = f"{fitted.owner.op}" + (f" of {listing(names)}" if names else "")
    elif np.size(values(fitted)) > 1 or fitted.name:
        term = describe(fitted, as_table(np.atleast_1d(values(fitted)), 0))
    else:
        term = "a number in the model"
    return refusal(
        name,
        f"with more rows, the fitted ones change, first at {term} "
        f"({_change(longer, culprit, values)}). {longer.remedy}",
    )


def check_continuation(continuation: Continuation, n_draws: int) -> None:
    """Simulate a few trajectories, and let PyTensor evaluate the longer model at each."""
    longer, witnesses = continuation.longer, continuation.witnesses
    if not witnesses:
        return
    inputs = {
        grown.fresh: continuation.supply(grown, np.arange(len(grown.rows.new)))
        for grown in longer.needed
    }
    for leaf in longer.graph.leaves.intersection(longer.variables):
        if (value := longer.bound.lower(leaf)).varies == Varies.BY_TRAJECTORY:
            inputs[leaf] = value
    wanted = [*inputs.values(), *(witness.value for witness in witnesses)]
    rng = np.random.default_rng(0)
    for draw in np.unique(np.linspace(0, n_draws - 1, DRAWS_CHECKED).astype(int)):
        arrays = [array[0] for array in at_draws(wanted, np.array([draw]), rng)]
        simulated = dict(zip(inputs, arrays, strict=False))
        # A trajectory that is not finite counts as outside, whatever PyTensor makes of it.
        if all(np.isfinite(array).all() for array in simulated.values()):
            typed = {
                variable: array.astype(variable.dtype) for variable, array in simulated.items()
            }
            values = Reference(longer.bound.at_draw(draw).point, longer.examples | typed)
            check_past(longer, values)
            for witness, array in zip(witnesses, arrays[len(inputs) :], strict=True):
                _check_witness(longer, witness, array, values)


def _check_witness(longer: LongerModel, witness: Witness, ours: Array, values: Reference) -> None:
    whole = np.array(values(witness.variable), dtype=float)
    key = (slice(None),) * witness.axis + (witness.rows,)
    # Compared within the whole series, whose spread sets the tolerance.
    simulated = whole.copy()
    simulated[key] = np.where(np.isnan(ours), whole[key], ours)
    if where := disagreement(simulated, whole, [witness.variable], longer.graph.leaves):
        raise refusal(
            witness.name,
            f"its simulation disagrees with PyTensor's evaluation of the longer model ({where}), "
            f"as happens when a step depends on its own observation or on later ones. {BY_HAND}",
        )
