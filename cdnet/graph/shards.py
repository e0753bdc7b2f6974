"""Sharing a stage's slides among its tasks, so that all take about as long."""

import heapq
from collections.abc import Mapping

from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run


def balance(work: Mapping[str, int], count: int) -> list[list[str]]:
    """Divides the names into `count` shards. The largest goes first, and each goes to the shard with least work."""
    shards: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for name in sorted(work, key=work.__getitem__, reverse=True):
        load, number = loads[0]
        shards[number].append(name)
        heapq.heapreplace(loads, (load + work[name], number))
    return shards


def assign(run: Run, stage: str, work_left: Mapping[str, int]) -> list[list[str]]:
    """Records the slide ids of each shard, and returns them. A retried task gets the first assignment again."""
    work = {slide.slide_id: work_left.get(slide.slide_id, 0) for slide in run.plan.slides}
    run.record(f"{stage}-shards", TaskResult(results={"shards": balance(work, run.plan.shards)}))
    return run.output(f"{stage}-shards")["shards"]


def slides_of(run: Run, stage: str, number: int) -> list[PlannedSlide]:
    """Returns a shard's slides as they were assigned. Without an assignment, they are shared out by file size."""
    assignment = run.recorded(f"{stage}-shards")
    if assignment:
        by_id = {slide.slide_id: slide for slide in run.plan.slides}
        return [by_id[slide_id] for slide_id in assignment.results["shards"][number]]
    largest_first = sorted(run.plan.slides, key=lambda slide: slide.size, reverse=True)
    return largest_first[number :: run.plan.shards]
