"""What a run looks like to Prometheus."""

import math
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from cdnet.graph.history import is_of_a_study
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run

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
    "test_score": ("AUC and accuracy on test slides, and the ends of their 95% intervals.", ("metric", "part")),
    "promotion_refused": ("1 if the gate refused the last run's model.", ()),
    "labels_changed_ratio": ("The share of the known labels that differ in the last run.", ()),
}
_UNITS = {"tile": "slides", "pack": "tiles", "pretrain": "tiles", "embed": "tiles", "evaluate": "epochs"}


def gauge(name: str, values: float | Mapping[tuple[str, ...], float]) -> Metric:
    """`values` is the one value, or the value for each tuple of labels."""
    meaning, labels = _GAUGES[name]
    metric = GaugeMetricFamily(f"cdnet_{name}", meaning, labels=labels)
    for key, value in (values if isinstance(values, Mapping) else {(): values}).items():
        metric.add_metric(key, value)
    return metric


def of_progress(stage: str, ratio: float, per_second: float, figures: Mapping[str, float]) -> Iterator[Metric]:
    yield gauge("progress_ratio", {(stage,): ratio})
    yield gauge(
        "progress_per_second", {(stage, _UNITS.get(stage, "items")): figures.get("tiles_per_second", per_second)}
    )
    if "loss" in figures:
        yield gauge("pretrain_loss", figures["loss"])


def of_receipts(run: Run) -> Iterator[Metric]:
    """All that the run has done so far, in any of its tasks."""
    result, receipts = run.result(), run.all_receipts()
    yield gauge("progress_ratio", {(step,): 1 for step in receipts})
    yield gauge("progress_per_second", {(step, _UNITS[step]): 0 for step in receipts if step in _UNITS})
    yield gauge("stage_duration_seconds", {(step,): seconds for step, seconds in run.seconds().items()})
    counts = {(step, what): n for step, work in result["work"].items() for what, n in work.items()}
    yield gauge("stage_items", {key: n for key, n in counts.items() if key[1] in ("computed", "cached", "failed")})
    rates = {(step, unit): _rate(receipts.get(step, ())) for step, unit in _UNITS.items()}
    yield gauge("stage_per_second", {key: rate for key, rate in rates.items() if rate})
    yield from (gauge("pretrain_loss", r.figures["loss"]) for r in receipts.get("pretrain", ()) if "loss" in r.figures)
    if hours := run.settings.monitoring.every_hours:
        yield gauge("run_interval_seconds", hours * 3600)
    if slides := result.get("slide_counts"):
        yield gauge("slides", {(status,): n for status, n in slides.items() if status != "tiles"})
        yield gauge("tiles", slides["tiles"])
    if (metrics := result.get("metrics")) and not is_of_a_study(run.plan.run_id):
        scores = {(name, part): value for name in ("auc", "accuracy") for part, value in metrics[name].items()}
        yield gauge("test_score", {key: math.nan if value is None else value for key, value in scores.items()})
    if promotion := result.get("promotion"):
        yield gauge("promotion_refused", promotion["action"] == "refused")
        yield gauge("labels_changed_ratio", promotion["labels_changed"])


def _rate(receipts: Sequence[TaskResult]) -> float:
    return sum(r.figures.get("tiles_per_second", r.figures.get("done", 0) / r.seconds) for r in receipts if r.seconds)
