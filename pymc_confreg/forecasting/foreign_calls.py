"""What the calls to other libraries' predictions have in common."""

import hashlib
import sys
from collections.abc import Collection
from typing import Any

import pandas as pd
import xarray as xr

from pymc_confreg.errors import ModelError, listing
from pymc_confreg.forecasting.request import Request
from pymc_confreg.trace import SAMPLE_DIMS


def loaded_class(module: str, name: str) -> type | tuple[()]:
    """Find a class without importing it. No object is an instance of the empty tuple."""
    return getattr(sys.modules.get(module), name, ())


def seed_of(posterior: xr.Dataset) -> int:
    """Derive a seed from the draws.

    The same trace then gives the same paths. One seed for all traces would not do: a region that
    was shaped on one trace would be certified, on another, against the noise that it has seen.
    """
    digest = hashlib.sha256()
    for name in sorted(posterior.data_vars, key=str):
        digest.update(posterior[name].values.tobytes())
    return int.from_bytes(digest.digest()[:8])


def refuse_unused(kind: str, request: Request) -> None:
    """Refuse arguments that a kind of model cannot take."""
    if request.future is not None:
        raise ModelError(
            f"future= is for PyMC models. Leave it out, and give {kind} its new rows as data=."
        )
    if request.sample_vars:
        raise ModelError(
            f"The predictions of {kind} read every parameter from the trace, so "
            f"{listing(request.sample_vars)} cannot be drawn afresh. Leave out sample_vars."
        )


def check_offered(argument: str, given: Collection[Any], offered: Collection[Any]) -> None:
    """Refuse names that a model does not offer."""
    if unknown := [name for name in given if name not in offered]:
        raise ModelError(
            f"{argument} has {listing(unknown)}, which this model's predictions do not have. "
            f"Choose from {listing(offered)}."
        )


def check_dims(request: Request, paths: xr.Dataset) -> None:
    """Check the dimensions that a call names."""
    if request.time_dim is not None:
        dims = [dim for dim in paths.dims if dim not in SAMPLE_DIMS]
        check_offered("time_dim", [request.time_dim], dims)


def follows(new: pd.Index, past: pd.Index) -> bool:
    """Tell whether labels are numbers or dates that all come after the past ones."""
    try:
        return bool(new.min() > past.max())
    except TypeError:
        return False
