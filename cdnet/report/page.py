"""Lays out what a run found."""

import base64
from collections import Counter
from typing import Any

import jinja2
import numpy as np

from cdnet.mil.statistics import roc_curve
from cdnet.report import plots
from cdnet.report.findings import Extras, Findings
from cdnet.report.tile_map import chance
from cdnet.wording import count

_MOST_ROWS = 500
_HEALTH = {
    "loss": "Loss",
    "teacher_entropy": "Teacher entropy",
    "kl": "KL divergence",
    "feature_rank": "Feature rank",
    "tiles_per_second": "Tiles per second",
    "data_wait_seconds": "Seconds waiting for data",
}


def render(findings: Findings, extras: Extras) -> str:
    tested = findings.worst_first
    cells = Counter((row["split"], row["label"]) for row in findings.predictions)
    people = {(row["split"], row["label"], row["patient_id"]) for row in findings.predictions}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cdnet.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=count, chance=chance, number="{:,}".format)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("report.html").render(
        **vars(findings),
        **vars(extras),
        **_charts(findings),
        feature_maps=_feature_maps(findings),
        classes=findings.assessment["classes"],
        most=_MOST_ROWS,
        tested=tested,
        confusion=Counter((row["label"], row["predicted"]) for row in tested),
        sides=sorted({side for side, _ in cells}, key=["train", "val", "test"].index),
        slide_counts=cells,
        patient_counts=Counter((side, label) for side, label, _ in people),
        scales=Counter(row["mpp_source"] for row in findings.slides if row["mpp_source"]),
        problems=[row for row in findings.slides if row["status"] != "ok" or row["n_damaged"] or row["note"]],
    )


def _charts(findings: Findings) -> dict[str, Any]:
    found, tested, curves = findings.assessment, findings.worst_first, {}
    if found["by_slide"]["auc"]["value"] is not None:
        for name in [found["positive"]] if found["positive"] else found["classes"]:
            scores = np.array([row[f"p_{name}"] for row in tested])
            curves[name] = roc_curve(scores, np.array([row["label"] == name for row in tested]))
    losses = [(np.arange(1, len(one) + 1), one) for one in np.array(findings.validation_loss).T]
    return {
        "roc": plots.roc(curves) if curves else None,
        "reliability": plots.reliability(found["calibration"], found["positive"] or "the predicted class"),
        "losses": plots.history(losses, "Epoch", "Validation loss") if losses else None,
        "health_plots": {
            title: plots.history([([row["step"] for row in rows], [row[column] for row in rows])], "Step", title)
            for column, title in _HEALTH.items()
            if (rows := [row for row in findings.health if row.get(column) is not None])
        },
    }


def _feature_maps(findings: Findings) -> dict[str, bytes]:
    placed = findings.assessment["feature_map"]["points"]
    rows = [row for row in findings.predictions if row["slide_id"] in placed]
    points = np.array([placed[row["slide_id"]] for row in rows])
    colourings = {name: [row[name] for row in rows] for name in ("label", "site")}
    return {name: plots.scatter(points, groups) for name, groups in colourings.items() if len({*groups} - {None}) > 1}
