"""An initial value problem with uncertain inputs, and the filter as an operation on lanes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.graph import Value
from pymc_confreg.coupling import unshared
from pymc_confreg.errors import ConfregError, LimitError, check_choice, check_count
from pymc_confreg.layout.cells import check_cells
from pymc_confreg.ode.backward import solve_lanes
from pymc_confreg.ode.field import Field, Step, packed, read_times
from pymc_confreg.ode.forward import Settings
from pymc_confreg.ode.lanes import WIDTH
from pymc_confreg.ode.prior import noise_tables
from pymc_confreg.simulators.compiled import UserCode, as_tensor
from pymc_confreg.simulators.function import Parameters

MAX_STEPS = 100_000
# The backward pass needs every step; each thread keeps this much at most.
_RECORD_BYTES = 2e9


def check_positive(**numbers: Any) -> None:
    """Refuse a step, tolerance or diffusion that is given but is no positive number."""
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, Real) and 0 < float(number) < math.inf):
            raise ConfregError(f"{name} must be a positive number; got {number!r}.")


@dataclass(frozen=True)
class Solver:
    """A user's choices for the filter, as :func:`pymc_confreg.from_ode` describes them."""

    order: int
    dt: float | None
    max_step: float | None
    rtol: float
    atol: float
    method: str
    diffusion: float | None

    def __post_init__(self) -> None:
        check_positive(
            dt=self.dt,
            max_step=self.max_step,
            rtol=self.rtol,
            atol=self.atol,
            diffusion=self.diffusion,
        )
        check_choice("method", self.method, ("ek1", "ek0"))
        if check_count("order", self.order) > 5:
            raise ConfregError(f"order may be 1 to 5; got {self.order}.")

    def settings(self, d: int, t0: float, end: float, longest_step: float) -> Settings:
        """Return what the kernels need, if the steps of a problem with ``d`` states fit in memory."""
        n = (self.order + 1) * d
        most = min(MAX_STEPS, int(_RECORD_BYTES / (3 * n * n * WIDTH * 8)))
        if (self.dt and (end - t0) / self.dt > most) or most < 50:
            raise LimitError(
                f"With {d} states at order {self.order}, the filter takes up to {most:,} steps. "
                "Use a larger dt, a lower order, or dt=None for steps that adapt."
            )
        numbers = (t0, end, self.dt or 0, self.rtol, self.atol, self.diffusion or 0)
        return Settings(*map(float, numbers), self.method == "ek1", most, longest_step)  # type: ignore[call-arg, arg-type]


@dataclass
class Filter(ops.Operation):
    """From Taylor coefficients and parameters to a joint sample of the solution."""

    step: Step
    settings: Settings
    order: int
    times: Array
    random = True

    def __call__(
        self, rng: np.random.Generator, lanes: int, taylor: Array, parameters: Array
    ) -> Array:
        """Draw a sample, (time, state, lane)."""
        return self._solve(unshared(rng), lanes, taylor, parameters, n_covariances=0)[0]

    def moments(self, lanes: int, taylor: Array, parameters: Array) -> list[Array]:
        """Return the smoother's mean, and its covariance (time, state, state, lane)."""
        return self._solve(np.random.default_rng(0), lanes, taylor, parameters, len(self.times))

    def _solve(
        self,
        rng: np.random.Generator,
        lanes: int,
        taylor: Array,
        parameters: Array,
        n_covariances: int,
    ) -> list[Array]:
        d, tiles = taylor.shape[1], math.ceil(lanes / WIDTH)
        index = np.minimum(np.arange(tiles * WIDTH), lanes - 1).reshape(tiles, WIDTH)
        inputs = (taylor.reshape(-1, taylor.shape[-1]), parameters)
        tiled = [
            np.array(np.moveaxis(ops.spread(x, lanes)[:, index], 1, 0), float, order="C")
            for x in inputs
        ]
        results = (
            np.empty((tiles, len(self.times), d, WIDTH)),
            np.zeros((tiles, n_covariances, d, d, WIDTH)),
        )
        solve_lanes(
            self.step.c_function.address,
            *tiled,
            *noise_tables(self.order),
            self.settings,
            self.times,
            rng,
            *results,
        )
        return [
            np.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], tiles * WIDTH)[..., :lanes]
            for x in results
        ]


class Problem:
    """Lowers a problem to the filter's inputs. ``p`` has the entries of ``params`` and of the posterior."""

    def __init__(
        self,
        code: UserCode,
        f: Callable[..., Any],
        y0: Any,
        times: Any,
        t0: float | None,
        params: Mapping[str, Any] | None,
        solver: Solver,
    ) -> None:
        self.times, t0 = read_times(times, t0)
        given, order = dict(params or {}), int(solver.order)
        names = [*given, *(name for name in code.p if name not in given)]
        self.p = Parameters(
            names,
            lambda name: as_tensor(given[name]) if name in given else code.p[name],
            "params or the trace",
        )
        start = code.lower(as_tensor(y0(self.p) if callable(y0) else y0))
        field = Field(f, start.shape, names, lambda name: code.lower(self.p[name]).shape)
        self.d = field.d
        check_cells(len(self.times) * self.d)
        parameters = [code.lower(self.p[name]) for name in field.names]
        longest = field.longest_step(solver.max_step, start, parameters, t0, self.times[-1])
        settings = solver.settings(self.d, t0, self.times[-1], longest)
        self.filter = Filter(field.step(WIDTH, by_parameters=False), settings, order, self.times)
        self.inputs: list[Value] = [field.taylor(start, t0, parameters, order), packed(parameters)]

    def labels(self, coords: Mapping[str, Any] | None) -> dict[str, Any]:
        """Label the times and states."""
        return {"time": self.times, "state": range(self.d), **(coords or {})}
