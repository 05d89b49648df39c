"""A region as a table with one row for each value of a trajectory."""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

from pymc_confreg.layout.cells import Layout

_VARIABLE = "variable"


def long_form(layout: Layout, columns: Mapping[str, xr.Dataset]) -> pd.DataFrame:
    """List the labels, the variable and each of ``columns``."""
    tables = []
    for name in layout.names:
        levels = [layout.labels(dim).rename(dim) for dim in layout.dims(name)]
        table = pd.DataFrame(index=[0])
        for level in levels:
            # A dimension may be called as one of our columns is.
            is_taken = level.name in (_VARIABLE, *columns)
            label = f"{level.name}_label" if is_taken else level.name
            table = table.merge(pd.DataFrame({label: level}), how="cross")
        values = {column: data[name].values.ravel() for column, data in columns.items()}
        tables.append(table.assign(**{_VARIABLE: name}, **values))
    joined = pd.concat(tables, ignore_index=True)
    last = [_VARIABLE, *columns]
    return joined[[*joined.columns.drop(last), *last]]
