"""The runs that a store has seen, and the state of each."""

import calendar
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from cdnet.cohort.text import normalize_column
from cdnet.errors import Corrupt, Refusal
from cdnet.graph.plan import Plan, RunRecord
from cdnet.graph.results import TaskResult
from cdnet.graph.run import PLANNING, Run
from cdnet.parallel import map_concurrently
from cdnet.store.storage import Storage
from cdnet.store.uris import absolute
from cdnet.tasks import TASKS
from cdnet.wording import examples

LIVE_DAYS = 3
"""How long an unfinished run counts as live after its last heartbeat. A task may wait long for a GPU."""
OUTPUT_URIS = ("predictions", "model", "report", "table")
"""The outputs that a summary locates."""

_LAST_STEPS_OF_0_1 = {"tile": "survey", "pretrain": "pretrain", "embed": "collect", "predict": "predict"}
"""Version 0.1 recorded neither a run's planning nor its end. Its other commands ended with the report."""
_SCORES = ("task", "metrics", "validation_metrics", "test_edits", "positive_class")
_SUMMARISED = ("work", "target", *_SCORES, "promotion", "chosen")
_LISTED_AT_ONCE = 20
_FAILED = ".failed.json"
_RUN_ID = re.compile(r"\d{8}T\d{6}Z-[\w-]+")


class Heartbeat(RunRecord):
    """Shows that a task was at work at the time in the file's name, or why it failed then."""

    FORMAT = "sign"
    failure: str | None


@dataclass(frozen=True)
class RunStatus:
    state: Literal["finished", "failed", "unfinished"]
    """A run that was killed cannot be told from one that is running."""
    last_sign: float
    """The time of its last heartbeat."""
    failure: str | None = None
    """The last failure, even if a retry or another shard has been at work since."""


def write_heartbeat(run: Run, failure: str | None = None) -> None:
    suffix = _FAILED if failure else ".json"
    run.store.storage.create(f"{run.folder}/signs/{time.time_ns()}{suffix}", Heartbeat(failure=failure).dump())


def start_time(run_id: str) -> float:
    return calendar.timegm(time.strptime(run_id.partition("-")[0], "%Y%m%dT%H%M%SZ"))


def status(run: Run) -> RunStatus:
    storage = run.store.storage
    folder = f"{run.folder}/signs"
    heartbeats = storage.children(folder)
    last_time = int(heartbeats[-1].partition(".")[0]) / 1e9 if heartbeats else start_time(run.plan.run_id)
    if run.finished or _finished_in_0_1(run):
        return RunStatus("finished", last_time)
    failures = [name for name in heartbeats if name.endswith(_FAILED)]
    data = storage.read(f"{folder}/{failures[-1]}") if failures else None
    if not data:
        return RunStatus("unfinished", last_time)
    failure = Heartbeat.parse(data, storage.uri(f"{folder}/{failures[-1]}")).failure
    return RunStatus("failed" if failures[-1] == heartbeats[-1] else "unfinished", last_time, failure)


def _finished_in_0_1(run: Run) -> bool:
    return not run.recorded(PLANNING) and bool(run.recorded(_LAST_STEPS_OF_0_1.get(run.plan.goal, "report")))


def summary(run: Run) -> dict[str, Any]:
    """Returns what `cdnet runs` shows of a run."""
    result = run.result()
    seconds = run.seconds()
    started = children(run)
    children_seconds = sum(sum(child.seconds().values()) for child in started)
    described = {
        "run": run.plan.run_id,
        "command": run.plan.goal,
        "project": run.plan.project,
        **asdict(status(run)),
        "n_slides": len(run.plan.slides),
        "seconds": seconds,
        "total_seconds": sum(seconds.values()) + children_seconds,
    }
    described |= {name: result[name] for name in _SUMMARISED if name in result}
    described |= {name: run.relocate(result[name]) for name in OUTPUT_URIS if name in result}
    if promotion := result.get("promotion"):
        described["promotion"] = promotion | {"in_use": run.relocate(promotion["in_use"])}
    if run.plan.targets:
        by_target = {child.plan.target: child for child in started}
        names = [target.name for target in run.plan.targets]
        described["target"] = ", ".join(names)
        described["targets"] = {name: summary(by_target[name]) for name in names if name in by_target}
    return described


