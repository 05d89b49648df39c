"""Trying a solve where a sampler will start, so that a failure there is explained."""

import warnings
from collections.abc import Sequence

import numpy as np
import pymc as pm
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.errors import ModelError
from pymc_confreg.ode.problem import Problem, describe_failure


def _at_initial_point(inputs: Sequence[Variable]) -> list[Array]:
    model = pm.Model.get_context(error_if_none=False)
    chosen = model.rvs_to_initial_values if model else {}

    def point(variable: Variable) -> Array | None:
        if variable not in chosen:
            return None
        start = chosen[variable]
        start = support_point(variable) if start is None or isinstance(start, str) else start
        return values(start) if isinstance(start, Variable) else np.asarray(start)

    values = Reference(point)
    return [values(variable) for variable in inputs]


def _failure(problem: Problem, inputs: Sequence[Array]) -> Array | None:
    given, times, subjects, doses = inputs
    subjects = np.broadcast_to(subjects, times.shape)
    report = problem.solve(given[None], times[None], subjects[None], doses[None]).reports[0]
    return report if report[0] else None


def try_start(problem: Problem, inputs: Sequence[Variable], is_population: bool) -> None:
    """Refuse a solve that fails at the initial point, or warn if a draw of the prior works."""
    try:
        lower = Lowering()
        drawn = [lower(variable).data for variable in inputs]
        start = _at_initial_point(inputs)
    except ModelError, NotImplementedError:  # The inputs are symbols, or have no values to try.
        return
    if (report := _failure(problem, start)) is None:
        return
    whose = f" for subject {report[2]:.0f}" * is_population
    message = (
        f"At the model's initial point, the ODE's solve fails{whose} {describe_failure(report)}"
    )
    advice = " If only that point is at fault, give the parameters another with initval=."
    if _failure(problem, drawn) is not None:
        raise ModelError(message + advice)
    warnings.warn(message + advice, stacklevel=3)
