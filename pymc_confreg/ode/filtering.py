"""The ODE filter as an operation on lanes: its options, and its two passes over each tile."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.compilation import operations as ops
from pymc_confreg.coupling import unshared
from pymc_confreg.errors import ConfregError, LimitError, check_choice, check_count
from pymc_confreg.ode.backward import go_back
from pymc_confreg.ode.code import Code
from pymc_confreg.ode.control import DEEPEST, Control, until
from pymc_confreg.ode.extremes import include_outputs
from pymc_confreg.ode.forward import NEEDS_ROOM, SURPRISE, Settings, Tile, new_tile, run_filter
from pymc_confreg.ode.lanes import WIDTH, get, put
from pymc_confreg.ode.prior import noise_tables
from pymc_confreg.ode.problem import MAX_STEPS, Problem
from pymc_confreg.ode.reading import check_positive
from pymc_confreg.ode.square_root import new_record

# The backward pass needs every step; each thread keeps this much at most.
_RECORD_BYTES = 2e9
_FEWEST_STEPS, _FIRST_ROOM = 50, 128


@dataclass(frozen=True)
class Method:
    """A user's choices for the filter, as :func:`pymc_confreg.from_ode` describes them."""

    order: int
    dt: float | None
    method: str
    diffusion: float | None

    def __post_init__(self) -> None:
        check_positive(dt=self.dt, diffusion=self.diffusion)
        check_choice("method", self.method, ("ek1", "ek0"))
        if check_count("order", self.order) > 5:
            raise ConfregError(f"order may be 1 to 5; got {self.order}.")

    def most_steps(self, d: int, duration: float) -> int:
        """Count the steps that fit in memory, and refuse a problem that needs more."""
        n = (self.order + 1) * d
        most = min(MAX_STEPS, int(_RECORD_BYTES / (3 * n * n * WIDTH * 8)))
        if (self.dt and duration / self.dt > most) or most < _FEWEST_STEPS:
            raise LimitError(
                f"With {d} states at order {self.order}, the filter takes up to {most:,} steps. "
                "Use a larger dt, a lower order, or dt=None for steps that adapt."
            )
        return most


class Filtered(NamedTuple):
    """Solutions, any covariances (time, state, state, lane), and the steps of each tile."""

    values: Array
    covariances: Array
    steps: Array


@dataclass
class Filter(ops.Operation):
    """From Taylor coefficients, parameters and doses to a joint sample of the solution.

    With ``has_extremes`` there are three: the solution, and its lowest and highest values since
    the time before. ``room`` is the number of steps to expect.
    """

    problem: Problem
    code: Code
    method: Method
    times: Array
    has_extremes: bool = False
    room: int = _FIRST_ROOM
    random = True

    def __call__(self, rng: np.random.Generator, lanes: int, *inputs: Array) -> Array:
        """Draw a sample, (which, time, state, lane)."""
        return self._solve(unshared(rng), lanes, *inputs, n_covariances=0).values

    def moments(self, lanes: int, *inputs: Array) -> Filtered:
        """Return the smoother's mean, (time, state, lane), and its covariance."""
        rng, plain = np.random.default_rng(0), replace(self, has_extremes=False)
        filtered = plain._solve(rng, lanes, *inputs, n_covariances=len(self.times))
        return filtered._replace(values=filtered.values[0])

    def _solve(
        self, rng: np.random.Generator, lanes: int, *inputs: Array, n_covariances: int
    ) -> Filtered:
        problem, method = self.problem, self.method
        d, tiles = problem.task.d, math.ceil(lanes / WIDTH)
        index = np.minimum(np.arange(tiles * WIDTH), lanes - 1).reshape(tiles, WIDTH)
        taylor, parameters, doses = (ops.spread(x, lanes)[..., index] for x in inputs)
        tiled = [
            np.moveaxis(taylor.reshape(-1, tiles, WIDTH), 1, 0),
            np.moveaxis(parameters, 1, 0),
            np.moveaxis(doses, (2, 3), (0, 1)),
        ]
        results = (
            np.empty((tiles, 3 if self.has_extremes else 1, len(self.times), d, WIDTH)),
            np.zeros((tiles, n_covariances, d, d, WIDTH)),
        )
        watch = problem.codes[1] or self.code
        numbers = (float(method.dt or 0), float(method.diffusion or 0))
        settings = Settings(self.code.address, watch.address, *numbers, method.method == "ek1")
        steps = _solve_tiles(
            (settings, problem.control, problem.kinds.copy(), problem.atol.copy()),
            *(np.array(x, float, order="C") for x in tiled),
            *noise_tables(int(method.order)),
            self.times.copy(),
            self.room,
            rng,
            *results,
        )
        values, covariances = (
            np.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], tiles * WIDTH)[..., :lanes]
            for x in results
        )
        return Filtered(values, covariances, steps)


