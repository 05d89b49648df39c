"""Forecasts from rolling origins, each fitted to its own past and held against what followed."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_confreg.arrays import as_names
from pymc_confreg.binding.graph import ModelGraph
from pymc_confreg.certification.checking import Check, of_forecasts
from pymc_confreg.certification.shaping import check_options, confidence_region
from pymc_confreg.certification.simulation import simulate
from pymc_confreg.engine.tasks import run_tasks
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import ConfregError, ModelError, NotCertifiableError, check_count, listing
from pymc_confreg.forecasting.entry import default_names, simulator_for
from pymc_confreg.forecasting.outcomes import real_outcomes
from pymc_confreg.forecasting.request import Request
from pymc_confreg.layout.windows import Table, Window, rolling_windows
from pymc_confreg.results.result import CertifiedRegion
from pymc_confreg.seeds import Purpose, Seed, read_seed, stream
from pymc_confreg.simulators.derived import Derivation, Derived
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import TraceLike, read_trace

# Of the interval for the real coverage, as in `check`.
_CONFIDENCE = 0.95
_COMPARED_PATHS = 16
_LARGEST_SEED = 1 << 31


@dataclass(frozen=True)
class _Forecaster:
    """Makes the forecast of one window. No target past the origin goes into it."""

    build: Callable[[Table], pm.Model]
    fit: Callable[..., TraceLike]
    var_names: list[str]
    derive: Derivation | None
    seed: int
    options: Mapping[str, Any]

    def __call__(self, window: Window) -> tuple[CertifiedRegion, xr.Dataset] | str:
        """Return the forecast and its outcome, or the reason why there is none."""
        if window.has_gaps:
            return "The target has gaps in the rows that follow."
        seed = int(stream(self.seed, Purpose.BACKTEST, window.n_past).integers(_LARGEST_SEED))
        model = self._built(window.past)
        futures = [self._built(rows) for rows in window.with_placeholders()]
        idata = self.fit(model=model, random_seed=seed) if model.free_RVs else None
        trace, names = read_trace(idata), self.var_names or default_names(ModelGraph(model))

        def forecast(future: pm.Model) -> Simulator:
            return simulator_for(trace, model, Request(names, future=future, seeks_leaks=False))

        simulator, other = map(forecast, futures)
        _refuse_leaks(simulator, other, window.targets)
        whole = self._built(window.whole)
        outcome = real_outcomes(trace, model, whole, simulator.outputs)
        # Placeholders stay within the past's range, so they never move a record or the like.
        informed = forecast(whole)
        _refuse_leaks(simulator, informed, window.targets)
        if self.derive:
            simulator = Derived(simulator, self.derive)
            outcome = simulator.of_one(outcome)
        try:
            return confidence_region(simulator, random_seed=seed, **self.options), outcome
        except NotCertifiableError as refusal:
            return str(refusal)

    def _built(self, rows: Table) -> pm.Model:
        model = self.build(rows)
        if not isinstance(model, pm.Model):
            raise ConfregError(f"build must return a pm.Model; got {type(model).__name__}.")
        return model


def _refuse_leaks(first: Simulator, second: Simulator, targets: Sequence[Hashable]) -> None:
    """Refuse forecasts that differ though only their targets after the origin do."""
    own, theirs = (
        simulate(one, _COMPARED_PATHS, random_seed=0, cores=1, progressbar=False)
        for one in (first, second)
    )
    if not own.equals(theirs):
        raise ModelError(
            f"The forecast depends on values of {listing(targets)} after the origin, through a "
            "feature that build computes from them, such as a rolling mean. Put the observations "
            "in one pm.Data, and compute that feature from it in the model."
        )


def backtest(
    build: Callable[[Any], pm.Model],
    table: Table,
    *,
    origins: Sequence[Any],
    steps: int,
    target: Hashable | Sequence[Hashable] | None = None,
    var_names: str | Sequence[str] | None = None,
    derive: Derivation | None = None,
    fit: Callable[..., TraceLike] | None = None,
    random_seed: Seed = None,
    executor: Workers | None = None,
    progressbar: bool = True,
    **options: Any,
) -> Check:
    """Refit a model at several origins, and hold each certified forecast against what followed.

    Parameters
    ----------
    build : callable
        ``build(rows)`` returns a PyMC model of some first rows of ``table``. The model of ``steps``
        more rows, with placeholders for their target, serves as ``future=``.
    table : DataFrame or Series
        With its times, in order, as the index. In long form, each time has several rows.
    origins : sequence
        The label of the last fitted row, for each forecast.
    steps : int
        The times to forecast from each origin.
    target : label or list of labels
        The columns that are forecast; a Series needs none. All others are taken as known.
    var_names : str or sequence of str, optional
        Observed variables, by default all, or Deterministics of them.
    derive : callable, optional
        As for :func:`derive`. It is applied to the real outcome too.
    fit : callable, optional
        ``fit(model=..., random_seed=...)`` returns a trace. By default ``pm.sample`` with four
        chains; change its keywords with ``functools.partial(pm.sample, draws=4000)``.
    random_seed : int or Generator, optional
    executor : distributed.Client or concurrent.futures.Executor, optional
        Fit the origins there, side by side.
    progressbar : bool
    **options
        ``prob``, ``shape`` and the other keywords of :func:`confidence_region`.

    Returns
    -------
    Check
        Origins whose chains were refused, or whose outcome has gaps, are listed in ``refused``.

    Raises
    ------
    ModelError
        If the forecast would depend on the target's values after its origin.

    Examples
    --------
    >>> def build(rows):
    ...     with pm.Model(coords={"day": rows.index}) as model:
    ...         start = pm.Normal.dist()
    ...         pm.GaussianRandomWalk("y", init_dist=start, observed=rows, dims="day")
    ...     return model
    >>> series = pd.Series([0.0, 1, 0, 1, 2, 1, 9, 8])
    >>> cr.backtest(build, series, origins=[3, 5], steps=2).inside.values
    array([ True, False])
    """
    if not callable(build):
        raise ConfregError(f"build must be a function of the rows; got {type(build).__name__}.")
    windows = rolling_windows(table, target, origins, check_count("steps", steps))
    check_options(options)
    # Workers may not start processes of their own.
    cores = 1 if executor else options.get("cores")
    fit = fit or functools.partial(pm.sample, chains=4, cores=cores, quiet=True)
    options = {"cores": cores, **options, "progressbar": False}
    seed = read_seed(random_seed)
    forecaster = _Forecaster(build, fit, as_names(var_names), derive, seed, options)
    answers = run_tasks(forecaster, windows, executor, "Fitting origins" if progressbar else None)
    return _as_check(dict(zip(windows, answers, strict=True)))


def _as_check(answers: Mapping[Window, tuple[CertifiedRegion, xr.Dataset] | str]) -> Check:
    refused = {window.origin: why for window, why in answers.items() if isinstance(why, str)}
    made = {window: one for window, one in answers.items() if not isinstance(one, str)}
    if not made:
        origin, why = next(iter(refused.items()))
        raise NotCertifiableError(f"No origin gave a forecast. At {origin}: {why}")
    results, outcomes = zip(*made.values(), strict=True)
    rows = np.concatenate([np.arange(window.n_past, window.n_rows) for window in made])
    origins = pd.Index([window.origin for window in made], name="origin")
    checked = of_forecasts(results, outcomes, int(np.bincount(rows).max()), _CONFIDENCE, origins)
    return replace(checked, refused=refused)
