"""The filter's forward pass over a tile of lanes: its steps, and its restarts at events."""

import math
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.compilation.machine import call_step
from pymc_confreg.ode import square_root
from pymc_confreg.ode.control import (
    Control,
    instant,
    is_stuck,
    is_sunk,
    longest_step,
    may_regrow,
    next_step,
    tolerance,
    zero_small_negatives,
)
from pymc_confreg.ode.events import Watcher, chatters, first_exit, new_watcher, settle
from pymc_confreg.ode.lanes import WIDTH, get, put
from pymc_confreg.ode.schedule import Schedule, give, new_schedule, next_time, plan
from pymc_confreg.ode.square_root import Record, copy

# What the pass returns in place of a number of steps, if it has to be run again.
NEEDS_ROOM, NEEDS_DEPTH = -1, -2
# The rows of `Tile.lanes`: each lane's time, the step that it wants and the time that it tries for,
# its controller's memory, how long a state has been sunk, its squared innovations, and three flags.
TIME, WANTED, REACHED, MEMORY, TIME_SUNK, SURPRISE, IS_GOING, IS_CUT, IS_FRESH = range(9)


class Settings(NamedTuple):
    """The filter's own choices. ``dt`` is 0 for adaptive steps; ``diffusion`` is 0 to calibrate it."""

    field: int
    watch: int
    dt: float
    diffusion: float
    is_ek1: bool


class Tile(NamedTuple):
    """The state of eight solves. ``work`` is the field's, and ``outputs`` its rows of results.

    A fixed grid counts its steps from ``anchors``, (time, steps since). Each lane's schedule has a
    row of the arrays in ``schedules``.
    """

    mean: Array
    root: Array
    work: Array
    outputs: Array
    inflow: Array
    peaks: Array
    lanes: Array
    anchors: Array
    path: Array
    watcher: Watcher
    schedules: Schedule


@subroutine(inline=True)
def _schedule(tile: Tile, lane: int) -> Schedule:
    doses, times, events, running, position = tile.schedules
    return Schedule(doses[lane], times[lane], events[lane], running[lane], position[lane])


