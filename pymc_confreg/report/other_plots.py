"""The phase plane, exit times, and an ODE's propagated uncertainty."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_confreg.arrays import as_names
from pymc_confreg.certification.exits import ExitTimes
from pymc_confreg.errors import ConfregError, check_count
from pymc_confreg.layout.labels import as_index
from pymc_confreg.report.canvas import Canvas, SomeAxes, time_places
from pymc_confreg.report.region_plot import tracks
from pymc_confreg.results.certificate import percent
from pymc_confreg.results.result import CertifiedRegion


def plot_phase(
    result: CertifiedRegion,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    every: int | None = None,
    ax: SomeAxes | None = None,
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the region of two series against each other: an ellipse, or boxes, for each step.

    Parameters
    ----------
    result : CertifiedRegion
    var_names, coords : optional
        They must select exactly two series.
    every : int, optional
        Show every so many steps; by default about 25 in all.
    ax, backend, **pc_kwargs
        As for :func:`plot_region`.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> walk = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 9, 2)).cumsum(axis=1))
    >>> plot = cr.plot_phase(cr.confidence_region(walk, shape="ellipsoid"))
    """
    pair = tracks(result.region.layout, var_names, coords)
    if len(pair) != 2 or not pair[0].times.equals(pair[1].times):
        raise ConfregError(
            f"The phase plane takes two series with the same times, not {len(pair)}. Choose them "
            "with var_names or coords."
        )
    canvas = Canvas(["phase plane"], backend, (7.0, 4.5), pc_kwargs, ax)
    (target,), color = canvas.targets, canvas.colors[0]
    label = f"holds {percent(1 - float(np.max(result.delta)))} of whole paths"
    stride = check_count("every", max(1, len(pair[0].cells) // 25) if every is None else every)
    for i, j in zip(pair[0].cells[::stride], pair[1].cells[::stride], strict=True):
        for outline in result.region.geometry.outlines(i, j, result.region.support):
            canvas.draw("line", label, *outline, target, color=color, width=1, alpha=0.7)
    cells = np.array([track.cells for track in pair])
    for path in np.moveaxis(result.preview.examples[cells, :3], 2, 0):
        canvas.draw("line", "simulated paths", *path, target, color="gray", width=0.6, alpha=0.7)
    canvas.draw("line", "center", *result.preview.center[cells], target, color=canvas.ink, width=2)
    canvas.label(target, pair[0].title, pair[1].title)
    return canvas.finish()


def plot_exits(
    exits: ExitTimes,
    *,
    var_names: str | Sequence[str] | None = None,
    ax: SomeAxes | None = None,
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot when each variable first leaves, and the certified bound for each horizon.

    Parameters
    ----------
    exits : ExitTimes
        From :func:`exit_times`.
    var_names, ax, backend, **pc_kwargs
        As for :func:`plot_region`. One axes gets the bound alone.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> walk = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 20)).cumsum(axis=1))
    >>> plot = cr.plot_exits(cr.exit_times(walk, cr.Band(-6, 6)))
    """
    (dim,) = exits.delta.dims
    times = as_index(exits.delta.get_index(dim))
    x = time_places(times)
    panels = {"first exits": "share that first leaves", "left so far": "share that has left"}
    names = as_names(var_names) or list(map(str, exits.distribution))
    if ax is not None and np.asarray(ax).size == 1:
        del panels["first exits"]
        names = []
    canvas = Canvas(list(panels), backend, (8.5, 2.6), pc_kwargs, ax)
    first, so_far = canvas.targets[0], canvas.targets[-1]
    styles = canvas.backend.get_default_aes("linestyle", 4, {})
    for i, name in enumerate(names):
        style = {"color": canvas.colors[i % 6], "linestyle": styles[i % 4]}
        canvas.draw(
            "line",
            f"first exit of {canvas.text(name)}",
            x,
            exits.distribution[name].values,
            first,
            **style,
        )
    bound = f"certified δ ({percent(exits.confidence)} confidence)"
    canvas.draw(
        "fill_between_y",
        bound,
        x,
        np.zeros(len(x)),
        exits.delta.values,
        so_far,
        color="gray",
        alpha=0.35,
    )
    canvas.draw("line", "seen to have left", x, exits.left.values, so_far, color=canvas.ink)
    for target, name in zip(canvas.targets, panels.values(), strict=True):
        canvas.label(target, dim, name)
        canvas.time_ticks(target, times, x)
    return canvas.finish()


def plot_propagation(
    moments: xr.Dataset,
    *,
    coords: Mapping[str, Any] | None = None,
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the mean, the pointwise band of two sds, and the variance split of an ODE's solution.

    Parameters
    ----------
    moments : Dataset
        From :func:`pymc_confreg.ode.propagate`.
    coords, backend, **pc_kwargs
        As for :func:`plot_region`.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> moments = cr.ode.propagate(lambda y, t, p: -y, y0=pm.Normal.dist(1, 0.1), times=np.linspace(0, 2, 21))
    >>> plot = cr.plot_propagation(moments)
    """
    moments = moments.sel(
        {
            dim: labels if isinstance(labels, slice) else np.atleast_1d(labels)
            for dim, labels in (coords or {}).items()
        }
    )
    states, t = moments["state"].values.tolist(), moments["time"].values
    titles = [f"{kind} {state}" for state in states for kind in ("mean", "variance")]
    canvas = Canvas(titles, backend, (8.0, 4.2), {"col_wrap": 2, **pc_kwargs})
    dashed = canvas.backend.get_default_aes("linestyle", 2, {})[1]
    for state, band, split in zip(states, canvas.targets[::2], canvas.targets[1::2], strict=True):
        own = moments.sel(state=state, other_state=state)
        mean, sd = own["mean"].values, own["sd"].values
        canvas.draw(
            "fill_between_y",
            "± 2 sd, pointwise",
            t,
            mean - 2 * sd,
            mean + 2 * sd,
            band,
            color=canvas.colors[0],
            alpha=0.3,
        )
        canvas.draw("line", "mean", t, mean, band, color=canvas.colors[0])
        for part, style in (
            ("model", {"color": canvas.ink}),
            ("numerical", {"color": canvas.colors[1], "linestyle": dashed}),
        ):
            variance = own[f"cov_{part}"].values
            canvas.draw(
                "line",
                f"{part} variance",
                t,
                np.where(variance > 0, variance, np.nan),
                split,
                **style,
            )
        canvas.backend.yscale(split, "log")
        canvas.label(band, "time", f"y[{state}]")
        canvas.label(split, "time", f"variance of y[{state}]")
    return canvas.finish()
