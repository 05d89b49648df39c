"""A state-space model on standardised data, and the rows that it explains."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification.ridges import Function

# The variance of a first state around its estimate, which is moved until the data agree with it.
START_VARIANCE = 0.5


class Record(NamedTuple):
    """Unbroken runs, end to end. Run i has the rows from ``edges[i]`` up to ``edges[i + 1]``.

    ``y`` is NaN where it was not measured. ``doubt`` is the variance of an input that was filled in.
    """

    y: Array
    u: Array
    doubt: Array
    edges: Array

    @classmethod
    def of(cls, runs: list[tuple[Array, Array, Array]]) -> Record:
        """Join runs of (y, u, doubt)."""
        y, u, doubt = (np.ascontiguousarray(np.vstack(part)) for part in zip(*runs, strict=True))
        return cls(y, u, doubt, np.cumsum([0] + [len(run[0]) for run in runs]))

    @property
    def spans(self) -> list[range]:
        """The rows of each run."""
        return [range(*pair) for pair in pairwise(self.edges)]

    def take(self, spans: list[range]) -> Record:
        """Make a run of each span of rows."""
        return Record.of([(self.y[rows], self.u[rows], self.doubt[rows]) for rows in spans])

    def inner_rows(self, before: int, after: int = 0) -> Array:
        """Return the rows that have so many others around them in their own run."""
        return np.concatenate([np.arange(s.start + before, s.stop - after) for s in self.spans])


class Model(NamedTuple):
    """x[k+1] = transition(x[k], u[k]) + process noise; y[k] = sensor(x[k], u[k]) + sensor noise.

    ``starts`` has the first state of each run of the record that it is fitted to. The poles of the
    transition's linear part are held below ``pole_limit``.
    """

    transition: Function
    sensor: Function
    process_cov: Array
    sensor_variance: Array
    starts: Array
    pole_limit: float = np.inf

    @property
    def n_states(self) -> int:
        """The number of hidden states."""
        return len(self.process_cov)

    @property
    def is_linear(self) -> bool:
        """Whether neither function has steps."""
        return not self.transition.n_steps and not self.sensor.n_steps

    @property
    def weights(self) -> Array:
        """All weights, as one vector."""
        return np.append(self.transition.weights, self.sensor.weights)

    @property
    def prior_precision(self) -> Array:
        """The prior precision of each of ``weights``."""
        return np.append(self.transition.prior_sd, self.sensor.prior_sd) ** -2

    def split(self, vector: Array) -> tuple[Array, Array]:
        """Shape values that are laid out as ``weights`` is, for the transition and the sensor."""
        first, second = np.split(vector, [self.transition.weights.size])
        return (
            first.reshape(self.transition.weights.shape + vector.shape[1:]),
            second.reshape(self.sensor.weights.shape + vector.shape[1:]),
        )

    def with_weights(self, weights: Array) -> Model:
        """Replace all weights."""
        transition, sensor = self.split(weights)
        return self._replace(
            transition=self.transition._replace(weights=transition),
            sensor=self.sensor._replace(weights=sensor),
        )
