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
from cdnet.mil.statistics import paired_difference
from cdnet.store import tables
from cdnet.store.uris import local_path


def compare(first: Run, second: Run) -> dict[str, Any]:
    """Differences are the second less the first, on the slides that both tested under the same label."""
    one, two = _tested(first), _tested(second)
    settings = [dict(flatten(run.settings.model_dump(mode="json"))) for run in (first, second)]
    for values, run in zip(settings, (first, second), strict=True):
        values["encoder"] = [found["content"] for found in run.result().get("encoders", [])] or None
    before, after = (
        {s.slide_id: normalize_name(s.case.label) for s in run.plan.slides if s.case} for run in (first, second)
    )
    shared = [name for name in one if name in two and before[name] == after[name]]
    patients = [two[name]["patient_id"] for name in shared]

    differences = {}
    if shared and (classes := _classes(one[shared[0]])) == _classes(two[shared[0]]):
        labels = np.array([classes.index(after[name]) for name in shared])
        later, earlier = (np.array([probabilities_of(rows[name]) for name in shared]) for rows in (two, one))
        for metric in ("auc", "accuracy"):
            differences[metric] = asdict(paired_difference(labels, later, earlier, patients, metric))
    return {
        "runs": [summary(first), summary(second)],
        "settings": {key: [value, settings[1][key]] for key, value in settings[0].items() if value != settings[1][key]},
        "slides_added": sorted(after.keys() - before.keys()),
        "slides_removed": sorted(before.keys() - after.keys()),
        "labels_changed": sorted(name for name in before.keys() & after.keys() if before[name] != after[name]),
        "shared_test_patients": len(set(patients)),
        "differences": differences,
    }


def _tested(run: Run) -> dict[str, dict[str, Any]]:
    if not (uri := run.result().get("predictions")):
        raise Refusal(f"Run {run.plan.run_id} made no predictions to compare.")
    rows = tables.read_table(local_path(run.require_file(uri))).to_pylist()
    return {row["slide_id"]: row for row in rows if row["split"] == "test"}


def _classes(row: dict[str, Any]) -> list[str]:
    return sorted(normalize_name(column[2:]) for column in row if column.startswith("p_"))
