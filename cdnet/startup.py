"""For the processes that are ours alone. A program that imports cdnet keeps its own settings."""

import atexit
import gc


def collect_garbage_seldom() -> None:
    """torch and timm make millions of lasting objects, and searching them for cycles is a third of their import."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
