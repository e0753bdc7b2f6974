"""A run's results, as the artifacts that Kubeflow's pages show."""

import math
import shutil
from collections import Counter
from typing import Any

import numpy as np
from kfp import dsl

from cdnet.store.tables import read_table
from cdnet.store.uris import local_path

_MOST_THRESHOLDS = 200
_PREFIXES = {"metrics": "", "validation_metrics": "validation_", "clinical_alone": "clinical_alone_"}


def show_file(uri: str, artifact: dsl.Artifact) -> None:
    shutil.copyfile(local_path(uri), artifact.path)


def show_metrics(result: dict[str, Any], metrics: dsl.Metrics) -> None:
    for key, prefix in _PREFIXES.items():
        for name, estimate in result.get(key, {}).items():
            for part, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
                if estimate[part] is not None:
                    metrics.log_metric(prefix + name + suffix, estimate[part])
    if positive := result.get("positive_class"):
        metrics.metadata["positive_class"] = positive
    for name, number in result["slide_counts"].items():
        metrics.log_metric(name if name == "tiles" else f"slides_{name}", number)


def show_charts(predictions: str, charts: dsl.ClassificationMetrics, positive: str | None = None) -> None:
    """Charts the test slides. Kubeflow draws one ROC curve: the positive class's, or that of all classes pooled.

    If neither of two classes is positive, either one's curve has the same area, and the last is drawn.
    Kubeflow has no chart for numbers or survival.
    """
    table = read_table(local_path(predictions))
    classes = [name.removeprefix("p_") for name in table.column_names if name.startswith("p_")]
    if not classes:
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
