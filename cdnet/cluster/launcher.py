"""Runs a TrainJob to its end, passing on its logs, and leaves none behind."""

import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cdnet.cluster.api import Api, Object
from cdnet.cluster.trainjob import Pod
from cdnet.errors import Refusal
from cdnet.wording import duration

POLL_SECONDS = 5.0
START_SECONDS = 3600.0
"""How long a job may lack a pod, while others hold their GPUs. One that holds none may wait for its turn."""

_STOP_SECONDS = 300.0
_REMINDER_SECONDS = 3600.0
"""A run that says nothing leaves no sign of life, and `cdnet gc` would in time take it for dead."""
_LINES_KEPT = 30


class JobFailed(Exception):
    """A pod crashed or was lost, so another job may succeed."""


class JobPreempted(JobFailed):
    """The cluster took a pod's machine away, which says nothing against the job."""


class Launcher:
    """`on_line` gets each line of each node's log, after the node's name. If it raises, the job is deleted."""

    def __init__(
        self, owner: Pod, job: Object, note: Callable[[str], None], on_line: Callable[[str, str], None]
    ) -> None:
        self._api, self._name, self._note, self._on_line = Api(owner.namespace), job["metadata"]["name"], note, on_line
        self._owned = {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": owner.name, "uid": owner.uid}]}
        self._job = job | {"metadata": job["metadata"] | self._owned}
        self._read_until: dict[str, str] = {}
        self._endings: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LINES_KEPT))
        self._troubles: dict[str, str] = {}
        self._was_preempted = False

    def run(self) -> None:
        with _exiting_on_sigterm():
            try:
                self._start()
                self._follow()
            finally:
                self._api.delete_job(self._name)

    def _start(self) -> None:
        found = self._api.job(self._name)
        if found and not _condition(found, "Failed") and not found["metadata"].get("deletionTimestamp"):
            self._api.patch_job(self._name, {"metadata": self._owned})
            self._note(f"Adopted the TrainJob {self._name}, which an earlier attempt started.")
            return
        if found:
            self._api.delete_job(self._name)
        # The last job's pods may still be storing a checkpoint, and their names and GPUs are needed.
        give_up = time.monotonic() + _STOP_SECONDS
        while self._api.job(self._name) or self._api.pods(self._name):
            if time.monotonic() > give_up:
                raise Refusal(f"The last TrainJob {self._name} is still ending after {duration(_STOP_SECONDS)}.")
            time.sleep(POLL_SECONDS)
        self._api.create_job(self._job)
        self._note(f"Started the TrainJob {self._name}.")

    def _follow(self) -> None:
        spec = self._job["spec"]
        deadline, all_there = time.monotonic() + spec["activeDeadlineSeconds"], time.monotonic()
        next_reminder = all_there
        while job := self._api.job(self._name):
            pods = self._api.pods(self._name)
            for pod in pods:
                self._look_at(pod)
            if _condition(job, "Complete"):
                return
            failed = _condition(job, "Failed")
            if time.monotonic() > deadline or (failed and failed["reason"] == "DeadlineExceeded"):
                raise out_of_time()
            if failed:
                kind = JobPreempted if self._was_preempted else JobFailed
                raise kind(self._explain(f"{failed['reason']}: {failed['message']}"))
            started = sum(pod["status"]["phase"] != "Pending" for pod in pods)
            is_queued = pods and all(_condition(pod, "PodScheduled", "False") for pod in pods)
            is_suspended = _condition(job, "Suspended")
            if (is_queued or is_suspended) and time.monotonic() >= next_reminder:
                self._note(f"The TrainJob {self._name} {'is suspended' if is_suspended else 'waits for nodes'}.")
                next_reminder = time.monotonic() + _REMINDER_SECONDS
            if started >= spec["trainer"]["numNodes"] or is_queued or is_suspended:
                all_there = time.monotonic()
            elif time.monotonic() - all_there > START_SECONDS:
                problem = f"Only {started} of its {spec['trainer']['numNodes']} pods started"
                raise Refusal(self._explain(f"The TrainJob gave up after {duration(START_SECONDS)}. {problem}."))
            time.sleep(POLL_SECONDS)
        raise Refusal(f"The TrainJob {self._name} was deleted while it ran.")

    def _look_at(self, pod: Object) -> None:
        name = pod["metadata"]["name"]
        node = name.removeprefix(f"{self._name}-")
        since = self._read_until.get(name, "")
        for moment, _, line in (stamped.partition(" ") for stamped in self._api.log(name)):
            if moment > since:
                self._read_until[name] = moment
                self._endings[node].append(line)
                self._on_line(node, line)
        if (trouble := _trouble(pod)) and trouble != self._troubles.get(node):
            self._note(f"{node}: {trouble}")
        self._troubles[node] = trouble
        self._was_preempted |= _is_preempted(pod)

    def _explain(self, summary: str) -> str:
        lines = [summary]
        for node, trouble in sorted(self._troubles.items()):
            lines += [f"{node}: {trouble}", *(f"  {line}" for line in self._endings[node])] if trouble else []
        return "\n".join(lines)


def out_of_time() -> Refusal:
    return Refusal("Pre-training reached --max-hours and was stopped. A new run resumes from its checkpoint.")


def _condition(of: Object, kind: str, status: str = "True") -> Object | None:
    conditions = of.get("status", {}).get("conditions", [])
    return next((found for found in conditions if (found["type"], found["status"]) == (kind, status)), None)


def _is_preempted(pod: Object) -> bool:
    """A pod that was evicted for its use of memory or disk is also disrupted, but would be evicted again."""
    return bool(_condition(pod, "DisruptionTarget")) and pod["status"].get("reason") != "Evicted"


def _trouble(pod: Object) -> str:
    """Why a pod is not running, in Kubernetes' words."""
    status = pod["status"]
    causes = [status] if status.get("reason") else []
    causes += filter(None, (_condition(pod, "PodScheduled", "False"), _condition(pod, "DisruptionTarget")))
    for container in status.get("containerStatuses", []):
        if waiting := container["state"].get("waiting"):
            causes.append(waiting)
        elif (ended := container["state"].get("terminated")) and ended["exitCode"]:
            causes.append({"reason": ended.get("reason"), "message": f"exit status {ended['exitCode']}"})
    return "; ".join(", ".join(filter(None, (cause.get("reason"), cause.get("message")))) for cause in causes)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Kubeflow may end the task with no signal, or no time to act on it. The job's nodes then stop by themselves."""

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the clean-up short
        raise SystemExit(128 + signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
