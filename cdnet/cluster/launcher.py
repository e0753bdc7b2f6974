"""Runs a TrainJob to its end, passes on its logs, and then deletes it."""

import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cdnet.cluster.api import KubernetesApi, Object
from cdnet.cluster.trainjob import NEWS, NODE, Pod
from cdnet.errors import Refusal
from cdnet.wording import duration

POLL_SECONDS = 5.0
START_SECONDS = 3600.0
"""How long a job may wait for a pod while its other pods hold GPUs. A job that holds none waits without this limit."""

_STOP_SECONDS = 300.0
_SETTLING_POLLS = 3
"""How long a failed job's name stays unused.

Trainer may create a JobSet once more for a job that was just deleted, and Kubernetes then removes it again. A new job
of the same name that starts in that moment gets no pods.
"""
_FIRST_POD_SECONDS = 60.0
_REMINDER_SECONDS = 3600.0
"""How often a waiting job logs a note. A silent run writes no heartbeat, so `cdnet gc` would take it for dead."""
_LINES_KEPT = 30


class JobFailed(Exception):
    """A pod crashed or was lost, so another job may succeed."""


class JobPreempted(JobFailed):
    """The cluster took a pod's machine away, which is no fault of the job."""


class Launcher:
    """`on_line` gets each line of each node's log, after the node's name. If it raises, the job is deleted."""

    def __init__(
        self, owner: Pod, job: Object, note: Callable[[str], None], on_line: Callable[[str, str], None]
    ) -> None:
        self._api = KubernetesApi(owner.namespace)
        self._name = job["metadata"]["name"]
        self._note = note
        self._on_line = on_line
        reference = {"apiVersion": "v1", "kind": "Pod", "name": owner.name, "uid": owner.uid}
        self._ownership = {"ownerReferences": [reference]}
        self._job = job | {"metadata": job["metadata"] | self._ownership}
        self._read_until: dict[str, str] = {}
        self._last_lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LINES_KEPT))
        self._problems: dict[str, str] = {}
        self._was_preempted = False

    def run(self) -> None:
        with _exiting_on_sigterm():
            try:
                self._start()
                self._follow()
            except JobFailed:
                self._discard()
                raise
            finally:
                self._api.delete_job(self._name)

    def _discard(self) -> None:
        """Deletes a job that another is about to replace."""
        self._api.delete_job(self._name)
        time.sleep(_SETTLING_POLLS * POLL_SECONDS)

    def _start(self) -> None:
        found = self._api.job(self._name)
        if found and not _condition(found, "Failed") and not found["metadata"].get("deletionTimestamp"):
            self._api.patch_job(self._name, {"metadata": self._ownership})
            self._note(f"Adopted the TrainJob {self._name}, which an earlier attempt started.")
            return
        if found:
            self._discard()
        # The last job's pods may still be storing a checkpoint, and their names and GPUs are needed.
        deadline = time.monotonic() + _STOP_SECONDS
        while self._api.job(self._name) or self._api.pods(self._name):
            if time.monotonic() > deadline:
                raise Refusal(
                    f"The previous TrainJob {self._name} has not stopped after {duration(_STOP_SECONDS)}. "
                    "Delete its pods, and run again."
                )
            time.sleep(POLL_SECONDS)
        self._api.create_job(self._job)
        self._note(f"Started the TrainJob {self._name}.")

    def _follow(self) -> None:
        n_nodes = self._job["spec"]["trainer"]["numNodes"]
        incomplete_since = next_reminder = time.monotonic()
        deadline = time.monotonic() + self._job["spec"]["activeDeadlineSeconds"]
        while job := self._api.job(self._name):
            pods = self._api.pods(self._name)
            for pod in pods:
                self._inspect(pod)
            if _condition(job, "Complete"):
                return

            now = time.monotonic()
            failed = _condition(job, "Failed")
            if now > deadline or (failed and failed["reason"] == "DeadlineExceeded"):
                raise out_of_time()
            if failed:
                raise self._failure(f"{failed['reason']}: {failed['message']}", pods)

            waiting = _why_waiting(job, pods)
            if waiting and now >= next_reminder:
                self._note(f"{NEWS} {self._name} {waiting}.")
                next_reminder = now + _REMINDER_SECONDS

            if not (pods or waiting) and now - incomplete_since > _FIRST_POD_SECONDS and now >= next_reminder:
                self._note(f"{NEWS} {self._name} has no pods. {self._where_to_look()}")
                next_reminder = now + _REMINDER_SECONDS

            n_started = sum(pod["status"]["phase"] != "Pending" for pod in pods)
            if waiting or n_started >= n_nodes:
                incomplete_since = now
            elif now - incomplete_since > START_SECONDS:
                summary = f"Only {n_started} of its {n_nodes} pods started."
                if len(pods) < n_nodes:
                    summary += f" {self._where_to_look()}"
                raise Refusal(self._explain(f"The TrainJob was stopped after {duration(START_SECONDS)}. {summary}"))
            time.sleep(POLL_SECONDS)
        raise Refusal(f"The TrainJob {self._name} was deleted while it ran.")

    def _where_to_look(self) -> str:
        """A quota or an admission rule that refuses a pod shows only in the events of the Job."""
        return f"`kubectl -n {self._api.namespace} describe job {self._name}-{NODE}-0` says what refuses them."

    def _inspect(self, pod: Object) -> None:
        """Passes on the pod's new log lines, and reports any new problem."""
        name = pod["metadata"]["name"]
        node = name.removeprefix(f"{self._name}-")
        since = self._read_until.get(name, "")
        for stamped in self._api.log(name):
            timestamp, _, line = stamped.partition(" ")
            if timestamp > since:
                self._read_until[name] = timestamp
                self._last_lines[node].append(line)
                self._on_line(node, line)

        problem = _problem(pod)
        if problem and problem != self._problems.get(node):
            self._note(f"{NEWS}'s pod {node} is not running: {problem}")
        self._problems[node] = problem
        self._was_preempted |= _is_preempted(pod)

    def _failure(self, summary: str, pods: list[Object]) -> JobFailed:
        """A pod that crashes is kept. One that is drained or pre-empted is deleted, often between two polls."""
        had_pods = bool(self._problems)
        if had_pods and all(pod["metadata"].get("deletionTimestamp") for pod in pods):
            cause = "A pod was deleted, as happens when its node is drained or pre-empted."
            return JobPreempted(self._explain(f"{summary}\n{cause}"))
        error = JobPreempted if self._was_preempted else JobFailed
        return error(self._explain(summary))

    def _explain(self, summary: str) -> str:
        """Returns the summary, followed by each pod that has a problem and its last lines."""
        lines = [summary]
        for node, problem in sorted(self._problems.items()):
            if problem:
                lines.append(f"{node}: {problem}")
                lines += [f"  {line}" for line in self._last_lines[node]]
        return "\n".join(lines)


