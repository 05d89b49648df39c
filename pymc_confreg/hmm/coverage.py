"""Whether a fit's draws cover the modes that were found. ``visits`` has each draw's mode."""

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ModelError
from pymc_confreg.hmm.modes import Runs, nearest_modes
from pymc_confreg.hmm.ready_made import ReadyMade

# A mode that holds this share of the draws must have been entered or left so often.
_NOTABLE, _FEWEST_CROSSINGS = 0.02, 10
# NUTS may visit such a mode this many times less often than the Gibbs sampler.
_MOST_NEGLECT = 3


def _notable(visits: Array) -> list[int]:
    return [mode for mode in np.unique(visits) if np.mean(visits == mode) > _NOTABLE]


def _described(made: ReadyMade, modes: Runs, found: list[int]) -> str:
    variables = made.variables(modes.last)
    names = [name for name in ("mu", "phi", "sigma", "rate") if name in variables]
    return "; ".join(
        ", ".join(
            f"{name} ≈ {np.array2string(variables[name][mode], precision=3)}" for name in names
        )
        for mode in found
    )


def require_all_modes(made: ReadyMade, modes: Runs, visits: Array, idata: xr.DataTree) -> None:
    """Refuse a run of NUTS that has missed a mode in which the Gibbs sampler spent time."""
    found = _notable(visits)
    if len(found) < 2:
        return
    reached = nearest_modes(modes, made.parameters(idata["posterior"].to_dataset()))
    if any(np.mean(reached == mode) < np.mean(visits == mode) / _MOST_NEGLECT for mode in found):
        raise ModelError(
            f"The posterior has {len(found)} modes, and NUTS has not covered them all: "
            f"{_described(made, modes, found)}. Leave out the keywords that only NUTS knows; the "
            "Gibbs sampler jumps between modes."
        )


def require_crossings(made: ReadyMade, modes: Runs, visits: Array) -> None:
    """Refuse draws whose shares of the modes say only where the chains began."""
    found = _notable(visits)
    crossings = [np.count_nonzero(np.diff(visits == mode)) for mode in found]
    if len(found) < 2 or min(crossings) >= _FEWEST_CROSSINGS:
        return
    raise ModelError(
        f"The posterior has {len(found)} modes that fit about equally well, and the chains do not "
        f"cross between them, so their shares are unknown: {_described(made, modes, found)}. The data "
        "probably have another number of regimes. Change n_states, or write a model with "
        "cr.HiddenMarkov whose priors choose."
    )
