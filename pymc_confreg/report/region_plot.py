"""A region over time."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pymc_confreg.arrays import Array, as_names
from pymc_confreg.errors import ConfregError, LimitError, listing
from pymc_confreg.layout.cells import Layout
from pymc_confreg.layout.labels import as_index
from pymc_confreg.report.canvas import Canvas, SomeAxes, time_places
from pymc_confreg.report.summaries import as_results
from pymc_confreg.results.certificate import percent
from pymc_confreg.results.result import CertifiedRegion

MAX_PANELS = 40


class Track(NamedTuple):
    """One scalar series of a layout: its cells in time order, and their times."""

    name: str
    selection: Mapping[str, Any]
    cells: Array
    times: pd.Index
    time_dim: str | None
    n_states: int

    @property
    def title(self) -> str:
        """The name, with the labels that select this series."""
        labels = ", ".join(map(str, self.selection.values()))
        return f"{self.name}[{labels}]" if self.selection else self.name


def tracks(layout: Layout, var_names: Any, coords: Mapping[str, Any] | None) -> list[Track]:
    """List the series that ``var_names`` and ``coords`` select, by ArviZ's rules."""
    names = as_names(var_names)
    if names and all(name.startswith("~") and name not in layout.names for name in names):
        names = [name for name in layout.names if f"~{name}" not in names]
    chosen = layout.select(names, by=()) if names else layout
    names = chosen.names
    coords = {
        dim: labels if isinstance(labels, slice) or np.ndim(labels) else [labels]
        for dim, labels in (coords or {}).items()
    }
    try:
        numbers = layout.numbers(names).sel(coords)
    except KeyError as error:
        raise ConfregError(
            f"coords does not match the region, whose dims are {listing(layout.outputs.dims)}: "
            f"{error}"
        ) from error
    found: list[Track] = []
    for name in names:
        owner = layout if name in layout.names else chosen
        time_dim, cells = owner.time_dim(name), numbers[name]
        others = [dim for dim in owner.dims(name) if dim != time_dim]
        rows = cells.transpose(*others, ...).values.reshape(-1, cells.sizes.get(time_dim, 1))
        if len(found) + len(rows) > MAX_PANELS:
            raise LimitError(
                f"That would be over {MAX_PANELS} panels. Choose some with var_names or coords."
            )
        times = as_index(cells.get_index(time_dim)) if time_dim else pd.Index([name])
        order = times.argsort() if times.dtype.kind in "iufmM" else np.arange(len(times))
        for row, labels in zip(
            rows, itertools.product(*(cells.get_index(dim) for dim in others)), strict=True
        ):
            selection = dict(zip(others, labels, strict=True))
            n_states = int(layout.n_states[row[0]])
            found.append(Track(name, selection, row[order], times[order], time_dim, n_states))
    return found


