"""The shapes and samplers of random variables."""

from collections.abc import Sequence

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from pymc_confreg.compilation.graph import Value, apply
from pymc_confreg.compilation.noise import FROM_STANDARD_NOISE, Draw
from pymc_confreg.compilation.rules.registry import is_boxed, whole
from pymc_confreg.errors import ModelError


def batch_shape(
    node: Apply, size: Value, parameters: Sequence[Value], core: Sequence[int]
) -> tuple[int, ...]:
    """Return the shape of the independent draws, given the number of core axes of each parameter."""
    shapes = [
        value.shape[: len(value.shape) - ndim] for value, ndim in zip(parameters, core, strict=True)
    ]
    if is_boxed(size):
        return np.broadcast_shapes(*shapes)
    # An observed variable is sized by its old observations; at new data its parameters decide.
    lengths, decided = list(whole([size])), set()
    for batch, source in zip(shapes, node.inputs[2:], strict=False):
        for axis in range(-len(batch), 0):
            if not source.broadcastable[len(batch) + axis]:
                if axis in decided and lengths[axis] != batch[axis]:
                    raise ValueError(
                        f"its parameters have the lengths {lengths[axis]} and {batch[axis]}"
                    )
                lengths[axis] = batch[axis]
                decided.add(axis)
    return tuple(lengths)


def _is_standard(op: Op) -> bool:
    """Tell whether a sampler is PyTensor's or PyMC's own, and so broadcasts as NumPy does."""
    is_theirs = type(op).__module__.startswith(("pytensor.", "pymc."))
    return is_theirs and not isinstance(op, CustomDistRV | SimulatorRV)


def has_formula(op: Op) -> bool:
    """Tell whether a law is written as a function of standard noise, which checks its parameters."""
    return _is_standard(op) and op.name in FROM_STANDARD_NOISE


def lower_draw(
    node: Apply, size: Value, parameters: Sequence[Value], checked: Sequence[Value]
) -> Value:
    """Lower a random variable. ``checked`` are its parameters, with NaN for invalid ones."""
    op = node.op
    is_foreign = not _is_standard(op)
    keeps_size = is_foreign and not is_boxed(size)
    batch = whole([size]) if keeps_size else batch_shape(node, size, parameters, op.ndims_params)
    if has_formula(op):
        return FROM_STANDARD_NOISE[op.name](batch, *parameters)
    dtypes = tuple(source.dtype for source in node.inputs[2:])
    try:
        core_shape = _core_shape(op, batch, parameters, dtypes)
        draw = Draw(batch, op.rng_fn, dtypes, core_shape, one_by_one=is_foreign, joint=is_foreign)
        return apply(draw, *checked)
    except NotImplementedError as error:
        raise ModelError(
            f"{node.outputs[1].name or op.name!r} has to be drawn, but its distribution has no "
            "random method. Pass a trace that has it, or give its CustomDist a dist or random "
            "argument."
        ) from error


def _core_shape(
    op: Op, batch: tuple[int, ...], parameters: Sequence[Value], dtypes: Sequence[str]
) -> tuple[int, ...]:
    """Return the shape of one draw; from the signature if it can, as an example may be invalid."""
    lengths: dict[str, int] = {}
    for value, core in zip(parameters, op.inputs_sig, strict=True):
        lengths |= zip(core, value.shape[len(value.shape) - len(core) :], strict=True)
    if not op.ndim_supp or (_is_standard(op) and lengths.keys() >= set(op.output_sig)):
        return tuple(lengths[name] for name in op.output_sig)
    examples = [value.data.astype(dtype) for value, dtype in zip(parameters, dtypes, strict=True)]
    example = op.rng_fn(np.random.default_rng(0), *examples, batch or None)
    return np.shape(example)[len(batch) :]
