"""What all verbs run: which draws are evidence, how many trajectories, and one pass over them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array, as_names
from pymc_confreg.certification import weighing
from pymc_confreg.certification.evidence import Evidence
from pymc_confreg.certification.misses import Misses
from pymc_confreg.certification.tallies import (
    Figures,
    Tally,
    by_part_and_jointly,
    write_certificate,
)
from pymc_confreg.engine.batches import Batch
from pymc_confreg.engine.runner import Runner
from pymc_confreg.errors import check_count
from pymc_confreg.layout.cells import Layout
from pymc_confreg.layout.states import find_states
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.protocol import Region
from pymc_confreg.regions.support import Support
from pymc_confreg.results.certificate import Certificate
from pymc_confreg.seeds import Purpose, stream
from pymc_confreg.simulators.protocol import COST_PER_VALUE, Simulator
from pymc_confreg.simulators.randomness import checked_simulator
from pymc_confreg.threads import preparing_on

_DESIGN_VALUES = 1 << 25
_FEWEST_DESIGN_PATHS = 64
# Pointwise bands are tried on this many trajectories, for the summary; on fewer of very long ones.
_MOST_POINTWISE_PATHS, _FEWEST_POINTWISE_PATHS = 50_000, 4000
_POINTWISE_VALUES = 1 << 28
# By default, aim for so many misses, which costs under 1% of width; on long runs accept few.
_AMPLE_MISSES, _FEWEST_MISSES = 2500, 50
_FEWEST_SAMPLES, _MOST_SAMPLES = 50_000, 2_000_000
# The multiplications that a default run may take.
_DEFAULT_COST = 4e10

type Keep[T] = Callable[[Array, Array, bool], T]
type Shortcut[T] = Callable[[Array, np.random.Generator, Array], T | None]


def chosen_layout(
    simulator: Simulator,
    var_names: Any,
    by: Any = None,
    everything: bool = False,
    named: Collection[str] = (),
) -> Layout:
    """Lay out the variables that a call asks for. Even ``everything`` has only the extras ``named``."""
    checked_simulator(simulator)
    owners = [state.variable for state in find_states(simulator.outputs, named).values()]
    default = [
        str(name)
        for name, v in simulator.outputs.items()
        if name in {*named, *owners}
        or not (v.attrs.get("is_extra") or (v.attrs.get("on_request") and not everything))
    ]
    return Layout(simulator.outputs).select(as_names(var_names) or default, as_names(by))


@dataclass(frozen=True, eq=False)
class Study:
    """One call's simulator, the cells and the support that it is judged on, and where it runs."""

    simulator: Simulator
    layout: Layout
    support: Support
    seed: int
    runner: Runner

    def calibration(self, given: str, n_samples: int | None, delta: float) -> Plan:
        """Plan to shape a region on some draws, and to choose its threshold on the others."""
        with preparing_on(self.runner.cores):
            design_pool, evidence = weighing.for_calibration(
                self.simulator, self.layout, given, self.seed
            )
        evidence = self._sized(evidence, n_samples, self._default_size(delta))
        return Plan(self, evidence, Purpose.CALIBRATION, design_pool)

    def counting(
        self,
        given: str,
        n_samples: int | None,
        delta: float,
        spent: Mapping[str, Array],
        budget: int | None = None,
    ) -> Plan:
        """Plan to count misses. A run that can stop early has a ``budget`` by default."""
        with preparing_on(self.runner.cores):
            evidence = weighing.for_counting(self.simulator, self.layout, given, self.seed, spent)
        default = budget if budget and evidence.is_unlimited else self._default_size(delta)
        evidence = self._sized(evidence, n_samples, default)
        return Plan(self, evidence, Purpose.CERTIFICATION, evidence.pool)

    def _default_size(self, delta: float) -> int:
        affordable = _DEFAULT_COST / max(self.simulator.cost, COST_PER_VALUE * self.layout.size)
        wanted = min(max(_AMPLE_MISSES / delta, _FEWEST_SAMPLES), _MOST_SAMPLES)
        return int(max(_FEWEST_MISSES / delta, min(wanted, affordable)))

    def _sized(self, evidence: Evidence, n_samples: int | None, default: int) -> Evidence:
        if n_samples is not None:
            return evidence.sized(check_count("n_samples", n_samples), self.seed)
        return evidence.sized(len(evidence.pool) if evidence.is_stored else default, self.seed)


