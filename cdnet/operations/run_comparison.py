"""Two runs side by side: what differs between them, and whether one is better."""

from dataclasses import asdict
from typing import Any

import numpy as np

from cdnet.artifacts.scoring import probabilities_of
from cdnet.cohort.text import normalize_name
from cdnet.config.settings import flatten
from cdnet.errors import Refusal
from cdnet.graph.history import summary
from cdnet.graph.run import Run
from cdnet.statistics.classification import paired_difference
from cdnet.store import tables
from cdnet.store.uris import local_path


def compare(first: Run, second: Run) -> dict[str, Any]:
    """Each difference is the second run's score minus the first's, on the slides that both tested with one label."""
    first_rows = _test_rows(first)
    second_rows = _test_rows(second)
    before = _labels(first)
    after = _labels(second)
    shared = [name for name in first_rows if name in second_rows and before[name] == after[name]]
    patients = [second_rows[name]["patient_id"] for name in shared]

    differences = {}
    if shared and _classes(first_rows[shared[0]]) == _classes(second_rows[shared[0]]):
        classes = _classes(first_rows[shared[0]])
        labels = np.array([classes.index(after[name]) for name in shared])
        earlier = np.array([probabilities_of(first_rows[name]) for name in shared])
        later = np.array([probabilities_of(second_rows[name]) for name in shared])
        for metric in ("auc", "accuracy"):
            differences[metric] = asdict(paired_difference(labels, later, earlier, patients, metric))
    changed = _settings(second)
    return {
        "runs": [summary(first), summary(second)],
        "settings": {key: [value, changed[key]] for key, value in _settings(first).items() if value != changed[key]},
        "slides_added": sorted(after.keys() - before.keys()),
        "slides_removed": sorted(before.keys() - after.keys()),
        "labels_changed": sorted(name for name in before.keys() & after.keys() if before[name] != after[name]),
        "shared_test_patients": len(set(patients)),
        "differences": differences,
    }


def _settings(run: Run) -> dict[str, Any]:
    settings = dict(flatten(run.settings.model_dump(mode="json")))
    digests = [encoder["content"] for encoder in run.result().get("encoders", [])]
    return settings | {"encoder": digests or None}


def _labels(run: Run) -> dict[str, str]:
    return {slide.slide_id: normalize_name(slide.case.label) for slide in run.plan.slides if slide.case}


def _test_rows(run: Run) -> dict[str, dict[str, Any]]:
    uri = run.result().get("predictions")
    if not uri:
        raise Refusal(f"Run {run.plan.run_id} made no predictions to compare.")
    rows = tables.read_table(local_path(run.require_file(uri))).to_pylist()
    return {row["slide_id"]: row for row in rows if row["split"] == "test"}


def _classes(row: dict[str, Any]) -> list[str]:
    return sorted(normalize_name(column.removeprefix("p_")) for column in row if column.startswith("p_"))
