"""Two runs side by side: what differs between them, and whether one is better."""

from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cdnet.artifacts.scoring import rows_for
from cdnet.cohort.text import normalize_name
from cdnet.config.settings import flatten
from cdnet.errors import Refusal
from cdnet.graph.history import summary
from cdnet.graph.run import Run
from cdnet.store import tables
from cdnet.store.uris import local_path
from cdnet.tasks import TASKS
from cdnet.tasks.base import Task


def compare(first: Run, second: Run) -> dict[str, Any]:
    """Each difference is the second run's score minus the first's, on the slides that both tested with one label."""
    earlier, later = _test_rows(first), _test_rows(second)
    before = _labels(first)
    after = _labels(second)
    tested_before = set(earlier["slide_id"].to_pylist())
    shared = [name for name in later["slide_id"].to_pylist() if name in tested_before and before[name] == after[name]]
    earlier, later = (rows_for(table, shared) for table in (earlier, later))

    differences = {}
    old_task, task = _task(first, earlier), _task(second, later)
    if shared and task.asks_the_same(old_task):
        for metric in task.HEADLINE:
            differences[metric] = asdict(task.sample(later).minus(old_task.sample(earlier), metric))
    changed = settings_of(second)
    return {
        "runs": [summary(first), summary(second)],
        "settings": {key: [value, changed[key]] for key, value in settings_of(first).items() if value != changed[key]},
        "slides_added": sorted(after.keys() - before.keys()),
        "slides_removed": sorted(before.keys() - after.keys()),
        "labels_changed": sorted(name for name in before.keys() & after.keys() if before[name] != after[name]),
        "shared_test_patients": len(later["patient_id"].unique()),
        "differences": differences,
    }


def settings_of(run: Run) -> dict[str, Any]:
    settings = dict(flatten(run.settings.model_dump(mode="json")))
    digests = [encoder["content"] for encoder in run.result().get("encoders", [])]
    return settings | {"encoder": digests or None}


def _labels(run: Run) -> dict[str, str]:
    return {slide.slide_id: normalize_name(slide.case.label) for slide in run.plan.slides if slide.case}


def _test_rows(run: Run) -> pa.Table:
    uri = run.result().get("predictions")
    if run.plan.targets:
        raise Refusal(f"Run {run.plan.run_id} has several targets. Name one's own run, which `cdnet runs` lists.")
    if not uri:
        raise Refusal(f"Run {run.plan.run_id} made no predictions to compare.")
    return tables.read_table(local_path(run.require_file(uri))).filter(pc.field("split") == "test")


def _task(run: Run, predictions: pa.Table) -> Task:
    """Returns as much of the run's task as its headline metrics need. Its model may be gone."""
    settings = run.settings.task
    columns = predictions.column_names
    return TASKS[settings.kind]([name.removeprefix("p_") for name in columns if name.startswith("p_")], settings)
