"""Which of a simulator's draws may serve as evidence, and as which kind."""

from collections.abc import Mapping

import numpy as np

from pymc_confreg import diagnostics
from pymc_confreg.arrays import Array
from pymc_confreg.certification.convergence import refuse_stuck_draws, require_convergence
from pymc_confreg.certification.evidence import OPT_IN, Chained, Evidence, Simulated, Stored
from pymc_confreg.certification.overlaps import MOST_PATHS, refuse_windows
from pymc_confreg.draws import Draws
from pymc_confreg.errors import NotCertifiableError, check_choice
from pymc_confreg.layout.cells import Layout
from pymc_confreg.seeds import Purpose, stream
from pymc_confreg.simulators.protocol import Simulator

# One in so many of the draws shapes a region, where they are scarce.
DESIGN_SHARE = 4
# Neighbours in a chain stay on one side of a split, for this many autocorrelation times.
_TIMES_TOGETHER = 16


def for_calibration(
    simulator: Simulator, layout: Layout, given: str, seed: int
) -> tuple[Array, Evidence]:
    """Return the draws to design on, and evidence that shares nothing scarce with them."""
    if simulated := _simulated(simulator, layout, given):
        return simulated.pool, simulated
    draws = simulator.draws
    assert draws is not None
    grid = draws.grid
    if not _is_chained(draws, given):
        shuffled = stream(seed, Purpose.ORDER).permutation(grid.size)[None]
        design, rest = np.split(shuffled, [grid.size // DESIGN_SHARE], axis=1)
    else:
        # Chains that disagree must all be counted: if they miss unequally, the ESS collapses.
        is_short = grid.shape[1] < diagnostics.FEWEST_DRAWS
        by_chain = len(grid) >= DESIGN_SHARE and not is_short
        axis = 0 if by_chain and draws.worst_rhat[0] <= diagnostics.MAX_RHAT else 1
        design, rest = np.split(grid, [grid.shape[axis] // DESIGN_SHARE], axis)
    if given == "posterior" or draws.independent:
        design, rest = _with_copies_together(draws, design.ravel(), rest, seed)
    return design.ravel(), _weighed(simulator, layout, given, seed, rest)


def _with_copies_together(
    draws: Draws, design: Array, rest: Array, seed: int
) -> tuple[Array, Array]:
    """Mend a split so that no draw has copies on both sides."""
    origins, grid = draws.repeats.origins, draws.grid
    unshared = design[~np.isin(origins[design], origins[rest])]
    if 2 * len(unshared) >= len(design):
        return unshared, rest
    # Draws are picked without regard to their multiplicity, so the rest keeps its weights.
    _, first, inverse = np.unique(origins, return_index=True, return_inverse=True)
    places = np.argsort(np.argsort(first))[inverse]
    is_judged = not draws.independent and grid.shape[1] >= diagnostics.FEWEST_DRAWS
    length = int(_TIMES_TOGETHER * len(first) / draws.smallest_ess(grid)[0]) if is_judged else 1
    stretches = places // max(1, min(length, len(first) // DESIGN_SHARE))
    shuffled = stream(seed, Purpose.ORDER, 3).permutation(stretches.max() + 1)
    is_design = shuffled[stretches] < len(shuffled) // DESIGN_SHARE
    others = np.flatnonzero(~is_design)
    n_chains = len(grid) if is_judged else 1
    whole_rows = others[: len(others) - len(others) % n_chains]
    return np.flatnonzero(is_design), whole_rows.reshape(n_chains, -1)


def for_counting(
    simulator: Simulator, layout: Layout, given: str, seed: int, spent: Mapping[str, Array]
) -> Evidence:
    """Take every draw as evidence for a fixed region, except those that shaped or calibrated it."""
    if simulated := _simulated(simulator, layout, given):
        return simulated
    draws = simulator.draws
    assert draws is not None
    grid = draws.unseen(spent) if spent else draws.grid
    is_used_up = not len(grid) or grid.shape[1] < diagnostics.FEWEST_DRAWS
    if grid.size < draws.grid.size and is_used_up:
        remedy = f"Sample a new trace with another seed; {OPT_IN}"
        raise NotCertifiableError(
            "This region was shaped and calibrated on these very draws, so they are no fresh "
            "evidence for it. The result that it came from has its certificate. "
            f"{'Bring other paths.' if draws.stored else remedy}"
        )
    return _weighed(simulator, layout, given, seed, grid)


def _simulated(simulator: Simulator, layout: Layout, given: str) -> Simulated | None:
    """Return the evidence of a simulator whose draws are not scarce, if they are not."""
    check_choice("given", given, ("posterior", "draws"))
    draws = simulator.draws
    if draws is None or not (draws.values or draws.stored):
        return Simulated("model", np.zeros(1, dtype=int))
    if _is_chained(draws, given):
        refuse_stuck_draws(simulator, layout)
    if draws.exact and not draws.repeats.is_stuck:
        return Simulated("model", np.zeros(1, dtype=int))
    return Simulated("draws", draws.grid.ravel()) if given == "draws" and not draws.stored else None


def _is_chained(draws: Draws, given: str) -> bool:
    return given == "posterior" and not draws.independent


def _weighed(simulator: Simulator, layout: Layout, given: str, seed: int, grid: Array) -> Evidence:
    draws = simulator.draws
    assert draws is not None
    total = draws.grid.size
    if draws.independent:
        some = np.arange(min(total, MOST_PATHS))
        refuse_windows(layout, layout.matrix(simulator.sample(some, stream(seed, Purpose.ORDER))))
        return Stored("paths", grid.ravel(), grid.size, total, draws.repeats)
    if given == "draws":
        return Stored("draws", grid.ravel(), grid.size, total)
    agreeing, notes = require_convergence(simulator, layout, seed, grid)
    ess, slowest = agreeing.smallest_ess(grid)
    return Chained(grid, draws.repeats, ess, slowest, total, draws.stored, notes)
