"""Small helpers for plain arrays and compiled kernels."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from pymc_confreg.caching import keep_on_disk
from pymc_confreg.inlined import subroutine_options

type Array = np.ndarray[Any, np.dtype[Any]]

WANTS_KERNELS = ContextVar("wants_kernels", default=True)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a function with numba, and keep its code. As a decorator it may take ``options``."""
    if function is None:
        return partial(kernel, **options)
    # No "fastmath" flags that assume finite values: NaN must reach the scores, to count as outside.
    settings = {"nogil": True, "error_model": "numpy", **options}
    return keep_on_disk(numba.njit(function, **settings), function)


def subroutine(
    function: Callable[..., Any] | None = None,
    allocates: bool = False,
    inline: bool = False,
    **options: Any,
) -> Any:
    """Compile a function that only kernels call, and whose code is kept with theirs.

    Unless it ``allocates``, it counts no references to its arrays, which takes longer than a small
    function's own work. It must then not return an array to a caller that does.
    """
    if function is None:
        return partial(subroutine, allocates=allocates, inline=inline, **options)
    options |= {"error_model": "numpy", "_nrt": allocates, "forceinline": inline}
    return register_jitable(no_cfunc_wrapper=True, **options, **subroutine_options())(function)


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Ask this thread to simulate with NumPy, for a job that is over before numba has loaded."""
    token = WANTS_KERNELS.set(False)
    try:
        yield
    finally:
        WANTS_KERNELS.reset(token)


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """Read one name, several or none as a list without repeats."""
    return (
        [names] if isinstance(names, str) else list(dict.fromkeys(() if names is None else names))
    )


def as_floats(values: Any) -> Array:
    """Read numbers as float64. Masked and missing entries become NaN."""
    if hasattr(values, "iloc"):
        return values.to_numpy(dtype=float, na_value=np.nan)
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(float), np.nan)
    return np.asarray(values, dtype=float)


def is_placeholder(values: Any) -> bool:
    """Tell observations that are all one value, or missing, as users write to set a length."""
    numbers = as_floats(values)
    return len(np.unique(numbers[~np.isnan(numbers)])) <= 1


def lanes_last(values: Array) -> Array:
    """Move the first axis to the end. For each block, ``np.moveaxis`` takes too long."""
    return values.transpose(*range(1, values.ndim), 0)


def lanes_first(values: Array) -> Array:
    """Move the last axis to the front."""
    return values.transpose(-1, *range(values.ndim - 1))


def read_only(values: Array) -> Array:
    """Return contiguous floats that cannot be written. Kernels are then compiled for one type of input, not two."""
    view = np.ascontiguousarray(values, dtype=float).view()
    view.flags.writeable = False
    return view
