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
from matplotlib.axes import Axes

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, listing

# One axes, or one for each panel.
type SomeAxes = Axes | Sequence[Axes] | Array


class Canvas:
    """A PlotCollection with one panel for each of ``titles``: new ones, or the user's ``ax``."""

    def __init__(
        self,
        titles: Sequence[str],
        backend: str | None,
        size: tuple[float, float],
        pc_kwargs: Mapping[str, Any],
        ax: SomeAxes | None = None,
    ) -> None:
        self.name = backend or (rcParams["plot.backend"] if ax is None else "matplotlib")
        self.backend = import_module(f"arviz_plots.backend.{self.name}")
        self.has_own_figure = ax is None
        panels = xr.Dataset({"region": ("panel", np.zeros(len(titles)))}, {"panel": list(titles)})
        if ax is None:
            options = _figure_options(len(titles), self.name, size, pc_kwargs)
            self.collection = PlotCollection.wrap(
                panels, cols=["panel"], backend=self.name, **options
            )
        else:
            self.collection = _on_axes(panels, ax, self.name, pc_kwargs)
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

    def real_path(
        self, label: str, x: Array, path: Array, left: Array, target: Any, is_joined: bool = False
    ) -> None:
        """Draw a real trajectory, and ring the points at which it has ``left`` its region."""
        if is_joined and len(x) > 1:
            self.draw("line", label, x, path, target, color=self.ink, width=1.2)
        else:
            self.dots(label, x, path, target, 3.8 if len(x) < 150 else 1.5, color=self.ink)
        if left.any():
            style = {"facecolor": "none", "edgecolor": self.colors[3]}
            self.dots("outside", x[left], path[left], target, 9, **style)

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
        if not self.has_own_figure:
            # The user's own lines stay in the legend.
            handles, labels = self.targets[0].get_legend_handles_labels()
            self.targets[0].legend(
                [*handles, *self.legend.values()], [*labels, *self.legend], fontsize="small"
            )
        elif self.name == "matplotlib":
            figure = self.collection.viz["figure"].item()
            figure.legend(
                self.legend.values(),
                self.legend.keys(),
                loc="outside upper center",
                ncols=3,
                frameon=False,
            )
        return self.collection


def _figure_options(
    n_panels: int, backend: str, size: tuple[float, float], pc_kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    options = {"col_wrap": 1 if n_panels < 4 else 2 if n_panels < 7 else 3, **pc_kwargs}
    columns = min(options["col_wrap"], n_panels)
    scale = 1 if columns == 1 else 0.65
    rows = math.ceil(n_panels / columns)
    inches = (size[0] * columns * scale, size[1] * rows * (scale if n_panels > 1 else 1.2) + 0.8)
    figure: dict[str, Any] = {"figsize": inches, "figsize_units": "inches", "layout": "constrained"}
    if backend != "matplotlib":
        dots = tuple(round(100 * length) for length in inches)
        figure = {"figsize": dots, "figsize_units": "dots"}
    return options | {"figure_kwargs": figure | dict(options.get("figure_kwargs", {}))}


def _on_axes(
    panels: xr.Dataset, ax: Any, backend: str, pc_kwargs: Mapping[str, Any]
) -> PlotCollection:
    axes = np.array(ax, dtype=object).ravel()
    if backend != "matplotlib" or pc_kwargs or not all(hasattr(one, "twinx") for one in axes):
        raise ConfregError("ax takes Matplotlib's axes, with no other backend or figure options.")
    if len(axes) != panels.sizes["panel"]:
        raise ConfregError(
            f"The plot has the panels {listing(panels['panel'].values)}, and ax has {len(axes)}. "
            "Choose one with var_names or coords, or pass one axes for each."
        )
    figure = np.empty((), dtype=object)
    figure[()] = axes[0].figure
    drawn = xr.Dataset({"figure": ((), figure), "plot": ("panel", axes)}, panels.coords)
    return PlotCollection(panels, xr.DataTree(drawn), backend=backend)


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
