"""The runs that a store has seen, and how each stands."""

import calendar
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from cdnet.errors import Corrupt, Refusal
from cdnet.graph.plan import Plan, RunRecord
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.parallel import map_concurrently
from cdnet.store.storage import Storage
from cdnet.store.uris import absolute
from cdnet.wording import examples

_LIVE_SECONDS = 3 * 86_400
"""A task may queue long for a GPU, and a run that failed may be resumed."""
_LAST_STEPS = {
    "tile": "survey",
    "pretrain": "pretrain",
    "embed": "collect",
    "predict": "predict",
    "evaluate": "report",
    "run": "report",
}
"""Of version 0.1, which recorded neither a run's first step nor its end."""
PLACES = ("predictions", "model", "report", "table")
_SUMMARISED = ("work", "target", "metrics", "positive_class", "promotion")
_LISTED_AT_ONCE = 20
_FAILED = ".failed.json"
_RUN_ID = re.compile(r"\d{8}T\d{6}Z-[\w-]+")


class Sign(RunRecord):
    """That a task was at work at the time in its name, or why it failed then."""

    FORMAT = "sign"
    failure: str | None


@dataclass(frozen=True)
class Standing:
    state: Literal["finished", "failed", "unfinished"]
    """A run that was killed cannot be told from one that is running."""
    last_sign: float
    failure: str | None = None
    """The last one, even if a retry or another shard has been at work since."""


def leave_sign(run: Run, failure: str | None = None) -> None:
    name = f"runs/{run.plan.run_id}/signs/{time.time_ns()}{_FAILED if failure else '.json'}"
    run.store.storage.create(name, Sign(failure=failure).dump())


def started(run_id: str) -> float:
    return calendar.timegm(time.strptime(run_id.partition("-")[0], "%Y%m%dT%H%M%SZ"))


def is_of_a_study(run_id: str) -> bool:
    """Such a run's id is the study's, followed by its own name."""
    return run_id.count("-") > 1


def _is_member(run_id: str, study_id: str) -> bool:
    return run_id.startswith(f"{study_id}-")


def standing(run: Run) -> Standing:
    storage = run.store.storage
    signs = storage.children(folder := f"runs/{run.plan.run_id}/signs")
    newest, failed = max(signs, default=None), max((name for name in signs if name.endswith(_FAILED)), default=None)
    last_sign = int(newest.partition(".")[0]) / 1e9 if newest else started(run.plan.run_id)
    if run.finished or (not run.receipts("cohort") and run.receipts(_LAST_STEPS.get(run.plan.goal, "end"))):
        return Standing("finished", last_sign)
    data = storage.read(f"{folder}/{failed}") if failed else None
    failure = Sign.parse(data, storage.uri(f"{folder}/{failed}")).failure if data else None
    return Standing("failed" if failure and failed == newest else "unfinished", last_sign, failure)


def summary(run: Run) -> dict[str, Any]:
    result, seconds = run.result(), run.seconds()
    described = {
        "run": run.plan.run_id,
        "command": run.plan.goal,
        "project": run.plan.project,
        **asdict(standing(run)),
        "n_slides": len(run.plan.slides),
        "seconds": seconds,
        "total_seconds": sum(seconds.values()) + sum(sum(member.seconds().values()) for member in _members(run)),
    }
    described |= {name: result[name] for name in _SUMMARISED if name in result}
    if promotion := result.get("promotion"):
        promotion["in_use"] = run.here(promotion["in_use"])
    return described | {name: run.here(result[name]) for name in PLACES if name in result}


def _members(run: Run) -> Iterator[Run]:
    ids = run_ids(run.store.storage) if run.plan.goal == "study" else []
    return runs(run.store.storage, (name for name in ids if _is_member(name, run.plan.run_id)))


def leave_summary(run: Run) -> None:
    """Of a finished run, so that a listing need not read its plan and receipts, which grow with the cohort."""
    run.record("summary", TaskResult(results={"store": run.plan.store, "summary": summary(run)}))


def summaries(storage: Storage, warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Newest first."""

    def of(run_id: str) -> dict[str, Any] | None:
        left = TaskResult.recall(storage, f"runs/{run_id}/summary-0.json")
        if left and left.results["store"] == absolute(storage.uri()):
            return left.results["summary"]
        try:
            return next(map(summary, runs(storage, [run_id])), None)
        except Corrupt as error:
            warn(f"Run {run_id} is not listed. {str(error).removesuffix(RunRecord.REMEDY)}")
            return None

    ids = run_ids(storage)
    for first in range(0, len(ids), _LISTED_AT_ONCE):
        yield from filter(None, map_concurrently(of, ids[first : first + _LISTED_AT_ONCE]))


def run_ids(storage: Storage) -> list[str]:
    """Newest first."""
    return sorted(filter(_RUN_ID.fullmatch, storage.children("runs")), reverse=True)


def runs(storage: Storage, ids: Iterable[str]) -> Iterator[Run]:
    """To read, from a store that may have been moved since."""
    for run_id in ids:
        if data := storage.read(name := f"runs/{run_id}/plan.json"):
            plan = Plan.parse(data, storage.uri(name))
            yield Run(
                plan.model_copy(update={"store": absolute(storage.uri())}), lambda _: None, first_store=plan.store
            )


def find_run(storage: Storage, name: str) -> Run:
    """By its id, or by the start or the end of it."""
    ids = [found for found in run_ids(storage) if name and (found.startswith(name) or found.endswith(name))]
    ids = [found for found in ids if not any(_is_member(found, other) for other in ids)]
    ids = [name] if name in ids else ids
    if len(ids) > 1:
        raise Refusal(f"{name} fits several runs: {examples(ids)}")
    if not (run := next(runs(storage, ids), None)):
        raise Refusal(f"The store {storage.uri()} has no run {name!r}. `cdnet runs` lists them.")
    return run


def live_runs(storage: Storage) -> list[str]:
    """The ids of those that may yet need what they have made."""
    unended = (run_id for run_id in run_ids(storage) if storage.size(f"runs/{run_id}/end-0.json") is None)
    standings = {run.plan.run_id: standing(run) for run in runs(storage, unended)}
    now = time.time()
    return [name for name, at in standings.items() if at.state != "finished" and now - at.last_sign < _LIVE_SECONDS]
