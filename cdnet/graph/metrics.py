"""What a run looks like to Prometheus."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from cdnet.graph.order import STAGES
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import load_stage
from cdnet.tasks import TASKS

_GAUGES = {
    "last_start_timestamp_seconds": ("When a run last began.", ()),
    "last_success_timestamp_seconds": ("When a run last finished.", ()),
    "last_failure_timestamp_seconds": ("When a task last failed.", ()),
    "run_interval_seconds": ("The longest gap between scheduled runs.", ()),
    "progress_ratio": ("How far the task that reported last has come.", ("stage",)),
    "progress_per_second": ("The rate of the task that reported last.", ("stage", "unit")),
    "stage_items": ("Outputs that a stage computed or found cached, and slides that failed.", ("stage", "outcome")),
    "stage_duration_seconds": ("How long a stage's slowest shard took.", ("stage",)),
    "stage_per_second": ("The rate of all of a stage's shards, when there was last work to do.", ("stage", "unit")),
    "slides": ("Slides by how they ended.", ("status",)),
    "tiles": ("Tiles on all slides.", ()),
    "pretrain_loss": ("The latest loss of pre-training.", ()),
    "test_score": ("The task's headline metrics on test slides, and the ends of their 95% CIs.", ("metric", "part")),
    "validation_score": ("The same on validation slides.", ("metric", "part")),
    "promotion_refused": ("1 if the gate refused the last run's model.", ()),
    "labels_changed_ratio": ("The share of the known labels that differ in the last run.", ()),
}
_OUTCOMES = ("computed", "cached", "failed")


def gauge(name: str, values: float | Mapping[Any, float]) -> Metric:
    """`values` is the one value, or the value for each tuple of labels."""
    meaning, labels = _GAUGES[name]
    metric = GaugeMetricFamily(f"cdnet_{name}", meaning, labels=labels)
    by_labels = values if isinstance(values, Mapping) else {(): values}
    for key, value in by_labels.items():
        metric.add_metric(key, value)
    return metric


def progress_gauges(stage: str, ratio: float, per_second: float, figures: Mapping[str, float]) -> Iterator[Metric]:
    yield gauge("progress_ratio", {(stage,): ratio})
    yield gauge("progress_per_second", {(stage, _unit(stage)): figures.get("tiles_per_second", per_second)})
    if "loss" in figures:
        yield gauge("pretrain_loss", figures["loss"])


def result_gauges(run: Run) -> Iterator[Metric]:
    """Yields all that the run has done so far, in any of its tasks."""
    by_step = run.task_results()
    rates = {(step, _unit(step)): _rate(results) for step, results in by_step.items()}
    yield gauge("progress_ratio", {(step,): 1 for step in by_step})
    yield gauge("progress_per_second", dict.fromkeys(rates, 0))
    yield gauge("stage_per_second", {key: rate for key, rate in rates.items() if rate})
    yield gauge("stage_duration_seconds", {(step,): seconds for step, seconds in run.seconds().items()})
    for task in by_step.get("pretrain", ()):
        if "loss" in task.figures:
            yield gauge("pretrain_loss", task.figures["loss"])
    if hours := run.settings.monitoring.every_hours:
        yield gauge("run_interval_seconds", hours * 3600)

    result = run.result()
    items = {(step, kind): work[kind] for step, work in result["work"].items() for kind in _OUTCOMES if kind in work}
    yield gauge("stage_items", items)
    if slides := result.get("slide_counts"):
        yield gauge("slides", {(status,): number for status, number in slides.items() if status != "tiles"})
        yield gauge("tiles", slides["tiles"])
    for key, name in (("metrics", "test_score"), ("validation_metrics", "validation_score")):
        if key in result and not run.plan.is_part_of_study:
            scores = {
                (metric, part): math.nan if value is None else value
                for metric in TASKS[run.settings.task.kind].HEADLINE
                for part, value in result[key][metric].items()
            }
            yield gauge(name, scores)
    if promotion := result.get("promotion"):
        yield gauge("promotion_refused", promotion["action"] == "refused")
        yield gauge("labels_changed_ratio", promotion["labels_changed"])


def _unit(step: str) -> str:
    return load_stage(step).unit if step in STAGES else "items"


def _rate(shards: Sequence[TaskResult]) -> float:
    """Returns the items that all the shards together did in a second."""
    return sum(
        shard.figures.get("tiles_per_second", shard.figures.get("done", 0) / shard.seconds)
        for shard in shards
        if shard.seconds
    )
