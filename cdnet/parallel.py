"""How many cores there are, and a bounded way to keep them busy."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 32
"""The most requests to storage that are under way at once."""


def usable_cores() -> int:
    """A pod sees all of its node's cores, so its CPU quota counts too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


@contextmanager
def thread_pool(count: int) -> Iterator[Executor]:
    """A pool that drops the work still queued when it is left."""
    pool = ThreadPoolExecutor(count, "cdnet")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Calls a function that waits for storage on many items at once, and returns the results in order."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    with thread_pool(REQUESTS) as pool:
        return list(pool.map(function, items))


def map_ahead(pool: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Results in order. While the caller holds one, at most `ahead` later items have been started."""
    futures = (pool.submit(function, item) for item in items)
    pending = deque(islice(futures, ahead))
    while pending:
        pending.extend(islice(futures, 1))
        yield pending.popleft().result()
