"""The kinds of evidence, and how many independent trajectories a batch of each is worth.

docs/certificates.md has the rules and their measured error rates.
"""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import numpy as np
import scipy

from pymc_confreg import bounds, diagnostics
from pymc_confreg.arrays import Array
from pymc_confreg.errors import NotCertifiableError
from pymc_confreg.repeats import Repeats
from pymc_confreg.seeds import Purpose, stream

OPT_IN = "given='draws' certifies the stored draws instead of the posterior."
# An ESS below this is a rough and usually hopeful estimate, so advice leaves a wider margin.
_SMALL_ESS = 400
_ROWS_AT_ONCE = 64


class Evidence(Protocol):
    """``n`` trajectories, taken in turn from the draws in ``pool``.

    Misses are given as (row, unit): counted apart for each of ``n_units`` draws, where that matters.

    Attributes
    ----------
    given : str
        What a certificate is then about.
    is_unlimited : bool
        Whether there are as many independent trajectories as one cares to simulate.
    is_stored : bool
        Whether each draw has one trajectory.
    """

    given: str
    pool: Array
    n: int
    notes: tuple[str, ...]
    is_stored: bool
    is_unlimited: ClassVar[bool] = False

    @property
    def n_units(self) -> int:
        """The number of columns in which misses are counted."""
        return 1

    @property
    def most(self) -> float:
        """What the trajectories are worth for a fixed region, at best."""
        return self.n

    @property
    def are_independent(self) -> bool:
        """Whether each trajectory counts in full."""
        return self.most == self.n

    def sized(self, n: int, seed: int) -> Evidence:
        """Plan about ``n`` trajectories."""
        raise NotImplementedError

    def counting_worth(self, misses: Array) -> Array:
        """Return, by row, what the trajectories are worth for a region that was fixed before."""
        return np.full(len(misses), float(self.most))

    def calibration_worth(self, misses: Array | None, delta: float, confidence: float) -> Array:
        """Return, by row, what they are worth for choosing a threshold; at best, if not yet seen."""
        return np.full(1 if misses is None else len(misses), float(self.most))

    def shortfall(self, worth: float, needed: int, best_prob: float) -> str:
        """Say what there is, and how to get more."""
        raise NotImplementedError

    def require(self, worth: float, delta: float, confidence: float) -> None:
        """Refuse unless trajectories that are worth so many independent ones can certify ``delta``."""
        if worth * math.log1p(-delta) <= math.log1p(-confidence):
            return
        needed = bounds.required_samples(delta, confidence)
        best = 1 - bounds.delta(worth, worth, confidence) if worth > 0 else 0
        raise NotCertifiableError(
            f"prob={1 - delta:.12g} at confidence {confidence} needs {needed:,} independent "
            f"trajectories, {self.shortfall(worth, needed, math.floor(1e4 * best) / 1e4)}"
        )


def _too_few(n: int, remedy: str, best_prob: float) -> str:
    return f"and there are {n:,} to count. {remedy}, or ask for prob={best_prob:g} or less."


def _raise_n_samples(n: int, needed: int, best_prob: float) -> str:
    return _too_few(n, f"Raise n_samples to {needed:,} or more", best_prob)


@dataclass(frozen=True, eq=False)
class Simulated(Evidence):
    """Independent trajectories: of a known system, or of draws that are picked at random."""

    given: str
    pool: Array
    n: int = 0
    notes: tuple[str, ...] = ()
    is_stored: bool = False
    is_unlimited: ClassVar[bool] = True

    def sized(self, n: int, seed: int) -> Simulated:
        """Plan ``n`` trajectories."""
        return replace(self, n=n)

    def shortfall(self, worth: float, needed: int, best_prob: float) -> str:
        """Ask for more trajectories."""
        return _raise_n_samples(self.n, needed, best_prob)


@dataclass(frozen=True, eq=False)
class Stored(Evidence):
    """Paths that exist, each used once. They are independent, but for any ``repeats``.

    Of ``total`` paths, those in ``pool`` have not shaped the region.
    """

    given: str
    pool: Array
    n: int
    total: int
    repeats: Repeats | None = None
    notes: tuple[str, ...] = ()
    is_stored: bool = True

    @property
    def most(self) -> float:
        """The number of paths, less for their copies."""
        return self.repeats.worth(self.pool[: self.n]) if self.repeats else self.n

    def sized(self, n: int, seed: int) -> Stored:
        """Pick up to ``n`` paths at random."""
        pool = stream(seed, Purpose.ORDER, 1).permutation(self.pool)
        return replace(self, pool=pool, n=min(n, len(pool)))

    def shortfall(self, worth: float, needed: int, best_prob: float) -> str:
        """Ask for more paths, if all are in use."""
        if self.n < len(self.pool):
            return _raise_n_samples(self.n, needed, best_prob)
        if worth < self.n:
            return (
                f"but the {self.n:,} paths repeat one another, and are worth {worth:,.0f}. Bring "
                f"more distinct ones, or ask for prob={best_prob:g} or less."
            )
        more = math.ceil(self.total * needed / max(self.n, 1)) - self.total
        return _too_few(self.n, f"Bring {more:,} more", best_prob)


