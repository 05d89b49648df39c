"""A call leaves the process as it was."""

import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

import pymc_confreg as cr

SECONDS = 60


def blas_threads():
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}


class Call:
    """A simulation on another thread, which waits inside its block until it is let go."""

    def __init__(self, pool):
        self.has_begun, self.may_end = threading.Event(), threading.Event()
        self.is_armed = False
        simulator = cr.from_function(None, self.paths)
        self.is_armed = True
        self.future = pool.submit(cr.simulate, simulator, 5, cores=1)
        assert self.has_begun.wait(SECONDS)

    def paths(self, params, rng, size):
        if self.is_armed:
            self.has_begun.set()
            self.may_end.wait(SECONDS)
        return rng.random((size, 2))

    def end(self):
        self.may_end.set()
        self.future.result()


@pytest.fixture
def three_blas_threads():
    """As at the start of a process: several threads, and no living thread that has set them."""
    cr.simulate(cr.from_function(None, lambda p, rng, size: rng.random((size, 2))), 1)
    with ThreadPoolExecutor(1) as pool:
        limit = pool.submit(threadpoolctl.threadpool_limits, 3, "blas").result()
    if blas_threads() != {3}:
        pytest.skip("this BLAS has no pool that the process shares")
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit.restore_original_limits).result()


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_blas_is_restored_by_the_last_of_overlapping_calls(first_to_end, three_blas_threads):
    with ThreadPoolExecutor(2) as pool:
        calls = [Call(pool), Call(pool)]
        calls.pop(first_to_end).end()
        meanwhile = blas_threads()
        calls.pop().end()
        assert meanwhile == {1}
        assert blas_threads() == {3}


def test_a_limit_of_the_users_outlasts_overlapping_calls(three_blas_threads):
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        for call in [Call(pool), Call(pool)]:
            call.end()
        assert blas_threads() == {2}
    assert blas_threads() == {3}


def test_blas_is_restored_after_an_error(three_blas_threads):
    noise = cr.from_function(None, lambda p, rng, size: rng.random((size, 2)))
    with pytest.raises(ZeroDivisionError):
        cr.certify(noise, cr.Constraint(lambda paths: 1 / 0))
    assert blas_threads() == {3}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")
def test_memory_that_a_user_frees_later_goes_back_to_the_system():
    program = """
import resource, numpy as np, pymc_confreg as cr
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
noise = cr.from_function(None, lambda p, rng, size: rng.random((size, 100)))
cr.certify(noise, cr.Band(upper=0.9), n_samples=20_000)
before = resident()
arrays = [np.ones(1_500_000) for _ in range(20)]
del arrays[:-1]
print((resident() - before) / arrays[0].nbytes)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert float(run.stdout) < 2
