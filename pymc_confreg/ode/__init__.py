"""ODE models: a solver for PyMC, and model and solver uncertainty through an ODE filter (Yao et al. 2025)."""

from pymc_confreg.ode.propagation import propagate
from pymc_confreg.ode.solving import solve

__all__ = ["propagate", "solve"]
