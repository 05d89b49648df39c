"""How each of PyTensor's operations is lowered. Importing the modules registers their rules."""

from pymc_confreg.compilation.rules import arithmetic, distributions, structure

__all__ = ["arithmetic", "distributions", "structure"]
