"""Sharing slides among GPUs. Each has a process, since compiling is not thread-safe and a GPU decoder may crash."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.parallel import usable_cores
from cdnet.slides.workers import Slot, TaskFailed, Workers
from cdnet.stages.runs.run import Plan, Run

J = TypeVar("J")
Work = Callable[[Run, Sequence[J], str], dict[str, str]]
"""A module-level function that does what is left to do of some jobs on a device, and returns failures by slide id."""

_Outcome = tuple[dict[str, str], list[str]]
"""Failures by slide id, and warnings."""

_MOST_A_TURN, _TURN_SECONDS = 128, 7 * 86_400
_POLL_SECONDS = 0.5


def devices() -> list[str]:
    from cdnet.pretrain.ranks import count_gpus

    return [f"cuda:{number}" for number in range(count_gpus())] or ["cpu"]


def on_every_device(run: Run, stage: str, work: Work[J], jobs: Sequence[J], tiles: Sequence[int]) -> dict[str, str]:
    """Each device takes the next turn of jobs when it is free. `tiles` is the size of each job."""
    if (found := devices()) == ["cpu"]:
        return work(run, jobs, "cpu")  # Its decoders have processes of their own.
    found = found[: len(jobs)]
    # A turn starts its decoders anew, so turns are as long as sharing allows.
    size = min(_MOST_A_TURN, math.ceil(len(jobs) / (4 * len(found) - 3)))
    turns = deque(slice(at, at + size) for at in range(0, len(jobs), size))
    workers = max(1, (run.settings.reading.workers or usable_cores()) // len(found))
    failures, finished, running = dict[str, str](), list[int](), dict[str, np.ndarray]()

    def serve(device: str, process: Workers) -> None:
        counter, memory = process.slot(0, 8)
        running[device] = memory.view(np.int64)
        with suppress(IndexError):
            while turn := turns.popleft():
                call = partial(process.call, _in_worker, work, jobs[turn], device, counter)
                try:
                    failures.update(_take_turn(run, device, process, call, workers))
                except TaskFailed as error:
                    turns.clear()
                    raise Refusal(f"The {stage} step stopped on {device}: {error}") from None
                running[device][0] = 0
                finished.append(sum(tiles[turn]))

    # The processes end first, so that an interrupt does not wait for their turns.
    with ThreadPoolExecutor(len(found)) as pool, ExitStack() as processes:
        served = [pool.submit(serve, name, processes.enter_context(Workers(1, _TURN_SECONDS, 8))) for name in found]
        while wait(served, _POLL_SECONDS).not_done:
            run.progress(stage, sum(finished) + sum(int(n[0]) for n in list(running.values())), sum(tiles))
    for outcome in served:
        outcome.result()
    run.progress(stage, sum(tiles), sum(tiles))
    return failures


def _take_turn(
    run: Run, device: str, process: Workers, call: Callable[[Plan], _Outcome], workers: int
) -> dict[str, str]:
    """If it fails, it is tried once more, in a new process and without GPU decoding."""
    try:
        failures, told = call(_reading(run.plan, workers=workers))
    except TaskFailed as error:
        if process.closed or run.settings.reading.reader != "auto":
            raise
        run.warn(f"On {device}, {str(error).rstrip('.')}. Trying those slides without GPU decoding.")
        process.restart()  # An error in a kernel spoils the CUDA context for good.
        failures, told = call(_reading(run.plan, workers=workers, reader="cpu"))
    for text in told:
        run.warn(text)
    return failures


def _reading(plan: Plan, **changes: Any) -> Plan:
    settings = plan.settings.model_copy(update={"reading": plan.settings.reading.model_copy(update=changes)})
    return plan.model_copy(update={"slides": [], "settings": settings})


def _in_worker(work: Work[J], jobs: Sequence[J], device: str, counter: Slot, plan: Plan) -> _Outcome:
    def listen(event: Event) -> None:
        if event.kind == "progress":
            counter.array().view(np.int64)[0] = event.done

    with warnings.catch_warnings(record=True) as caught:
        failures = work(Run(plan, listen), jobs, device)
    return failures, [str(warning.message) for warning in caught if warning.category is UserWarning]
