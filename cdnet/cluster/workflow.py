"""The Argo workflow behind a run on Kubeflow.

The API's own record of a run gives states, but no reasons. Those are in the workflow's status and in the pods' logs.
"""

import base64
import gzip
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cdnet.events import Event

Get = Callable[..., Iterable[str]]
"""A function that takes a path on the server and a query, and yields the reply's lines unless the request fails."""

Object = dict[str, Any]


@dataclass(frozen=True)
class Attempt:
    """One pod of a task."""

    task: str
    pod: str
    phase: str
    message: str


@dataclass(frozen=True)
class Workflow:
    run_id: str
    get: Get
    metadata: Object
    spec: Object
    status: Object

    @classmethod
    def of(cls, run_id: str, get: Get) -> "Workflow | None":
        """Returns the run's workflow, or None if the server does not give it. Only the v1beta1 API does."""
        try:
            run = json.loads("".join(get(f"/apis/v1beta1/runs/{run_id}")))
            manifest = json.loads(run["pipeline_runtime"]["workflow_manifest"])
            return cls(run_id, get, manifest["metadata"], manifest["spec"], manifest["status"])
        except (ValueError, KeyError):
            return None

    @property
    def was_terminated(self) -> bool:
        """Kubeflow terminates a run by setting its deadline to zero, and then lists it as failed."""
        return self.spec.get("activeDeadlineSeconds") == 0

    def last_attempts(self) -> list[Attempt]:
        """Returns the last attempt at each task, in the order in which the tasks started."""
        nodes = self.status.get("nodes", {})
        compressed = self.status.get("compressedNodes")  # Argo compresses the nodes of a large workflow
        if compressed:
            nodes = json.loads(gzip.decompress(base64.b64decode(compressed)))
        pods = [node for node in nodes.values() if node["type"] == "Pod"]
        last = {}
        for node in sorted(pods, key=lambda node: node["startedAt"] or ""):
            without_attempt = re.sub(r"\(\d+\)", "", node["name"])
            last[without_attempt] = node
        return [
            Attempt(_task_name(node), self._pod_name(node), node.get("phase", ""), _message(node))
            for node in last.values()
        ]

    def log(self, pod: str) -> Iterator[Event | str]:
        """Yields each line of a pod's log, as an event if it is one of cdnet's."""
        for line in self._lines(pod):
            event = None
            with suppress(ValueError, TypeError):  # the line was cut short
                event = Event.from_line(line)
            yield event or line

    def _lines(self, pod: str) -> Iterator[str]:
        """The host may be Kubeflow's UI or its API server, which serve logs at different paths."""
        yield from self.get("/k8s/pod/logs", podname=pod, podnamespace=self.metadata["namespace"], runid=self.run_id)
        for line in self.get(f"/apis/v1alpha1/runs/{self.run_id}/nodes/{pod}/log"):
            if not line.startswith('{"error_message"'):  # the API server sends its own errors with the status 200
                yield line

    def _pod_name(self, node: Object) -> str:
        if self.metadata.get("annotations", {}).get("workflows.argoproj.io/pod-name-format") == "v1":
            return node["id"]
        return f"{self.metadata['name']}-{node['templateName']}-{node['id'].rpartition('-')[2]}"


def _message(node: Object) -> str:
    """Returns how a pod ended or why it waits. From 2.18, Kubeflow appends the log's last lines, which are left out."""
    return re.sub(r"(?s)^(main: \w+ \(exit code \d+\)): .*\n.*", r"\1", node.get("message", ""))


def _task_name(node: Object) -> str:
    """Returns the task in a node's name, such as `WORKFLOW(0).root(0).survey(0).executor(2)`."""
    path = re.sub(r"\(.*?\)", "", node["name"])
    return path.removesuffix(".executor").rpartition(".")[2]
