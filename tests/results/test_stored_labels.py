"""Labels come back from a file as they were, or the file is not written."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from dateutil import tz

import pymc_confreg as cr
from tests.helpers import walk


def days(start="2021-03-27", **options):
    return pd.date_range(start, periods=3, **options)


LABELS = {
    "dateutil zone": days(tz="dateutil/Europe/Berlin"),
    "dateutil UTC": days(tz=tz.tzutc()),
    "dateutil offset": days(tz=tz.tzoffset("IST", 19800)),
    "offset named as a zone": days(tz=dt.timezone(dt.timedelta(hours=1), "CET")),
    "repeated hour": days("2021-10-31", freq="h", tz="UTC").tz_convert("dateutil/Europe/Berlin"),
    "1500": days("1500-01-01", unit="s"),
    "2300 in a zone": days("2300-01-01", unit="s", tz="Europe/Berlin"),
    "five centuries": pd.to_datetime(["1700-01-01", "1900-01-01", "2200-01-01"]),
    "nanoseconds": pd.DatetimeIndex(["2020-01-01 00:00:00.000000001", "2021", "2200"]),
    "missing date": pd.to_datetime(["2020", None, "2021"]),
    "long durations": pd.TimedeltaIndex(np.array([0, 1, 10**11], "m8[s]")),
    "early periods": pd.period_range("1500", periods=3, freq="Y"),
    "fiscal quarters": pd.period_range("2020Q1", periods=3, freq="Q-MAR"),
    "intervals": pd.interval_range(0.0, 1.5, 3, closed="left"),
    "intervals of dates": pd.interval_range(pd.Timestamp("2020", tz="Asia/Tokyo"), periods=3),
    "bins": pd.CategoricalIndex(pd.cut([1, 2, 3], 3)),
    "categories": pd.CategoricalIndex(list("bac"), categories=list("cbaz"), ordered=True),
    "times of day": pd.Index([dt.time(8), dt.time(9, 30), dt.time(23, 0, 0, 5)]),
    "Int64": pd.Index([1, None, 2**60 + 1], dtype="Int64"),
    "string": pd.Index(list("abc"), dtype="string"),
    "uint64": pd.Index([1, 2, 2**63 + 1], dtype="uint64"),
    "mixed": pd.Index([True, 2**70, None]),
    "decimals and bytes": pd.Index([Decimal("0.10"), b"a", b"\xff"]),
    "nested tuples": pd.Index([("a", pd.Timestamp("2020")), ("b", (1, 2)), 1], tupleize_cols=False),
    "odd text": pd.Index(["", "a\nb", "c\0"]),
}


def result_on(labels):
    simulator = walk(3, coords={"time": labels})
    return cr.confidence_region(simulator, shape="sup-t", n_samples=500, random_seed=0)


@pytest.mark.parametrize("kind", LABELS)
def test_round_trip(kind, tmp_path):
    labels = LABELS[kind]
    result = result_on(labels)
    result.to_netcdf(tmp_path / "result.nc")
    loaded = cr.load(tmp_path / "result.nc")
    found = loaded.upper.indexes["time"]
    assert found.dtype == labels.dtype
    assert list(map(repr, found)) == list(map(repr, labels))
    assert loaded.contains(result.center)


@pytest.mark.parametrize("labels", [days(tz=tz.tzlocal()), pd.Index([frozenset([1]), 2, 3])])
def test_labels_that_would_not_come_back_are_refused(labels, tmp_path):
    with pytest.raises(cr.ConfregError, match="labels of 'time' cannot be saved"):
        result_on(labels).to_netcdf(tmp_path / "result.nc")
    assert not list(tmp_path.iterdir())
