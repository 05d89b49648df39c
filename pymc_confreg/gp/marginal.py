"""Bringing along a ``pm.gp.Marginal`` that the user has fitted."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.graph import Varies
from pymc_confreg.errors import ModelError, check_choice, listing
from pymc_confreg.gp.process import GaussianProcess
from pymc_confreg.simulators.compiled import per_draw
from pymc_confreg.trace import SAMPLE_DIMS, read_trace

_KERNELS = {pm.gp.cov.ExpQuad: "se", pm.gp.cov.Matern32: "matern32", pm.gp.cov.Matern52: "matern52"}


def from_marginal(idata: Any, model: pm.Model, gps: Any, *, mean: str = "zero") -> GaussianProcess:
    """Take over GPs that were fitted in PyMC, with the draws of their hyperparameters.

    Parameters
    ----------
    idata : DataTree, Dataset or path
    model : pm.Model
    gps : pm.gp.Marginal, or a list with one for each output
        On the same inputs, with zero mean, white noise, and a multiple of ``ExpQuad``, ``Matern32``
        or ``Matern52``.
    mean : {"zero", "identity"}
        ``"identity"`` if the targets were the changes of the state, not the next state.

    Returns
    -------
    GaussianProcess

    Examples
    --------
    >>> x = np.linspace(-3, 3, 20)[:, None]
    >>> with pm.Model() as model:
    ...     gp = pm.gp.Marginal(cov_func=4 * pm.gp.cov.ExpQuad(1, pm.HalfNormal("ls")))
    ...     y = gp.marginal_likelihood("y", x, np.sin(x[:, 0]), sigma=0.1)
    >>> draws = xr.Dataset({"ls": (("chain", "draw"), [[1.4, 1.6]])})
    >>> cr.gp.from_marginal(draws, model, gp).amplitude
    array([2.])
    """
    check_choice("mean", mean, ("zero", "identity"))
    gps = list(gps) if isinstance(gps, Sequence) else [gps]
    trace = read_trace(idata)
    posterior = trace.posterior
    if posterior is None:
        raise ModelError(
            "from_marginal needs a trace. For known hyperparameters, use cr.gp.GaussianProcess."
        )
    bound = BoundModel.as_fitted(model, posterior)
    shape = [posterior.sizes[dim] for dim in SAMPLE_DIMS]
    kinds, targets, tables = set(), [], []
    inputs: list[Any] = []
    for gp in gps:
        kind, parts = _parts(gp)
        x, y, *hyperparameters = values = [bound.lower(pt.as_tensor(part)) for part in parts]
        if fresh := [variable.name for variable in bound.drawn(values)]:
            raise ModelError(f"The trace has no {listing(fresh)}. Pass the trace of this model.")
        if max(x.varies, y.varies) != Varies.NEVER or (
            inputs and not np.array_equal(x.data, inputs[0])
        ):
            raise ModelError("The GPs must be fitted to fixed data, all on the same inputs.")
        hyperparameters = [
            hyperparameters[0].broadcast(x.shape[1:]),
            *(value.reshape([]) for value in hyperparameters[1:]),
        ]
        kinds.add(kind)
        inputs.append(x.data)
        targets.append(y.data)
        pieces = per_draw(hyperparameters, shape[0] * shape[1], lambda *arrays: arrays)
        tables.append([np.concatenate(parts) for parts in zip(*pieces, strict=True)])
    if len(kinds) != 1:
        raise ModelError(f"The GPs must share one kind of kernel; they have {listing(kinds)}.")
    lengthscale, variance, noise_sd = (
        np.stack(t, axis=1).reshape(*shape, len(gps), *t[0].shape[1:])
        for t in zip(*tables, strict=True)
    )
    dims = (*SAMPLE_DIMS, "output")
    draws = xr.Dataset(
        {
            "lengthscale": ((*dims, "input"), abs(lengthscale)),
            "amplitude": (dims, np.sqrt(variance)),
            "noise_sd": (dims, abs(noise_sd)),
        },
        {dim: posterior[dim].values for dim in SAMPLE_DIMS},
    )
    y = np.column_stack(targets) + (inputs[0][:, : len(gps)] if mean == "identity" else 0)
    return GaussianProcess.sampled(
        inputs[0], y, draws, trace.assumptions, kernel=kinds.pop(), mean=mean
    )


def _parts(gp: Any) -> tuple[str, list[Any]]:
    """Return the kernel's name, and the inputs, targets, length scales, variance and noise sd."""
    if type(gp) is not pm.gp.Marginal or getattr(gp, "_X", None) is None:
        raise ModelError(
            "from_marginal takes a pm.gp.Marginal on which marginal_likelihood has been called."
        )
    factors = gp.cov_func._factor_list if isinstance(gp.cov_func, pm.gp.cov.Prod) else [gp.cov_func]
    covariances = [factor for factor in factors if isinstance(factor, pm.gp.cov.BaseCovariance)]
    scales = [
        pt.as_tensor(factor)
        for factor in factors
        if not isinstance(factor, pm.gp.cov.BaseCovariance)
    ]
    is_plain = (
        len(covariances) == 1
        and type(covariances[0]) in _KERNELS
        and all(all(s.broadcastable) for s in scales)
    )
    is_plain = is_plain and np.array_equal(
        covariances[0].active_dims, np.arange(covariances[0].input_dim)
    )
    if not (
        is_plain
        and isinstance(gp.mean_func, pm.gp.mean.Zero)
        and isinstance(gp.sigma, pm.gp.cov.WhiteNoise)
    ):
        raise ModelError(
            "from_marginal takes a zero mean, white noise, and a number times one ExpQuad, "
            "Matern32 or Matern52 on all inputs. Refit in that form, or use cr.gp.fit."
        )
    variance = functools.reduce(operator.mul, scales, 1.0)
    return _KERNELS[type(covariances[0])], [
        gp.X[:, : covariances[0].input_dim],
        gp.y,
        covariances[0].ls,
        variance,
        gp.sigma.sigma,
    ]
