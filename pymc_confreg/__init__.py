"""Certified confidence regions for whole trajectories of PyMC models."""

import lazy_loader

# Names load on first use (see __init__.pyi), so work on stored paths never imports PyMC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
