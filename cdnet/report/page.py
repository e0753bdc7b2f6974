"""Renders the HTML report: one file, with no scripts and nothing to fetch."""

import base64
from collections import Counter

import jinja2
import numpy as np

from cdnet.report import plots
from cdnet.report.findings import Extras, Findings, Rows, Training
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.wording import count

_MAX_ROWS = 500
_PRETRAINING_CURVES = {
    "loss": "Pre-training loss",
    "teacher_entropy": "Teacher entropy",
    "kl": "KL divergence",
    "feature_rank": "Feature rank",
    "tiles_per_second": "Tiles per second",
    "data_wait_seconds": "Seconds waiting for data",
}


def render(findings: Findings, extras: Extras) -> str:
    tested = findings.worst_first
    patients = {(row["split"], row["stratum"], row["patient_id"]) for row in findings.predictions}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cdnet.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=count, decimals=lambda estimate: Estimate(**estimate).decimals, number="{:,}".format
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("report.html").render(
        **vars(findings),
        **vars(extras),
        task=findings.view.task,
        titles=TITLES,
        plots=plots,
        **(_training_charts(findings, findings.training) if findings.training else {}),
        max_rows=_MAX_ROWS,
        tested=tested,
        confusion=Counter((row["label"], row["predicted"]) for row in tested),
        slide_counts=Counter((row["split"], row["stratum"]) for row in findings.predictions),
        patient_counts=Counter((split, stratum) for split, stratum, _ in patients),
        scales=Counter(row["mpp_source"] for row in findings.slides if row["mpp_source"]),
        problems=[row for row in findings.slides if row["status"] != "ok" or row["n_damaged"] or row["note"]],
        quality=_by_blur(findings.slides),
    )


def _by_blur(slides: Rows) -> Rows:
    """Returns the slides that were embedded, the most blurred first. Version 1 of the table says nothing of focus."""
    embedded = [row for row in slides if row.get("n_patches")]
    return sorted(embedded, key=lambda row: (not row["blurred"], -(row["blurred_share"] or 0), row["slide_id"]))


def _training_charts(findings: Findings, training: Training) -> dict[str, object]:
    return {
        "losses": _loss_chart(training.validation_loss, findings.view.task.keeps_best_epoch),
        "pretraining_charts": _pretraining_charts(training.health),
        "feature_maps": _feature_maps(findings),
    }


def _loss_chart(by_epoch: list[list[float]], keeps_best: bool) -> bytes | None:
    if not by_epoch:
        return None
    epochs = np.arange(len(by_epoch)) + 1
    return plots.history(epochs, np.transpose(by_epoch), "Epoch", "Classifier validation loss", keeps_best)


def _pretraining_charts(health: Rows) -> dict[str, bytes]:
    charts = {}
    for column, title in _PRETRAINING_CURVES.items():
        points = [(row["step"], row[column]) for row in health if row.get(column) is not None]
        if points:
            steps, values = np.transpose(points)
            chance = np.array([row.get("chance") for row in health], float) if column == "loss" else None
            charts[title] = plots.history(steps, values[None], "Pre-training step", title, chance=chance)
    return charts


def _feature_maps(findings: Findings) -> dict[str, bytes]:
    """Returns a scatter plot coloured by label and one coloured by site, each if it would have several colours."""
    point_of = findings.assessment["feature_map"]["points"]
    rows = [row for row in findings.predictions if row["slide_id"] in point_of]
    points = np.array([point_of[row["slide_id"]] for row in rows])
    charts = {}
    for name, column in (("label", "stratum"), ("site", "site")):
        groups = [row[column] for row in rows]
        if len(set(groups) - {None}) > 1:
            charts[name] = plots.scatter(points, groups)
    return charts
