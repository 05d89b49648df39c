"""A few long tasks, such as fits: here or on an executor, with a progress bar."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from pymc_confreg.engine.progress import progress_bar
from pymc_confreg.engine.workers import check_executor, pickled


def run_tasks[T, R](
    task: Callable[[T], R], items: Sequence[T], executor: Any, title: str | None
) -> list[R]:
    """Return ``task(item)`` for each item. With a ``title``, show a bar."""
    with contextlib.ExitStack() as stack:
        results = map(task, items)
        if executor is not None:
            check_executor(executor)
            futures = [executor.submit(_run, pickled((task, item))) for item in items]
            for future in futures:
                stack.callback(future.cancel)
            results = (cloudpickle.loads(future.result()) for future in futures)  # type: ignore[assignment]
        advance = stack.enter_context(progress_bar(title, len(items))) if title else None
        done = []
        for result in results:
            done.append(result)
            if advance:
                advance(len(done))
        return done


def _run(payload: bytes) -> bytes:
    task, item = cloudpickle.loads(payload)
    return cloudpickle.dumps(task(item))
