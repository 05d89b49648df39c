"""The progress bar."""

import contextlib
import time
from collections.abc import Callable, Iterator

# A run shows no bar for so long.
QUIET_SECONDS = 2


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on standard error, and give a function that sets how much is done."""
    # Short runs never show a bar, and should not wait for rich.
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)


def counted(title: str, total: int, is_shown: bool) -> Iterator[int]:
    """Count up to ``total``, with a bar once that takes long."""
    began, advance = time.monotonic(), None
    with contextlib.ExitStack() as stack:
        for done in range(total):
            if is_shown and not advance and time.monotonic() - began > QUIET_SECONDS:
                advance = stack.enter_context(progress_bar(title, total))
            if advance:
                advance(done)
            yield done
