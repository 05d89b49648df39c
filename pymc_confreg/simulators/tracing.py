"""Calling a user's function once for its PyTensor graph, which then stands for all trajectories."""

from collections.abc import Callable

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pymc_confreg.errors import ModelError


def traced(name: str, call: Callable[[], dict[str, Variable]]) -> dict[str, Variable]:
    """Return a function's graphs, unless they have other numbers each time that it is called."""
    graphs = call()
    first, second = (
        [one.data for one in ancestors(list(named.values())) if isinstance(one, Constant)]
        for named in (graphs, call())
    )
    pairs = zip(first, second, strict=False)
    if len(first) != len(second) or not all(_equal(*pair) for pair in pairs):
        raise ModelError(
            f"{name} draws random numbers outside PyTensor, as with np.random. Its graph is built "
            "once, so all trajectories would get those same numbers. Write noise as "
            "pm.Normal.dist(...) and the like."
        )
    return graphs


def _equal(first: object, second: object) -> bool:
    is_float = np.asarray(first).dtype.kind == "f"
    return np.array_equal(np.asarray(first), np.asarray(second), equal_nan=is_float)
