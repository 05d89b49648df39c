"""Gaussian-process state-space models, for :func:`pymc_confreg.from_gp`."""

from pymc_confreg.gp.fitting import fit
from pymc_confreg.gp.identification.system import IdentifiedSystem, identify
from pymc_confreg.gp.marginal import from_marginal
from pymc_confreg.gp.process import GaussianProcess

__all__ = ["GaussianProcess", "IdentifiedSystem", "fit", "from_marginal", "identify"]
