"""Says how far a run on Kubeflow has come, and what it is waiting for. Kubeflow itself only calls it RUNNING."""

import time
from collections.abc import Iterator

from cdnet.cluster import trainjob
from cdnet.cluster.remedies import remedies
from cdnet.cluster.workflow import Attempt, Get, Workflow
from cdnet.events import Event
from cdnet.wording import duration

_STARTING = ("", "ContainerCreating", "PodInitializing")
"""Argo's messages for a pod that starts normally. A pod that cannot mount its volume has the same ones."""
_SLOW_START_SECONDS = 600.0
_LOG_SECONDS = 60.0
"""How often the launching task's log is read. The server sends all of it each time."""
_LAUNCHING_TASK = "pretrain"


class PendingWatch:
    def __init__(self, run_id: str, get: Get) -> None:
        self._run_id = run_id
        self._get = get
        self._said: set[str] = set()
        self._pending_since: dict[str, float] = {}
        self._next_log_time = time.monotonic()

    def news(self) -> Iterator[str]:
        """Yields each line that has not been given yet. So shards that start, or wait for one reason, share a line."""
        for reason in self._reasons():
            if reason not in self._said:
                self._said.add(reason)
                yield "\n  ".join([reason, *remedies(reason)])

    def _reasons(self) -> Iterator[str]:
        workflow = Workflow.of(self._run_id, self._get)
        if not workflow:
            return
        reads_logs = time.monotonic() >= self._next_log_time
        for attempt in workflow.last_attempts():
            if attempt.phase in ("Running", "Succeeded") and not attempt.task.endswith("-driver"):
                yield f"The task {attempt.task} has started."
            if attempt.phase == "Pending":
                yield from self._why_pending(attempt, workflow.metadata["namespace"])
            elif attempt.phase == "Running" and attempt.task == _LAUNCHING_TASK and reads_logs:
                self._next_log_time = time.monotonic() + _LOG_SECONDS
                yield from _train_job_news(workflow, attempt)

    def _why_pending(self, attempt: Attempt, namespace: str) -> Iterator[str]:
        since = self._pending_since.setdefault(attempt.pod, time.monotonic())
        if attempt.message not in _STARTING:
            del self._pending_since[attempt.pod]  # waiting for a node does not count as starting
            yield f"The task {attempt.task} is pending: {attempt.message}"
        elif time.monotonic() - since >= _SLOW_START_SECONDS:
            yield (
                f"The task {attempt.task} has been starting for {duration(_SLOW_START_SECONDS)}. "
                f"`kubectl -n {namespace} describe pod {attempt.pod}` says why."
            )


def _train_job_news(workflow: Workflow, launcher: Attempt) -> Iterator[str]:
    """Kubeflow knows nothing of a TrainJob's pods, so their state comes from the log of the task that launched it."""
    for line in workflow.log(launcher.pod):
        if isinstance(line, Event) and line.text.startswith(trainjob.NEWS) and not line.text.endswith(_STARTING[1:]):
            yield line.text
