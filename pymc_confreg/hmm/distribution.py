"""The hidden Markov distribution, with its states summed out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import (
    Distribution,
    SymbolicRandomVariable,
    _support_point,
    support_point,
)
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size
from pymc.logprob.abstract import _logprob
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.caching import source_version
from pymc_confreg.compilation.backend import numba_njit, register_funcify_default_op_cache_key
from pymc_confreg.errors import ConfregError, check_choice
from pymc_confreg.hmm import recursions
from pymc_confreg.hmm.emissions import IndependentRV, core_ndim, log_likelihoods, read_emission
from pymc_confreg.simulators.compiled import as_tensor

_ROW_TOLERANCE = 1e-4


class ForwardBackward(Op):
    """The log-likelihood of a stack of sequences, and its gradients, from one pass."""

    __props__ = ()

    def make_node(self, *inputs: Variable) -> Apply:
        """Take ``log_lik``, ``P`` and ``first``, as :func:`recursions.forward_backward` does."""
        outputs = [pt.tensor(dtype="float64", shape=(None,) * ndim) for ndim in (1, 3, 4, 2)]
        return Apply(self, [pt.cast(x, "float64") for x in inputs], outputs)

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Run it."""
        for cell, result in zip(
            outputs, recursions.forward_backward(*map(np.ascontiguousarray, inputs)), strict=False
        ):
            cell[0] = result

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        """Weigh the gradients that the pass has made already."""
        if not all(isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents[1:]):
            raise NotImplementedError("HiddenMarkov has first derivatives only.")
        weighted = [
            pt.shape_padright(cotangents[0], gradient.ndim - 1) * gradient
            for gradient in outputs[1:]
        ]
        summed = [
            g.sum(0, keepdims=True) if x.broadcastable[0] else g
            for x, g in zip(inputs, weighted, strict=True)
        ]
        return [pt.specify_shape(g, x.type.shape) for x, g in zip(inputs, summed, strict=True)]


@register_funcify_default_op_cache_key(ForwardBackward)
def _numba_forward_backward(op: ForwardBackward, **_: Any) -> tuple[Any, int]:
    run = recursions.forward_backward

    @numba_njit
    def forward_backward(log_lik: Array, P: Array, first: Array) -> Any:
        return run(
            np.ascontiguousarray(log_lik), np.ascontiguousarray(P), np.ascontiguousarray(first)
        )[:4]

    return forward_backward, source_version(__name__)


class HiddenMarkovRV(SymbolicRandomVariable):
    """Inputs: ``P`` (..., time or 1, from, to), ``first`` (..., state), ``emission`` (..., time, state), rng.

    ``lengths`` are those of sequences that each end at their own time, if they differ.
    """

    default_output = 1
    lengths: tuple[int, ...] | None = None
    _print_name = ("HiddenMarkov", "\\operatorname{HiddenMarkov}")

    @classmethod
    def rv_op(
        cls,
        P: Variable,
        first: Variable,
        emission: Variable,
        size: tuple[Any, ...],
        dtype: str,
        lengths: tuple[int, ...] | None = None,
    ) -> Variable:
        """Build the variable. ``size`` is the batch shape followed by the number of steps."""
        core = emission.owner.op.ndim_supp
        emission = change_dist_size(emission, (*size, emission.shape[-1 - core]))
        P, first = pt.atleast_Nd(P, n=len(size) + 2), pt.atleast_Nd(first, n=len(size))
        inputs = [P.type(), first.type(), emission.type(), pt.random.shared_rng(seed=None)]
        matrices, law, emitted, rng = inputs
        batch_and_time = tuple(emitted.shape)[: len(size)]
        rng_after, uniforms = pt.random.uniform(size=batch_and_time, rng=rng, return_next_rng=True)

        def pick(p: Variable, u: Variable) -> Variable:
            return (p.cumsum(-1)[..., :-1] <= u[..., None]).sum(-1)

        def step(matrix: Variable, u: Variable, state: Variable) -> Variable:
            return pick(pt.take_along_axis(matrix, state[..., None, None], axis=-2)[..., 0, :], u)

        every_step = pt.moveaxis(
            pt.broadcast_to(matrices, (*batch_and_time, *tuple(matrices.shape)[-2:])), -3, 0
        )
        u = pt.moveaxis(uniforms, -1, 0)
        start = pick(law, u[0])
        # The first matrix is moved to the end, where its step is dropped: a scan cannot have no
        # steps.
        later = pytensor.scan(
            step, [pt.roll(every_step, -1, 0), pt.roll(u, -1, 0)], [start], return_updates=False
        )
        states = pt.moveaxis(pt.concatenate([start[None], later[:-1]]), 0, -1)
        y = pt.take_along_axis(
            emitted, pt.shape_padright(states, core + 1), axis=-1 - core
        ).squeeze(-1 - core)
        op = cls(inputs=inputs, outputs=[rng_after, y.astype(dtype)], ndim_supp=core + 1)
        op.lengths = lengths
        return op(P, first, emission, rng)

    def update(self, node: Apply) -> dict[Variable, Variable]:
        """Name the generator's next state."""
        return {node.inputs[-1]: node.outputs[0]}


