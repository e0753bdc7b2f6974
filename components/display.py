"""A run's results, as the artifacts that Kubeflow's pages show."""

import html
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from kfp import dsl

from cdnet.store.tables import read_table
from cdnet.store.uris import local_path

_MOST_THRESHOLDS = 200
_PREFIXES = {
    "metrics": "",
    "validation_metrics": "validation_",
    "clinical_alone": "clinical_alone_",
    "colour_alone": "colour_alone_",
}


def each_target(result: dict[str, Any]) -> list[dict[str, Any]]:
    return list(result["targets"].values()) if "targets" in result else [result]


def show_results(
    result: dict[str, Any], metrics: dsl.Metrics, charts: dsl.ClassificationMetrics, page: dsl.HTML
) -> None:
    """Shows a finished evaluation. Kubeflow has room for one set of charts, which goes to the first target."""
    first = each_target(result)[0]
    show_metrics(result, metrics)
    show_charts(first["predictions"], charts, first["positive_class"])
    if "targets" in result:
        Path(page.path).write_text(_one_page(result["targets"]), encoding="utf-8")
    else:
        show_file(result["report"], page)


def _one_page(targets: dict[str, Any]) -> str:
    """Returns a page that holds each target's report under its name."""
    parts = ['<!doctype html><meta charset="utf-8"><title>Reports</title>']
    for name, own in targets.items():
        report = html.escape(local_path(own["report"]).read_text(encoding="utf-8"))
        frame = f'<iframe style="width: 100%; height: 90vh; border: 0" srcdoc="{report}"></iframe>'
        parts.append(f"<details><summary>{html.escape(name)}</summary>{frame}</details>")
    return "\n".join(parts)


def show_file(uri: str, artifact: dsl.Artifact) -> None:
    shutil.copyfile(local_path(uri), artifact.path)


def show_metrics(result: dict[str, Any], metrics: dsl.Metrics) -> None:
    for own in each_target(result):
        _show_scores(own, metrics, "" if own is result else f"{own['target']}_")
    for name, number in result.get("slide_counts", {}).items():  # A run on stored features tiles nothing.
        metrics.log_metric(name if name == "tiles" else f"slides_{name}", number)


def _show_scores(result: dict[str, Any], metrics: dsl.Metrics, target: str) -> None:
    """`target` goes in front of every name."""
    for key, prefix in _PREFIXES.items():
        for name, estimate in result.get(key, {}).items():
            for part, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
                if estimate[part] is not None:
                    metrics.log_metric(target + prefix + name + suffix, estimate[part])
    if positive := result.get("positive_class"):
        metrics.metadata[f"{target}positive_class"] = positive


def show_charts(predictions: str, charts: dsl.ClassificationMetrics, positive: str | None = None) -> None:
    """Charts the test slides. Kubeflow draws one ROC curve: the positive class's, or that of all classes pooled.

    If neither of two classes is positive, either one's curve has the same area, and the last is drawn.
    Kubeflow has no chart for numbers or survival.
    """
    table = read_table(local_path(predictions))
    classes = [name.removeprefix("p_") for name in table.column_names if name.startswith("p_")]
    if not classes:  # Kubeflow has no chart for numbers or survival.
        return
    tested = [row for row in table.to_pylist() if row["split"] == "test"]
    pairs = Counter((row["label"], row["predicted"]) for row in tested)
    charts.log_confusion_matrix(classes, [[pairs[label, predicted] for predicted in classes] for label in classes])

    shown = [positive or classes[-1]] if len(classes) == 2 else classes
    scores = np.array([row[f"p_{name}"] for row in tested for name in shown])
    truth = np.array([row["label"] == name for row in tested for name in shown], bool)
    if truth.any() and not truth.all():
        thresholds = np.unique(scores)[:: math.ceil(len(scores) / _MOST_THRESHOLDS)]
        for threshold in [np.nextafter(scores.max(), 2), *thresholds[::-1]]:
            called = scores >= threshold
            charts.log_roc_data_point(float(called[~truth].mean()), float(called[truth].mean()), float(threshold))
