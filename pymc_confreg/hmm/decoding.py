"""What a fitted model says about its hidden states."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from scipy.optimize import linear_sum_assignment

from pymc_confreg.arrays import Array, as_names
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.binding.kinds import aligned_draws
from pymc_confreg.compilation.graph import Value, Varies
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.diagnostics import FEWEST_DRAWS, MAX_RHAT
from pymc_confreg.draws import Draws
from pymc_confreg.errors import ModelError, listing
from pymc_confreg.hmm import recursions
from pymc_confreg.hmm.distribution import HiddenMarkovRV
from pymc_confreg.hmm.emissions import log_likelihoods
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.simulators.compiled import per_draw
from pymc_confreg.trace import SAMPLE_DIMS, TraceLike, read_trace


def find_variable(model: pm.Model, var_name: str | None) -> Variable:
    """Return the model's HiddenMarkov variable of that name, or its only one."""
    found = {v.name: v for v in model.basic_RVs if isinstance(v.owner.op, HiddenMarkovRV)}
    if var_name not in found and (var_name is not None or len(found) != 1):
        raise ModelError(
            f"Pass var_name, naming one of the model's HiddenMarkov variables: {listing(found)}."
        )
    return found[var_name] if var_name else next(iter(found.values()))


def chain_inputs(distribution: Variable, observations: Value, lower: Lowering) -> list[Value]:
    """Lower ``log_lik``, ``P`` and ``first`` for a sequence whose values are known."""
    P, first, emission = distribution.owner.inputs[:3]
    symbol = distribution.type()
    lower.known[symbol] = observations
    return [lower(log_likelihoods(emission, symbol)), lower(P), lower(first)]


def as_stack(log_lik: Array, P: Array, first: Array) -> tuple[Array, Array, Array]:
    """Flatten the leading axes, of draws and of sequences, into one."""
    leading = np.broadcast_shapes(log_lik.shape[:-2], P.shape[:-3], first.shape[:-1])
    stack = lambda x, core: np.array(
        np.broadcast_to(x, leading + x.shape[-core:]), float, order="C"
    ).reshape(-1, *x.shape[-core:])
    return stack(log_lik, 2), stack(P, 3), stack(first, 1)


def _impossible() -> ModelError:
    return ModelError(
        "Some draws give the observations no probability. Check that the trace fits the model."
    )


