"""Explains why a run on Kubeflow failed: how each pod ended, what its log says, and what to do."""

import re
from collections import deque
from collections.abc import Iterable

from cdnet.cluster.remedies import remedies
from cdnet.cluster.workflow import Get, Workflow
from cdnet.events import Event
from cdnet.wording import count

_PODS_SHOWN = 3
_LINES_SHOWN = 12
_ROUTINE_LINE = re.compile(
    r"I\d{4} \d\d:"  # Kubeflow's launcher
    r"|\[KFP Executor [^]]* INFO\]"
    r"|time=\S+ level=(INFO|info) "  # Argo 4, and Argo 3
    r"|([EF]\d{4} .*|Error): exit status \d+$"  # Both repeat that the task's command failed.
)
_CONTINUATION = re.compile(r"[\s{}]")
"""How a further line of a routine message starts. Kubeflow logs each task's inputs and outputs as indented JSON."""


def explain(run_id: str, get: Get) -> str:
    """Returns each failed task with its reason, or an empty string if the server does not give the run's workflow."""
    workflow = Workflow.of(run_id, get)
    if not workflow:
        return ""
    if workflow.was_terminated:
        return "Someone terminated it in Kubeflow."
    failed = [attempt for attempt in workflow.last_attempts() if attempt.phase in ("Failed", "Error")]
    lines = []
    for attempt in failed[:_PODS_SHOWN]:
        logged = _reason_in_log(workflow.log(attempt.pod))  # which says how a TrainJob's pods ended
        advice = remedies("\n".join([attempt.message, *logged]))
        lines.append(f"The task {attempt.task} failed: {attempt.message or 'no reason was given'}")
        lines += [f"  {line}" for line in logged + advice]
    if len(failed) > _PODS_SHOWN:
        lines.append(f"{count(len(failed) - _PODS_SHOWN, 'more task')} failed.")
    return "\n".join(lines) or workflow.status.get("message", "")


def _reason_in_log(log: Iterable[Event | str]) -> list[str]:
    """Returns cdnet's own message or, if the task crashed, the log's last lines."""
    message = ""
    last_lines = deque[str](maxlen=_LINES_SHOWN)
    is_routine = False
    for line in log:
        if isinstance(line, Event):
            if line.kind == "refusal":
                message = line.text
            continue
        if not _CONTINUATION.match(line):
            is_routine = bool(_ROUTINE_LINE.match(line))
        if line.strip() and not is_routine:
            last_lines.append(line.rstrip())
    return message.splitlines() or list(last_lines)
