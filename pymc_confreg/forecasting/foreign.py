"""Models of libraries that are built on PyMC, simulated through their own predictions.

Their PyMC graphs do not say how to predict. Bambi's holds a centred design matrix, while its trace
holds the intercept of the uncentred one; a statespace model's has its states integrated out. So the
library predicts, one path for each draw. None of them is imported: whoever has such a model has
loaded its library.
"""

import pymc as pm

from pymc_confreg.errors import ModelError
from pymc_confreg.forecasting.bambi import BAMBI, BAMBI_ROWS, bambi_owner, from_bambi, is_from_bambi
from pymc_confreg.forecasting.foreign_calls import loaded_class
from pymc_confreg.forecasting.request import Request
from pymc_confreg.forecasting.statespace import from_statespace
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import Trace

_STATESPACE = "pymc_extras.statespace"


def foreign_simulator(trace: Trace, model: object, request: Request) -> Simulator | None:
    """Simulate a Bambi or statespace model by its own predictions; None for any other model."""
    if isinstance(model, loaded_class(BAMBI, "Model")):
        return from_bambi(trace, model, request)
    if isinstance(model, loaded_class(f"{_STATESPACE}.core.statespace", "PyMCStateSpace")):
        return from_statespace(trace, model, request)
    if not isinstance(model, pm.Model):
        return None
    if BAMBI_ROWS in model.coords and is_from_bambi(trace):
        return from_bambi(trace, bambi_owner(model), request)
    modules = [type(variable.owner.op).__module__ for variable in model.observed_RVs]
    if request.steps is not None and any(module.startswith(_STATESPACE) for module in modules):
        raise ModelError(
            "This PyMC model has the states of a statespace model integrated out, so it cannot be "
            "continued. Pass the statespace model itself, whose build_statespace_graph you called."
        )
    return None
