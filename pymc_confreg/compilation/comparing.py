"""Whether two computations of a variable agree, to the precision that its graph has."""

from collections.abc import Collection, Sequence

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_confreg.arrays import Array

# Shares of an array's spread, and of its largest entry, that rounding may take.
_DOUBLE = (1e-6, 1e-10)
_SINGLE = (1e-3, 1e-5)
# An operation's errors add up over its steps, to this many times the `step_error` that it states.
_STEPS_OF_ERROR = 100


def disagreement(
    first: Array,
    second: Array,
    graph: Sequence[Variable],
    leaves: Collection[Variable],
    is_stored: bool = False,
) -> str | None:
    """Say where two arrays differ by more than rounding in ``graph`` explains, if they do.

    Values that ``is_stored`` may have come from a sampler, or through a file, in float32.
    """
    first, second = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    if first.shape != second.shape:
        return f"shape {first.shape} against {second.shape}"
    # A graph is searched for its precision only if the strictest test fails.
    wrong = _differs(first, second, *_DOUBLE)
    if wrong.any():
        wrong = _differs(first, second, *_precision(graph, leaves, is_stored))
    if not wrong.any():
        return None
    where = tuple(int(i) for i in np.argwhere(wrong)[0])
    place = f" at position {', '.join(map(str, where))}" if where else ""
    return f"{first[where]:.6g} against {second[where]:.6g}{place}"


def _differs(first: Array, second: Array, of_spread: float, of_size: float) -> Array:
    finite = second[np.isfinite(second)]
    spread, size = (np.ptp(finite), np.abs(finite).max()) if finite.size else (0.0, 0.0)
    allowed = of_spread * spread + of_size * size
    return ~np.isclose(first, second, rtol=0, atol=allowed, equal_nan=True)


def _precision(
    graph: Sequence[Variable], leaves: Collection[Variable], is_stored: bool
) -> tuple[float, float]:
    computed = [variable for variable in ancestors(graph, leaves) if variable.owner]
    narrow = ("float16", "float32")
    is_single = is_stored or any(getattr(v.type, "dtype", "") in narrow for v in computed)
    errors = [_STEPS_OF_ERROR * getattr(v.owner.op, "step_error", 0.0) for v in computed]
    of_spread, of_size = _SINGLE if is_single else _DOUBLE
    return of_spread, max([of_size, *errors])
