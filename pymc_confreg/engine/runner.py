"""The loop over blocks: on threads or an executor, in order, with bounded work in flight."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.engine.batches import Batch
from pymc_confreg.engine.interrupts import interrupts_deferred
from pymc_confreg.engine.progress import with_progress
from pymc_confreg.engine.workers import Job, Remote, Task, Workers, run_blocks
from pymc_confreg.errors import check_count
from pymc_confreg.threads import available_cores, keep_freed_memory, one_blas_thread


@dataclass(frozen=True)
class Runner:
    """Where blocks run. No setting here changes a result."""

    cores: int | None = None
    executor: Workers | None = None
    progressbar: bool = True

    def __post_init__(self) -> None:
        if self.cores is not None:
            check_count("cores", self.cores)

    @contextlib.contextmanager
    def map[T](
        self,
        batch: Batch,
        reduce: Callable[[Array, Array], T],
        shortcut: Callable[[int], T | None] | None = None,
    ) -> Iterator[Iterator[T]]:
        """Give ``reduce(values, numbers)`` of each block in turn. Leaving the context cancels what is left."""
        job = Job(batch, reduce, shortcut)
        with contextlib.ExitStack() as stack:
            stack.enter_context(one_blas_thread())
            width = int(self.cores or available_cores())
            if self.executor is not None:
                remote = Remote(self.executor, job)
                results = _in_order(
                    batch.n_blocks, remote.submit, remote.width or width, seconds=0.4
                )
            elif width == 1 or batch.n_blocks == 1:
                results = _in_this_thread(job, stack.enter_context(interrupts_deferred()))
            else:
                pool = stack.enter_context(ThreadPoolExecutor(width, "pymc-confreg"))
                results = _in_order(
                    batch.n_blocks,
                    lambda blocks: pool.submit(run_blocks, job, blocks),
                    width,
                    seconds=0.02,
                )
            stack.callback(results.close)
            title = f"Simulating {batch.n:,} trajectories"
            yield (
                with_progress(results, title, batch.n_blocks, stack)
                if self.progressbar
                else results
            )

    def collect(
        self, batch: Batch, prepare: Callable[[Array], Array] = lambda values: values
    ) -> Array:
        """Return a whole batch as one (cell, trajectory) matrix."""
        values = np.empty((batch.layout.size, batch.n))

        def prepared(block: Array, numbers: Array) -> tuple[Array, int]:
            return prepare(block), numbers[0]

        def store(block: Array, start: int) -> None:
            values[:, start : start + block.shape[1]] = block

        if self.executor is None:
            # Threads store their own blocks, so that none waits in memory for its turn.
            with self.map(batch, lambda *block: store(*prepared(*block))) as done:
                deque(done, maxlen=0)
        else:
            with self.map(batch, prepared) as blocks:
                for block, start in blocks:
                    store(block, start)
        return values


def _in_this_thread(job: Job, release_interrupt: Callable[[], None]) -> Generator[Any]:
    """Run one block after another. An interrupt comes once the block under way has been handed over."""
    keep_freed_memory()
    for block in range(job.batch.n_blocks):
        yield job(block)
        release_interrupt()


def _in_order(
    n_blocks: int, submit: Callable[[range], Task], width: int, seconds: float
) -> Generator[Any]:
    """Submit runs of blocks that take about ``seconds`` each, and yield their results in order."""
    pending: deque[Task] = deque()
    start, length = 0, 1
    try:
        while pending or start < n_blocks:
            while start < n_blocks and len(pending) < 3 * width:
                stop = start + max(1, min(length, (n_blocks - start) // (2 * width)))
                pending.append(submit(range(start, stop)))
                start = stop
            results, took = pending.popleft().result()
            length = min(4 * length, int(seconds * len(results) / max(took, 1e-6)) + 1)
            yield from results
    finally:
        for task in pending:
            task.cancel()
