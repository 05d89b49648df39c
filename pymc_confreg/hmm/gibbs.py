"""Chains of a blocked Gibbs sampler, in lock-step: forward filtering and backward sampling."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.hmm.conjugate import Family, Parameters, Tallies
from pymc_confreg.hmm.sweeps import Record, sweep

# With less work than this in a sweep, in states times values, threads cost more than they save.
_WORTH_THREADS = 50_000


class Step(NamedTuple):
    """Parameters, their log-likelihood, and the tallies of a path drawn given them."""

    parameters: Parameters
    log_likelihood: Array
    tallies: Tallies


@dataclass(frozen=True)
class Gibbs:
    """A model, its data, and the random stream and threads that sample it."""

    family: Family
    record: Record
    rng: np.random.Generator
    pool: Executor
    threads: int

    def _sweep(self, now: Parameters, uniforms: Array) -> list[Array]:
        inputs = [np.ascontiguousarray(x) for x in (now.P, now.coefficients, now.scales, uniforms)]
        if self.threads == 1 or now.scales.size * len(self.record.rows) < _WORTH_THREADS:
            return list(sweep(self.record, *inputs))
        shares = zip(*(np.array_split(x, self.threads) for x in inputs), strict=True)
        results = self.pool.map(lambda share: sweep(self.record, *share), shares)
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def states(self, now: Parameters) -> Step:
        """Draw a path of states for each chain."""
        uniforms = self.rng.random((len(now.P), len(self.record.rows)))
        total, moves, lower = self._sweep(now, uniforms)
        return Step(now, total, Tallies(moves, lower + np.tril(lower, -1).swapaxes(-1, -2)))

    def parameters(self, step: Step) -> Parameters:
        """Draw the parameters given the states."""
        drawn = self.family.draw(step.tallies, step.parameters, self.rng)
        return self.family.with_new_b(drawn, self.rng)

    def run(self, now: Parameters, count: int) -> Iterator[Step]:
        """Take some sweeps."""
        for _ in range(count):
            step = self.states(now)
            yield step
            now = self.parameters(step)
