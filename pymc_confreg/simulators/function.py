"""Trajectories from any Python function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.draws import Draws
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.layout.cells import output
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.simulators.randomness import audit_generator
from pymc_confreg.trace import Trace, TraceLike, read_trace


class Parameters(Mapping[str, Any]):
    """The posterior's variables by name, made on first use, with a record of which were used."""

    def __init__(
        self, names: Sequence[str], make: Callable[[str], Any], source: str = "the trace"
    ) -> None:
        self._names, self._make, self._source = list(names), make, source
        self.used: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise _MissingParameterError(
                f"{name!r} is not in {self._source}, which has {listing(self._names)}. "
                "Correct the name, or pass the trace that has it."
            )
        if name not in self.used:
            self.used[name] = self._make(name)
        return self.used[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _MissingParameterError(ModelError, KeyError):
    """Also a KeyError, so that ``p.get`` works."""

    __str__ = ValueError.__str__


class FunctionSimulator(Simulator):
    """Calls a user's function. See :func:`from_function`."""

    def __init__(
        self, trace: Trace, fn: Callable[..., Any], dims: Any, coords: Mapping[str, Any]
    ) -> None:
        posterior = trace.posterior
        everything = None if posterior is None else Draws.from_dataset(posterior)
        self.fn, self.values = fn, everything.values if everything else {}
        # Two sizes, so that an axis that happens to be as long as one of them is not taken for the
        # first.
        total = everything.grid.size if everything else 1
        for size in (3, 64):
            parameters = self._parameters(np.linspace(0, total - 1, size).astype(int))
            trial = self._call(parameters, np.random.default_rng(0), size)
        self.read = set(parameters.used)
        if everything:
            used = {name: self.values[name] for name in parameters.used}
            self.draws = replace(everything, values=used, trace_repeats=everything.repeats)
        self.assumptions = trace.assumptions
        variables = {}
        for name, paths in trial.items():
            own = dims.get(name) if isinstance(dims, Mapping) else dims
            default = ["time", *(f"{name}_dim_{i}" for i in range(paths.ndim - 2))][
                : paths.ndim - 1
            ]
            own = default if own is None else [own] if isinstance(own, str) else list(own)
            time_dim = "time" if "time" in own or not own else own[0]
            variables[name] = output(paths.shape[1:], own, coords, paths.dtype, time_dim=time_dim)
        self.outputs = combine_outputs(variables)
        audit_generator(self)

    def _parameters(self, index: Array) -> Parameters:
        return Parameters(list(self.values), lambda name: self.values[name][index])

    def _call(
        self, parameters: Parameters, rng: np.random.Generator, size: int
    ) -> dict[str, Array]:
        result = self.fn(parameters, rng, size)
        named = result if isinstance(result, Mapping) else {"y": result}
        block = {
            str(n): as_floats(v) if np.ma.isMaskedArray(v) else np.asarray(v)
            for n, v in named.items()
        }
        for name, paths in block.items():
            if paths.shape[:1] != (size,) or paths.dtype.kind not in "biuf":
                raise ModelError(
                    f"fn must return numbers shaped (size, time, ...), but with size={size} it "
                    f"gave {name!r} of shape {paths.shape} and type {paths.dtype}. Put the "
                    "trajectories on the first axis."
                )
        return block

    def sample(self, index: Array, rng: np.random.Generator) -> Mapping[str, Array]:
        """Make one trajectory for each draw."""
        parameters = self._parameters(index)
        block = self._call(parameters, rng, len(index))
        if unforeseen := set(parameters.used) - self.read:
            raise ModelError(
                f"fn reads {listing(unforeseen)} only on some calls, so its convergence was not "
                "checked. Read every parameter at the top of fn."
            )
        return block


def combine_outputs(variables: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """Join outputs, which must agree on the labels of the dimensions that they share."""
    try:
        xr.align(*variables.values(), join="exact")
        return xr.Dataset(variables)
    except ValueError as error:
        sizes = {name: dict(variable.sizes) for name, variable in variables.items()}
        raise ModelError(
            f"The outputs {sizes} clash: {error}. Give differing dimensions their own names."
        ) from error


def from_function(
    idata: TraceLike,
    fn: Callable[..., Any],
    *,
    dims: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Simulator:
    """Simulate with any Python code.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        The posterior; None for a known system.
    fn : callable
        ``fn(params, rng, size)`` gets arrays with a leading axis of length ``size``, and returns an
        array (named ``y``) or a mapping of arrays, shaped ``(size, time, ...)``. Its trajectories
        must be independent given their parameters, so it must draw new noise for each, from
        ``rng``. It is called from several threads unless ``cores=1``.
    dims : sequence of str, or a mapping of them by variable, optional
        The dimensions of one trajectory.
    coords : mapping, optional
        Their labels.

    Returns
    -------
    Simulator

    Examples
    --------
    >>> walk = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 20)).cumsum(axis=1))
    >>> cr.simulate(walk, 3)["y"].dims
    ('sample', 'time')
    """
    return FunctionSimulator(read_trace(idata), fn, dims, coords or {})
