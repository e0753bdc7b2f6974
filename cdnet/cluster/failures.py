"""Explains why a run on Kubeflow failed.

The API's own record of a run gives states, but no reason. The reason is in two other places:
the status of the Argo workflow says how each pod ended, and a pod's log holds cdnet's message or a traceback.
"""

import base64
import gzip
import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from cdnet.events import Event
from cdnet.wording import count

Get = Callable[..., Iterable[str]]
"""A function that takes a path on the server and a query, and yields the reply's lines unless the request fails."""

Object = dict[str, Any]

_PODS_SHOWN = 3
_LINES_SHOWN = 12
_KUBEFLOW_INFO_LINE = re.compile(r'I\d{4} \d\d:|time="[^"]+" level=info ')


def explain(run_id: str, get: Get) -> str:
    """Returns each failed task with its reason, or an empty string if the server does not give the run's workflow."""
    workflow = _workflow(run_id, get)
    if not workflow:
        return ""
    failed = _failed_pods(workflow["status"])
    lines = []
    for node in failed[:_PODS_SHOWN]:
        lines.append(f"The task {_task_name(node)} failed: {node.get('message', 'no reason was given')}")
        lines += [f"  {line}" for line in _reason_in_log(_log(run_id, workflow, node, get))]
    if len(failed) > _PODS_SHOWN:
        lines.append(f"{count(len(failed) - _PODS_SHOWN, 'more task')} failed.")
    return "\n".join(lines) or workflow["status"].get("message", "")


def _workflow(run_id: str, get: Get) -> Object | None:
    """Returns the run's Argo workflow, which only the v1beta1 API gives."""
    try:
        run = json.loads("".join(get(f"/apis/v1beta1/runs/{run_id}")))
        return json.loads(run["pipeline_runtime"]["workflow_manifest"])
    except (ValueError, KeyError):
        return None


def _failed_pods(status: Object) -> list[Object]:
    """Returns the workflow's node for each task whose last attempt failed, in the order in which the tasks started."""
    nodes = status.get("nodes", {})
    compressed = status.get("compressedNodes")  # Argo compresses the nodes of a large workflow
    if compressed:
        nodes = json.loads(gzip.decompress(base64.b64decode(compressed)))
    pods = [node for node in nodes.values() if node["type"] == "Pod"]
    last_attempts = {}
    for node in sorted(pods, key=lambda node: node["startedAt"] or ""):
        without_attempt = re.sub(r"\(\d+\)", "", node["name"])
        last_attempts[without_attempt] = node
    return [node for node in last_attempts.values() if node.get("phase") in ("Failed", "Error")]


def _task_name(node: Object) -> str:
    """Returns the task in a node's name, such as `WORKFLOW.root.tile.executor(2)` or `WORKFLOW.root.tile-driver`."""
    path = re.sub(r"\(.*?\)", "", node["name"])
    return path.removesuffix(".executor").rpartition(".")[2]


def _pod_name(workflow: Object, node: Object) -> str:
    metadata = workflow["metadata"]
    if metadata.get("annotations", {}).get("workflows.argoproj.io/pod-name-format") == "v1":
        return node["id"]
    return f"{metadata['name']}-{node['templateName']}-{node['id'].rpartition('-')[2]}"


def _log(run_id: str, workflow: Object, node: Object, get: Get) -> Iterable[str]:
    """Yields a pod's log. The host may be Kubeflow's UI or its API server, which serve logs at different paths."""
    pod = _pod_name(workflow, node)
    namespace = workflow["metadata"]["namespace"]
    yield from get("/k8s/pod/logs", podname=pod, podnamespace=namespace, runid=run_id)
    for line in get(f"/apis/v1alpha1/runs/{run_id}/nodes/{pod}/log"):
        if not line.startswith('{"error_message"'):  # the API server sends its own errors with the status 200
            yield line


def _reason_in_log(log: Iterable[str]) -> list[str]:
    """Returns cdnet's own message or, if the task crashed, the log's last lines."""
    message = ""
    last_lines = deque[str](maxlen=_LINES_SHOWN)
    for line in log:
        event = None
        with suppress(ValueError, TypeError):  # the line was cut short
            event = Event.from_line(line)
        if event and event.kind == "refusal":
            message = event.text
        elif not event and line.strip() and not _KUBEFLOW_INFO_LINE.match(line):
            last_lines.append(line.rstrip())
    return message.splitlines() or list(last_lines)