def headline_metrics(summarised: dict[str, Any]) -> tuple[str, ...]:
    """Returns the names of the headline metrics in a run's summary. A run of 0.3.0 or earlier names no task."""
    return TASKS[summarised.get("task", "classification")].HEADLINE if "metrics" in summarised else ()


def children(run: Run) -> list[Run]:
    """Returns the child runs that a study, or a run with several targets, has started so far."""
    if run.plan.goal != "study" and not run.plan.targets:
        return []
    storage = run.store.storage
    return list(runs(storage, [name for name in run_ids(storage) if is_child(name, run.plan.run_id)]))


def is_child(run_id: str, parent_id: str) -> bool:
    return run_id.startswith(f"{parent_id}-")


def run_of_target(run: Run, target: str | None) -> Run:
    """Returns the run that trained this target's model: the run itself, or a child if it has several targets."""
    names = run.settings.cohort.targets
    if target and normalize_column(target) not in map(normalize_column, names):
        raise Refusal(f"The target of run {run.plan.run_id} is {' or '.join(names)}, not {target}.")
    if not run.plan.targets:
        return run
    if not target:
        raise Refusal(f"Run {run.plan.run_id} has several targets. Choose one with --target: {examples(names, 10)}")
    for child in children(run):
        if normalize_column(child.settings.cohort.target) == normalize_column(target):
            return child
    raise Refusal(f"Run {run.plan.run_id} trained no model for {target}.")


def write_summary(run: Run) -> None:
    """Stores a finished run's summary, so that a listing need not read records that grow with the cohort."""
    run.record("summary", TaskResult(results={"store": run.plan.store, "summary": summary(run)}))


def summaries(storage: Storage, warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yields the summary of every run, newest first."""

    def summary_of(run_id: str) -> dict[str, Any] | None:
        stored = TaskResult.recall(storage, f"runs/{run_id}/summary-0.json")
        if stored and stored.results["store"] == absolute(storage.uri()):
            return stored.results["summary"]
        try:
            return next(map(summary, runs(storage, [run_id])), None)
        except Corrupt as error:
            warn(f"Run {run_id} is not listed. {str(error).removesuffix(RunRecord.REMEDY)}")
            return None

    ids = run_ids(storage)
    for first in range(0, len(ids), _LISTED_AT_ONCE):
        yield from filter(None, map_concurrently(summary_of, ids[first : first + _LISTED_AT_ONCE]))


def run_ids(storage: Storage) -> list[str]:
    """Returns the id of every run, newest first."""
    return sorted(filter(_RUN_ID.fullmatch, storage.children("runs")), reverse=True)


def runs(storage: Storage, ids: Iterable[str]) -> Iterator[Run]:
    """Opens past runs for reading. The store may have been moved since they ran."""
    for run_id in ids:
        name = f"runs/{run_id}/plan.json"
        if data := storage.read(name):
            plan = Plan.parse(data, storage.uri(name))
            here = plan.model_copy(update={"store": absolute(storage.uri())})
            yield Run(here, lambda _: None, first_store=plan.store)


def find_run(storage: Storage, name: str) -> Run:
    """Finds a run by its id, or by the start or the end of its id. A parent is preferred to its children."""
    fitting = [run_id for run_id in run_ids(storage) if name and (run_id.startswith(name) or run_id.endswith(name))]
    ids = [run_id for run_id in fitting if not any(is_child(run_id, other) for other in fitting)]
    if name in ids:
        ids = [name]
    if len(ids) > 1:
        raise Refusal(f"{name} fits several runs: {examples(ids)}")
    run = next(runs(storage, ids), None)
    if not run:
        raise Refusal(f"The store {storage.uri()} has no run {name!r}. `cdnet runs` lists them.")
    return run


def live_runs(storage: Storage) -> list[str]:
    """Returns the ids of the runs that may still need what they have made."""
    without_end = [run_id for run_id in run_ids(storage) if storage.size(f"runs/{run_id}/end-0.json") is None]
    live = []
    for run in runs(storage, without_end):
        found = status(run)
        if found.state != "finished" and time.time() - found.last_sign < LIVE_DAYS * 86_400:
            live.append(run.plan.run_id)
    return live
