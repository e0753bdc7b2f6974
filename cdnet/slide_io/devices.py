"""Sharing slides among GPUs. Each has a process, since compiling is not thread-safe and a GPU decoder may crash."""

import math
import queue
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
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
"""A module-level function that does what is left to do of some jobs on a device, and returns failures by slide id."""

_MOST_A_TURN = 128
_POLL_SECONDS = 0.5
_QUIET_SECONDS = 1500
"""How long a device may report no progress, beyond `reading.timeout_seconds`. It allows for loading and compiling."""


def devices() -> list[str]:
    return [f"cuda:{number}" for number in range(count_gpus())] or ["cpu"]


def on_every_device(run: Run, stage: str, work: Work[J], jobs: Sequence[J], tiles: Sequence[int]) -> dict[str, str]:
    """Each device takes the next turn of jobs when it is free. `tiles` is the size of each job."""
    if (found := devices()) == ["cpu"]:
        return work(run, jobs, "cpu")  # Its decoders have processes of their own.
    found = found[: len(jobs)]
    # Nothing is fetched or read ahead across the end of a turn, so turns are as long as sharing allows.
    size = min(_MOST_A_TURN, math.ceil(len(jobs) / (4 * len(found) - 3)))
    turns = deque(slice(at, at + size) for at in range(0, len(jobs), size))
    workers = max(1, (run.settings.reading.workers or usable_cores()) // len(found))
    failures = dict[str, str]()
    done_by_turn = {turn.start: 0 for turn in turns}
    unshown_warnings = queue.SimpleQueue[str]()

    def listen(turn: slice, event: Event) -> None:
        if event.kind == "progress":
            done_by_turn[turn.start] = event.done
        elif event.kind == "warning":
            unshown_warnings.put(event.text)

    def serve(device: str, process: Workers) -> None:
        with suppress(IndexError):
            while turn := turns.popleft():
                call = partial(process.call, _in_worker, work, jobs[turn], device, on_message=partial(listen, turn))
                try:
                    failures.update(_take_turn(run, device, process, call, workers))
                except TaskFailed as error:
                    turns.clear()
                    raise Refusal(f"The {stage} step stopped on {device}: {error}") from None
                done_by_turn[turn.start] = sum(tiles[turn])

    time_limit = _QUIET_SECONDS + run.settings.reading.timeout_seconds
    # The processes end first, so that an interrupt does not wait for their turns.
    with ThreadPoolExecutor(len(found)) as pool, ExitStack() as processes:
        served = [pool.submit(serve, name, processes.enter_context(Workers(1, time_limit))) for name in found]
        is_running = True
        while is_running:
            is_running = bool(wait(served, _POLL_SECONDS).not_done)
            while not unshown_warnings.empty():
                run.warn(unshown_warnings.get())
            run.progress(stage, sum(done_by_turn.values()), sum(tiles))
    for outcome in served:
        outcome.result()
    return failures


def _take_turn(
    run: Run, device: str, process: Workers, call: Callable[[Plan], dict[str, str]], workers: int
) -> dict[str, str]:
    """If it fails, it is tried once more, in a new process and without GPU decoding."""
    try:
        return call(_reading(run.plan, workers=workers))
    except TaskFailed as error:
        if process.closed or run.settings.reading.reader != "auto":
            raise
        compute.fall_back(f"On {device}, {str(error).rstrip('.')}. Trying those slides without GPU decoding.")
    process.restart()  # An error in a kernel spoils the CUDA context for good.
    failures = call(_reading(run.plan, workers=workers, reader="cpu"))
    process.restart()  # Or its idle decoders would stay beside those of the next turn.
    return failures


def _reading(plan: Plan, **changes: Any) -> Plan:
    settings = plan.settings.model_copy(update={"reading": plan.settings.reading.model_copy(update=changes)})
    return plan.model_copy(update={"slides": [], "settings": settings})


def _in_worker(work: Work[J], jobs: Sequence[J], device: str, plan: Plan) -> dict[str, str]:
    """Each event tells the caller that the device is still at work."""
    run = Run(plan, tell_caller)

    def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category is UserWarning:
            run.warn(str(message))

    warnings.showwarning = show_warning
    try:
        return work(run, jobs, device)
    except Refusal:
        raise
    except Exception as error:  # A worker would call it an unreadable slide.
        raise Refusal(f"{type(error).__name__}: {error}") from error
