"""Catching SIGTERM and Ctrl-C for a while, so that training can write a checkpoint before it stops."""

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


@contextmanager
def deferring_interrupt() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether Ctrl-C was pressed, and raises `KeyboardInterrupt` only on leaving.

    A second Ctrl-C interrupts at once. A program's own handler of SIGINT is left alone.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False
        return
    pressed = threading.Event()

    def defer(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed.is_set():
            raise KeyboardInterrupt
