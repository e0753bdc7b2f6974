"""How a TrainJob's nodes know, through the store, that a task still waits for them.

Kubeflow's launcher passes no SIGTERM on to the task, so a task that is stopped often cannot delete its job.
The task's pod owns the job, but Kubeflow keeps that pod for an hour or a day.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cdnet.errors import Refusal
from cdnet.graph.run import Run

BEAT_SECONDS = 30.0
PATIENCE_SECONDS = 900.0
"""Long enough for Kubeflow to retry the task, which then adopts the job."""


@contextmanager
def beating(run: Run) -> Iterator[None]:
    storage, folder, stop = run.store.storage, _folder(run), threading.Event()

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            with suppress(Refusal, OSError):  # the next may get through
                earlier = [f"{folder}/{name}" for name in storage.children(folder)]
                storage.create(f"{folder}/{uuid.uuid4().hex}", b"")
                storage.delete(earlier)

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        storage.remove(folder)


def wait_for_silence(run: Run) -> None:
    """Only a change is looked for, so the machines' clocks need not agree."""
    last, heard = None, time.monotonic()
    while time.monotonic() - heard < PATIENCE_SECONDS:
        with suppress(Refusal, OSError):
            if (beats := run.store.storage.children(_folder(run))) != last:
                last, heard = beats, time.monotonic()
        time.sleep(BEAT_SECONDS)


def _folder(run: Run) -> str:
    return f"runs/{run.plan.run_id}/heartbeat"
