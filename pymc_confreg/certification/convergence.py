"""Whether chains can be taken for the posterior at all."""

from dataclasses import replace

import numpy as np

from pymc_confreg import diagnostics
from pymc_confreg.arrays import Array
from pymc_confreg.certification.evidence import OPT_IN
from pymc_confreg.draws import Draws
from pymc_confreg.engine.batches import checked_matrix
from pymc_confreg.errors import NotCertifiableError, listing
from pymc_confreg.layout.cells import Layout
from pymc_confreg.seeds import Purpose, stream
from pymc_confreg.simulators.protocol import Simulator

# A second chance to pass has to be harder than the first.
_MAX_SUMMARY_RHAT = 1.03
# Each draw is summarised by about this many values, at so many cells.
_SUMMARY_VALUES = 20_000
_SUMMARY_CELLS = 12
_TYPICAL_PATHS = 32


def refuse_stuck_draws(simulator: Simulator, layout: Layout) -> None:
    """Refuse chains that never move, and stored paths that are all the same."""
    draws = simulator.draws
    assert draws is not None
    if draws.repeats.is_stuck:
        raise NotCertifiableError(
            "No chain of the trace ever moves, so its draws are no sample of a posterior. Sample "
            f"again, from better starting points. For a known system pass idata=None; {OPT_IN}"
        )
    stored = [name for name in layout.names if name in draws.path_names] or [*draws.path_names]
    fixed = [name for name in stored if (draws.identity[name] == draws.identity[name][:1]).all()]
    observed = [] if simulator.history is None else list(simulator.history)
    if fixed and (fixed == stored or set(fixed) & set(observed)):
        raise NotCertifiableError(
            f"The stored paths of {listing(fixed)} are the same in every draw, as when they merely "
            "repeat the observations. Store predictions, with pm.sample_posterior_predictive."
        )


def require_convergence(
    simulator: Simulator, layout: Layout, seed: int, grid: Array
) -> tuple[Draws, tuple[str, ...]]:
    """Refuse chains that are short or disagree. Return what they agree on, and notes on that."""
    draws = simulator.draws
    assert draws is not None
    if grid.shape[1] < diagnostics.FEWEST_DRAWS:
        raise NotCertifiableError(
            f"Chains of {len(draws.draw)} draws are too short to judge. Sample about 1,000 draws "
            f"in each of 4 chains; {OPT_IN}"
        )
    rhat, name = draws.worst_rhat
    if rhat <= diagnostics.MAX_RHAT:
        return draws, ()
    # One noisy stored path for each draw cannot show that chains agree.
    summaries = None if draws.stored else trajectory_summaries(simulator, layout, seed)
    if summaries is None or summaries.exact or summaries.worst_rhat[0] > _MAX_SUMMARY_RHAT:
        raise NotCertifiableError(
            f"The chains have not converged: R-hat of {name!r} is {rhat:.3g}, above "
            f"{diagnostics.MAX_RHAT}. Sample about {4 * draws.grid.size:,} draws in all, tune "
            f"for longer, or reparameterise; {OPT_IN}"
        )
    note = (
        f"The chains disagree on {name!r} (R-hat {rhat:.3g}) but agree on summaries of their "
        "trajectories, by which they were judged."
    )
    return summaries, (note,)


def trajectory_summaries(simulator: Simulator, layout: Layout, seed: int) -> Draws:
    """Describe each draw by what it predicts, for parameters that are not identified.

    All draws get the same noise, so that noise cannot hide a difference between chains.
    """
    draws = simulator.draws
    assert draws is not None

    def simulate(index: Array, block: int = 0) -> Array:
        paths = simulator.sample(index, stream(seed, Purpose.SUMMARY, block))
        return checked_matrix(layout, paths, len(index))

    repeats = int(np.clip(_SUMMARY_VALUES // layout.size, 2, _TYPICAL_PATHS))
    cells = np.unique(np.linspace(0, layout.size - 1, _SUMMARY_CELLS).astype(int))
    typical = simulate(np.linspace(0, draws.grid.size - 1, _TYPICAL_PATHS).astype(int), block=1)
    rows = []
    with np.errstate(all="ignore"):
        center = np.median(typical, axis=1, keepdims=True)
        spread = typical.std(axis=1, keepdims=True)
        for draw in range(draws.grid.size):
            z = (simulate(np.full(repeats, draw)) - center) / np.where(spread > 0, spread, 1)
            largest = np.abs(z).max(axis=0)
            rows.append(
                [*z[cells].mean(axis=1), *z[cells].std(axis=1), largest.max(), largest.mean()]
            )
    return replace(draws, values={"the trajectories": np.array(rows)})
