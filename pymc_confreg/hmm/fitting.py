"""Fitting the ready-made hidden Markov models, over all their modes."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.draws import Draws
from pymc_confreg.engine.progress import with_progress
from pymc_confreg.errors import (
    ConfregError,
    LimitError,
    ModelError,
    check_choice,
    check_count,
    listing,
)
from pymc_confreg.hmm.conjugate import Parameters
from pymc_confreg.hmm.coverage import require_all_modes, require_crossings
from pymc_confreg.hmm.distribution import own_lengths, padded
from pymc_confreg.hmm.gibbs import Gibbs
from pymc_confreg.hmm.modes import Jumps, Runs, features, find_modes, has_collapsed, nearest_modes
from pymc_confreg.hmm.ready_made import DIMS, ReadyMade
from pymc_confreg.layout.labels import as_index, guess_time_dim
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.threads import available_cores
from pymc_confreg.trace import SAMPLE_DIMS

MAX_STATES, MAX_LAGS = 50, 50
# The keywords of pm.sample that mean the same to both samplers, with the defaults for Gibbs.
_SHARED = {
    "draws": 1000,
    "tune": 100,
    "chains": 4,
    "cores": None,
    "progressbar": True,
    "quiet": False,
    "compute_convergence_checks": False,
}
# With a smaller ESS, default chains are run again and thinned: so much at most, and within a
# budget of states times values times sweeps, which is some ten seconds.
_ENOUGH_ESS, _MOST_THINNING, _THINNING_WORK = 400, 20, 10**9


def fit(
    y: Any,
    n_states: int,
    emission: str = "normal",
    *,
    sigma: str = "shared",
    lags: int = 0,
    random_seed: Seed = None,
    **sample_kwargs: Any,
) -> tuple[xr.DataTree, pm.Model]:
    """Fit a hidden Markov model by Gibbs sampling, with jumps between its modes.

    The rows of ``P`` are Dirichlet(1, ..., 1). With R the range of the data, the normal model has
    the priors of Lederer et al. (2020): means ``mu`` ~ N(midrange, R), and precisions ~ Gamma(2, b),
    b ~ Gamma(0.2, 10 / R²), reported as ``sigma``. In the Poisson model each ``rate`` is
    exponential, with the largest count as its mean.

    States are numbered by rising mean; or by ``sigma`` or the sum of ``phi``, if the means overlap
    and that tells them apart better.

    Parameters
    ----------
    y : array_like, Series, DataArray or list of sequences
        NaN marks a missing value. A Series or DataArray gives the labels of time.
    n_states : int
    emission : {"normal", "poisson"}
    sigma : {"shared", "by_state"}
        Whether each state of the normal model has its own sd.
    lags : int
        For a switching autoregression: the mean is ``mu`` plus ``phi`` times so many earlier
        values, with each ``phi`` ~ N(0, 1), and the prior of ``mu`` moved to match. The first
        ``lags`` values are taken as given.
    random_seed : int or Generator, optional
    **sample_kwargs
        As for ``pm.sample``: ``draws`` (1,000), ``tune`` (100), ``chains`` (4), ``cores``,
        ``progressbar`` and ``quiet``. Any other, such as ``target_accept``, selects NUTS.
        Without ``draws``, chains that mix slowly are run for longer and thinned.

    Returns
    -------
    idata : DataTree
    model : pm.Model
        Its observed variable is ``y``.

    Raises
    ------
    ModelError
        If the posterior has several modes, and the chains do not cross between them.

    Examples
    --------
    >>> y = np.random.default_rng(1).normal(np.repeat([0, 5, 0, 5], 30))
    >>> idata, model = cr.hmm.fit(y, n_states=2, random_seed=1)
    >>> idata.posterior["mu"].mean(["chain", "draw"]).values.round().astype(int)
    array([0, 5])
    """
    made, seed = _read(y, n_states, emission, sigma, lags), read_seed(random_seed)
    given = {name: value for name, value in sample_kwargs.items() if value is not None}
    options: dict[str, Any] = _SHARED | given
    is_nuts = not given.keys() <= _SHARED.keys()
    counts = _SHARED if is_nuts else options
    chains = check_count("chains", options["chains"])
    tune, draws = (
        check_count("tune", counts["tune"], least=0),
        check_count("draws", counts["draws"]),
    )
    threads = check_count("cores", options["cores"] or available_cores())
    is_shown = bool(options["progressbar"]) and not options["quiet"]

    with ThreadPoolExecutor(threads) as pool:
        rng = np.random.Generator(np.random.SFC64(seed))
        gibbs = Gibbs(made.family, made.record, rng, pool, threads)
        modes, key = find_modes(gibbs, made.keys)
        run = functools.partial(_sample, gibbs, made, modes, key, chains, tune, draws, is_shown)
        everything = run(1)
        if (
            not is_nuts
            and "draws" not in given
            and (every := _thinning(gibbs, everything, chains)) > 1
        ):
            everything = run(every)
    if not made.is_poisson and has_collapsed(everything).any():
        raise ModelError(
            "A state fits some of y with no noise at all, as when one value repeats exactly, or "
            "with next to none beside a huge outlier. Use sigma='shared' or fewer states, mark "
            "those values as NaN, or add noise as large as their rounding."
        )
    visits = nearest_modes(modes, everything).reshape(chains, draws)
    if is_nuts:
        idata = _by_nuts(made, key, everything, seed, given)
        require_all_modes(made, modes, visits, idata)
    else:
        require_crossings(made, modes, visits)
        idata = _as_trace(made, everything, chains)
    idata["posterior"].attrs["states_numbered_by"] = key
    stamps = {
        dim: index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
        for dim, index in made.observed_labels.items()
    }
    observed = {"y": (list(stamps), made.values[..., made.lags :])}
    idata["observed_data"] = xr.DataTree(xr.Dataset(observed, stamps))
    return idata, made.model(key, made.observed_labels)


def _sample(
    gibbs: Gibbs,
    made: ReadyMade,
    modes: Runs,
    name: str,
    chains: int,
    tune: int,
    draws: int,
    is_shown: bool,
    every: int,
) -> Parameters:
    """Run chains that start in the modes in turn, and keep one sweep in ``every``, chain by chain."""
    key, n_modes, count = made.keys[name], len(modes.last.P), (tune + draws) * every
    states = Jumps(gibbs, modes.last, key).states if n_modes > 1 else gibbs.states
    now, drawn = modes.last.take(np.arange(chains) % n_modes), []
    with contextlib.ExitStack() as stack:
        sweeps = with_progress(range(count), "Sampling", count, stack) if is_shown else range(count)
        for sweep in sweeps:
            now = gibbs.parameters(states(now))
            now = now.sorted_by(key(now))
            if sweep % every == 0:
                drawn.append(now)
    by_chain = np.arange(draws * chains).reshape(draws, chains).T.ravel()
    return Parameters.join(drawn[tune:]).take(by_chain)


def _thinning(gibbs: Gibbs, draws: Parameters, chains: int) -> int:
    """Count the sweeps for each draw that chains need where they mix slowly, as with a spare state."""
    if has_collapsed(draws).any():
        return 1
    watched = {"emissions": features(draws), "stays": np.diagonal(draws.P, axis1=1, axis2=2)}
    trial = Draws(np.arange(chains), np.arange(len(draws.P) // chains), watched)
    ess = trial.smallest_ess(trial.grid)[0]
    affordable = _THINNING_WORK // (draws.scales.size * len(gibbs.record.rows))
    return int(min(2 * _ENOUGH_ESS / ess, _MOST_THINNING, affordable)) if ess < _ENOUGH_ESS else 1


def _as_trace(made: ReadyMade, draws: Parameters, chains: int) -> xr.DataTree:
    variables = {}
    for name, values in made.variables(draws).items():
        dims = DIMS.get(name, ("state",)[: values.ndim - 1])
        variables[name] = ((*SAMPLE_DIMS, *dims), values.reshape(chains, -1, *values.shape[1:]))
    coords = {"chain": range(chains), "draw": range(len(draws.P) // chains), **made.coords}
    attrs = {
        "sample_dims": list(SAMPLE_DIMS),
        "inference_library": "pymc_confreg",
        "inference_library_version": metadata.version("pymc-confreg"),
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords, attrs)})


def _by_nuts(
    made: ReadyMade, key: str, draws: Parameters, seed: int, given: dict[str, Any]
) -> xr.DataTree:
    """Run NUTS from a draw of the Gibbs sampler."""
    # nutpie cannot carry every kind of label, and the draws have no time dimension anyway.
    numbered = {dim: range(len(index)) for dim, index in made.observed_labels.items()}
    # With the data in shared variables, the compiled code is cached for all other data too.
    plain = made.model(key, numbered, hold=pytensor.shared)
    variables = made.variables(draws)
    start = {variable.name: variables[variable.name][-1] for variable in plain.free_RVs}
    options = {"chains": 4, "nuts_sampler": "nutpie", "initvals": start} | given
    if options["nuts_sampler"] == "nutpie":
        options.setdefault("compile_kwargs", {"jitter_rvs": set()})
    return pm.sample(model=plain, random_seed=seed, **options)


def _read(y: Any, n_states: int, emission: str, sigma: str, lags: int) -> ReadyMade:
    is_poisson = check_choice("emission", emission, ("normal", "poisson")) == "poisson"
    shares_sigma = check_choice("sigma", sigma, ("shared", "by_state")) == "shared"
    n_states, lags = check_count("n_states", n_states, least=2), check_count("lags", lags, least=0)
    if n_states > MAX_STATES or lags > MAX_LAGS:
        raise LimitError(
            f"fit takes up to {MAX_STATES} states and {MAX_LAGS} lags. For more, write a model "
            "with cr.HiddenMarkov."
        )
    if is_poisson and (lags or not shares_sigma):
        raise ConfregError("lags and sigma are for emission='normal'. Use it, or cr.HiddenMarkov.")
    values, labels = _labelled(y)
    if taken := labels.keys() & {"state", "next_state", "lag", *SAMPLE_DIMS}:
        raise ConfregError(f"y has a dimension {listing(taken)}, which the model needs. Rename it.")
    seen = values[~np.isnan(values)]
    if is_poisson and ((seen < 0).any() or (seen != seen.round()).any()):
        raise ConfregError(
            "emission='poisson' needs counts: whole numbers from 0 up. Use emission='normal'."
        )
    distinct = len(np.unique(seen))
    if distinct <= (1 if is_poisson else n_states):
        raise ConfregError(
            f"y has {distinct} distinct values, which {n_states} states would fit with no noise "
            "at all. Use fewer states, or cr.HiddenMarkov with a discrete emission."
        )
    if lags and (seen.size < values.size or values.shape[-1] < lags + 2):
        raise ConfregError(
            f"With lags={lags}, y needs at least {lags + 2} values and no gaps, and its sequences "
            "one length. Fit its longest complete stretch, or cut the sequences to one length."
        )
    return ReadyMade(values, own_lengths(y), labels, n_states, is_poisson, shares_sigma, lags)


def _labelled(y: Any) -> tuple[Array, dict[str, pd.Index]]:
    if isinstance(y, pd.DataFrame):
        if y.shape[1] != 1:
            raise ConfregError(
                "y is a table. Pass one column, or a list of columns as separate sequences."
            )
        y = y.iloc[:, 0]
    if isinstance(y, xr.DataArray) and y.ndim > 1:
        y = y.transpose(
            ..., guess_time_dim({str(dim): as_index(y.get_index(dim)) for dim in y.dims})
        )
    values = padded(y)
    if values.ndim > 2 or values.shape[-1] < 2:
        raise ConfregError(
            f"y must be one sequence, or a list of them; it has shape {values.shape}."
        )
    if isinstance(y, xr.DataArray):
        return values, {str(dim): as_index(y.get_index(dim)) for dim in y.dims}
    if isinstance(y, pd.Series):
        return values, {str(y.index.name or "time"): as_index(y.index)}
    return values, dict(
        zip(["sequence", "time"][-values.ndim :], map(pd.RangeIndex, values.shape), strict=True)
    )