@dataclass(frozen=True, eq=False)
class Plan:
    """A study with its evidence. Nothing here changes, so its steps may come in any order."""

    study: Study
    evidence: Evidence
    purpose: Purpose
    design_pool: Array

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the result takes as given."""
        return (*self.study.simulator.assumptions, *self.evidence.notes)

    def certificate(self, tally: Tally, figures: Figures, band: int, **fields: Any) -> Certificate:
        """Write the certificate of a pass, with the coverage of one of its pointwise bands."""
        return write_certificate(
            self.study.layout,
            self.evidence,
            tally,
            replace(figures, pointwise_coverage=tally.pointwise_coverage(band)),
            assumptions=self.assumptions,
            fresh=tuple(self.study.simulator.fresh),
            seed=self.study.seed,
            **fields,
        )

    def design(self, delta: float, side: str = "both", *, most: int) -> Design:
        """Simulate the design batch."""
        study, support = self.study, self.study.support
        n = max(_FEWEST_DESIGN_PATHS, min(most, _DESIGN_VALUES // study.layout.size))
        if self.evidence.is_stored:
            n = min(n, len(self.design_pool))
        order = stream(study.seed, Purpose.ORDER, 2).permutation(self.design_pool)
        batch = Batch(study.simulator, study.layout, study.seed, Purpose.DESIGN, n, order)
        values = study.runner.collect(batch, lambda block: support.screen(block)[0])
        with preparing_on(study.runner.cores):
            return Design.clean(values, study.layout, delta, side)

    @contextmanager
    def blocks[T](
        self,
        keep: Keep[T],
        pointwise: Sequence[Region] = (),
        shortcut: Shortcut[T] | None = None,
        any_order: bool = False,
    ) -> Iterator[Iterator[tuple[Tally, T]]]:
        """Give each block's tally, and ``keep(values, numbers, has_nan)`` of its screened values.

        ``shortcut(index, rng, numbers)`` gives the same for a block that needs no screening, or None.
        """
        study, evidence = self.study, self.evidence
        layout, support = study.layout, study.support
        batch = Batch(
            study.simulator,
            layout,
            study.seed,
            self.purpose,
            evidence.n,
            evidence.pool,
            resample=evidence.given == "draws" and evidence.is_unlimited,
            any_order=any_order,
        )

        affordable = max(_FEWEST_POINTWISE_PATHS, _POINTWISE_VALUES // layout.size)
        n_pointwise = min(_MOST_POINTWISE_PATHS, affordable) if pointwise else 0

        def without_values(block: int) -> tuple[Tally, T] | None:
            numbers = batch.numbers(block)
            if shortcut is None or numbers[0] < n_pointwise:
                return None
            kept = shortcut(*batch.start(block), numbers)
            return None if kept is None else (Tally(len(numbers)), kept)

        def reduce(values: Array, numbers: Array) -> tuple[Tally, T]:
            values, nonfinite, clipped = support.screen(values)
            kept = keep(values, numbers, nonfinite > 0)
            if numbers[0] >= n_pointwise:
                return Tally(len(numbers), nonfinite, clipped), kept
            marks = [by_part_and_jointly(band.outside(values), layout) for band in pointwise]
            return Tally(
                len(numbers), nonfinite, clipped, len(numbers), np.sum(marks, axis=2)
            ), kept

        with study.runner.map(batch, reduce, without_values) as results:
            yield results

    def misses[T](
        self, misses: Misses, keep: Callable[[Array, Array], T], pointwise: Sequence[Region] = ()
    ) -> AbstractContextManager[Iterator[tuple[Tally, T]]]:
        """Give each block's tally, and ``keep(first, numbers)`` of its steps of first miss."""
        exit_finder = misses.exit_finder(self.study.simulator)

        def from_values(values: Array, numbers: Array, has_nan: bool) -> T:
            return keep(misses.with_joint_rows(misses.first(values, has_nan)), numbers)

        def from_steps(index: Array, rng: np.random.Generator, numbers: Array) -> T | None:
            first = exit_finder(index, rng) if exit_finder else None
            return None if first is None else keep(misses.with_joint_rows(first), numbers)

        shortcut = from_steps if exit_finder else None
        return self.blocks(from_values, pointwise, shortcut, misses.region.takes_any_order)

    def count(self, misses: Misses, pointwise: Sequence[Region] = ()) -> tuple[Tally, Array, Array]:
        """Count, for each row and step, the misses up to then and what the trajectories are worth."""
        layout, n_steps, n_units = self.study.layout, misses.n_steps, self.evidence.n_units

        def keep(first: Array, numbers: Array) -> tuple[Array, Array | int]:
            """Return places in the table of counts, and what to add to them."""
            rows, paths = np.divmod(np.flatnonzero(first < n_steps), len(numbers))
            places = rows * n_steps + first[rows, paths]
            if n_units > 1:
                return places * n_units + numbers[paths] % n_units, 1
            counts = np.bincount(places)
            return np.arange(len(counts)), counts

        tally = Tally()
        table = np.zeros((layout.n_parts + layout.n_groups, n_steps, n_units), dtype=int)
        with self.misses(misses, keep, pointwise) as blocks:
            for counts, (places, added) in blocks:
                tally += counts
                np.add.at(table.reshape(-1), places, added)
        so_far = table.cumsum(axis=1, out=table).reshape(-1, n_units)
        return tally, so_far.sum(axis=1), self.evidence.counting_worth(so_far)
