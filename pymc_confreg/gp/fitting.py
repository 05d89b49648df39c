"""Learning a GP's hyperparameters, by maximum likelihood or in PyMC."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import threadpoolctl
import xarray as xr
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from scipy import optimize

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.compilation.scalar import source_version
from pymc_confreg.draws import trace_assumptions
from pymc_confreg.errors import ConfregError, LimitError, check_choice, check_count
from pymc_confreg.gp import kernels, likelihood, triangular
from pymc_confreg.gp.process import GaussianProcess, as_rows, training_pairs, trend_features
from pymc_confreg.seeds import read_seed

SAMPLED_UP_TO = 200
MAX_SAMPLED = 1000
_SEARCH_POINTS = 250
_INDUCING_FIT_POINTS = 1500


def fit(
    x: Any,
    x_next: Any = None,
    u: Any = None,
    *,
    kernel: str = "se",
    mean: str = "zero",
    method: str = "auto",
    lags: int = 1,
    input_lags: int = 1,
    inducing: int | None = None,
    restarts: int = 6,
    random_seed: Any = 0,
    **sample_kwargs: Any,
) -> GaussianProcess:
    """Learn a GP from pairs, from whole trajectories, or from an input/output record.

    Parameters
    ----------
    x : array_like
        States, one row per pair. Without ``x_next``: one trajectory, or a list or 3-D array of them.
    x_next : array_like, optional
        The state that followed each row of ``x``, or any other target, such as an observation.
    u : array_like, optional
        Inputs, row for row with ``x``.
    kernel, mean, inducing
        As for :class:`GaussianProcess`. With ``inducing``, hyperparameters are fitted on 1,500 random pairs.
    method : {"auto", "mcmc", "ml"}
        ``"mcmc"`` samples the hyperparameters in PyMC, and each trajectory draws its own. ``"ml"`` takes those of
        maximum likelihood as given, which makes regions too narrow when pairs are few. ``"auto"`` samples up to
        200 pairs.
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
    check_choice("method", method, ("auto", "mcmc", "ml"))
    lags, input_lags = check_count("lags", lags), check_count("input_lags", input_lags)
    if x_next is None:
        x, x_next = _pairs_of_runs(x, u, lags, input_lags)
    elif lags > 1 or input_lags > 1:
        raise ConfregError("lags are for trajectories. Leave out x_next.")
    elif u is not None:
        x = _side_by_side(as_rows(x, "x"), as_rows(u, "u"))
    x, y = training_pairs(x, x_next, kernel, mean, inducing)
    if len(x) < 3:
        raise ConfregError(
            f"Learning hyperparameters takes at least 3 whole pairs; there are {len(x)}. Or give them to GaussianProcess."
        )
    is_sampled = method == "mcmc" or (method == "auto" and len(x) <= SAMPLED_UP_TO)
    if is_sampled and len(x) > MAX_SAMPLED:
        raise LimitError(
            f"method='mcmc' takes up to {MAX_SAMPLED:,} pairs, not {len(x):,}. With so many, use method='ml'."
        )

    seed = read_seed(random_seed)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(x))[: _INDUCING_FIT_POINTS if inducing else None]
    # Work in units of each column's own scale, so that bounds and priors suit any data.
    targets = y - x[:, : y.shape[1]] if mean == "identity" else y
    x_unit, y_unit = (
        x.std(axis=0),
        targets.std(axis=0) if mean == "linear" else np.sqrt((targets**2).mean(axis=0)),
    )
    x_unit, y_unit = np.where(x_unit > 0, x_unit, 1), np.where(y_unit > 0, y_unit, 1)
    inputs = np.ascontiguousarray(((x - x.mean(axis=0)) / x_unit)[order].T)
    trend = trend_features(x, x[order].T) if mean == "linear" else inputs[:0]
    problem = (
        kernels.KERNELS.index(kernel),
        inputs,
        np.ascontiguousarray((targets / y_unit)[order].T),
        np.ascontiguousarray(trend),
    )
    best = np.array(
        [
            _maximise(problem[0], inputs, one, problem[3], check_count("restarts", restarts), rng)
            for one in problem[2]
        ]
    )

    def natural(theta: Array) -> dict[str, Array]:
        values = np.exp(theta)
        return {
            "lengthscale": values[..., :-2] * x_unit,
            "amplitude": values[..., -2] * y_unit,
            "noise_sd": values[..., -1] * y_unit,
        }

    options: dict[str, Any] = {"kernel": kernel, "mean": mean, "inducing": inducing}
    if is_sampled:
        idata = _sample(*problem, best, {"random_seed": seed} | sample_kwargs)
        dims = ("chain", "draw", "output", "input")
        posterior = xr.Dataset(
            {name: (dims[: v.ndim], v) for name, v in natural(idata.posterior["theta"].values).items()}
        )
        gp = GaussianProcess.sampled(x, y, posterior, trace_assumptions(idata), **options)
    else:
        gp = GaussianProcess(x, y, **natural(best), **options)
        gp.assumptions = ("The GP's hyperparameters, fitted by maximum likelihood, are taken as given.",)
    gp.lags, gp.input_lags = lags, input_lags
    return gp


