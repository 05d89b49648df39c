"""Lowered variables of a model, with their labels, on the way to a simulator."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd
import xarray as xr

from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.compilation.graph import Value
from pymc_confreg.errors import ConfregError
from pymc_confreg.layout.labels import as_index, positions

# The name of a time axis that has none in the model.
TIME = "time"


@dataclass
class Answer:
    """What a simulator computes, and what its certificate says about that.

    Attributes
    ----------
    values, outputs : dict
        The lowered variables and their labels, by name.
    fresh : list of str
        The random variables that are drawn anew.
    history : dict of str to DataArray
        The observations that are continued.
    """

    values: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, xr.DataArray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    history: dict[str, xr.DataArray] = field(default_factory=dict)

    def select(self, chosen: Mapping[str, pd.Index]) -> None:
        """Keep some labels of some dimensions."""
        for name, output in self.outputs.items():
            for dim in chosen.keys() & set(output.dims):
                found = positions(chosen[dim], as_index(output.get_index(dim)), dim)
                if (found < 0).any():
                    raise ConfregError(
                        f"In a forecast, coords[{dim!r}] must be the future labels; these are in "
                        "the past."
                    )
                self.values[name] = self.values[name].take(found, output.dims.index(dim))
                self.outputs[name] = self.outputs[name].isel({dim: found})


def output_dims(graph: ModelGraph, name: str, time_axis: int | None) -> list[str]:
    """Name every axis of a variable."""
    return [
        dim or (TIME if i == time_axis else f"{name}_dim_{i}")
        for i, dim in enumerate(graph.dims(name))
    ]
