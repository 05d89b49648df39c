"""What all verbs share: a simulator's chosen variables, a seed, and passes over batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg import bounds
from pymc_confreg.arrays import Array, as_names
from pymc_confreg.certification.evidence import Evidence
from pymc_confreg.engine.batches import Batch
from pymc_confreg.engine.runner import Runner
from pymc_confreg.errors import ConfregError, check_count
from pymc_confreg.layout.cells import Layout
from pymc_confreg.regions.bands import pointwise
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.intervals import Intervals
from pymc_confreg.regions.protocol import any_by
from pymc_confreg.regions.support import Support
from pymc_confreg.results.certificate import Certificate
from pymc_confreg.results.preview import Preview
from pymc_confreg.seeds import Purpose, stream
from pymc_confreg.simulators.protocol import Simulator

_DESIGN_VALUES = 1 << 25
_POINTWISE_PATHS = 50_000
_EXAMPLES = 8
_DEFAULT_COST, _COST_PER_VALUE = 4e10, 20


def chosen_layout(
    simulator: Simulator, var_names: Any, by: Any = None, everything: bool = False
) -> Layout:
    """Lay out the variables that a call asks for."""
    if not isinstance(getattr(simulator, "outputs", None), xr.Dataset):
        raise ConfregError(
            f"The first argument must be a simulator, not {type(simulator).__name__}. Make one "
            "with cr.from_pymc, cr.from_paths or another cr.from_ function, or call "
            "cr.posterior_to_confidence."
        )
    default = [
        str(name)
        for name, v in simulator.outputs.items()
        if everything or not v.attrs.get("on_request")
    ]
    return Layout(
        Layout(simulator.outputs).select(as_names(var_names) or default).outputs, as_names(by)
    )


def by_part_and_jointly(marks: Array, layout: Layout) -> Array:
    """Reduce marked cells to rows: each (variable, group), then each group."""
    parts = any_by(marks, layout.part, len(layout.names) * layout.n_groups)
    return np.concatenate([parts, parts.reshape(-1, layout.n_groups, parts.shape[1]).any(axis=0)])


@dataclass
class Tally:
    """Counts of a pass that are reported beside the certificate."""

    n: int = 0
    nonfinite: int = 0
    clipped: int = 0
    n_pointwise: int = 0
    pointwise_misses: Any = 0

    def add(self, other: "Tally") -> None:
        """Add another block's."""
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class Study:
    """One call's simulator, layout, support, seed and runner."""

    simulator: Simulator
    layout: Layout
    support: Support
    seed: int
    runner: Runner
    pointwise: list[Intervals] = field(default_factory=list)

    def n_samples(self, given: Any, delta: float) -> int:
        """By default aim for 2,500 misses, which costs under 1% of width; on long runs accept as few as 50."""
        if given is not None:
            return check_count("n_samples", given)
        affordable = _DEFAULT_COST / max(self.simulator.cost, _COST_PER_VALUE * self.layout.size)
        return int(max(50 / delta, min(max(2500 / delta, 50_000), 2e6, affordable)))

    def design(self, pool: Array, delta: float, side: str = "both", *, most: int) -> Design:
        """Simulate the design batch from some draws."""
        n = max(64, min(most, _DESIGN_VALUES // self.layout.size))
        n = min(n, len(pool)) if self.simulator.draws and self.simulator.draws.stored else n
        order = stream(self.seed, Purpose.ORDER, 2).permutation(pool)
        batch = Batch(self.simulator, self.layout, self.seed, Purpose.DESIGN, n, order)
        support = self.support
        values = self.runner.collect(batch, lambda block: support.screen(block)[0])
        return Design.clean(values, self.layout, delta, side)

    def previews(self, design: Design, probs: Sequence[float]) -> list[Preview]:
        """Keep what plots need, and from now on count how the pointwise bands do."""
        self.pointwise = [pointwise(design, prob) for prob in probs]
        history, examples = self.simulator.history, design.values[:, :_EXAMPLES].copy()
        shown = [name for name in self.layout.names if history is not None and name in history]
        history = history[shown].copy(deep=True) if history is not None and shown else None
        return [
            Preview(
                design.center,
                band.lower[:, 0].copy(),
                band.upper[:, 0].copy(),
                examples,
                prob,
                history,
            )
            for band, prob in zip(self.pointwise, probs, strict=True)
        ]

    @contextmanager
    def blocks[T](
        self, batch: Batch, keep: Callable[[Array, Array, bool], T]
    ) -> Iterator[Iterator[tuple[Tally, T]]]:
        """Give each block's tally, and ``keep(values, numbers, has_nan)`` of its screened values."""
        layout, support, bands = self.layout, self.support, self.pointwise

        def reduce(values: Array, numbers: Array) -> tuple[Tally, T]:
            values, nonfinite, clipped = support.screen(values)
            tally = Tally(len(numbers), nonfinite, clipped)
            if bands and numbers[0] < _POINTWISE_PATHS:
                tally.n_pointwise = len(numbers)
                tally.pointwise_misses = np.array(
                    [by_part_and_jointly(b.outside(values), layout).sum(axis=1) for b in bands]
                )
            return tally, keep(values, numbers, nonfinite > 0)

        with self.runner.map(batch, reduce) as results:
            yield results

    def certificate(
        self, evidence: Evidence, tally: Tally, level: int, figures: dict[str, Any], **fields: Any
    ) -> Certificate:
        """Write the certificate of a pass."""
        figures["pointwise_coverage"] = 1 - tally.pointwise_misses[level] / tally.n_pointwise
        fields |= {
            "assumptions": (*self.simulator.assumptions, *evidence.notes),
            "fresh": tuple(self.simulator.fresh),
        }
        return write_certificate(self.layout, evidence, tally, figures, seed=self.seed, **fields)


def write_certificate(
    layout: Layout, evidence: Evidence, tally: Tally, figures: dict[str, Any], **fields: Any
) -> Certificate:
    """Label figures that come in the rows of :func:`by_part_and_jointly`, and add the paper's δ where it applies."""
    shape = (len(layout.names) + 1, layout.n_groups)
    misses = figures.pop("misses")
    is_plain = evidence.ess is None and not fields.get("stopped")
    figures = {
        "delta_lower": 0.0,
        "pointwise_coverage": np.nan,
        "coverage": 1 - misses / tally.n,
        "delta_paper": bounds.delta(tally.n - misses, tally.n, method="lederer")
        if is_plain
        else np.nan,
    } | figures
    labels = dict(layout.by_group(np.zeros(layout.n_groups)).coords)
    rows = {
        name: np.array(np.broadcast_to(x, shape[0] * shape[1]), dtype=float).reshape(
            -1, *layout.group_shape
        )
        for name, x in figures.items()
    }
    joint = xr.Dataset({name: (layout.by, x[-1]) for name, x in rows.items()}, labels)
    variables = xr.Dataset(
        {name: (("var_name", *layout.by), x[:-1]) for name, x in rows.items()},
        labels | {"var_name": layout.names},
    )
    counts = {"n_samples": tally.n, "n_nonfinite": tally.nonfinite, "n_clipped": tally.clipped}
    return Certificate(given=evidence.given, joint=joint, variables=variables, **counts, **fields)  # type: ignore[arg-type]