def _side_by_side(x: Array, u: Array) -> Array:
    if len(x) != len(u):
        raise ConfregError(f"u needs one row for each of the {len(x)} states; it has {len(u)}.")
    return np.hstack([x, u])


def _pairs_of_runs(x: Any, u: Any, lags: int, input_lags: int) -> tuple[Array, Array]:
    """Pair each state with the states and inputs before it, newest first."""
    is_list = (
        isinstance(x, list | tuple)
        and len(x)
        and (np.ndim(x[0]) == 2 or (not isinstance(x[0], list | tuple) and np.ndim(x[0]) == 1))
    )
    several = is_list or as_floats(x).ndim == 3
    runs, controls = (x, u) if several else ([x], None if u is None else [u])
    inputs, targets = [], []
    for i, run in enumerate(runs):
        run = as_rows(run, "x")
        own = run[:, :0] if controls is None else as_rows(controls[i], "u")
        _side_by_side(run[: max(len(own), len(run) - 1)], own)
        now = np.arange(max(lags, input_lags) - 1, len(run) - 1)
        inputs.append(
            np.hstack([run[now - lag] for lag in range(lags)] + [own[now - lag] for lag in range(input_lags)])
        )
        targets.append(run[now + 1])
    return np.vstack(inputs), np.vstack(targets)


def _maximise(kind: int, x: Array, y: Array, trend: Array, restarts: int, rng: np.random.Generator) -> Array:
    """Search from several starts on a subset, then refine on all pairs."""
    d = len(x)
    limits = np.log([(1e-3, 1e4)] * d + [(1e-5, 1e4), (1e-7, 10)])

    def climb(start: Array, count: int | None) -> Any:
        data = [np.ascontiguousarray(array[..., :count]) for array in (x, y, trend)]

        def loss(theta: Array) -> tuple[float, Array]:
            value, gradient = likelihood.log_marginal(theta, kind, *data)
            return min(-value / len(data[1]), 1e10), -gradient / len(data[1])

        return optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", bounds=limits, options={"ftol": 1e-9, "gtol": 1e-6}
        )

    # A large offset makes the targets' variation tiny beside their size, and the noise with it.
    first = np.log([d**0.5] * d + [1, max(0.1 * y.std(), 1e-6)])
    starts = [first, *(first + rng.normal(0, 1.2, (restarts - 1, d + 2)))]
    with threadpoolctl.threadpool_limits(1):
        best = min((climb(start, _SEARCH_POINTS) for start in starts), key=lambda found: found.fun)
    return best.x if len(y) <= _SEARCH_POINTS else climb(best.x, None).x


class _LogMarginal(Op):
    """The marginal likelihood and its gradient, for ``theta``, ``kind``, ``x``, ``y`` and ``trend``."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, [pt.as_tensor(x) for x in inputs], [pt.dscalar(), pt.dvector()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0], outputs[1][0] = _evaluate.py_func(*inputs)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        return [cotangents[0] * outputs[1], *(x.zeros_like(dtype="float64") for x in inputs[1:])]


@numba_njit
def _evaluate(theta: Array, kind: Array, x: Array, y: Array, trend: Array) -> tuple[Array, Array]:
    value, gradient = likelihood.log_marginal(theta.copy(), kind.item(), x.copy(), y.copy(), trend.copy())
    return np.array(value), gradient


register_funcify_default_op_cache_key(_LogMarginal)(
    lambda op, **_: (_evaluate, source_version(kernels, likelihood, triangular))
)


def _sample(kind: int, x: Array, y: Array, trend: Array, best: Array, options: dict[str, Any]) -> xr.DataTree:
    """Sample log hyperparameters, under wide normal priors in the data's own units."""
    d = len(x)
    center = np.log([[2 * d**0.5] * d + [1, max(0.1 * one.std(), 1e-6)] for one in y])
    spread = np.array([1.5] * (d + 1) + [2.0])
    with pm.Model(model=None) as model:
        theta = pm.Normal("theta", pm.Data("center", center), spread, shape=best.shape)
        data = [pm.Data(name, value) for name, value in (("x", x), ("y", y), ("trend", trend))]
        terms = [
            _LogMarginal()(theta[i], np.int64(kind), data[0], data[1][i], data[2])[0] for i in range(len(y))
        ]
        pm.Potential("likelihood", sum(terms))
    defaults = {"chains": 4, "draws": 500, "tune": 300, "nuts_sampler": "nutpie", "progressbar": False}
    with threadpoolctl.threadpool_limits(1):
        return pm.sample(
            model=model,
            initvals={"theta": best.clip(center - 2 * spread, center + 2 * spread)},
            **defaults | options,
        )