def plot_region(
    result: CertifiedRegion | Sequence[CertifiedRegion],
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    observed: Any = None,
    compare: Mapping[str, CertifiedRegion] | None = None,
    history: int | None = None,
    num_samples: int = 5,
    pointwise: bool = True,
    ax: SomeAxes | None = None,
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot a region over time, with exactly its certified edges.

    Parameters
    ----------
    result : CertifiedRegion, or a list of them at several levels
    var_names, coords : optional
        The variables and labels to show, one panel for each series.
    observed : optional
        A real trajectory to lay over the region, in any form that ``contains`` takes.
    compare : mapping of str to CertifiedRegion, optional
        Other regions on the same points, drawn as outlines under these names.
    history : int, optional
        How many observed points to show before the forecast; by default three times its length, and
        at least 24.
    num_samples : int
        Simulated trajectories to show, up to 8.
    pointwise : bool
        Show the pointwise band of the same level for contrast.
    ax : matplotlib Axes, optional
        Draw there instead of in a new figure; for several panels, one for each.
    backend : {"matplotlib", "bokeh", "plotly"}, optional
    **pc_kwargs
        Passed to ``PlotCollection.wrap``, such as ``col_wrap`` and ``figure_kwargs``.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> walk = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 20)).cumsum(axis=1))
    >>> plot = cr.plot_region(cr.confidence_region(walk, prob=[0.5, 0.95]))
    """
    several = sorted(as_results(result), key=lambda one: float(np.max(one.delta)))
    widest, layout = several[0], several[0].region.layout
    for other in [*several[1:], *(compare or {}).values()]:
        other.region.on(layout)
    shown, preview = tracks(layout, var_names, coords), widest.preview
    real = (
        np.empty((layout.size, 0))
        if observed is None
        else widest.region.read(observed, partial=True)[0]
    )
    outside = np.zeros(real.shape, dtype=bool)
    if real.size and widest.region.geometry.judges_steps:
        outside = widest.region.exits(real) & ~np.isnan(real)
    canvas = Canvas([track.title for track in shown], backend, (8.5, 3.0), pc_kwargs, ax)
    histories = [_history(widest, track, history) for track in shown]
    longest = {
        t.time_dim: h[0]
        for t, h in sorted(zip(shown, histories, strict=True), key=lambda pair: len(pair[1][1]))
    }
    for track, target, (past_times, past) in zip(shown, canvas.targets, histories, strict=True):
        if not len(past):
            # Panels on one time dimension span the same times, whether or not they have a past.
            past_times = longest[track.time_dim]
            past = np.full(len(longest[track.time_dim]), np.nan)
        times = past_times.append(track.times) if len(past) else track.times
        places = time_places(times)
        x, cells = places[len(past) :], track.cells
        if len(past) and track.n_states:
            canvas.dots(
                "likeliest past state", places[: len(past)], past, target, 3, color=canvas.ink
            )
        elif len(past):
            canvas.draw(
                "line", "observed", places[: len(past)], past, target, color=canvas.ink, width=1.2
            )
        seen = np.concatenate(
            [
                past,
                preview.examples[cells].ravel(),
                *(end[cells].ravel() for end in widest.region.pieces),
            ]
        )
        seen = seen[np.isfinite(seen)]
        frame = seen.min() - 0.1 * np.ptp(seen), seen.max() + 0.1 * np.ptp(seen)
        for depth, one in enumerate(several):
            style = {"color": canvas.colors[0], "alpha": 0.25 + 0.2 * min(depth, 3)}
            draw_region(canvas, target, one, track, x, frame, _claim(one), **style)
        for i, (name, other) in enumerate((compare or {}).items()):
            _draw_outline(canvas, target, canvas.text(name), other, track, x, i)
        line_x, line_cells = _line_points(x, cells)
        for path in preview.examples[line_cells, :num_samples].T if not track.n_states else ():
            canvas.draw(
                "line", "simulated paths", line_x, path, target, color="gray", width=0.6, alpha=0.7
            )
        if pointwise and not track.n_states:
            held = np.nan if layout.by else float(widest.certificate.joint["pointwise_coverage"])
            label = f"pointwise {percent(preview.prob)} band" + (
                f" (holds {held:.0%})" if np.isfinite(held) else ""
            )
            dashed = canvas.backend.get_default_aes("linestyle", 2, {})[1]
            for edge in (preview.pointwise_lower[line_cells], preview.pointwise_upper[line_cells]):
                if np.isfinite(edge).all():
                    canvas.draw(
                        "line",
                        label,
                        line_x,
                        edge,
                        target,
                        color=canvas.colors[1],
                        linestyle=dashed,
                        width=1.3,
                    )
        center = preview.center[line_cells]
        canvas.draw("line", "center", line_x, center, target, color=canvas.colors[0], width=2)
        for path, left in zip(real[cells].T, outside[cells].T, strict=True):
            canvas.real_path("held out", x, path, left, target)
        canvas.label(target, track.time_dim or "", track.title)
        if np.ptp(deltas := np.ravel(widest.delta)):
            canvas.backend.title(
                f"holds {percent(1 - deltas[layout.group[cells[0]]])} of whole paths", target
            )
        canvas.time_ticks(target, times, places)
        if len(past) and canvas.name == "matplotlib":
            canvas.backend.xlim((places[0], places[-1] + (places[-1] - places[-2])), target)
        if track.n_states:
            canvas.backend.yticks(
                np.arange(track.n_states), [str(i) for i in range(track.n_states)], target
            )
    return canvas.finish()


def _history(result: CertifiedRegion, track: Track, count: int | None) -> tuple[pd.Index, Array]:
    """Return the observed points that come before a track."""
    history = result.preview.history
    if history is not None and track.name in history and track.time_dim in history.indexes:
        series = history[track.name]
        if all(label in series.get_index(dim) for dim, label in track.selection.items()):
            series = series.isel(
                {
                    dim: series.get_index(dim).get_loc(label)
                    for dim, label in track.selection.items()
                }
            )
            times = as_index(series.get_index(track.time_dim))
            if times.dtype.kind == track.times.dtype.kind and not times.isin(track.times).any():
                start = max(
                    0, len(times) - (max(24, 3 * len(track.times)) if count is None else count)
                )
                return times[start:], series.values[start:]
    return pd.Index([]), np.empty(0)


def _box_sides(x: Array) -> Array:
    """Return the left and right end, (step, 2), of a box around each step."""
    if len(x) == 1:
        half = np.timedelta64(12, "h") if x.dtype.kind == "M" else 0.5
        return np.stack([x - half, x + half], axis=1)
    halves = np.diff(x) / 2
    return np.stack([x - np.append(halves[0], halves), x + np.append(halves, halves[-1])], axis=1)


def _line_points(x: Array, cells: Array) -> tuple[Array, Array]:
    """Return the places and cells of a line. A single value, which would not show, spans its box."""
    if len(x) == 1:
        return _box_sides(x)[0], np.repeat(cells, 2)
    return x, cells


def _draw_outline(
    canvas: Canvas, target: Any, label: str, result: CertifiedRegion, track: Track, x: Array, i: int
) -> None:
    lower, upper = (end[track.cells] for end in result.region.pieces)
    line_x, steps = _line_points(x, np.arange(len(x)))
    color = canvas.colors[(3 + i) % 6]
    style = canvas.backend.get_default_aes("linestyle", 4, {})[2 + i % 2]
    if track.n_states or (np.isfinite(lower).sum(axis=1) > 1).any():
        for ends in np.hstack([lower, upper]).T:
            canvas.dots(
                f"{label}: {'states' if track.n_states else 'ends'}",
                x,
                ends,
                target,
                3.5,
                color=color,
            )
        return
    for edge in (np.nanmin(lower, axis=1), np.nanmax(upper, axis=1)):
        canvas.draw(
            "line", label, line_x, edge[steps], target, color=color, linestyle=style, width=1.4
        )


def _claim(result: CertifiedRegion) -> str:
    deltas = np.ravel(result.delta)
    return "region" if np.ptp(deltas) else f"holds {percent(1 - deltas[0])} of whole paths"


def draw_region(
    canvas: Canvas,
    target: Any,
    result: CertifiedRegion,
    track: Track,
    x: Array,
    frame: tuple[float, float],
    label: str,
    color: Any,
    alpha: float,
) -> None:
    """Shade a region's pieces. A side that has no edge ends at the ``frame``."""
    lower, upper = (end[track.cells] for end in result.region.pieces)
    if np.isinf(lower).all() and np.isinf(upper).all():
        return
    low = np.where(np.isinf(lower), frame[0], lower)
    high = np.where(np.isinf(upper), frame[1], upper)
    if not track.n_states and len(x) > 1 and (np.isfinite(low).sum(axis=1) == 1).all():
        canvas.draw(
            "fill_between_y",
            label,
            x,
            np.nanmin(low, axis=1),
            np.nanmax(high, axis=1),
            target,
            color=color,
            alpha=alpha,
        )
        for edge in (np.nanmin(lower, axis=1), np.nanmax(upper, axis=1)):
            if np.isfinite(edge).any():
                canvas.backend.line(
                    x, np.where(np.isinf(edge), np.nan, edge), target, color=color, width=0.8
                )
        return
    # Pieces of neighbouring steps need not connect, so each is a box as wide as its step.
    sides = _box_sides(x)
    pad = 0.35 * bool(track.n_states)
    for bottom, top in zip(low.T - pad, high.T + pad, strict=True):
        if canvas.name == "matplotlib":
            gaps = np.array([0, 0, np.nan])
            boxes = [
                (
                    sides[:, [0, 1, 1]].ravel(),
                    (bottom[:, None] + gaps).ravel(),
                    (top[:, None] + gaps).ravel(),
                )
            ]
        else:
            boxes = [
                (ends, np.full(2, a), np.full(2, b))
                for ends, a, b in zip(sides, bottom, top, strict=True)
                if a <= b
            ]
        for box in boxes:
            canvas.draw("fill_between_y", label, *box, target, color=color, alpha=alpha + 0.1)
