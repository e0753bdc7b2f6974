"""A heartbeat in the store, which tells a TrainJob or a Slurm job that the process that started it is still alive.

A process that is killed with no warning, as for memory, cannot end its jobs.
On Kubeflow its pod owns the job, but that pod is kept for an hour or a day.
"""

import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.pretrain.job import Preempted

BEAT_SECONDS = 30.0
PATIENCE_SECONDS = 900.0
"""How long the nodes go on without a heartbeat. It lets Kubeflow retry the task, which then adopts the job."""
GRACE_SECONDS = 120.0
"""How long an abandoned node has to write its checkpoint."""


@contextmanager
def beating(run: Run) -> Iterator[None]:
    """Writes heartbeats from a background thread while the block runs."""
    storage = run.store.storage
    folder = _folder(run)
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            with suppress(Refusal, OSError):  # the next heartbeat may get through
                earlier = [f"{folder}/{name}" for name in storage.children(folder)]
                storage.create(f"{folder}/{uuid.uuid4().hex}", b"")
                storage.delete(earlier)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        storage.remove(folder)


def stop_when_abandoned(run: Run) -> None:
    """Starts a background thread that ends this process once the heartbeat has stopped."""

    def watch() -> None:
        wait_for_silence(run)
        print("No task waits for this job any longer, so it stops.", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)  # a rank that waits for a lost node cannot write a checkpoint
        os._exit(Preempted.STATUS)

    threading.Thread(target=watch, daemon=True).start()


def wait_for_silence(run: Run) -> None:
    """Returns once the heartbeat has stopped. It looks only for a change, so the machines' clocks need not agree."""
    last_beats = None
    last_change = time.monotonic()
    while time.monotonic() - last_change < PATIENCE_SECONDS:
        with suppress(Refusal, OSError):  # a store that cannot be read counts as silence
            beats = run.store.storage.children(_folder(run))
            if beats != last_beats:
                last_beats = beats
                last_change = time.monotonic()
        time.sleep(BEAT_SECONDS)


def _folder(run: Run) -> str:
    return f"runs/{run.plan.run_id}/heartbeat"
