"""The rest of the library knows a region only by its protocol."""

import ast
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import pymc_confreg as cr
from pymc_confreg.results.records import RECORDS
from tests.helpers import noise


def test_only_storage_names_a_shape():
    shapes = {record.kind.__name__ for record in RECORDS if cr.Region in record.kind.__mro__}
    assert "Intervals" in shapes
    package = Path(cr.__file__).parent
    naming = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if path.parent.name != "regions"
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and shapes & {alias.name for alias in node.names}
    }
    assert naming == {"results/records.py"}


@dataclass
class Budget(cr.Region):
    """A limit on the total, which no single step can break."""

    judges_steps = False
    limit: np.ndarray

    def scores(self, values):
        return np.broadcast_to(values.sum(axis=0), values.shape)

    def at(self, threshold):
        return replace(self, limit=threshold)

    def outside(self, values):
        return self.scores(values) > self.limit[:, None]

    def pieces(self):
        return np.full((len(self.limit), 1), -np.inf), np.full((len(self.limit), 1), np.inf)


def test_a_shape_of_whole_trajectories_is_not_asked_about_steps():
    result = cr.confidence_region(noise(4), shape=lambda _: Budget(np.zeros(4)), n_samples=2000)
    assert result.contains([[9, -9, 0, 0], [3, 3, 3, 3]]).values.tolist() == [True, False]
    with pytest.raises(cr.ConfregError, match="part of a trajectory"):
        result.contains([9], partial=True)
    with pytest.raises(cr.ConfregError, match="exit times"):
        cr.exit_times(noise(4), result)