def out_of_time() -> Refusal:
    return Refusal("Pre-training reached --max-hours and was stopped. Run again to resume from its checkpoint.")


def _condition(resource: Object, kind: str, status: str = "True") -> Object | None:
    for condition in resource.get("status", {}).get("conditions", []):
        if condition["type"] == kind and condition["status"] == status:
            return condition
    return None


def _why_waiting(job: Object, pods: list[Object]) -> str | None:
    """Returns why the job holds no machine, if it is waiting for its turn."""
    if _condition(job, "Suspended"):
        return "is suspended"
    if pods and all(_condition(pod, "PodScheduled", "False") for pod in pods):
        return "waits for nodes"
    return None


def _is_preempted(pod: Object) -> bool:
    """Returns False for a pod that was evicted for its use of memory or disk, since the next one would be too."""
    return bool(_condition(pod, "DisruptionTarget")) and pod["status"].get("reason") != "Evicted"


def _problem(pod: Object) -> str:
    """Returns why a pod is not running, in Kubernetes' words, or an empty string if nothing is wrong."""
    status = pod["status"]
    causes = [_condition(pod, "PodScheduled", "False"), _condition(pod, "DisruptionTarget")]
    if status.get("reason"):
        causes.insert(0, status)
    for container in status.get("containerStatuses", []):
        causes.append(container["state"].get("waiting"))
        ended = container["state"].get("terminated")
        if ended and ended["exitCode"]:
            causes.append({"reason": ended.get("reason"), "message": f"exit status {ended['exitCode']}"})
    return "; ".join(_describe(cause) for cause in causes if cause)


def _describe(cause: Object) -> str:
    return ", ".join(filter(None, (cause.get("reason"), cause.get("message"))))


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into an exit that deletes the job. If no signal comes in time, the nodes stop by themselves."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not cut the clean-up short
        raise SystemExit(128 + signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
