"""Ctrl-C, taken between blocks."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Hold Ctrl-C back until the function that this gives is called, or the context ends.

    Raised inside a compiled call, an interrupt turns into a ``SystemError`` or is lost. A second
    one is not held back, so a block that hangs can still be stopped.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            handler(number, frame)
        else:
            held.append(frame)

    def release() -> None:
        if held:
            handler(signal.SIGINT, held.pop())

    try:
        signal.signal(signal.SIGINT, hold)
        yield release
    finally:
        signal.signal(signal.SIGINT, handler)
        # After a second interrupt, the first takes the place of any error that it turned into.
        release()
