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

from cdnet.errors import Refusal

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 32
"""The most requests to storage that are under way at once."""

CORES_VARIABLE = "CDNET_CORES"
"""The cores that this process may use. A pod is told its CPU request here, since its cgroup shows only a limit."""
WORKER_CORES_VARIABLE = "CDNET_WORKER_CORES"

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""The files that hold the CPU quota and its period, in cgroup v2 and in cgroup v1."""


def usable_cores() -> int:
    """A container sees all of its machine's cores, so its CPU limit and the cores that it asked for count too."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores for cores in (visible, _cpu_limit(), _cores_in(CORES_VARIABLE)) if cores)


def worker_cores() -> int:
    """Returns the cores that will read the slides. In a pipeline, those belong to other pods than this one."""
    return _cores_in(WORKER_CORES_VARIABLE) or usable_cores()


def _cpu_limit() -> int | None:
    """Returns the container's CPU limit, rounded up. With no limit, the quota is `max` in cgroup v2 and -1 in v1."""
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


def _cores_in(variable: str) -> int | None:
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise Refusal(f"{variable} must be a whole number of cores, 1 or more, not {text!r}.")
    return int(text)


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
