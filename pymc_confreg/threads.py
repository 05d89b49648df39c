"""Making threads pay: their number, BLAS's own, and the memory allocator."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import numpy as np
import threadpoolctl

_HELPERS = 4
_ITEMS_EACH = 4
_CORES_ALLOWED: ContextVar[int | None] = ContextVar("cores_allowed", default=None)
# Two blocks of trajectories, or the design batch of 100 steps. More would hold on to users' memory.
_LARGE_ARRAY_BYTES = 8 << 20


def available_cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _SharedLimit:
    """Holds the pools that the whole process shares at one thread, until the last call ends.

    They are set and restored from a short-lived thread. That leaves alone the settings that each
    thread has for itself, and threadpoolctl lets only one living thread set a shared pool.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.n_holders = 0
        self.limits: dict[threadpoolctl.ThreadpoolController, Any] = {}

    @contextlib.contextmanager
    def held(self, pools: threadpoolctl.ThreadpoolController) -> Iterator[None]:
        with self.lock:
            self.n_holders += 1
        try:
            with self.lock:
                if pools not in self.limits:
                    _on_own_thread(self._limit, pools)
            yield
        finally:
            with self.lock:
                self.n_holders -= 1
                if not self.n_holders:
                    _on_own_thread(self._restore)

    def _limit(self, pools: threadpoolctl.ThreadpoolController) -> None:
        self.limits[pools] = pools.limit(limits=1)

    def _restore(self) -> None:
        while self.limits:
            _, newest = self.limits.popitem()
            newest.restore_original_limits()


def _on_own_thread(function: Callable[..., None], *arguments: Any) -> None:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


_SHARED_LIMIT = _SharedLimit()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread: our own threads fill the cores, and sums then do not depend on their number."""
    pools = _thread_pools(len(sys.modules))
    # The inner limit is for the settings of this thread, such as OpenMP's.
    with _SHARED_LIMIT.held(pools), pools.limit(limits=1):
        yield


@functools.lru_cache(maxsize=1)
def _thread_pools(n_modules: int) -> threadpoolctl.ThreadpoolController:
    """Scan the loaded libraries, which takes milliseconds, again only once something has been imported."""
    return threadpoolctl.ThreadpoolController()


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse each block's arrays: faulting them back from the system doubles the time.

    It keeps freed memory up to twice the largest array that it has seen freed. So free one, as any
    NumPy program may. No page of it is touched, and no setting is changed.
    """
    np.empty(_LARGE_ARRAY_BYTES, dtype=np.uint8)


@contextlib.contextmanager
def preparing_on(cores: int | None) -> Iterator[None]:
    """Hold :func:`on_threads` to the cores that a call was given."""
    token = _CORES_ALLOWED.set(cores)
    try:
        yield
    finally:
        _CORES_ALLOWED.reset(token)


def on_threads[S, T](function: Callable[[S], T], items: Sequence[S]) -> Iterator[T]:
    """Map in order, a few items at a time. This is for preparing; trajectories go through the engine."""
    width = min(_CORES_ALLOWED.get() or available_cores(), _HELPERS, len(items))
    keep_freed_memory()
    for some in itertools.batched(items, _ITEMS_EACH * max(width, 1), strict=False):
        with one_blas_thread(), ThreadPoolExecutor(width) as pool:
            results = list(pool.map(function, some) if width > 1 else map(function, some))
        yield from results
