"""Where and when trajectories leave a region."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.certification.counting import USUAL_PROB, fit_question, miss_bound
from pymc_confreg.certification.misses import Misses
from pymc_confreg.certification.plan import Study
from pymc_confreg.engine.runner import Runner
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import check_probability
from pymc_confreg.results.certificate import miss_probability
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.simulators.protocol import Simulator


@dataclass(frozen=True, eq=False)
class ExitTimes:
    """What :func:`exit_times` returns.

    Attributes
    ----------
    distribution : Dataset
        By variable and time, the share of trajectories in which that variable first leaves then.
    left : DataArray
        The share of trajectories that have left, in any variable, by each time.
    delta : DataArray
        The bound on that probability, at ``confidence`` for each time by itself.
    given, assumptions
        What the claim is about and what it takes as given, as in a :class:`Certificate`.
    """

    distribution: xr.Dataset
    left: xr.DataArray
    delta: xr.DataArray
    confidence: float
    n_samples: int
    given: str
    assumptions: tuple[str, ...]

    def longest_horizon(self, prob: float) -> Any:
        """Return the last time up to which trajectories are certified to stay inside; None if there is none.

        Horizons are tested in order and the first failure ends the search, so choosing the horizon
        from these same trajectories costs no confidence.
        """
        proved = self.delta.values <= miss_probability(check_probability("prob", prob))
        steps = np.logical_and.accumulate(proved).sum()
        return self.delta.get_index(self.delta.dims[0])[steps - 1] if steps else None


def exit_times(
    simulator: Simulator,
    region: Any,
    *,
    confidence: float = 0.99,
    support: Any = None,
    given: str = "posterior",
    n_samples: int | None = None,
    var_names: str | Sequence[str] | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> ExitTimes:
    """Find when trajectories first leave a region, and how long they can be certified to stay.

    Parameters
    ----------
    simulator, region, confidence, support, given, n_samples, var_names, random_seed, cores, executor, progressbar
        As for :func:`certify`.

    Returns
    -------
    ExitTimes

    Examples
    --------
    >>> coins = cr.from_function(None, lambda params, rng, size: rng.random((size, 10)))
    >>> int(cr.exit_times(coins, cr.Band(upper=0.98), random_seed=1).longest_horizon(prob=0.93))
    2
    """
    confidence = check_probability("confidence", confidence)
    fitted = fit_question(simulator, region, var_names, (), support, by_step=True)
    layout, times = fitted.layout, fitted.layout.times()
    runner = Runner(cores, executor, progressbar)
    study = Study(simulator, layout, fitted.support, read_seed(random_seed), runner)
    plan = study.counting(given, n_samples, miss_probability(USUAL_PROB), fitted.evidence)

    def in_time(values: Array) -> xr.DataArray:
        return xr.DataArray(values, [times])

    tally, misses, worth = plan.count(Misses(fitted, len(times)))
    *by_variable, left = misses.reshape(-1, len(times)) / tally.n
    firsts = [in_time(np.diff(shares, prepend=0)) for shares in by_variable]
    return ExitTimes(
        distribution=xr.Dataset(dict(zip(layout.names, firsts, strict=True))),
        left=in_time(left),
        delta=in_time(miss_bound(left, worth[-len(times) :], confidence)),
        confidence=confidence,
        n_samples=tally.n,
        given=plan.evidence.given,
        assumptions=plan.assumptions,
    )
