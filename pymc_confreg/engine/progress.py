"""The progress bar."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

# A run shows no bar for so long.
_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on standard error, and give a function that sets how much is done."""
    # Short runs never show a bar, and should not wait for rich.
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)


def with_progress[T](
    items: Iterable[T], title: str, total: int, stack: contextlib.ExitStack
) -> Iterator[T]:
    """Show a bar once the run has turned out to be long."""
    began, advance = time.monotonic(), None
    for done, item in enumerate(items, 1):
        if advance is None and done < total and time.monotonic() - began > _QUIET_SECONDS:
            advance = stack.enter_context(progress_bar(title, total))
        if advance:
            advance(done)
        yield item