@dataclass(frozen=True, eq=False)
class Chained(Evidence):
    """Draws of a sampler, ``grid`` (chain, draw), each simulated equally often in chain order.

    ``chain_ess`` is their smallest effective size by autocorrelation, that of ``slowest``. The
    trace has ``total`` draws.
    """

    grid: Array
    repeats: Repeats
    chain_ess: float
    slowest: str
    total: int
    is_stored: bool
    notes: tuple[str, ...] = ()
    n: int = 0
    given: str = "posterior"
    pool: Array = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "pool", self.grid.ravel())

    @property
    def n_units(self) -> int:
        """Each draw's misses are counted apart."""
        return self.grid.size

    @property
    def most(self) -> float:
        """The effective number of draws. Runs of copies lower it once, by either measure."""
        by_chains = min(self.chain_ess, self.grid.size) * self.repeats.scatter(self.grid)
        return min(by_chains, self.repeats.worth(self.grid))

    @property
    def are_independent(self) -> bool:
        """Never: their effective size is only an estimate."""
        return False

    def sized(self, n: int, seed: int) -> Chained:
        """Use each draw equally often, or thin the chains evenly."""
        grid = self.grid
        if n < grid.size:
            length = max(diagnostics.FEWEST_DRAWS, n // len(grid))
            grid = grid[:, np.linspace(0, grid.shape[1] - 1, length).astype(int)]
        rounds = 1 if self.is_stored else max(1, n // grid.size)
        return replace(self, grid=grid, n=rounds * grid.size)

    def _by_misses(self, misses: Array) -> Array:
        """Return what the trajectories are worth by the standard error of their share of misses."""
        shares = misses * (self.grid.size / self.n)
        mean, variance = shares.mean(axis=1), shares.var(axis=1, ddof=1)
        by_chain = shares.reshape(-1, *self.grid.shape)
        pieces = np.array_split(by_chain, math.ceil(len(shares) / _ROWS_AT_ONCE))
        ess = np.concatenate([diagnostics.mean_ess(piece) for piece in pieces])
        ess = np.minimum(ess, self.grid.size) * self.repeats.scatter(self.grid)
        varies = np.ptp(shares, axis=1) > 0
        worth = np.minimum(self.n, mean * (1 - mean) * ess / np.where(varies, variance, 1))
        return np.where(varies, worth, self.most)

    def counting_worth(self, misses: Array) -> Array:
        """Go by the misses, up to the effective number of draws."""
        return np.minimum(self._by_misses(misses), self.most)

    def calibration_worth(self, misses: Array | None, delta: float, confidence: float) -> Array:
        """Go past the draws' effective number, less an allowance for mass that they never reached."""
        by_misses = np.array([float(self.n)]) if misses is None else self._by_misses(misses)
        z = max(scipy.special.ndtri(confidence), 1e-3)
        unreached = (math.log1p(-confidence) / (z * self.most)) ** 2 / (delta * (1 - delta))
        return np.maximum(np.minimum(by_misses, self.most), 1 / (1 / by_misses + unreached))

    def shortfall(self, worth: float, needed: int, best_prob: float) -> str:
        """Ask for more draws, unless it is the trajectories that are few."""
        if self.n < needed and not self.is_stored and self.most >= self.n:
            return _raise_n_samples(self.n, needed, best_prob)
        margin = 4 if self.most < _SMALL_ESS else 1.5
        draws = float(f"{margin * self.total * needed / max(min(worth, self.most), 1):.2g}")
        if self.repeats.scatter(self.grid) < 1:
            cause = " (many are copies of one another)"
        elif self.slowest and self.chain_ess < self.grid.size:
            cause = f" (the slowest to mix is {self.slowest!r})"
        else:
            cause = ""
        return (
            f"but the draws that can serve as evidence are worth {worth:,.0f}{cause}. They can "
            f"certify prob={best_prob:g}. Sample about {draws:,.0f} draws in all instead of "
            f"{self.total:,}, or reparameterise; {OPT_IN}"
        )
