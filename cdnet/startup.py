"""Interpreter settings for cdnet's own processes. A program that imports cdnet keeps its settings."""

import atexit
import gc
import os


def collect_garbage_seldom() -> None:
    """Saves a quarter of the time that torch and timm take to import, which goes on searching objects for cycles."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def let_waiting_threads_sleep() -> None:
    """Makes PyTorch's threads sleep after a short wait. It takes effect only if PyTorch is not imported yet.

    By default they spin for milliseconds after each operation. If another program is using a core, the thread that they
    wait for then cannot run. A short spin still bridges the gap between two operations.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
