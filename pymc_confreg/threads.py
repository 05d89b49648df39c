"""Making threads pay: their number, BLAS's own, and the memory allocator."""

import ctypes
import functools
import itertools
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import threadpoolctl

_HELPERS = 4


def available_cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def one_blas_thread() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread: our own threads fill the cores, and sums then do not depend on their number."""
    return _thread_pools(len(sys.modules)).limit(limits=1)


@functools.lru_cache(maxsize=1)
def _thread_pools(n_modules: int) -> threadpoolctl.ThreadpoolController:
    """Scan the loaded libraries, which takes milliseconds, again only once something has been imported."""
    return threadpoolctl.ThreadpoolController()


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each block's arrays to the system, where faulting them back triples the time.

    These are the thresholds that it would reach by itself, except in a Dask worker, which pins them
    low.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 64 << 20)


def on_threads[S, T](function: Callable[[S], T], items: Sequence[S]) -> Iterator[T]:
    """Map in order, a few items at a time. This is for preparing; trajectories go through the engine."""
    width = min(available_cores(), _HELPERS, len(items))
    keep_freed_memory()
    for some in itertools.batched(items, 4 * max(width, 1)):
        with one_blas_thread(), ThreadPoolExecutor(width) as pool:
            results = list(pool.map(function, some))
        yield from results
