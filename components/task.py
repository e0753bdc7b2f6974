"""What every component does around its stage: it opens the plan, and reports through the task's log."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.executors import remote
from cdnet.graph.monitor import monitored
from cdnet.graph.run import Run
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.startup import collect_garbage_seldom, let_waiting_threads_sleep
from cdnet.store.copies import with_uris


def start(request: Request) -> str:
    """Stores a run's plan, and returns it as a parameter for the later tasks."""
    return encode(prepare(request, log_event).uri)


def run_stage(stage: str, plan: str) -> list[str]:
    """Runs a stage, and returns the items for the loop that follows it, if one does."""
    with running(plan) as run:
        remote.run_stage(run, stage)
        return [_as_item(task) for task in remote.list_next_tasks(run, stage)]


def run_shard(stage: str, shard: str) -> None:
    plan, _, number = shard.rpartition("#")
    with running(plan) as run:
        remote.run_stage(run, stage, int(number))


def list_tasks(stage: str, plan: str) -> list[str]:
    with running(plan) as run:
        return [_as_item(task) for task in remote.list_tasks(run, stage)]


def finish(plan: str) -> Run:
    """Runs whatever needed no task of its own, which ends the run."""
    with running(plan) as run:
        remote.run_stage(run, run.plan.stages[-1])
    return run


def _as_item(task: remote.WorkerTask) -> str:
    """Spells a task as PLAN or PLAN#SHARD. Under `kfp.local`, a loop's task can be given no other task's output."""
    return encode(task.plan) if task.shard is None else f"{encode(task.plan)}#{task.shard}"


def encode(uri: str) -> str:
    """Spells a plan's URI as a parameter. `kfp.local` rewrites any `python3` in one, and Kubeflow expands braces."""
    return quote(uri).replace("python3", "python%33")


def log_event(event: Event) -> None:
    os.write(sys.stdout.fileno(), f"{event.as_line()}\n".encode())


@contextmanager
def reporting() -> Iterator[None]:
    """Logs warnings as events, and makes a refusal fail the task with its message and no traceback."""
    collect_garbage_seldom()
    let_waiting_threads_sleep()
    warnings.showwarning = _log_warning
    try:
        yield
    except (Refusal, OSError) as error:
        log_event(Event("refusal", with_uris(str(error))))
        raise SystemExit(1) from None


@contextmanager
def running(plan: str) -> Iterator[Run]:
    with reporting():
        run = Run.open(unquote(plan), log_event)
        with monitored(run):
            yield run


def _log_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if category is UserWarning:
        log_event(Event("warning", str(message)))