class HiddenMarkov(Distribution):
    """A hidden Markov model, with its states summed out.

    Values are shaped (..., time), or (..., time, d) for a multivariate emission; leading axes are
    separate sequences. NaN marks a missing observation, which is summed out too. ``observed`` may
    be a list of sequences of unequal length; each is then forecast from its own end.

    Parameters
    ----------
    P : tensor_like
        Transition probabilities, (from, to); or (..., time, from, to), where entry t leads into
        step t.
    emission : unnamed distribution, or a list of them
        Made with ``.dist()``. Its last batch axis is the state; the one before it, if any, is time.
        Those in a list are independent given the state. Each has a column of ``observed``, and may
        be missing by itself.
    init_probs : tensor_like or {"uniform", "stationary"}, optional
        The law of the first state; uniform by default.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     P = pm.Dirichlet("P", np.ones((2, 2)))
    ...     y = cr.HiddenMarkov("y", P=P, emission=pm.Normal.dist([0, 3], 1), observed=[0.1, np.nan, 2.9])
    >>> known = cr.HiddenMarkov.dist(P=[[0.9, 0.1], [0.2, 0.8]], emission=pm.Normal.dist([0, 3], 1), shape=3)
    >>> round(float(pm.logp(known, [0, np.nan, 3]).eval()), 6)
    -4.209842
    """

    rv_type = HiddenMarkovRV
    rv_op = HiddenMarkovRV.rv_op

    def __new__(
        cls,
        name: str,
        P: Any,
        emission: Variable | Sequence[Variable],
        init_probs: Any = None,
        *,
        observed: Any = None,
        **kwargs: Any,
    ) -> Variable:
        """Register the variable."""
        emission = read_emission(emission)
        if observed is not None and not isinstance(observed, Variable):
            dims = kwargs.get("dims")
            if (
                hasattr(observed, "dims")
                and dims
                and set(observed.dims) == set(np.atleast_1d(dims))
            ):
                observed = observed.transpose(*np.atleast_1d(dims))
            values = padded(observed)
            _check_observations(emission, values)
            kwargs["lengths"] = own_lengths(observed, core_ndim(emission))
            # As a tensor, gaps are left to us; as an array, PyMC would make a parameter of each.
            observed = pt.constant(values) if np.isnan(values).any() else values
            if not (dims or "shape" in kwargs):
                kwargs["shape"] = values.shape
        if isinstance(observed, Variable) and observed.dtype == "float64":
            # Counts too are held as floats then, since they may have gaps.
            kwargs["dtype"] = "float64"
        return super().__new__(cls, name, P, emission, init_probs, observed=observed, **kwargs)

    @classmethod
    def dist(
        cls,
        P: Any,
        emission: Any,
        init_probs: Any = None,
        *,
        shape: Any = None,
        dtype: str | None = None,
        lengths: tuple[int, ...] | None = None,
    ) -> Variable:
        """Make an unnamed variable. Without ``shape``, it serves for ``pm.logp`` of any length."""
        emission = read_emission(emission)
        core = core_ndim(emission)
        P = as_tensor(P)
        n_states = emission.type.shape[-1 - core] if emission.ndim > core else 0
        if P.ndim < 2 or len({n_states, *P.type.shape[-2:]} - {None}) > 1:
            raise ConfregError(
                "P needs the shape (states, states), and the emission one entry per state on its "
                f"last batch axis; got {P.type.shape} and {emission.type.shape}."
            )
        if init_probs is None or isinstance(init_probs, str):
            first = pt.ones(P.shape[-1]) / P.shape[-1]
            if (
                check_choice("init_probs", init_probs or "uniform", ("uniform", "stationary"))
                == "stationary"
            ):
                matrix = P if P.ndim == 2 else P[..., 0, :, :]
                system = (pt.eye(P.shape[-1]) - matrix + 1).mT
                first = pt.maximum(pt.linalg.solve(system, pt.ones(P.shape[-1]), b_ndim=1), 0)
        else:
            first = as_tensor(init_probs)
        for name, law in (("Each row of P", P), ("init_probs", first)):
            if isinstance(law, Constant) and (
                (law.data < 0).any() or abs(law.data.sum(-1) - 1).max() > _ROW_TOLERANCE
            ):
                raise ConfregError(
                    f"{name} must be probabilities that sum to 1; the sums are {law.data.sum(-1)}."
                )
        if shape is None:
            size = pt.broadcast_shape(P[..., 0, 0], emission[(..., *[0] * (core + 1))], pt.zeros(1))
        else:
            shape = (
                tuple(shape)
                if np.iterable(shape) and getattr(shape, "ndim", None) != 0
                else (shape,)
            )
            size = shape[: len(shape) - core]
        return cls.rv_op(P, first, emission, tuple(size), dtype or emission.dtype, lengths)


