"""Ready-made hidden Markov models, started at their main mode."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import xarray as xr
from scipy import special

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, LimitError, check_choice, check_count
from pymc_confreg.hmm.distribution import HiddenMarkov, padded
from pymc_confreg.hmm.recursions import forward_backward
from pymc_confreg.layout.labels import as_index, guess_time_dim
from pymc_confreg.seeds import read_seed

MAX_STATES = 50
_STARTS = 24
_START_VALUES = 20_000


def fit(
    y: Any,
    n_states: int,
    emission: str = "normal",
    *,
    random_seed: Any = None,
    **sample_kwargs: Any,
) -> tuple[xr.DataTree, pm.Model]:
    """Fit a hidden Markov model with NUTS. States are numbered by rising mean.

    The rows of ``P`` are Dirichlet(1, ..., 1). With R the range of the data, the normal model has
    the priors of Lederer et al. (2020): means ``mu`` ~ N(midrange, R), and one precision ~ Gamma(2,
    b), b ~ Gamma(0.2, 10 / R²), reported as ``sigma``. In the Poisson model each ``rate`` is
    exponential, with the largest count as its mean. All chains start at the best of many EM runs.

    Parameters
    ----------
    y : array_like, Series, DataArray or list of sequences
        NaN marks a missing value. A Series or DataArray gives the labels of time.
    n_states : int
    emission : {"normal", "poisson"}
    random_seed : int or Generator, optional
    **sample_kwargs
        Passed to ``pm.sample``, with four chains by default.

    Returns
    -------
    idata : DataTree
    model : pm.Model
        Its observed variable is ``y``.

    Examples
    --------
    >>> y = np.random.default_rng(1).normal(np.repeat([0, 5, 0, 5], 30))
    >>> idata, model = cr.hmm.fit(y, n_states=2, random_seed=1, progressbar=False)
    >>> idata.posterior["mu"].mean(["chain", "draw"]).values.round().astype(int)
    array([0, 5])
    """
    check_choice("emission", emission, ("normal", "poisson"))
    n_states, seed = check_count("n_states", n_states, least=2), read_seed(random_seed)
    if n_states > MAX_STATES:
        raise LimitError(
            f"fit takes up to {MAX_STATES} states. For more, write a model with cr.HiddenMarkov."
        )
    values, labels = _read(y)
    seen = values[~np.isnan(values)]
    if emission == "poisson" and ((seen < 0).any() or (seen != seen.round()).any()):
        raise ConfregError(
            "emission='poisson' needs counts: whole numbers from 0 up. Use emission='normal'."
        )
    distinct = len(np.unique(seen))
    if distinct <= (n_states if emission == "normal" else 1):
        raise ConfregError(
            f"y has {distinct} distinct values, which {n_states} states would fit with no noise "
            "at all. Use fewer states, or cr.HiddenMarkov with a discrete emission."
        )
    start = _best_start(np.atleast_2d(values), n_states, emission, np.random.default_rng(seed))
    # nutpie cannot carry every kind of label, and the draws have no time dimension anyway.
    numbered = {dim: range(len(index)) for dim, index in labels.items()}
    # With the data in shared variables, the compiled code is cached for all other data too.
    plain = _build(values, numbered, n_states, emission, hold=pytensor.shared)
    options = {
        "chains": 4,
        "nuts_sampler": "nutpie",
        "compile_kwargs": {"jitter_rvs": set()},
    } | sample_kwargs
    idata = pm.sample(model=plain, initvals=start, random_seed=seed, **options)
    stamps = {
        dim: index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
        for dim, index in labels.items()
    }
    idata["observed_data"] = xr.DataTree(xr.Dataset({"y": (list(labels), values)}, stamps))
    return idata, _build(values, labels, n_states, emission)


def _read(y: Any) -> tuple[Array, dict[str, pd.Index]]:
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


def _build(
    values: Array,
    labels: dict[str, Any],
    n_states: int,
    emission: str,
    hold: Callable[[Any], Any] = np.asarray,
) -> pm.Model:
    low, high = hold(np.nanmin(values)), hold(np.nanmax(values))
    rising = pm.distributions.transforms.ordered
    with pm.Model(
        coords={"state": range(n_states), "next_state": range(n_states), **labels}, model=None
    ) as model:
        P = pm.Dirichlet("P", np.ones((n_states, n_states)), dims=("state", "next_state"))
        if emission == "normal":
            mu = pm.Normal("mu", (low + high) / 2, high - low, dims="state", transform=rising)
            precision = pm.Gamma("precision", 2, pm.Gamma("b", 0.2, 10 / (high - low) ** 2))
            law = pm.Normal.dist(mu, pm.Deterministic("sigma", precision**-0.5))
        else:
            law = pm.Poisson.dist(pm.Exponential("rate", 1 / high, dims="state", transform=rising))
        HiddenMarkov("y", P, law, observed=hold(values), dims=tuple(labels))
    return model


def _best_start(
    sequences: Array, n_states: int, emission: str, rng: np.random.Generator
) -> dict[str, Any]:
    """Run EM briefly from many starts, and the best few to their end."""
    # Stretches spread over a long record show all of its regimes, as its beginning may not.
    if sequences.size > _START_VALUES and sequences.shape[1] > 500:
        stretches = sequences[:, : sequences.shape[1] // 100 * 100].reshape(-1, 100)
        sequences = stretches[
            np.unique(np.linspace(0, len(stretches) - 1, _START_VALUES // 100).astype(int))
        ]
    seen = sequences[~np.isnan(sequences)]
    middles = (np.arange(n_states) + 0.5) / n_states
    means = [np.quantile(seen, middles), seen.min() + np.ptp(seen) * middles]
    while len(means) < _STARTS:
        chosen = [rng.choice(seen)]
        while len(chosen) < n_states:
            gaps = np.min(np.abs(seen[:, None] - chosen), axis=1) ** 2 + 1e-12 * seen.var()
            chosen.append(rng.choice(seen, p=gaps / gaps.sum()))
        means.append(np.array(chosen))
    stays = (0.0, 0.8)
    runs: list[tuple[float, Array, Array, float]] = [
        (
            0.0,
            stays[i % 2] * np.eye(n_states) + (1 - stays[i % 2]) / n_states,
            mean,
            seen.std() / n_states,
        )
        for i, mean in enumerate(means)
    ]
    for rounds, kept in ((15, 4), (100, 1)):
        runs = sorted(
            (_em(sequences, *run[1:], emission, rounds) for run in runs), key=lambda run: -run[0]
        )[:kept]
    _, P, mean, sd = runs[0]
    order = np.argsort(mean)
    start = {"P": P[np.ix_(order, order)]}
    mean = mean[order] + 0.01 * sd * np.arange(1, n_states + 1)
    return start | (
        {"mu": mean, "precision": sd**-2, "b": 2 * sd**2}
        if emission == "normal"
        else {"rate": mean}
    )


def _em(
    sequences: Array, P: Array, mean: Array, sd: float, emission: str, rounds: int
) -> tuple[float, Array, Array, float]:
    present, y = ~np.isnan(sequences)[..., None], np.nan_to_num(sequences)[..., None]
    first, floor = np.full((1, len(P)), 1 / len(P)), 1e-6 * np.nanstd(sequences)
    for _ in range(rounds):
        if emission == "normal":
            log_lik = -0.5 * ((y - mean) / sd) ** 2 - np.log(sd)
        else:
            log_lik = special.xlogy(y, mean + 1e-3) - mean
        total, smoothed, d_P, *_ = forward_backward(log_lik * present, P[None, None], first)
        counts, weights = P * d_P.sum(axis=(0, 1)) + 0.5, smoothed * present
        P, mass = counts / counts.sum(axis=1, keepdims=True), weights.sum(axis=(0, 1))
        mean = ((weights * y).sum(axis=(0, 1)) + 1e-6 * mean) / (mass + 1e-6)
        sd = max(np.sqrt((weights * (y - mean) ** 2).sum() / mass.sum()), floor)
    return total.sum(), P, mean, sd
