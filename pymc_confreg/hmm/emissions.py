"""What a hidden state emits: one distribution, or several that are independent given the state."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size
from pymc.util import check_dist_not_registered
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pymc_confreg.errors import ConfregError


class IndependentRV(SymbolicRandomVariable):
    """Scalar distributions of one shape, side by side along a last axis."""

    _print_name = ("Independent", "\\operatorname{Independent}")

    @classmethod
    def rv_op(cls, parts: list[Variable], size: Any) -> Variable:
        """Build the variable."""
        parts = [change_dist_size(part, size) for part in parts]
        inputs = [part.type() for part in parts]
        stacked = pt.stack([part.astype("float64") for part in inputs], axis=-1)
        return cls(inputs=inputs, outputs=[stacked], ndim_supp=1)(*parts)


@_change_dist_size.register(IndependentRV)
def _resize(op: IndependentRV, rv: Variable, new_size: Any, expand: bool = False) -> Variable:
    return op.rv_op(rv.owner.inputs, (*new_size, *(tuple(rv.shape)[:-1] if expand else ())))


@_support_point.register(IndependentRV)
def _stacked_points(op: IndependentRV, rv: Variable, *parts: Variable) -> Variable:
    return pt.stack([support_point(part).astype("float64") for part in parts], axis=-1)


def core_ndim(emission: Any) -> int:
    """Count the axes of one emitted value."""
    if not hasattr(getattr(getattr(emission, "owner", None), "op", None), "ndim_supp"):
        raise ConfregError(
            "emission must be a distribution made with .dist(), such as pm.Normal.dist(mu, sigma), "
            "or a list of them."
        )
    return int(emission.owner.op.ndim_supp)


def read_emission(emission: Any) -> Variable:
    """Check a user's emission, and join a list of them into one."""
    is_listed = isinstance(emission, list | tuple) and len(emission) > 0
    parts = list(emission) if is_listed else [emission]
    cores = [core_ndim(part) for part in parts]
    for part in parts:
        check_dist_not_registered(part)
    if not is_listed:
        return emission
    if any(cores):
        raise ConfregError("Each emission in a list must be of one number, as pm.Normal.dist is.")
    try:
        return IndependentRV.rv_op(parts, pt.broadcast_shape(*parts))
    except ValueError as error:
        shapes = [part.type.shape for part in parts]
        raise ConfregError(
            f"The emissions have the shapes {shapes}. Each needs one entry per state on its last axis."
        ) from error


def log_likelihoods(emission: Variable, value: Variable) -> Variable:
    """Return the log-density of each observation in each state, (..., time, state); 0 where it is missing."""
    if isinstance(emission.owner.op, IndependentRV):
        parts = enumerate(emission.owner.inputs)
        return pt.add(*(log_likelihoods(part, value[..., i]) for i, part in parts))
    core = emission.owner.op.ndim_supp
    value = pt.expand_dims(value, -1 - core)
    if emission.broadcastable[-2 - core]:
        emission = change_dist_size(
            emission, pt.broadcast_shape(*(x[(..., *[0] * core)] for x in (value, emission)))
        )
    if not value.dtype.startswith("float"):
        return pm.logp(emission, value, warn_rvs=False)
    # A gap gets a harmless value, since a NaN would reach the gradient even through the unused
    # branch.
    gaps = pt.isnan(value)
    filled = pt.where(gaps, disconnected_grad(support_point(emission)), value)
    log_density = pm.logp(emission, filled.astype(emission.dtype), warn_rvs=False)
    return pt.where(gaps.any(axis=tuple(range(-core, 0))), 0.0, log_density)