def _check_observations(emission: Variable, values: Array) -> None:
    parts, columns = [emission], [values]
    if isinstance(emission.owner.op, IndependentRV):
        parts, columns = emission.owner.inputs, list(np.moveaxis(values, -1, 0))
        if values.ndim < 2 or len(parts) != len(columns):
            raise ConfregError(
                f"There are {len(parts)} emissions, so observed needs as many columns, shaped "
                f"(..., time, {len(parts)}); it has shape {values.shape}."
            )
    for part, column in zip(parts, columns, strict=True):
        gaps = np.isnan(column).reshape(*column.shape[: column.ndim - core_ndim(part)], -1)
        if (gaps.any(axis=-1) != gaps.all(axis=-1)).any():
            raise ConfregError(
                "Some steps are only partly missing. Set all of such a step's values to NaN, or "
                "pass a list of emissions that are independent given the state."
            )
        if part.dtype.startswith("int") and np.nan_to_num(column % 1).any():
            raise ConfregError(
                "The emission is discrete, but some observations are not whole numbers."
            )


def own_lengths(observed: Any, core: int = 0) -> tuple[int, ...] | None:
    """Return the lengths of a list of sequences, if they differ."""
    if not (isinstance(observed, list | tuple) and all(np.ndim(one) > core for one in observed)):
        return None
    lengths = tuple(map(len, observed))
    return lengths if len(set(lengths)) > 1 else None


def padded(observed: Any) -> Array:
    """Read observations as floats, with sequences of unequal length padded by NaN."""
    if isinstance(observed, list | tuple) and all(np.ndim(sequence) for sequence in observed):
        sequences = [as_floats(sequence) for sequence in observed]
        longest = max(map(len, sequences), default=0)
        observed = [
            np.concatenate([s, np.full((longest - len(s), *s.shape[1:]), np.nan)])
            for s in sequences
        ]
    values = as_floats(observed)
    if not values.ndim or not values.size or np.isinf(values).any():
        raise ConfregError(
            "The observations must be a sequence of finite numbers, with NaN where one is missing."
        )
    return values


@_logprob.register(HiddenMarkovRV)
def _logp(
    op: HiddenMarkovRV,
    values: list[Variable],
    P: Variable,
    first: Variable,
    emission: Variable,
    *_: Any,
    **__: Any,
) -> Variable:
    log_lik = log_likelihoods(emission, values[0])
    batch = tuple(log_lik.shape)[:-2]

    def stacked(x: Variable, core: int) -> Variable:
        own = tuple(x.shape)[-core:]
        if all(x.broadcastable[:-core]):
            return x.squeeze(tuple(range(x.ndim - core)))[None]
        return pt.specify_shape(
            pt.broadcast_to(x, (*batch, *own)).reshape((-1, *own)), (None, *x.type.shape[-core:])
        )

    total = ForwardBackward()(stacked(log_lik, 2), stacked(P, 3), stacked(first, 1))[0].reshape(
        batch
    )
    sums = [abs(law.sum(-1) - 1) < _ROW_TOLERANCE for law in (P, first)]
    fits = pt.eq(P.shape[-3], 1) | pt.eq(P.shape[-3], log_lik.shape[-2])
    return check_parameters(
        total,
        P >= 0,
        first >= 0,
        *sums,
        fits,
        msg="P and init_probs are probabilities, and P fits the steps",
    )


@_change_dist_size.register(HiddenMarkovRV)
def _resize(op: HiddenMarkovRV, rv: Variable, new_size: Any, expand: bool = False) -> Variable:
    P, first, emission, _ = rv.owner.inputs
    old = tuple(rv.shape)[: rv.ndim - op.ndim_supp + 1]
    return op.rv_op(
        P, first, emission, (*new_size, *(old if expand else old[-1:])), rv.dtype, op.lengths
    )


@_support_point.register(HiddenMarkovRV)
def _first_state_point(
    op: HiddenMarkovRV, rv: Variable, P: Variable, first: Variable, emission: Variable, _: Any
) -> Variable:
    return pt.take(support_point(emission), 0, axis=emission.ndim - op.ndim_supp)
