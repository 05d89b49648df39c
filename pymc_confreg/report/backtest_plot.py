"""Past forecasts against what happened."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pymc_confreg.certification.checking import Check
from pymc_confreg.errors import ConfregError
from pymc_confreg.report.canvas import Canvas, SomeAxes, time_places
from pymc_confreg.report.region_plot import draw_region, tracks


def plot_backtest(
    check: Check,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    ax: SomeAxes | None = None,
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each window of a backtest against what happened, and mark where that left it.

    Parameters
    ----------
    check : Check
        From :func:`backtest`, or from :func:`check` of rolling forecasts.
    var_names, coords, ax, backend, **pc_kwargs
        As for :func:`plot_region`.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> def window(start):
    ...     noise = lambda params, rng, size: rng.normal(size=(size, 5))
    ...     days = {"time": range(start, start + 5)}
    ...     return cr.confidence_region(cr.from_function(None, noise, coords=days))
    >>> series = pd.Series(np.sin(np.arange(10.0)), pd.RangeIndex(10, name="time"))
    >>> plot = cr.plot_backtest(cr.check([window(0), window(5)], series))
    """
    if not isinstance(check, Check) or "origin" not in check.inside.dims:
        raise ConfregError(
            "plot_backtest takes what cr.backtest returns, or cr.check of rolling forecasts."
        )
    by_window = [tracks(result.region.layout, var_names, coords) for result in check.results]
    titles = [track.title for track in by_window[0]]
    canvas = Canvas(titles, backend, (9.5, 3.2), pc_kwargs, ax)
    for target, windows in zip(canvas.targets, zip(*by_window, strict=True), strict=True):
        # A total has no time of its own, and stands at its origin.
        origins = check.inside.get_index("origin")
        own = [t.times if t.time_dim else origins[[i]] for i, t in enumerate(windows)]
        times = own[0].append(own[1:]).unique()
        places = time_places(times)
        real = [values[track.cells] for values, track in zip(check.outcomes, windows, strict=True)]
        seen = np.concatenate(real)
        frame = seen.min() - 0.1 * np.ptp(seen), seen.max() + 0.1 * np.ptp(seen)
        for i, (result, track) in enumerate(zip(check.results, windows, strict=True)):
            x = places[times.get_indexer(own[i])]
            outside = result.region.exits(check.outcomes[i])[track.cells]
            label, color = ("left", 1) if outside.any() else ("stayed inside", 0)
            style = {"color": canvas.colors[color], "alpha": 0.25}
            draw_region(canvas, target, result, track, x, frame, label, **style)
            for path, left in zip(real[i].T, outside.T, strict=True):
                canvas.real_path("what happened", x, path, left, target, is_joined=True)
        canvas.label(target, windows[0].time_dim or "origin", windows[0].title)
        canvas.time_ticks(target, pd.Index(times), places)
    return canvas.finish()
