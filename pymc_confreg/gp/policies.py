"""A user's controller, lowered for a block of rollouts."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.compilation.graph import Program, placeholder
from pymc_confreg.compilation.operations import spread
from pymc_confreg.errors import ConfregError
from pymc_confreg.simulators.compiled import UserCode, as_tensor


def _wants_the_step(policy: Callable[..., Any]) -> bool:
    """Tell ``policy(x, k)`` from ``policy(x)``, which may have further arguments with defaults."""
    try:
        inspect.signature(policy).bind(None)
    except TypeError:
        return True
    return False


class Policy:
    """From the state, the number of the step and the controller's memory to an input."""

    def __init__(self, policy: Callable[..., Any], d: int, n_controls: int, memory: Any) -> None:
        self.first_memory = as_floats(0 if memory is None else memory)[..., None]
        examples = (np.zeros((d, 1)), np.zeros(1, dtype=int), self.first_memory)
        code, inputs = UserCode(None), [placeholder(example) for example in examples]
        x, step, own = (code.symbol(value, value.probe.dtype) for value in inputs)
        try:
            if memory is not None:
                answer = policy(x, step, own)
            else:
                answer = (policy(x, step) if _wants_the_step(policy) else policy(x)), own
            if not (isinstance(answer, tuple) and len(answer) == 2):
                raise ConfregError("With memory, policy must return the input and the next memory.")
            action, following = (code.lower(as_tensor(part)) for part in answer)
        except (TypeError, IndexError, RecursionError) as error:
            raise ConfregError(
                "policy must be written in PyTensor, for a vector of states: x[0] for the first, "
                "pt.clip and pt.where in place of np.clip and if. With memory, it is called as "
                f"policy(x, k, memory) ({error})."
            ) from error
        if action.size != n_controls:
            raise ConfregError(
                f"policy must give {n_controls} values for one state; it gave shape {action.shape}."
            )
        if following.size != self.first_memory.size:
            raise ConfregError(
                f"memory has shape {inputs[2].shape}, but policy returns one of {following.shape}."
            )
        results = [action.reshape([n_controls]), following.reshape(inputs[2].shape)]
        self.program = Program(inputs, results)

    def start(self, lanes: int) -> Array:
        """Return the first memory."""
        return spread(self.first_memory, lanes)

    def __call__(
        self, x: Array, step: int, memory: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the input and the next memory, with the lanes last."""
        lanes = x.shape[-1]
        action, memory = self.program([x, np.array([step]), memory], rng, lanes)
        return spread(action, lanes), memory
