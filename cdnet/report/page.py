"""Lays out what a run found."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from cdnet.events import count
from cdnet.mil.statistics import roc_curve

Rows = list[dict[str, Any]]

_MOST_ROWS = 500
_HEALTH = {
    "loss": "Loss",
    "teacher_entropy": "Teacher entropy",
    "kl": "KL divergence",
    "feature_rank": "Feature rank",
    "tiles_per_second": "Tiles per second",
    "data_wait_seconds": "Seconds waiting for data",
}


@dataclass(frozen=True)
class Findings:
    project: str
    split: str
    classes: list[str]
    metrics: dict[str, dict[str, float | None]]
    predictions: Rows
    validation_loss: list[list[float]]
    encoder: str
    protocol: list[str]
    """Sentences on how the result was obtained."""
    cautions: list[str]
    slides: Rows
    health: Rows
    settings: dict[str, Any]


def render(findings: Findings, previews: Sequence[tuple[str, bytes]]) -> str:
    from cdnet.report import plots

    tested = [row for row in findings.predictions if row["split"] == "test"]
    classes, curves = findings.classes, {}
    if findings.metrics["auc"]["value"] is not None:
        for name in classes[len(classes) == 2 :]:
            scores = np.array([row[f"p_{name}"] for row in tested])
            curves[name] = roc_curve(scores, np.array([row["label"] == name for row in tested]))
    losses = np.array(findings.validation_loss)
    health = {
        title: plots.history([([row["step"] for row in rows], [row[column] for row in rows])], "Step", title)
        for column, title in _HEALTH.items()
        if (rows := [row for row in findings.health if row.get(column) is not None])
    }
    cells = Counter((row["split"], row["label"]) for row in findings.predictions)
    people = {(row["split"], row["label"], row["patient_id"]) for row in findings.predictions}

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cdnet.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(base64=lambda data: base64.b64encode(data).decode(), counted=count)
    return environment.get_template("report.html").render(
        **vars(findings),
        most=_MOST_ROWS,
        tested=sorted(tested, key=lambda row: row[f"p_{row['label']}"]),
        tested_patients=len({row["patient_id"] for row in tested}),
        confusion=Counter((row["label"], row["predicted"]) for row in tested),
        sides=sorted({side for side, _ in cells}, key=["train", "val", "test"].index),
        slide_counts=cells,
        patient_counts=Counter((side, label) for side, label, _ in people),
        statuses=Counter(row["status"] for row in findings.slides),
        scales=Counter(row["mpp_source"] for row in findings.slides if row["mpp_source"]),
        problems=[row for row in findings.slides if row["status"] != "ok" or row["n_damaged"] or row["note"]],
        roc=plots.roc(curves) if curves else None,
        losses=plots.history([(np.arange(1, len(losses) + 1), one) for one in losses.T], "Epoch", "Validation loss"),
        health_plots=health,
        previews=previews,
    )
