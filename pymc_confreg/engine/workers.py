"""Getting a job to other processes once, and its blocks run there."""

import contextlib
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle

from pymc_confreg.arrays import Array
from pymc_confreg.engine.batches import Batch
from pymc_confreg.errors import ConfregError
from pymc_confreg.threads import keep_freed_memory, one_blas_thread

if TYPE_CHECKING:
    from distributed import Client

type Workers = Client | Executor

type Timed = tuple[list[Any], float]

# In a worker: the last few jobs that it was sent.
_JOBS: dict[str, Job] = {}


class Task(Protocol):
    """A run of blocks under way."""

    def result(self) -> Timed:
        """Wait for the blocks' results and the seconds that they took."""

    def cancel(self) -> Any:
        """Drop it, if it has not started."""


@dataclass(frozen=True)
class Job:
    """A batch, and what to keep of each of its blocks.

    A ``shortcut`` may find that from the block's number alone, or else return None.
    """

    batch: Batch
    reduce: Callable[[Array, Array], Any]
    shortcut: Callable[[int], Any] | None = None

    def __call__(self, block: int) -> Any:
        """Simulate and reduce one block."""
        if self.shortcut and (kept := self.shortcut(block)) is not None:
            return kept
        return self.reduce(self.batch.values(block), self.batch.numbers(block))


def run_blocks(job: Job, blocks: range) -> Timed:
    """Run some blocks, and time them."""
    began = time.perf_counter()
    keep_freed_memory()
    return [job(block) for block in blocks], time.perf_counter() - began


def _run_in_worker(key: str, blocks: range, payload: bytes | None) -> Timed | None:
    job = _JOBS.get(key)
    if job is None:
        if payload is None:
            return None
        job = _JOBS[key] = cloudpickle.loads(payload)
        for old in list(_JOBS)[:-2]:
            _JOBS.pop(old, None)
    with one_blas_thread():
        return run_blocks(job, blocks)


def check_executor(executor: Any) -> None:
    """Refuse what is no Dask client and no executor."""
    if not (hasattr(executor, "nthreads") or isinstance(executor, Executor)):
        raise ConfregError(
            f"executor must be a Dask Client or a concurrent.futures.Executor; got {executor!r}."
        )


def pickled(job: object) -> bytes:
    """Pack work for another process."""
    try:
        return cloudpickle.dumps(job)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfregError(
            f"The simulator or region cannot be pickled ({error}). Use cores= instead."
        ) from error


class Remote:
    """A job on a Dask client, or on any ``concurrent.futures`` executor."""

    def __init__(self, executor: Any, job: Job) -> None:
        check_executor(executor)
        self.is_dask = hasattr(executor, "nthreads")
        self.executor, self.key = executor, uuid.uuid4().hex
        self.payload = pickled(job)
        self.width = sum(executor.nthreads().values()) if self.is_dask else None
        if self.is_dask:
            # A task, not scattered data: Dask can then make it again when the worker that held it
            # dies.
            self.payload = executor.submit(bytes, self.payload, key=f"confreg-job-{self.key}")

    def submit(self, blocks: range) -> Task:
        """Start some blocks."""
        if self.is_dask:
            key = f"confreg-blocks-{self.key}-{blocks.start}"
            return self.executor.submit(
                _run_in_worker, self.key, blocks, self.payload, key=key, priority=-blocks.start
            )
        return _Request(self, blocks)


class _Request:
    """Blocks on a plain executor, which cannot address its workers: one that lacks the job says so."""

    def __init__(self, remote: Remote, blocks: range) -> None:
        self.remote, self.blocks = remote, blocks
        self.future = self._send(None if blocks.start else remote.payload)

    def _send(self, payload: bytes | None) -> Any:
        with _naming_lost_workers():
            return self.remote.executor.submit(
                _run_in_worker, self.remote.key, self.blocks, payload
            )

    def result(self) -> Timed:
        with _naming_lost_workers():
            return self.future.result() or self._send(self.remote.payload).result()

    def cancel(self) -> Any:
        return self.future.cancel()


@contextlib.contextmanager
def _naming_lost_workers() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise type(error)(
            "A worker of the executor died, perhaps for lack of memory, so there is no result. "
            "Start a new executor, or use a Dask Client, which reruns lost blocks."
        ) from error
