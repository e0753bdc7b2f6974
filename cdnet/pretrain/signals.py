"""Catching SIGTERM for a while."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def catching_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether SIGTERM has come, and restores the earlier handler afterwards."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread can catch signals.
        yield lambda: False
        return
    caught: list[int] = []
    before = signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    try:
        yield lambda: bool(caught)
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
