"""An initial value problem whose inputs are uncertain, lowered for the filter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_confreg.compilation.graph import Value, Varies, constant, join
from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.cells import check_cells
from pymc_confreg.ode import reading
from pymc_confreg.ode.field import Field
from pymc_confreg.ode.filtering import Filter, Method
from pymc_confreg.ode.lanes import WIDTH
from pymc_confreg.ode.problem import Problem
from pymc_confreg.ode.schedule import SUBJECT, TIME
from pymc_confreg.simulators.compiled import UserCode, as_tensor
from pymc_confreg.simulators.function import Parameters


@dataclass(frozen=True)
class Statement:
    """A problem in a user's own terms, as :func:`pymc_confreg.from_ode` describes them."""

    f: Callable[..., Any]
    y0: Any
    times: Any
    t0: float | None
    params: Mapping[str, Any] | None
    doses: Any
    states: Sequence[str] | None
    coords: Mapping[str, Any] | None
    rtol: float
    atol: Any
    max_step: float | None


class Uncertain:
    """Lowers a problem to the filter's ``inputs``: Taylor coefficients, parameters and doses.

    Attributes
    ----------
    p : mapping
        The entries of ``params`` and of the posterior.
    labels : dict
        Of the times and the states.
    """

    def __init__(self, code: UserCode, stated: Statement, method: Method) -> None:
        times = reading.as_times("times", stated.times)
        reading.check_times(times)
        coords = dict(stated.coords or {})
        states = reading.read_states(stated.states)
        if states is None and all(isinstance(name, str) for name in coords.get("state", [0])):
            states = reading.read_states(coords["state"])
        self.p = _parameters(code, stated.params or {})

        def resolve(item: Any) -> Any:
            return item(self.p) if callable(item) else item

        y0 = resolve(stated.y0)
        y0 = reading.by_state("y0", y0, states) if isinstance(y0, Mapping) else y0
        start = code.lower(as_tensor(y0))
        field = Field(
            stated.f, start.shape, states, list(self.p), lambda name: code.lower(self.p[name]).shape
        )
        check_cells(len(times) * field.d)

        columns = reading.read_doses(resolve(stated.doses), states, resolve)
        doses = code.lower(reading.dose_table(columns))
        is_known = [code.lower(column).varies == Varies.NEVER for column in columns]
        t0 = reading.find_start(stated.t0, times, doses.data[:, TIME] if is_known[TIME] else None)
        reading.check_times(times, t0)
        reading.check_doses(doses.data, is_known, t0, field.d)
        if len(np.unique(doses.data[:, SUBJECT])) > 1:
            raise ConfregError("doses is for several subjects. Pass the rows of one.")

        most = method.most_steps(field.d, times[-1] - t0)
        accuracy = (stated.rtol, stated.atol, stated.max_step, most)
        problem = Problem.of(field, (t0, times[-1]), *accuracy)
        self.filter = Filter(problem, field.rate_code(WIDTH), method, times)
        parameters = [code.lower(self.p[name]) for name in field.names]
        flat = [constant(np.zeros(0)), *(value.reshape([value.size]) for value in parameters)]
        taylor = field.taylor(start, t0, parameters, int(method.order))
        self.inputs: list[Value] = [taylor, join(flat, 0), doses]
        self.labels = {"time": times, "state": states or range(field.d), **coords}


def _parameters(code: UserCode, given: Mapping[str, Any]) -> Parameters:
    def make(name: str) -> Any:
        if name not in given:
            return code.p[name]
        return as_tensor(given[name](code.p) if callable(given[name]) else given[name])

    return Parameters(list(dict.fromkeys([*given, *code.p])), make, "params or the trace")
