"""Catching SIGTERM for a while."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def catching_sigterm() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether SIGTERM has come. Outside the main thread it never has."""
    caught: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda number, _: caught.append(number)) if in_main_thread else None
    try:
        yield lambda: bool(caught)
    finally:
        if in_main_thread:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