@kernel
def _solve_tiles(
    problem: tuple[Settings, Control, Array, Array],
    taylor: Array,
    parameters: Array,
    doses: Array,
    at_end: Array,
    series: Array,
    times: Array,
    room: int,
    rng: np.random.Generator,
    values: Array,
    covariances: Array,
) -> Array:
    """Solve tile after tile, and count their steps. A solve that fails is NaN throughout."""
    settings, control, kinds, atol = problem
    order, d = len(at_end) - 1, len(atol)
    duration = control.end - control.t0
    record = new_record(int(duration / settings.dt) + 2 if settings.dt else room, order, d)
    scale, deepest, all_steps = np.zeros(WIDTH), np.zeros(d), np.zeros(len(taylor))
    for a in range(d):
        deepest[a] = DEEPEST
    for i in range(len(taylor)):
        own_control, own_atol = control, atol
        while True:
            tile = new_tile(settings, control, kinds, d, taylor[i], parameters[i], doses[i])
            steps = run_filter(tile, settings, own_control, own_atol, at_end, record)
            if steps >= 0:
                break
            if steps == NEEDS_ROOM:
                record = new_record(min(4 * len(record.span), int(control.max_steps)), order, d)
            else:
                own_control, own_atol = until(control, control.end, DEEPEST), deepest
        all_steps[i] = steps
        _set_scale(tile, settings, record.span[:steps], scale)
        path, extremes = values[i, 0], values[i, 1:]
        _begin_outputs(taylor[i], path, extremes)
        go_back(control, record, steps, scale, series, times, rng, path, covariances[i], extremes)
        if len(extremes):
            include_outputs(taylor[i], path, extremes)
        _spoil_failures(scale, values[i])
    return all_steps


@subroutine
def _set_scale(tile: Tile, settings: Settings, spans: Array, scale: Array) -> None:
    """Find each lane's factor on its sds; NaN if it failed. A fixed grid has one diffusion."""
    for lane in range(WIDTH):
        residuals = 0
        for k in range(len(spans)):
            residuals += len(tile.peaks) * (spans[k, 1, lane] > 0)
        surprise = tile.lanes[SURPRISE, lane]
        diffusion = settings.diffusion or surprise / max(residuals, 1)
        scale[lane] = math.sqrt(diffusion if settings.dt else 1.0) + 0 * surprise


@subroutine
def _begin_outputs(start: Array, path: Array, extremes: Array) -> None:
    for j in range(len(path)):
        for a in range(path.shape[1]):
            put(path, (j, a), get(start, a))
            for side in range(len(extremes)):
                put(extremes, (side, j, a), -math.inf if side else math.inf)


@subroutine
def _spoil_failures(scale: Array, values: Array) -> None:
    for lane in range(WIDTH):
        for which in range(len(values) if math.isnan(scale[lane]) else 0):
            for j in range(values.shape[1]):
                for a in range(values.shape[2]):
                    values[which, j, a, lane] = math.nan
