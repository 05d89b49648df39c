"""Functions of trajectories, such as totals and peaks."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.layout.cells import Layout, output
from pymc_confreg.simulators.function import combine_outputs
from pymc_confreg.simulators.protocol import Block, Simulator, blocks_of, finite_paths, work_of
from pymc_confreg.simulators.randomness import checked_simulator
from pymc_confreg.simulators.sums import QuickSums

UNNAMED = "derived"
_TRIAL_PATHS = 16
# Other trajectories are moved by this many times the largest value, to see whether that shows.
_FAR = 1e3
_DAY = np.timedelta64(1, "D")

type Derivation = Callable[[xr.Dataset], xr.DataArray | xr.Dataset]


class Derived(Simulator):
    """Applies a function to another simulator's trajectories. See :func:`derive`."""

    def __init__(self, source: Simulator, fn: Derivation) -> None:
        self.source = source
        self.fn = fn
        self.layout = Layout(source.outputs)
        self.draws = source.draws
        self.fresh = source.fresh
        self.block_size = blocks_of(source)
        self.cost = work_of(source)
        dates = [index for index in source.outputs.indexes.values() if index.dtype.kind == "M"]
        self.first_date = pd.Timestamp(dates[0].values.min()) if dates else pd.Timestamp(0)

        trial = self._trial()
        results = self._call(trial)
        self._refuse_mixing(trial, self._numbers(results))
        kept = [n for n in results if n in trial and np.array_equal(results[n], trial[n])]
        self.outputs = combine_outputs(
            {name: self._output(name, result, name in kept) for name, result in results.items()}
        )
        if results.keys() >= set(self.layout.names):
            for name in self.layout.names:
                if source.outputs[name].attrs.get("is_extra"):
                    self.outputs[name].attrs["is_extra"] = 1
        observed = [name for name in kept if source.history is not None and name in source.history]
        self.history = source.history[observed] if source.history is not None and observed else None
        self.assumptions = (*source.assumptions, *self._units(results))

    def _trial(self) -> dict[str, Array]:
        """Simulate a few finite trajectories."""
        n_draws = self.draws.grid.size if self.draws else 1
        index = np.linspace(0, n_draws - 1, min(_TRIAL_PATHS, self.block_size)).astype(int)
        block = self.source.sample(index, np.random.default_rng(0))
        return {name: np.nan_to_num(block[name], posinf=0, neginf=0) for name in self.layout.names}

    def _call(self, block: Block) -> dict[str, xr.DataArray]:
        """Apply the function to finite trajectories."""
        outputs = self.source.outputs
        variables = {}
        for name in self.layout.names:
            dtype = {"b": bool, "i": int, "u": int}.get(outputs[name].dtype.kind, float)
            values = np.asarray(block[name], dtype).view(QuickSums)
            variables[name] = (("sample", *self.layout.dims(name)), values)
        paths = xr.Dataset(variables, outputs.coords)
        with np.errstate(all="ignore"):
            result: Any = self.fn(paths)
        if isinstance(result, xr.DataArray):
            result = {UNNAMED if result.name is None else result.name: result}
        is_labelled = isinstance(result, Mapping) and len(result) > 0
        if not (is_labelled and all(isinstance(one, xr.DataArray) for one in result.values())):
            raise ConfregError(
                f"The function must return a DataArray or a Dataset; got {type(result).__name__}. "
                "Compute with the variables themselves, as in paths['y'].cumsum('time')."
            )
        if any(one.sizes.get("sample") != paths.sizes["sample"] for one in result.values()):
            raise _mixing(outputs)
        return {str(name): one.transpose("sample", ...) for name, one in result.items()}

    def _numbers(self, results: Mapping[str, xr.DataArray]) -> dict[str, Array]:
        """Take the values, with dates and durations in days."""
        numbers = {}
        for name, result in results.items():
            values = np.asarray(result.values)
            if values.dtype.kind == "M":
                values = values - self.first_date.to_datetime64()
            if values.dtype.kind not in "biufm":
                raise ConfregError(
                    f"The function gives {name!r} as {values.dtype}, but regions are for numbers "
                    "and dates. For the place of a peak, use argmax."
                )
            numbers[name] = values / _DAY if values.dtype.kind == "m" else values
        return numbers

    def _units(self, results: Mapping[str, xr.DataArray]) -> list[str]:
        units = {"M": f"days since {self.first_date}", "m": "days"}
        return [
            f"{name!r} is in {units[result.dtype.kind]}."
            for name, result in results.items()
            if result.dtype.kind in units
        ]

    def _refuse_mixing(self, trial: Block, expected: Block) -> None:
        """Refuse a function whose result for a trajectory depends on its company."""
        n = len(next(iter(trial.values())))

        def compare(block: Block, own: Any, theirs: Any) -> None:
            for name, values in self._numbers(self._call(block)).items():
                first, second = np.asarray(values[own], float), expected[name][theirs]
                scale = np.abs(first[np.isfinite(first)]).max(initial=0)
                is_alike = first.shape == second.shape and np.allclose(
                    first, second, rtol=1e-6, atol=1e-12 * scale, equal_nan=True
                )
                if not is_alike:
                    raise _mixing(self.source.outputs)

        for chosen in (np.arange(n)[::-1], np.arange(n // 2, n), np.array([0, 0])):
            compare({name: paths[chosen] for name, paths in trial.items()}, slice(None), chosen)
        # A rare event, as in `(y > limit).any()`, shows only beside trajectories that have it.
        for sign in (1, -1):
            far = {name: self._moved(name, paths, sign) for name, paths in trial.items()}
            with contextlib.suppress(IndexError, KeyError):
                compare(far, 0, 0)

    def _moved(self, name: str, paths: Array, sign: int) -> Array:
        """Move all trajectories but the first far away. States stay states."""
        variable = self.source.outputs[name]
        if variable.attrs.get("n_states") or variable.dtype.kind == "b":
            return paths
        return np.concatenate([paths[:1], paths[1:] + sign * _FAR * (1 + np.abs(paths).max())])

    def _output(self, name: str, result: xr.DataArray, is_kept: bool) -> xr.DataArray:
        source = self.source.outputs
        dims = [str(dim) for dim in result.dims[1:]]
        labels = {
            d: index for d, index in source.indexes.items() if result.sizes.get(d) == len(index)
        }
        labels |= {dim: result.indexes[dim] for dim in dims if dim in result.indexes}
        times = [dim for dim in map(self.layout.time_dim, self.layout.names) if dim in dims]
        attrs = {"time_dim": times[0]} if times else {}
        if is_kept and "n_states" in source[name].attrs:
            attrs["n_states"] = source[name].attrs["n_states"]
        dtype = result.dtype if result.dtype.kind in "biu" else float
        return output(result.shape[1:], dims, labels, dtype, **attrs)

    def transform(self, block: Block) -> Block:
        """Apply the function to the source's trajectories. Those that are not finite stay so."""
        finite = finite_paths(block)
        if finite.all():
            return self._checked(block)
        derived = {
            str(name): np.full((len(finite), *variable.shape), np.nan)
            for name, variable in self.outputs.items()
        }
        if finite.any():
            results = self._checked({name: paths[finite] for name, paths in block.items()})
            for name, values in results.items():
                derived[name][finite] = values
        return derived

    def _checked(self, block: Block) -> Block:
        results = self._numbers(self._call(block))
        for name, variable in self.outputs.items():
            values = results.get(str(name))
            if values is None or values.shape[1:] != variable.shape:
                raise _mixing(self.source.outputs)
        return results

    def of_one(self, path: xr.Dataset) -> xr.Dataset:
        """Apply the function to one real trajectory."""
        block = {name: np.zeros((2, *shape)) for name, shape in self.layout.shapes.items()}
        block |= {str(name): np.stack([values, values]) for name, values in path.items()}
        derived = {name: values[0] for name, values in self.transform(block).items()}
        return self.outputs.copy(data=derived)

    def sample(self, index: Array, rng: np.random.Generator) -> Block:
        """Make one trajectory for each draw."""
        return self.transform(self.source.sample(index, rng))


def _mixing(outputs: xr.Dataset) -> ConfregError:
    return ConfregError(
        "The function's result for one trajectory depends on the others, or on chance. It gets "
        "them a block at a time, so it must treat each 'sample' by itself. Name the dimension in "
        f"each reduction, from {listing(outputs.dims)}."
    )


def derive(simulator: Simulator, fn: Derivation) -> Simulator:
    """Simulate a function of whole trajectories: a total, a peak, another scale.

    Parameters
    ----------
    simulator : Simulator
    fn : callable
        Gets a Dataset of trajectories with a leading ``sample`` dimension, and returns a DataArray
        or a Dataset that keeps it. An unnamed DataArray is called ``derived``. Dates become days
        since the first simulated date. Mixing samples, as ``y - y.mean()`` does, is refused.

    Returns
    -------
    Simulator
        A trajectory that was not finite stays outside every region.

    Examples
    --------
    >>> sales = cr.from_function(None, lambda params, rng, size: rng.poisson(5, (size, 12)))
    >>> total = cr.derive(sales, lambda paths: paths["y"].sum("time").rename("total"))
    >>> int(cr.confidence_region(total, side="upper", random_seed=1).upper["total"])
    73
    """
    if not callable(fn):
        raise ConfregError(f"derive takes a function of the paths; got {type(fn).__name__}.")
    return Derived(checked_simulator(simulator), fn)
