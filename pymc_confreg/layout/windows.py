"""A table cut into a past and the rows that follow it, at each origin of a backtest."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.layout.labels import as_times, is_ordered_kind

type Table = pd.DataFrame | pd.Series


@dataclass(frozen=True, eq=False)
class Window:
    """The first ``n_rows`` of a table, of which ``n_past`` are fitted. Each part is a copy."""

    table: Table
    targets: list[Hashable]
    n_past: int
    n_rows: int

    @property
    def origin(self) -> Hashable:
        """The label of the last fitted row."""
        return self.table.index[self.n_past - 1]

    @property
    def past(self) -> Table:
        """The fitted rows."""
        return self.table.iloc[: self.n_past].copy()

    @property
    def whole(self) -> Table:
        """The fitted rows and those that follow, as they really were."""
        return self.table.iloc[: self.n_rows].copy()

    @property
    def has_gaps(self) -> bool:
        """Whether a target is missing after the origin."""
        return any(self._column(name).iloc[self.n_past :].isna().any() for name in self.targets)

    def _column(self, name: Hashable) -> pd.Series:
        rows = self.table.iloc[: self.n_rows]
        return rows if isinstance(rows, pd.Series) else rows[name]

    def with_placeholders(self) -> tuple[Table, Table]:
        """Put the targets' lowest past values after the origin, and in a second table the highest."""
        low, high = self.whole, self.whole
        for name in self.targets:
            levels = self._column(name).iloc[: self.n_past].dropna().drop_duplicates().sort_values()
            if len(levels) < 2:
                raise ConfregError(
                    f"{name!r} does not vary up to the origin {self.origin}. Start later."
                )
            for rows, level in ((low, levels.iloc[0]), (high, levels.iloc[-1])):
                if isinstance(rows, pd.Series):
                    rows.iloc[self.n_past :] = level
                else:
                    rows.iloc[self.n_past :, rows.columns.get_loc(name)] = level
        return low, high


def rolling_windows(table: Any, target: Any, origins: Any, steps: int) -> list[Window]:
    """Cut a table at each origin, with ``steps`` more times."""
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise ConfregError(
            f"table must be a pandas DataFrame or Series; got {type(table).__name__}."
        )
    if table.index.nlevels > 1:
        raise ConfregError("The table's index must be its times alone. Make the rest columns.")
    times = as_times(table.index)
    turns, distinct = pd.factorize(times)
    if (np.diff(turns) < 0).any() or (is_ordered_kind(times) and not times.is_monotonic_increasing):
        raise ConfregError("The table's rows must be in order of time. Call sort_index() first.")
    targets = _targets(table, target)
    windows = []
    for origin in origins if np.ndim(origins) else [origins]:
        turn = turns[_last_row(table.index, origin)]
        if turn + steps >= len(distinct):
            raise ConfregError(
                f"The table has {len(distinct) - 1 - turn} times after the origin {origin}, and "
                f"steps={steps}. Leave that origin out."
            )
        n_past, n_rows = np.searchsorted(turns, [turn, turn + steps], side="right").tolist()
        windows.append(Window(table, targets, n_past, n_rows))
    if not windows or len({window.n_past for window in windows}) < len(windows):
        raise ConfregError("origins must name at least one row, and each row once.")
    return windows


def _targets(table: Table, target: Any) -> list[Hashable]:
    if isinstance(table, pd.Series):
        return [table.name or "the series"]
    is_one = isinstance(target, str) or not isinstance(target, Sequence | pd.Index)
    targets = [target] if is_one else list(target)
    if not targets or any(name not in table.columns for name in targets):
        raise ConfregError(
            f"target must name the columns that are forecast, from {listing(table.columns)}; got "
            f"{target!r}."
        )
    return targets


def _last_row(index: pd.Index, origin: Any) -> int:
    try:
        return int(np.max(np.arange(len(index))[index.get_loc(origin)]))
    except KeyError, TypeError, ValueError:
        raise ConfregError(
            f"The origin {origin!r} is no label of the table, whose index runs from {index[0]} to "
            f"{index[-1]}. Make the times its index, and name the last fitted row."
        ) from None
