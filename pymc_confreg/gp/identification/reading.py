"""A user's tables of outputs and inputs, as a standardised record."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, LimitError, listing
from pymc_confreg.gp.identification.model import Record
from pymc_confreg.gp.tables import column_names, in_order, row_labels, split_runs, with_inputs
from pymc_confreg.layout.labels import guess_time_dim

MAX_OUTPUTS = 6
MAX_INPUTS = 8
MAX_VALUES = 100_000
# Inputs are filled in across a gap of up to this many rows. A longer one ends the run.
_LONGEST_BRIDGE = 5
# A column with at most this many values, such as a switch, says nothing of those between them.
_FEW_LEVELS = 4


class Table(NamedTuple):
    """One record in the user's units, (row, column), and the labels of its rows."""

    y: Array
    u: Array
    labels: pd.Index


def as_table(data: Any) -> Any:
    """Turn xarray data, or a list of them, into pandas with time along the rows."""
    if isinstance(data, list | tuple):
        return type(data)(map(as_table, data))
    if isinstance(data, xr.Dataset):
        return data.to_pandas()
    if isinstance(data, xr.DataArray) and data.ndim == 2:
        time_dim = guess_time_dim({str(dim): data.get_index(dim) for dim in data.dims})
        return data.transpose(time_dim, ...).to_pandas()
    return data.to_pandas() if isinstance(data, xr.DataArray) and data.ndim == 1 else data


def names_of(data: Any) -> list[Any]:
    """Return the names of the columns of a table, or of the first in a list."""
    first = data[0] if isinstance(data, list | tuple) and len(data) else data
    is_named_series = isinstance(first, pd.Series) and first.name is not None
    return [first.name] if is_named_series else column_names(first)


def read_tables(y: Any, u: Any, outputs: list[Any], inputs: list[Any]) -> list[Table]:
    """Read one record or several, with their columns in the order of some names."""
    tables = []
    for own_y, own_u in split_runs(in_order(y, [outputs], "y"), in_order(u, [inputs], "u"), "y"):
        values, applied = with_inputs(own_y, own_u, name="y")
        labels = row_labels(own_y)
        tables.append(Table(values, applied, labels if len(labels) else pd.RangeIndex(len(values))))
    if len({(table.y.shape[1], table.u.shape[1]) for table in tables}) > 1:
        raise ConfregError("The records differ in their columns. Give each the same ones.")
    return tables


def check_size(tables: list[Table]) -> None:
    """Refuse records that are past the limits."""
    n_outputs, n_inputs = tables[0].y.shape[1], tables[0].u.shape[1]
    if not 0 < n_outputs <= MAX_OUTPUTS or n_inputs > MAX_INPUTS:
        raise LimitError(
            f"identify takes 1 to {MAX_OUTPUTS} outputs and up to {MAX_INPUTS} inputs; got "
            f"{n_outputs} and {n_inputs}. Time must run down the rows; pass several records as a "
            "list of arrays."
        )
    if (size := sum(table.y.size for table in tables)) > MAX_VALUES:
        raise LimitError(
            f"identify takes up to {MAX_VALUES:,} values of y, not {size:,}. Resample the record "
            "more coarsely, or pass a part of it."
        )


@dataclass(frozen=True)
class Units:
    """The mean and sd of each column, and its range and any few ``levels`` in sds from the mean."""

    mean: Array
    sd: Array
    low: Array
    high: Array
    levels: dict[int, Array]

    @classmethod
    def of(cls, values: Array, name: str, columns: list[Any]) -> Units:
        """Measure the columns, which must all vary."""
        table = pd.DataFrame(values, columns=columns or None)
        if len(still := table.columns[table.nunique() < 2]):
            raise ConfregError(
                f"Column {listing(still)} of {name} never varies, so the record says nothing about "
                "it. Leave it out."
            )
        mean, sd = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        standard = (values - mean) / sd
        seen = [np.unique(column[~np.isnan(column)]) for column in standard.T]
        levels = {i: own for i, own in enumerate(seen) if len(own) <= _FEW_LEVELS}
        return cls(mean, sd, np.nanmin(standard, axis=0), np.nanmax(standard, axis=0), levels)

    def standard(self, values: Array, axis: int = -1) -> Array:
        """Standardise values, whose columns lie along ``axis``."""
        return ((values.swapaxes(axis, -1) - self.mean) / self.sd).swapaxes(axis, -1)

    def natural(self, values: Array) -> Array:
        """Return values, (..., column, lane), to the user's units."""
        return self.mean[:, None] + self.sd[:, None] * values

    def excess(self, values: Array) -> Array:
        """Return how far standardised values, (..., column, lane), lie past the range."""
        return values - values.clip(self.low[:, None], self.high[:, None])

    def novelty(self, values: Array) -> Array:
        """Return how far standardised values, (row, column, lane), lie from any that were seen."""
        distances = self.excess(values)
        for i, levels in self.levels.items():
            nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, values[:, i])
            distances[:, i] = values[:, i] - levels[nearest]
        return distances


def delayed(u: Array, delays: Array) -> Array:
    """Shift each input later by its delay. The first rows, which lack an input, are dropped."""
    first = delays.max(initial=0)
    rows = np.arange(first, len(u))[:, None] - delays
    return u[rows, np.arange(len(delays))]


def unbroken_runs(y: Array, u: Array, delays: Array) -> list[tuple[Array, Array, Array]]:
    """Cut a standardised table where its inputs are long unknown, and bridge the short gaps."""
    u = delayed(u, delays)
    y = y[len(y) - len(u) :]
    frame = pd.DataFrame(u)
    gap_lengths = frame.isna().apply(lambda gap: gap.groupby((~gap).cumsum()).transform("sum"))
    gaps = np.where(np.isnan(u), gap_lengths.to_numpy(float), 0)
    filled = frame.interpolate(limit_area="inside").to_numpy(float)
    # A bridged input is as uncertain as a random walk of its usual changes, at most.
    doubt = gaps * frame.diff().var().fillna(1).to_numpy(float)
    y = np.where(gaps.any(axis=1, keepdims=True), np.nan, y)
    is_usable = ~(np.isnan(filled) | (gaps > _LONGEST_BRIDGE)).any(axis=1)
    edges = np.flatnonzero(np.diff(is_usable, prepend=False, append=False)).reshape(-1, 2)
    return [(y[a:b], filled[a:b], doubt[a:b]) for a, b in edges]


def standard_record(
    tables: list[Table], outputs: Units, inputs: Units, delays: Array, shortest: int
) -> Record:
    """Join the runs of all tables that have enough rows, up to their last measurements."""
    runs = []
    for table in tables:
        for run in unbroken_runs(outputs.standard(table.y), inputs.standard(table.u), delays):
            measured = np.flatnonzero(~np.isnan(run[0]).all(axis=1))
            if len(measured) and measured[-1] - measured[0] + 1 >= shortest:
                y, u, doubt = (part[measured[0] : measured[-1] + 1] for part in run)
                runs.append((y, u, doubt))
    if not runs:
        raise ConfregError(
            f"No stretch of the record has {shortest} rows with outputs and known inputs. Bring a "
            "longer one. If an input holds its value between changes, fill it in with ffill()."
        )
    return Record.of(runs)