class _Decoder:
    """The inputs of the recursions for every draw, a few draws at a time."""

    def __init__(
        self, posterior: xr.Dataset | None, model: pm.Model | None, var_name: str | None
    ) -> None:
        model = pm.modelcontext(model)
        variable = find_variable(model, var_name)
        bound = BoundModel.as_fitted(model, posterior)
        self.posterior = posterior
        self.lengths = variable.owner.op.lengths
        self.values = chain_inputs(variable, bound.lower(variable), bound.lower)
        if any(value.varies == Varies.BY_TRAJECTORY for value in self.values):
            raise ModelError(
                f"The trace has no {listing([v.name for v in bound.drawn(self.values)])}. Pass "
                "this model's trace."
            )
        bound.used(self.values)
        *self.shape, self.n_states = self.values[0].shape
        defaults = [*(f"{variable.name}_dim_{i}" for i in range(len(self.shape) - 1)), "time"]
        self.dims = [
            dim or default
            for dim, default in zip(bound.graph.dims(variable.name), defaults, strict=False)
        ]
        self.coords = {
            dim: bound.data.labels.get(dim, range(size))
            for dim, size in zip(self.dims, self.shape, strict=True)
        }
        self.n_draws = (
            1 if posterior is None else posterior.sizes["chain"] * posterior.sizes["draw"]
        )

    def inputs[T](self, then: Callable[..., T]) -> Iterator[T]:
        """Yield ``then(log_lik, P, first)`` for stacks of sequences."""
        return per_draw(self.values, self.n_draws, lambda *piece: then(*as_stack(*piece)))

    def stacks(self) -> Iterator[tuple[Array, ...]]:
        """Yield the inputs themselves."""
        return self.inputs(lambda *arrays: arrays)

    def laws(self, log_lik: Array, P: Array, first: Array) -> tuple[Array, Array, Array]:
        """Return the log-likelihood, and the filtered and smoothed laws, with draws first."""
        total, smoothed, _, _, filtered = recursions.forward_backward(log_lik, P, first)
        if not np.isfinite(total).all():
            raise _impossible()
        filtered, smoothed = (
            law.reshape(-1, *self.shape, self.n_states) for law in (filtered, smoothed)
        )
        return total.reshape(len(filtered), -1).sum(axis=1), filtered, smoothed

    def passes(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the laws of all draws."""
        return self.inputs(self.laws)

    def label(self, values: Array, *extra: str, by_draw: bool = False) -> xr.DataArray:
        coords = self.coords | dict.fromkeys(extra, range(self.n_states))
        if not by_draw:
            return xr.DataArray(values, coords, [*self.dims, *extra])
        samples = {
            dim: [0] if self.posterior is None else self.posterior[dim].values
            for dim in SAMPLE_DIMS
        }
        shaped = values.reshape(len(samples["chain"]), -1, *values.shape[1:])
        return xr.DataArray(shaped, samples | coords, [*SAMPLE_DIMS, *self.dims, *extra])


def _aligned_decoder(idata: TraceLike, model: pm.Model | None, var_name: str | None) -> _Decoder:
    model, posterior = pm.modelcontext(model), read_trace(idata).posterior
    variable = find_variable(model, var_name)
    return _Decoder(
        posterior
        if posterior is None
        else _agreeing(variable.owner.op, variable, model, posterior),
        model,
        var_name,
    )


def state_probabilities(
    idata: TraceLike,
    model: pm.Model | None = None,
    var_name: str | None = None,
    *,
    by_draw: bool = False,
) -> xr.Dataset:
    """Give the probability of each state at each time.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        The posterior; None if the model has no free variables.
    model : pm.Model, optional
    var_name : str, optional
        Needed if the model has several HiddenMarkov variables.
    by_draw : bool
        Keep ``chain`` and ``draw`` instead of averaging over them.

    Returns
    -------
    Dataset
        ``filtered``, given the observations so far, and ``smoothed``, given all of them.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     y = cr.HiddenMarkov("y", [[0.9, 0.1], [0.2, 0.8]], pm.Normal.dist([0, 3], 1), observed=[0, 3, 3])
    >>> cr.hmm.state_probabilities(None, model)["smoothed"].sel(state=1).values.round(2)
    array([0.08, 0.99, 1.  ])
    """
    decoder = _aligned_decoder(idata, model, var_name)
    if by_draw:
        laws: Any = [np.concatenate(pieces) for pieces in zip(*decoder.passes(), strict=True)][1:]
    else:
        sums = decoder.inputs(
            lambda *arrays: np.array([law.sum(axis=0) for law in decoder.laws(*arrays)[1:]])
        )
        laws = sum(sums) / decoder.n_draws
    return xr.Dataset(
        {
            name: decoder.label(laws[i], "state", by_draw=by_draw)
            for i, name in enumerate(["filtered", "smoothed"])
        }
    )


def likeliest_path(
    idata: TraceLike, model: pm.Model | None = None, var_name: str | None = None
) -> xr.DataArray:
    """Find the path of states with the highest log-probability, averaged over the posterior (Viterbi).

    Parameters
    ----------
    idata, model, var_name
        As for :func:`state_probabilities`.

    Returns
    -------
    DataArray
        It is −1 past the end of a listed sequence.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     y = cr.HiddenMarkov("y", [[0.9, 0.1], [0.2, 0.8]], pm.Normal.dist([0, 3], 1), observed=[0, 3, 3])
    >>> cr.hmm.likeliest_path(None, model).values
    array([0, 1, 1])
    """
    decoder = _aligned_decoder(idata, model, var_name)
    n_sequences, sums = int(np.prod(decoder.shape[:-1])), [0.0] * 3
    for log_lik, P, first in decoder.stacks():
        with np.errstate(divide="ignore"):
            logs = (
                x.reshape(-1, n_sequences, *x.shape[1:]).sum(axis=0)
                for x in (log_lik, np.log(P), np.log(first))
            )
            sums = [before + now for before, now in zip(sums, logs, strict=True)]
    paths = np.full((n_sequences, decoder.shape[-1]), -1)
    for i, (log_lik, log_P, log_first) in enumerate(zip(*map(np.asarray, sums), strict=True)):
        end = decoder.lengths[i] if decoder.lengths else None
        paths[i, :end] = recursions.viterbi(log_lik[:end], log_P, log_first)
    return decoder.label(paths.reshape(decoder.shape)).rename("state")


def sample_paths(
    idata: TraceLike,
    model: pm.Model | None = None,
    var_name: str | None = None,
    *,
    random_seed: Seed = None,
) -> xr.DataArray:
    """Draw one path of states for each posterior draw.

    Parameters
    ----------
    idata, model, var_name
        As for :func:`state_probabilities`.
    random_seed : int or Generator, optional

    Returns
    -------
    DataArray
        With ``chain`` and ``draw``.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     y = cr.HiddenMarkov("y", [[0.9, 0.1], [0.2, 0.8]], pm.Normal.dist([0, 30], 1), observed=[0, 30, 30])
    >>> cr.hmm.sample_paths(None, model).values
    array([[[0, 1, 1]]])
    """
    decoder = _aligned_decoder(idata, model, var_name)
    rng = np.random.default_rng(read_seed(random_seed))
    paths = np.concatenate(
        [
            recursions.sample_backward(log_lik, P, first, rng.random(log_lik.shape[:2]))
            for log_lik, P, first in decoder.stacks()
        ]
    )
    if (paths < 0).any():
        raise _impossible()
    return decoder.label(np.reshape(paths, (-1, *decoder.shape)), by_draw=True).rename("state")


def relabel(
    idata: TraceLike,
    model: pm.Model | None = None,
    var_name: str | None = None,
    *,
    state_dims: str | Sequence[str] | None = None,
) -> Any:
    """Make every draw number its states as the best-fitting draw of the first chain does.

    Forecasts and the other functions here do this by themselves when the chains disagree.

    Parameters
    ----------
    idata, model, var_name
        As for :func:`state_probabilities`.
    state_dims : str or sequence of str, optional
        The trace's dimensions that run over states. By default, those as long as the number of
        states.

    Returns
    -------
    DataTree or Dataset
        A copy of ``idata``. Every draw is checked to keep its likelihood.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", shape=2)
    ...     y = cr.HiddenMarkov("y", [[0.9, 0.1], [0.1, 0.9]], pm.Normal.dist(mu, 1), observed=[0, 3, 3])
    >>> swapped = xr.Dataset({"mu": (("chain", "draw", "state"), [[[0.0, 3.0]], [[3.0, 0.0]]])})
    >>> cr.hmm.relabel(swapped, model)["mu"].values[:, 0]
    array([[0., 3.],
           [0., 3.]])
    """
    trace, model = read_trace(idata), pm.modelcontext(model)
    posterior = trace.posterior
    if posterior is None:
        raise ModelError("relabel needs a trace.")
    decoder = _Decoder(posterior, model, var_name)
    totals, _, smoothed = next(decoder.passes())
    pivot = smoothed[totals[: posterior.sizes["draw"]].argmax()].reshape(-1, decoder.n_states)
    orders, before = [], []
    for totals, _, smoothed in decoder.passes():
        agreement = pivot.T @ smoothed.reshape(len(smoothed), -1, decoder.n_states)
        orders += [linear_sum_assignment(one, maximize=True)[1] for one in agreement]
        before.append(totals)
    order = np.reshape(orders, (posterior.sizes["chain"], -1, decoder.n_states))
    own = {v.name for v in ancestors([find_variable(model, var_name)])}
    guessed = {
        dim
        for name in own & set(posterior)
        for dim in posterior[name].dims
        if posterior.sizes[dim] == decoder.n_states
    }
    dims = (set(as_names(state_dims)) or guessed) - set(SAMPLE_DIMS)
    relabelled = posterior.assign(
        {name: _permuted(v, dims, order) for name, v in posterior.items()}
    )
    after = np.concatenate(
        [totals for totals, _, _ in _Decoder(relabelled, model, var_name).passes()]
    )
    if not np.allclose(np.concatenate(before), after, rtol=1e-6):
        raise ModelError(
            f"Permuting the dimensions {listing(sorted(map(str, dims)))} changes the likelihood, "
            "so they are not just the states' labels. Name those that are in state_dims, or "
            "order the states by a constraint and fit again."
        )
    if trace.is_bare or trace.is_prior:
        return relabelled
    copy = idata.copy() if isinstance(idata, xr.DataTree) else xr.DataTree.from_dict(trace.groups)
    copy["posterior"] = xr.DataTree(relabelled)
    return copy


def _permuted(variable: xr.DataArray, dims: set[Any], order: Array) -> xr.DataArray:
    ordered = variable.transpose(*SAMPLE_DIMS, ...)
    values = ordered.values
    for axis, dim in enumerate(ordered.dims):
        if dim in dims:
            values = np.take_along_axis(
                values,
                np.expand_dims(order, tuple(a for a in range(2, values.ndim) if a != axis)),
                axis,
            )
    return ordered.copy(data=values)


@aligned_draws.register
def _agreeing(
    op: HiddenMarkovRV, variable: Variable, model: pm.Model, posterior: xr.Dataset
) -> xr.Dataset:
    own = [v.name for v in ancestors([variable]) if v in model.free_RVs and v.name in posterior]
    if (
        not own
        or posterior.sizes["draw"] < FEWEST_DRAWS
        or Draws.from_dataset(posterior[own]).worst_rhat[0] <= MAX_RHAT
    ):
        return posterior
    try:
        return relabel(posterior, model, variable.name)
    except ModelError:
        # Then more than labels differs, which the check of convergence will report.
        return posterior
