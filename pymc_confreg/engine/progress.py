"""The progress bar."""

import contextlib
import functools
import html
import importlib.util
import sys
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

    console = Console(stderr=True)
    if console.is_jupyter and not importlib.util.find_spec("ipywidgets"):
        with _notebook_bar(title, total) as advance:
            yield advance
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextlib.contextmanager
def _notebook_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show the browser's own bar, since rich needs ipywidgets to draw in a notebook."""
    display = sys.modules["IPython.display"].display

    def bar(percent: int) -> dict[str, str]:
        return {
            "text/html": f'{html.escape(title)} <progress value="{percent}" max="100"></progress>'
        }

    handle = display(bar(0), raw=True, display_id=True)
    # Each percent is sent once, or the updates would flood the notebook.
    show = functools.cache(lambda percent: handle.update(bar(percent), raw=True))
    try:
        yield lambda done: show(100 * done // total)
    finally:
        handle.update({"text/plain": ""}, raw=True)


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
