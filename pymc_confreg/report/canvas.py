"""What the plots share: panels, text that stays text, time axes and legends, on any ArviZ backend."""

import html
import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection

from pymc_confreg.arrays import Array


class Canvas:
    """A PlotCollection with one panel for each of ``titles``."""

    def __init__(
        self,
        titles: Sequence[str],
        backend: str | None,
        size: tuple[float, float],
        pc_kwargs: Mapping[str, Any],
    ) -> None:
        self.name = backend or rcParams["plot.backend"]
        self.backend = import_module(f"arviz_plots.backend.{self.name}")
        options = {"col_wrap": 1 if len(titles) < 4 else 2 if len(titles) < 7 else 3, **pc_kwargs}
        columns = min(options["col_wrap"], len(titles))
        scale = 1 if columns == 1 else 0.65
        rows = math.ceil(len(titles) / columns)
        inches = (
            size[0] * columns * scale,
            size[1] * rows * (scale if len(titles) > 1 else 1.2) + 0.8,
        )
        figure: dict[str, Any] = {
            "figsize": inches,
            "figsize_units": "inches",
            "layout": "constrained",
        }
        if self.name != "matplotlib":
            figure = {
                "figsize": tuple(round(100 * length) for length in inches),
                "figsize_units": "dots",
            }
        options["figure_kwargs"] = figure | dict(options.get("figure_kwargs", {}))
        panels = xr.Dataset({"region": ("panel", np.zeros(len(titles)))}, {"panel": list(titles)})
        self.collection = PlotCollection.wrap(panels, cols=["panel"], backend=self.name, **options)
        self.targets = [self.collection.get_target("region", {"panel": title}) for title in titles]
        self.colors = self.backend.get_default_aes("color", 6, {})
        self.ink = (
            "white"
            if self.backend.get_background_color() in ("black", "#000000", (0, 0, 0))
            else "black"
        )
        self.legend: dict[str, Any] = {}

    def draw(self, kind: str, label: str, *arguments: Any, **style: Any) -> None:
        """Draw with the backend's ``line``, ``scatter`` or ``fill_between_y``, and list it in the legend."""
        if kind == "fill_between_y" and self.name == "matplotlib":
            style.setdefault("linewidth", 0)
        if self.name == "bokeh":
            style["legend_label"] = label
        elif self.name == "plotly":
            style |= {"name": label, "legendgroup": label, "showlegend": label not in self.legend}
        self.legend[label] = getattr(self.backend, kind)(*arguments, **style)

    def dots(
        self, label: str, x: Array, y: Array, target: Any, diameter: float, **style: Any
    ) -> None:
        """Draw markers. Matplotlib sizes them by area, and the others by diameter."""
        if style.get("facecolor") == "none" and self.name != "matplotlib":
            style["facecolor"] = "rgba(0, 0, 0, 0)"
        size = diameter**2 if self.name == "matplotlib" else 1.3 * diameter
        self.draw("scatter", label, x, y, target, size=size, **style)

    def text(self, text: Any) -> str:
        """Keep a user's text from being read as mathematics or markup."""
        if self.name == "plotly":
            return html.escape(str(text)).replace("$", "&#36;")
        return (
            str(text).replace("$", r"\$")
            if self.name == "matplotlib"
            else str(text).replace("$$", "$\u200b$")
        )

    def label(self, target: Any, x: Any, y: Any) -> None:
        """Name the axes."""
        self.backend.xlabel(self.text(x), target)
        self.backend.ylabel(self.text(y), target)

    def time_ticks(self, target: Any, times: pd.Index, places: Array) -> None:
        """Write periods and names on the axis, and keep whole numbers whole."""
        if places.dtype.kind == "M" and self.name == "bokeh":
            from bokeh.models import DatetimeTicker, DatetimeTickFormatter

            target.xaxis.update(ticker=DatetimeTicker(), formatter=DatetimeTickFormatter())
        elif times.dtype.kind == "O" or (times.dtype.kind in "iu" and len(times) < 25):
            shown = (
                np.unique(np.linspace(0, len(times) - 1, 8).round().astype(int))
                if times.dtype.kind == "O"
                else np.arange(0, len(times), 1 + len(times) // 12)
            )
            self.backend.xticks(places[shown], [self.text(label) for label in times[shown]], target)
        elif times.dtype.kind == "M" and self.name == "matplotlib":
            from matplotlib.dates import ConciseDateFormatter

            target.xaxis.set_major_formatter(ConciseDateFormatter(target.xaxis.get_major_locator()))

    def finish(self) -> PlotCollection:
        """Add the legend where the backend has not, and hand the collection over."""
        if self.name == "matplotlib":
            figure = self.collection.viz["figure"].item()
            figure.legend(
                self.legend.values(),
                self.legend.keys(),
                loc="outside upper center",
                ncols=3,
                frameon=False,
            )
        return self.collection


def time_places(times: pd.Index) -> Array:
    """Place time labels on an axis."""
    if isinstance(times, pd.PeriodIndex):
        return times.to_timestamp().to_numpy()
    if isinstance(times, pd.DatetimeIndex):
        return times.tz_localize(None).to_numpy()
    if isinstance(times, pd.TimedeltaIndex):
        return times.total_seconds().to_numpy()
    return (
        times.to_numpy(dtype=float) if times.dtype.kind in "iuf" else np.arange(float(len(times)))
    )