@subroutine(allocates=True)
def new_tile(
    settings: Settings,
    control: Control,
    kinds: Array,
    d: int,
    taylor: Array,
    given: Array,
    doses: Array,
) -> Tile:
    """Start eight solves from their Taylor coefficients, parameters and doses (lane, dose, column)."""
    n, room = len(taylor), len(new_schedule(doses[0], d).times)
    n_modes = new_watcher(settings.watch, d, 0, kinds, 0).n_modes
    n_inputs = d + 1 + n_modes + len(given)
    work = np.zeros((n_inputs + d * (d + 2), WIDTH))
    schedules = Schedule(
        doses,
        np.zeros((WIDTH, room)),
        np.zeros((WIDTH, room), np.int64),
        np.zeros((WIDTH, d), np.int64),
        np.zeros((WIDTH, 1), np.int64),
    )
    tile = Tile(
        np.zeros((n, WIDTH)),
        np.zeros((n, n - d, WIDTH)),
        work,
        work[n_inputs:],
        np.zeros((d, WIDTH)),
        np.zeros((d, WIDTH)),
        np.zeros((IS_FRESH + 1, WIDTH)),
        np.zeros((2, WIDTH)),
        np.zeros((n // d, d)),
        new_watcher(settings.watch, d, n_inputs, kinds, WIDTH),
        schedules,
    )
    copy(taylor, tile.mean)
    copy(given, work[d + 1 + n_modes : n_inputs])
    put(tile.lanes, TIME, control.t0)
    put(tile.anchors, 0, control.t0)
    rows = np.arange(doses.shape[1])
    for lane in range(WIDTH):
        for i in range(len(given)):
            tile.watcher.work[lane, d + 1 + n_modes + i] = given[i, lane]
        tile.lanes[IS_GOING, lane] = control.end > control.t0
        _plan_doses(tile, control, rows, lane)
        _settle(tile, lane)
        for r in range(n):
            tile.lanes[IS_FRESH, lane] += not math.isfinite(taylor[r, lane])
    return tile


@subroutine(inline=True)
def _fail(tile: Tile, lane: int) -> None:
    tile.lanes[IS_GOING, lane], tile.lanes[SURPRISE, lane] = 0.0, math.nan


@subroutine
def _plan_doses(tile: Tile, control: Control, rows: Array, lane: int) -> None:
    if not plan(_schedule(tile, lane), rows, control.t0 - instant(control, control.t0)):
        _fail(tile, lane)
        tile.schedules.times[lane, 0] = math.inf


@subroutine(inline=True)
def _settle(tile: Tile, lane: int) -> bool:
    """Give a lane the modes of its present state, and tell whether any changed."""
    watcher, d = tile.watcher, len(tile.peaks)
    if not watcher.n_modes:
        return False
    for a in range(d):
        watcher.work[lane, a] = tile.mean[a, lane]
    watcher.work[lane, d] = tile.lanes[TIME, lane]
    has_changed = settle(watcher, lane, watcher.samples[0], False)
    for k in range(d + 1, d + 1 + watcher.n_modes):
        tile.work[k, lane] = watcher.work[lane, k]
    return has_changed


@subroutine(inline=True)
def _meet_events(tile: Tile, control: Control, lane: int) -> None:
    """Give the doses that are due and change the modes. Either makes the lane fresh."""
    t, schedule = tile.lanes[TIME, lane], _schedule(tile, lane)
    while next_time(schedule) <= t + instant(control, t):
        give(schedule, tile.mean, tile.inflow, lane)
        tile.lanes[IS_FRESH, lane] = 1.0
    if _settle(tile, lane):
        tile.lanes[IS_FRESH, lane] = 1.0
        if chatters(tile.watcher, lane, t, control.t0):
            _fail(tile, lane)


@subroutine
def _evaluate(tile: Tile, settings: Settings, rtol: float, states: Array, row: int) -> None:
    """Evaluate the field at some states, and at the times in a row of ``lanes``."""
    d = len(tile.peaks)
    copy(states[:d], tile.work)
    put(tile.work, d, get(tile.lanes, row))
    call_step(settings.field, tile.work)
    is_changed = False
    for lane in range(WIDTH):
        total = 0.0
        for a in range(d):
            total += tile.outputs[a, lane]
        is_changed |= total != total and zero_small_negatives(tile.work, tile.peaks, lane, rtol)
    if is_changed:
        call_step(settings.field, tile.work)
    for a in range(d):
        put(tile.outputs, a, get(tile.outputs, a) + get(tile.inflow, a))


@subroutine
def _first_step(tile: Tile, control: Control, atol: Array, order: int, lane: int) -> float:
    """Take a step over which the Taylor term of some order is not large beside the tolerance."""
    h, d = 0.01 * (control.end - control.t0), len(atol)
    for a in range(d):
        tile.peaks[a, lane] = max(tile.peaks[a, lane], abs(tile.mean[a, lane]))
        allowed = atol[a] + control.rtol * tile.peaks[a, lane]
        own = 0.5 * (allowed / abs(tile.mean[order * d + a, lane])) ** (1 / (order + 1))
        h = min(h, own)
    t = tile.lanes[TIME, lane]
    return max(h, 1e-12 * (control.end - control.t0), 100 * instant(control, t))


@subroutine
def _stop_at_exit(tile: Tile, control: Control, is_adaptive: bool, lane: int) -> None:
    """Shorten a lane's step to where its prediction first passes a bound."""
    t, d = tile.lanes[TIME, lane], len(tile.peaks)
    h, weight = tile.lanes[REACHED, lane] - t, 1.0
    for power in range(len(tile.path)):
        for a in range(d):
            tile.path[power, a] = weight * tile.mean[power * d + a, lane]
        weight *= h / (power + 1)
    share, is_switch = first_exit(tile.watcher, lane, tile.path, t, h)
    if not is_switch:
        if is_adaptive and share < 1:
            tile.lanes[REACHED, lane], tile.lanes[IS_CUT, lane] = t + share * h, 0.0
        return
    tile.lanes[REACHED, lane], tile.lanes[IS_CUT, lane] = tile.watcher.work[lane, d], 1.0
    if share * h <= instant(control, t) or share < 1e-13:
        # Too near for a step, and the field may be undefined on the far side.
        for a in range(d):
            tile.mean[a, lane] = tile.watcher.work[lane, a]
        tile.lanes[TIME, lane], tile.lanes[IS_FRESH, lane] = tile.lanes[REACHED, lane], 1.0


@subroutine(inline=True)
def _aim(tile: Tile, settings: Settings, control: Control, lane: int) -> None:
    """Choose the time that a lane's next step tries for."""
    t, dose_time = tile.lanes[TIME, lane], next_time(_schedule(tile, lane))
    wanted = min(tile.lanes[WANTED, lane], longest_step(control))
    reached, slack = t + wanted, 0.1 * wanted
    if settings.dt:
        reached = tile.anchors[0, lane] + (tile.anchors[1, lane] + 1) * settings.dt
        slack = 1e-6 * settings.dt
    stop = min(control.end, dose_time)
    tile.lanes[REACHED, lane] = stop if stop - reached < slack else reached
    tile.lanes[IS_CUT, lane] = dose_time < control.end and stop - reached < slack
    if len(tile.watcher.kinds):
        _stop_at_exit(tile, control, settings.dt == 0, lane)


@subroutine
def _prepare(tile: Tile, settings: Settings, control: Control, atol: Array, span: Array) -> None:
    """Restart the lanes that are at an event, and give each its step; of length 0 for none."""
    d, order = len(atol), len(tile.path) - 1
    has_events = tile.watcher.n_modes > 0 or tile.schedules.times.shape[1] > 1
    n_fresh = 0.0
    for lane in range(WIDTH):
        if has_events and tile.lanes[IS_GOING, lane]:
            _meet_events(tile, control, lane)
        n_fresh += tile.lanes[IS_FRESH, lane]
    if n_fresh:
        _evaluate(tile, settings, control.rtol, tile.mean, TIME)
    for lane in range(WIDTH):
        t = tile.lanes[TIME, lane]
        if tile.lanes[IS_FRESH, lane]:
            square_root.restart(tile.mean, tile.root, tile.outputs, d, settings.is_ek1, lane)
            tile.lanes[WANTED, lane] = _first_step(tile, control, atol, min(order, 2), lane)
            tile.anchors[0, lane], tile.anchors[1, lane] = t, 0.0
            tile.lanes[IS_FRESH, lane], tile.lanes[MEMORY, lane] = 0.0, 0.0
        if tile.lanes[IS_GOING, lane] and control.end - t <= instant(control, t):
            tile.lanes[IS_GOING, lane] = 0.0
        span[0, lane], span[1, lane] = t, 0.0
        if tile.lanes[IS_GOING, lane]:
            _aim(tile, settings, control, lane)
            span[1, lane] = tile.lanes[REACHED, lane] - tile.lanes[TIME, lane]


@subroutine
def _set_scales(
    tile: Tile,
    settings: Settings,
    control: Control,
    atol: Array,
    predicted: Array,
    h: Array,
    tolerances: Array,
    noise_sd: Array,
) -> None:
    """Give each state its tolerance, and its noise in proportion, so that units do not matter."""
    d, order = len(atol), len(tile.path) - 1
    for lane in range(WIDTH):
        t, length = tile.lanes[TIME, lane], h[0, lane]
        for a in range(0 if settings.dt else d):
            size = max(abs(tile.mean[a, lane]), abs(predicted[a, lane]))
            peak, slope = tile.peaks[a, lane], tile.outputs[d + a * d + a, lane]
            tolerances[a, lane] = tolerance(control, atol[a], size, peak, t, length, slope)
            size = max(size, length * abs(tile.outputs[a, lane]))
            size += control.depth * peak + atol[a] / control.rtol
            noise_sd[a, lane] = 1.0 if settings.diffusion else size
        if settings.dt:
            # A step that an event cuts short gets a full one's residual, to explain its rounding.
            is_cut = tile.lanes[IS_CUT, lane] > 0
            size = (settings.dt / length) ** (order - 0.5) if is_cut else 1.0
            for a in range(d):
                noise_sd[a, lane] = size


@subroutine
def _judge(tile: Tile, error: Array, span: Array) -> None:
    """Reject the steps whose squared error is too large, and choose the next lengths."""
    for lane in range(WIDTH):
        if span[1, lane] > 0:
            ratio, memory = math.sqrt(error[0, lane]), tile.lanes[MEMORY, lane]
            wanted, memory = next_step(span[1, lane], ratio, memory, len(tile.path))
            tile.lanes[WANTED, lane], tile.lanes[MEMORY, lane] = wanted, memory
            span[1, lane] *= ratio <= 1


@subroutine
def _advance(
    tile: Tile, control: Control, atol: Array, record: Record, k: int, sunk: Array, scratch: Array
) -> bool:
    """Move the lanes whose step was accepted. Tell whether a sunk state may grow again."""
    d, regrows = len(atol), False
    for lane in range(WIDTH):
        length, is_any_sunk = record.span[k, 1, lane], False
        if not length > 0:
            continue
        tile.lanes[TIME, lane] = tile.lanes[REACHED, lane]
        tile.lanes[IS_FRESH, lane] = tile.lanes[IS_CUT, lane]
        tile.lanes[IS_GOING, lane] = tile.lanes[TIME, lane] < control.end
        tile.anchors[1, lane] += 1
        for a in range(d):
            tile.lanes[SURPRISE, lane] += record.innovation[k, a, lane] ** 2
            size = max(abs(tile.mean[a, lane]), abs(record.mean[k, a, lane]))
            tile.peaks[a, lane] = max(tile.peaks[a, lane], size)
            sunk[a] = is_sunk(control, atol[a], size, tile.peaks[a, lane])
            is_any_sunk |= sunk[a]
        stay = tile.lanes[TIME_SUNK, lane] + length if is_any_sunk else 0.0
        tile.lanes[TIME_SUNK, lane] = stay
        regrows |= is_any_sunk and may_regrow(tile.outputs[d:], lane, sunk, stay, scratch)
    return regrows


@subroutine
def _count_going(tile: Tile, settings: Settings, control: Control, steps: int) -> int:
    """Fail the lanes that cannot go on, and count the others."""
    count = 0
    for lane in range(WIDTH):
        is_short = is_stuck(control, tile.lanes[TIME, lane], tile.lanes[WANTED, lane])
        is_halted = is_short and settings.dt == 0 and not tile.lanes[IS_FRESH, lane]
        is_spent = tile.lanes[IS_GOING, lane] > 0 and (is_halted or steps >= control.max_steps)
        if is_spent or not tile.lanes[SURPRISE, lane] < math.inf:
            _fail(tile, lane)
        count += tile.lanes[IS_GOING, lane] > 0
    return count


@subroutine(allocates=True)
def run_filter(
    tile: Tile, settings: Settings, control: Control, atol: Array, at_end: Array, record: Record
) -> int:
    """Return the number of steps recorded, or what a further run needs."""
    mean, root = tile.mean, tile.root
    d, n, order = len(atol), len(mean), len(at_end) - 1
    rate = tile.outputs[:d]
    jacobian = tile.outputs[d : d + d * d] if settings.is_ek1 else np.zeros((d * d, WIDTH))
    moved, predicted = np.zeros((n, n - d, WIDTH)), np.zeros((n, WIDTH))
    diagonal, powers = np.zeros((n, WIDTH)), np.zeros((order + 1, WIDTH))
    h, error, tolerances = np.zeros((1, WIDTH)), np.zeros((1, WIDTH)), np.zeros((d, WIDTH))
    sunk, scratch = np.zeros(d, np.int64), np.zeros((d, d))
    put(powers, 0, 1.0)
    for lane in range(WIDTH):
        tile.lanes[WANTED, lane] = _first_step(tile, control, atol, order, lane)
    k = 0
    while _count_going(tile, settings, control, k):
        if k == len(record.span):
            return NEEDS_ROOM
        span, noise_sd, matrix = record.span[k], record.noise_sd[k], record.reflections[k]
        _prepare(tile, settings, control, atol, span)
        for lane in range(WIDTH):
            h[0, lane] = span[1, lane] if span[1, lane] > 0 else control.end - control.t0
        for i in range(1, order + 1):
            put(powers, i, get(powers, i - 1) * get(h, 0) * (1 / i))
        copy(mean, record.mean[k])
        for r in range(n):
            for j in range(n - d):
                put(record.root, (k, r, j), get(root, (r, j)))
        square_root.predict(mean, root, powers, d, predicted, moved)
        _evaluate(tile, settings, control.rtol, predicted, REACHED)
        _set_scales(tile, settings, control, atol, predicted, h, tolerances, noise_sd)
        square_root.stack(moved, jacobian, at_end, h, noise_sd, matrix)
        if settings.dt == 0:
            diffusion = settings.diffusion
            square_root.local_error(matrix, predicted, rate, tolerances, diffusion, noise_sd, error)
            _judge(tile, error, span)
        square_root.triangulate(matrix, diagonal)
        innovation = record.innovation[k]
        square_root.update(
            matrix, diagonal, predicted, rate, jacobian, span, innovation, mean, root
        )
        if _advance(tile, control, atol, record, k, sunk, scratch) and settings.dt == 0:
            return NEEDS_DEPTH
        k += 1
    return k
