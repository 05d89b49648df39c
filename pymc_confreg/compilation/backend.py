"""What is used of PyTensor's numba backend, which cannot be imported without a folder to write to.

PyTensor then compiles nothing, so there is nothing to register with. Simulating still works.
"""

from collections.abc import Callable
from typing import Any

import numba

__all__ = [
    "compile_numba_function_src",
    "numba_njit",
    "register_funcify_and_cache_key",
    "register_funcify_default_op_cache_key",
]


def _without_cache(source: str, name: str, names: dict[str, Any], cache_key: str | None) -> Any:
    exec(source, names)
    return names[name]


def _without_registering(op: type) -> Callable[[Any], Any]:
    return lambda function: function


try:
    from pytensor.link.numba.cache import compile_numba_function_src
    from pytensor.link.numba.dispatch.basic import (
        numba_njit,
        register_funcify_and_cache_key,
        register_funcify_default_op_cache_key,
    )
except OSError:
    compile_numba_function_src = _without_cache
    numba_njit = numba.njit
    register_funcify_and_cache_key = _without_registering
    register_funcify_default_op_cache_key = _without_registering
