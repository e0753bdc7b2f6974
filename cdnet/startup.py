"""Interpreter settings for cdnet's own processes. A program that imports cdnet keeps its settings."""

import atexit
import gc


def collect_garbage_seldom() -> None:
    """Saves a quarter of the time that torch and timm take to import, which goes on searching objects for cycles."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
