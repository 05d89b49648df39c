"""The rule for random variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.graph.basic import Apply
from pytensor.tensor.random.op import RandomVariable

from pymc_confreg.compilation.graph import Value, apply
from pymc_confreg.compilation.noise import FROM_STANDARD_NOISE, Draw
from pymc_confreg.compilation.rules.registry import is_boxed, rule, whole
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


@rule(RandomVariable)
def _random(op: Any, node: Apply, rng: Value, size: Value, *parameters: Value) -> list[Value]:
    is_standard = type(op).__module__.startswith(("pytensor.", "pymc.")) and not isinstance(
        op, CustomDistRV | SimulatorRV
    )
    if not is_standard and not is_boxed(size):
        batch = whole([size])
    else:
        batch = batch_shape(node, size, parameters, op.ndims_params)
    if is_standard and op.name in FROM_STANDARD_NOISE:
        return [rng, FROM_STANDARD_NOISE[op.name](batch, *parameters)]
    dtypes = tuple(source.dtype for source in node.inputs[2:])
    core_shape: tuple[int, ...] = ()
    try:
        if op.ndim_supp:
            examples = [
                value.data.astype(dtype) for value, dtype in zip(parameters, dtypes, strict=True)
            ]
            core_shape = np.shape(op.rng_fn(np.random.default_rng(0), *examples, batch or None))[
                len(batch) :
            ]
        return [
            rng,
            apply(
                Draw(
                    batch,
                    op.rng_fn,
                    dtypes,
                    core_shape,
                    one_by_one=not is_standard,
                    joint=not is_standard,
                ),
                *parameters,
            ),
        ]
    except NotImplementedError as error:
        raise ModelError(
            f"{node.outputs[1].name or op.name!r} has to be drawn, but its distribution has no "
            "random method. Pass a trace that has it, or give its CustomDist a dist or random "
            "argument."
        ) from error
