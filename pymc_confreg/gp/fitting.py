"""Learning a GP from pairs, trajectories or a record."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, LimitError, check_choice, check_count, listing
from pymc_confreg.gp import hyperparameters, mcmc
from pymc_confreg.gp.kernels import KERNELS
from pymc_confreg.gp.process import KEPT_VALUES, GaussianProcess, training_pairs, trend_features
from pymc_confreg.gp.tables import column_names, in_order, pairs_of_runs, with_inputs
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.trace import read_trace

MAX_SAMPLED = 1000
_COMPONENTS = 32
_INDUCING_FIT_POINTS = 1500


def fit(
    x: Any,
    x_next: Any = None,
    u: Any = None,
    *,
    kernel: str = "se",
    mean: str = "zero",
    method: str = "mixture",
    lags: int = 1,
    input_lags: int = 1,
    inducing: int | None = None,
    restarts: int = 6,
    random_seed: Seed = 0,
    **sample_kwargs: Any,
) -> GaussianProcess:
    """Learn a GP from pairs, from whole trajectories, or from an input/output record.

    Parameters
    ----------
    x : array_like
        States, one row per pair. Without ``x_next``: one trajectory, or a list or 3-D array of
        them.
    x_next : array_like, optional
        The state that followed each row of ``x``, or any other target, such as an observation.
    u : array_like, optional
        Inputs, row for row with ``x``: each acts on the state of its row. pandas labels are
        matched.
    kernel, mean, inducing
        As for :class:`GaussianProcess`, but ``"zero"`` is about the targets' average, so that their
        offset does not matter. With ``inducing``, hyperparameters are fitted on 1,500 random pairs.
    method : {"mixture", "mcmc", "ml"}
        ``"mixture"`` finds the hyperparameters of maximum likelihood, and 32 draws that stand for
        their uncertainty; each trajectory takes one. ``"mcmc"`` samples them in PyMC instead.
        ``"ml"`` takes the maximum as given, which makes regions too narrow.
    lags, input_lags : int
        For trajectories: how many of the latest states, and inputs, the next state depends on.
    restarts : int
        Starts of the optimiser.
    random_seed : int or Generator
    **sample_kwargs
        Passed to ``pm.sample``.

    Returns
    -------
    GaussianProcess

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> x = rng.uniform(-3, 3, 300)
    >>> cr.gp.fit(x, np.sin(x) + rng.normal(0, 0.1, 300)).noise_sd.round(1)
    array([0.1])
    """
    check_choice("method", method, ("mixture", "mcmc", "ml"))
    lags, input_lags = check_count("lags", lags), check_count("input_lags", input_lags)
    if sample_kwargs and method != "mcmc":
        raise ConfregError(
            f"fit has no argument {listing(sample_kwargs)}. Those of pm.sample need method='mcmc'."
        )
    outputs, controls = column_names(x if x_next is None else x_next), column_names(u)
    if {*column_names(x)} == {*outputs}:
        x = in_order(x, [outputs], "A trajectory")
    states, u = column_names(x), in_order(u, [controls], "u")
    if x_next is None:
        x, x_next = pairs_of_runs(x, u, lags, input_lags)
    elif lags > 1 or input_lags > 1:
        raise ConfregError("lags are for trajectories. Leave out x_next.")
    else:
        x = np.hstack(with_inputs(x, u))
    x, y = training_pairs(x, x_next, kernel, mean, inducing)
    if len(x) < 3:
        raise ConfregError(
            f"Learning hyperparameters takes at least 3 whole pairs; there are {len(x)}. Or give "
            "them to GaussianProcess."
        )
    if method == "mcmc" and len(x) > MAX_SAMPLED:
        raise LimitError(
            f"method='mcmc' takes up to {MAX_SAMPLED:,} pairs, not {len(x):,}. With so many, use "
            "method='mixture'."
        )

    seed, restarts = read_seed(random_seed), check_count("restarts", restarts)
    rng = np.random.default_rng(seed)
    options: dict[str, Any] = {"kernel": kernel, "mean": mean, "inducing": inducing}
    order = rng.permutation(len(x))[: _INDUCING_FIT_POINTS if inducing else None]
    level = np.zeros(y.shape[1]) if mean == "identity" else y.mean(axis=0)
    data, natural = _standardised(x, y - level, order, kernel, mean)
    best = np.array([hyperparameters.maximise(one, restarts, rng) for one in data])
    if method == "mcmc":
        idata = mcmc.sample(data, best, {"random_seed": seed} | sample_kwargs)
        dims = ("chain", "draw", "output", "input")
        draws = {
            name: (dims[: v.ndim], v)
            for name, v in natural(idata.posterior["theta"].values).items()
        }
        gp = GaussianProcess.sampled(
            x, y, xr.Dataset(draws), read_trace(idata).assumptions, **options
        )
    else:
        gp = GaussianProcess(x, y, **natural(best), **options)
        gp.assumptions = (
            "The GP's hyperparameters, fitted by maximum likelihood, are taken as given.",
        )
    if method == "mixture" and (count := _n_components(gp)):
        with data[0].threads():
            thetas = [
                hyperparameters.representative(*pair, count, rng)
                for pair in zip(data, best, strict=True)
            ]
        gp = GaussianProcess(x, y, **natural(best), **options)
        gp.tables = natural(np.stack(thetas, axis=1))
        gp.assumptions = (
            f"{count} draws, taken as given, stand for the uncertainty of the GP's "
            "hyperparameters.",
        )
    gp.set_level(level)
    gp.lags, gp.input_lags, gp.output_names = lags, input_lags, outputs
    gp.input_names = (states or [None] * y.shape[1]) + controls
    return gp


def _standardised(
    x: Array, y: Array, order: Array, kernel: str, mean: str
) -> tuple[list[hyperparameters.Data], Callable[[Array], dict[str, Any]]]:
    """Put each output's pairs in units of their own scale, so that bounds and priors suit any data.

    Also return what turns ``theta`` back into hyperparameters in the user's units.
    """
    targets = y - x[:, : y.shape[1]] if mean == "identity" else y
    x_unit = x.std(axis=0)
    y_unit = np.sqrt((targets**2).mean(axis=0))
    x_unit, y_unit = np.where(x_unit > 0, x_unit, 1), np.where(y_unit > 0, y_unit, 1)
    inputs = ((x - x.mean(axis=0)) / x_unit)[order].T
    # Only the trend's span matters, and an orthonormal basis keeps inputs that are nearly collinear
    # harmless.
    trend = np.linalg.qr(trend_features(x, x[order].T).T)[0].T if mean == "linear" else inputs[:0]

    def natural(theta: Array) -> dict[str, Any]:
        values = np.exp(theta)
        return {
            "lengthscale": values[..., :-2] * x_unit,
            "amplitude": values[..., -2] * y_unit,
            "noise_sd": values[..., -1] * y_unit,
        }

    kind = KERNELS.index(kernel)
    return [
        hyperparameters.Data(kind, inputs, one, trend).first()
        for one in (targets / y_unit)[order].T
    ], natural


def _n_components(gp: GaussianProcess) -> int:
    """Count, in pairs, the draws whose factors can all be kept. A basis of thousands of points leaves room for few."""
    room = KEPT_VALUES // sum(2 * gp.basis(i).root.size for i in range(gp.n_outputs))
    return min(_COMPONENTS, room - room % 2)
