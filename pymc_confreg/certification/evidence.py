"""Which draws may serve as evidence, and how many independent trajectories they are worth.

With ``given="posterior"`` each draw is simulated several times, in chain order.
docs/certificates.md has the rules and their measured error rates.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_confreg import bounds, diagnostics
from pymc_confreg.arrays import Array
from pymc_confreg.draws import Draws
from pymc_confreg.engine.batches import Batch, checked_matrix
from pymc_confreg.errors import NotCertifiableError, check_choice
from pymc_confreg.layout.cells import Layout
from pymc_confreg.seeds import Purpose, stream
from pymc_confreg.simulators.protocol import Simulator

# A second chance to pass has to be harder than the first.
_MAX_SUMMARY_RHAT = 1.03
_OPT_IN = "given='draws' certifies the stored draws instead of the posterior."


@dataclass(frozen=True, eq=False)
class Evidence:
    """The draws, (chain, draw), that a batch takes its trajectories from.

    ``ess`` is their effective size, and None if the trajectories are independent.
    """

    given: str
    grid: Array
    stored: bool = False
    ess: float | None = None
    slowest: str = ""
    notes: tuple[str, ...] = ()

    def batch(
        self, simulator: Simulator, layout: Layout, seed: int, purpose: Purpose, n: int
    ) -> tuple["Evidence", Batch]:
        """Plan about ``n`` trajectories. The evidence returned has the draws that they use."""
        evidence, pool = self, self.grid.ravel()
        if self.ess is not None:
            if n < pool.size:
                kept = np.linspace(
                    0, self.grid.shape[1] - 1, max(diagnostics.FEWEST_DRAWS, n // len(self.grid))
                )
                grid = self.grid[:, kept.astype(int)]
                evidence = replace(self, grid=grid, ess=min(self.ess, grid.size))
                pool = grid.ravel()
            n = pool.size * (1 if self.stored else max(1, n // pool.size))
        elif self.stored:
            n, pool = min(n, pool.size), stream(seed, Purpose.ORDER, 1).permutation(pool)
        return evidence, Batch(
            simulator,
            layout,
            seed,
            purpose,
            n,
            pool,
            resample=self.given == "draws" and not self.stored,
        )

    def sizes(self, fractions: Array, n: int) -> tuple[Array, Array]:
        """Return what ``n`` trajectories are worth by their misses alone, and with ESS as a cap.

        ``fractions`` is (row, draw): the share of each draw's trajectories that missed.
        """
        assert self.ess is not None
        mean, variance = fractions.mean(axis=1), fractions.var(axis=1, ddof=1)
        pieces = np.array_split(
            fractions.reshape(-1, *self.grid.shape), math.ceil(len(fractions) / 64)
        )
        ess = np.minimum(
            np.concatenate([diagnostics.mean_ess(piece) for piece in pieces]), self.grid.size
        )
        varies = np.ptp(fractions, axis=1) > 0
        by_misses = np.where(
            varies, np.minimum(n, mean * (1 - mean) * ess / np.where(varies, variance, 1)), self.ess
        )
        return by_misses, np.minimum(by_misses, self.ess)

    def calibration_size(self, by_misses: Array | float, delta: float, confidence: float) -> Array:
        """Go past the cap as far as an allowance for posterior mass that the chains never reached permits."""
        assert self.ess is not None
        unreached = (
            math.log1p(-confidence) / (max(special.ndtri(confidence), 1e-3) * self.ess)
        ) ** 2 / (delta * (1 - delta))
        return np.maximum(np.minimum(by_misses, self.ess), 1 / (1 / by_misses + unreached))

    def require(
        self, worth: float, n: int, delta: float, confidence: float, total_draws: int
    ) -> None:
        """Refuse unless ``n`` trajectories, worth so many independent ones, can certify ``delta``."""
        needed = bounds.required_samples(delta, confidence)
        if worth * math.log1p(-delta) <= math.log1p(-confidence):
            return
        best = (
            math.floor(1e4 * (1 - bounds.delta(worth, worth, confidence))) / 1e4 if worth > 0 else 0
        )
        asked = f"prob={1 - delta:.12g} at confidence {confidence} needs {needed:,} independent trajectories"
        if self.ess is None or (n < needed and not self.stored and self.ess >= n):
            more = (
                needed - n
                if self.given == "data"
                else math.ceil(total_draws * (needed / max(n, 1) - 1))
            )
            remedy = (
                f"Bring {more:,} more"
                if self.stored and (self.given == "data" or n == self.grid.size)
                else f"Raise n_samples to {needed:,} or more"
            )
            raise NotCertifiableError(
                f"{asked}, and there are {n:,} to count. {remedy}, or ask for prob={best:g} or "
                "less."
            )
        # A small ESS is itself a rough and usually hopeful estimate, so the advice leaves a wide
        # margin.
        draws = float(
            f"{(4 if self.ess < 400 else 1.5) * total_draws * needed / max(min(worth, self.ess), 1):.2g}"
        )
        slowest = (
            f" (the slowest to mix is {self.slowest!r})"
            if self.slowest and self.ess < self.grid.size
            else ""
        )
        raise NotCertifiableError(
            f"{asked}, but the draws that can serve as evidence are worth {worth:,.0f}{slowest}. "
            f"They can certify prob={best:g}. Sample about {draws:,.0f} draws in all instead of "
            f"{total_draws:,}, or reparameterise; {_OPT_IN}"
        )


def split_draws(
    simulator: Simulator, layout: Layout, given: str, seed: int
) -> tuple[Array, Evidence]:
    """Set a quarter of the draws aside to design on, where they are scarce, and the rest as evidence."""
    draws = simulator.draws
    if draws is None or not (draws.stored or _is_chained(draws, given)):
        evidence = all_draws(simulator, layout, given, seed)
        return evidence.grid.ravel(), evidence
    grid = draws.grid
    if not _is_chained(draws, given):
        design, rest = np.split(
            stream(seed, Purpose.ORDER).permutation(grid.size), [grid.size // 4]
        )
        return design, _weigh(simulator, layout, given, seed, rest[None])
    # Chains that disagree on their parameters must all be counted: if they miss unequally, the ESS
    # collapses.
    axis = int(
        len(grid) < 4
        or grid.shape[1] < diagnostics.FEWEST_DRAWS
        or draws.worst_rhat[0] > diagnostics.MAX_RHAT
    )
    design, rest = np.split(grid, [grid.shape[axis] // 4], axis)
    return design.ravel(), _weigh(simulator, layout, given, seed, rest)


def all_draws(
    simulator: Simulator,
    layout: Layout,
    given: str,
    seed: int,
    spent: Mapping[str, Array] | None = None,
) -> Evidence:
    """Take every draw as evidence for a fixed region, except those that shaped or calibrated it."""
    check_choice("given", given, ("posterior", "draws"))
    draws = simulator.draws
    if draws is None or draws.exact:
        return Evidence("model", np.zeros((1, 1), dtype=int))
    grid = draws.grid
    if spent and (draws.stored or given == "posterior"):
        grid = draws.unseen(spent)
        if (
            grid.size < draws.grid.size
            and grid.shape[1] * bool(len(grid)) < diagnostics.FEWEST_DRAWS
        ):
            remedy = (
                "Bring other paths."
                if draws.stored
                else f"Sample a new trace with another seed; {_OPT_IN}"
            )
            raise NotCertifiableError(
                "This region was shaped and calibrated on these very draws, so they are no fresh "
                f"evidence for it. The result that it came from has its certificate. {remedy}"
            )
    return _weigh(simulator, layout, given, seed, grid)


def _is_chained(draws: Draws, given: str) -> bool:
    return check_choice("given", given, ("posterior", "draws")) == "posterior" and not (
        draws.independent or draws.exact
    )


def _weigh(simulator: Simulator, layout: Layout, given: str, seed: int, grid: Array) -> Evidence:
    draws = simulator.draws
    assert draws is not None
    if not _is_chained(draws, given):
        return Evidence("paths" if draws.independent else "draws", grid, draws.stored)
    if grid.shape[1] < diagnostics.FEWEST_DRAWS:
        raise NotCertifiableError(
            f"Chains of {len(draws.draw)} draws are too short to judge. Sample about 1,000 draws "
            f"in each of 4 chains; {_OPT_IN}"
        )
    notes: tuple[str, ...] = ()
    rhat, name = draws.worst_rhat
    if rhat > diagnostics.MAX_RHAT:
        draws = _trajectory_summaries(simulator, layout, seed)
        if draws.exact or draws.worst_rhat[0] > _MAX_SUMMARY_RHAT:
            raise NotCertifiableError(
                f"The chains have not converged: R-hat of {name!r} is {rhat:.3g}, above "
                f"{diagnostics.MAX_RHAT}. Sample about {4 * draws.grid.size:,} draws in all, tune "
                f"for longer, or reparameterise; {_OPT_IN}"
            )
        notes = (
            f"The chains disagree on {name!r} (R-hat {rhat:.3g}) but agree on summaries of their "
            "trajectories, by which they were judged.",
        )
    return Evidence("posterior", grid, draws.stored, *draws.smallest_ess(grid), notes)


def _trajectory_summaries(simulator: Simulator, layout: Layout, seed: int) -> Draws:
    """Describe each draw by what it predicts, for parameters that are not identified, such as a network's weights.

    All draws get the same noise, so that noise cannot hide a difference between chains.
    """
    draws = simulator.draws
    assert draws is not None
    if draws.stored:
        # One noisy path per draw cannot show that chains agree.
        return replace(draws, values={}, stored=False)
    repeats = int(np.clip(20_000 // layout.size, 2, 32))
    cells = np.unique(np.linspace(0, layout.size - 1, 12).astype(int))
    simulate = lambda index, block=0: checked_matrix(
        layout, simulator.sample(index, stream(seed, Purpose.SUMMARY, block)), len(index)
    )
    typical = simulate(np.linspace(0, draws.grid.size - 1, 32).astype(int), block=1)
    rows = []
    with np.errstate(all="ignore"):
        center = np.median(typical, axis=1, keepdims=True)
        spread = typical.std(axis=1, keepdims=True)
        for draw in range(draws.grid.size):
            z = (simulate(np.full(repeats, draw)) - center) / np.where(spread > 0, spread, 1)
            rows.append(
                [
                    *z[cells].mean(axis=1),
                    *z[cells].std(axis=1),
                    np.abs(z).max(),
                    np.abs(z).max(axis=0).mean(),
                ]
            )
    return replace(draws, values={"the trajectories": np.array(rows)})
