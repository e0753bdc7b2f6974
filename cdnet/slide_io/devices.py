"""Sharing slides among GPUs. Each GPU has a process, since compiling is not thread-safe and a GPU decoder may crash."""

import math
import queue
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from cdnet import compute
from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.graph.plan import Plan
from cdnet.graph.run import Run
from cdnet.hardware import count_gpus
from cdnet.parallel import usable_cores
from cdnet.slides.workers import TaskFailed, Workers, tell_caller

J = TypeVar("J")
Work = Callable[[Run, Sequence[J], str], dict[str, str]]
"""A module-level function that does the unfinished part of some jobs on a device, and returns failures by slide id."""

_MAX_JOBS_PER_CHUNK = 128
_POLL_SECONDS = 0.5
_QUIET_SECONDS = 1500
"""How long a device may report no progress, beyond `reading.timeout_seconds`. It allows for loading and compiling."""


def devices() -> list[str]:
    return [f"cuda:{number}" for number in range(count_gpus())] or ["cpu"]


def on_every_device(run: Run, stage: str, work: Work[J], jobs: Sequence[J], tiles: Sequence[int]) -> dict[str, str]:
    """Splits the jobs into chunks, and gives each device the next when it is free. `tiles` has the size of each job."""
    names = devices()
    if names == ["cpu"]:
        return work(run, jobs, "cpu")  # The CPU's decoders have processes of their own.
    names = names[: len(jobs)]
    # Nothing is fetched or read ahead across the end of a chunk. So one device takes all the jobs at once, and each
    # further device adds four chunks, which is enough for all to finish at about the same time.
    n_chunks = 1 + 4 * (len(names) - 1)
    size = min(_MAX_JOBS_PER_CHUNK, math.ceil(len(jobs) / n_chunks))
    starts = range(0, len(jobs), size)
    unstarted = iter(starts)  # The devices' threads share it.
    tiles_done = dict.fromkeys(starts, 0)
    has_failed = threading.Event()
    decoders = max(1, (run.settings.reading.workers or usable_cores()) // len(names))
    failures: dict[str, str] = {}
    unshown_warnings = queue.SimpleQueue[str]()

    def listen(start: int, event: Event) -> None:
        if event.kind == "progress":
            tiles_done[start] = event.done
        elif event.kind == "warning":
            unshown_warnings.put(event.text)

    def serve(device: str, process: Workers) -> None:
        for start in unstarted:
            if has_failed.is_set():
                return
            chunk = slice(start, start + size)
            call = partial(process.call, _in_worker, work, jobs[chunk], device, on_message=partial(listen, start))
            try:
                failures.update(_call_with_retry(run, device, process, call, decoders))
            except Exception as error:
                has_failed.set()
                if isinstance(error, TaskFailed):
                    raise Refusal(f"The {stage} step stopped on {device}: {error}") from None
                raise
            tiles_done[start] = sum(tiles[chunk])

    time_limit = _QUIET_SECONDS + run.settings.reading.timeout_seconds
    # The processes end before the threads are joined, so that an interrupt does not wait for their chunks.
    with ThreadPoolExecutor(len(names)) as pool, ExitStack() as processes:
        futures = []
        for name in names:
            process = processes.enter_context(Workers(1, time_limit))
            futures.append(pool.submit(serve, name, process))
        is_running = True
        while is_running:
            is_running = bool(wait(futures, _POLL_SECONDS).not_done)
            while not unshown_warnings.empty():
                run.warn(unshown_warnings.get())
            run.progress(stage, sum(tiles_done.values()), sum(tiles))
    for future in futures:
        future.result()
    return failures


def _call_with_retry(
    run: Run, device: str, process: Workers, call: Callable[[Plan], dict[str, str]], decoders: int
) -> dict[str, str]:
    """Runs a chunk. If that fails, tries once more in a new process and without GPU decoding."""
    try:
        return call(_plan_for_worker(run.plan, workers=decoders))
    except TaskFailed as error:
        if process.closed or run.settings.reading.reader != "auto":
            raise
        compute.fall_back(f"On {device}, {str(error).rstrip('.')}. Trying those slides without GPU decoding.")
    process.restart()  # An error in a kernel spoils the CUDA context for good.
    failures = call(_plan_for_worker(run.plan, workers=decoders, reader="cpu"))
    process.restart()  # Otherwise its idle decoders would stay beside those of the next chunk.
    return failures


def _plan_for_worker(plan: Plan, **reading_changes: Any) -> Plan:
    """Returns the plan with other reading settings, and without its slides, which a worker does not need."""
    reading = plan.settings.reading.model_copy(update=reading_changes)
    settings = plan.settings.model_copy(update={"reading": reading})
    return plan.model_copy(update={"slides": [], "settings": settings})


def _in_worker(work: Work[J], jobs: Sequence[J], device: str, plan: Plan) -> dict[str, str]:
    """Runs in a device's process. Each event of the run tells the caller that the device is still at work."""
    run = Run(plan, tell_caller)

    def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category is UserWarning:
            run.warn(str(message))

    warnings.showwarning = show_warning
    try:
        return work(run, jobs, device)
    except OSError as error:
        raise Refusal(str(error)) from error
    except RuntimeError as error:
        # CUDA's errors have this type, and a GPU decoder may be their cause. As a refusal, the chunk is tried again
        # without one. An error that happens then too reaches the caller with its traceback.
        if plan.settings.reading.reader == "auto":
            raise Refusal(f"{type(error).__name__}: {error}") from error
        raise
