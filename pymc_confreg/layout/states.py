"""A state's name, such as "infected", standing for that part of a variable."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import xarray as xr

from pymc_confreg.errors import ConfregError, listing

# The dimensions whose labels name states, the likelier first: an output may be called as its state.
_STATE_DIMS = ("state", "output", "input")


class State(NamedTuple):
    """One position on an axis of a variable."""

    variable: str
    axis: int
    position: int


def _named_dims(data: xr.Dataset) -> list[str]:
    """List the dimensions of states, or else all that have text labels."""
    texts = [str(dim) for dim, index in data.indexes.items() if index.inferred_type == "string"]
    return [dim for dim in _STATE_DIMS if dim in texts] or texts


def state_names(data: xr.Dataset) -> list[str]:
    """List the names of the states."""
    return [label for dim in _named_dims(data) for label in data.indexes[dim]]


def find_states(data: xr.Dataset, names: Iterable[Hashable]) -> dict[str, State]:
    """Find those of some names that are no variable, but a state of one."""
    states = {}
    for name in (name for name in names if isinstance(name, str) and name not in data.variables):
        dims = [dim for dim in _named_dims(data) if name in data.indexes[dim]]
        dims = dims[:1] if set(dims) <= set(_STATE_DIMS) else dims
        found = [
            State(str(owner), variable.dims.index(dim), list(data.indexes[dim]).index(name))
            for dim in dims
            for owner, variable in data.data_vars.items()
            if dim in variable.dims
        ]
        found = [one for one in found if not data[one.variable].attrs.get("is_extra")] or found
        if len(found) > 1:
            raise ConfregError(
                f"{name!r} is a label in {listing([state.variable for state in found])}. Simulate "
                "one of these alone, or select the label with cr.derive."
            )
        if found:
            states[name] = found[0]
    return states


def with_states(data: xr.Dataset, names: Iterable[Hashable]) -> xr.Dataset:
    """Add a variable for each of some names that is a state."""
    added = {}
    for name, state in find_states(data, names).items():
        variable = data[state.variable]
        added[name] = variable.isel({variable.dims[state.axis]: state.position}, drop=True)
    return data.assign(added) if added else data
