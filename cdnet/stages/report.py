"""Gathers what the run found, and writes the HTML report."""

from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from cdnet.artifacts import cautions
from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.dependence import has_detail_input, measure_dependence
from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.maps import Maps, preview_uri, slide_rows
from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.run_features import features_of
from cdnet.config.evaluation import TITLES
from cdnet.config.settings import flatten
from cdnet.graph.plan import Plan
from cdnet.graph.results import TaskResult, tally_one
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.mil.bags import evenly_spaced
from cdnet.pretrain.job import HEALTH_FILE
from cdnet.report.findings import Extras, Findings, Rows
from cdnet.stages import evaluate
from cdnet.stages.evaluate import Evaluated
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.uris import join, local_path, local_paths

VERSION = 6
FILE = "report.html"
_PICTURES = 8
_SHEET_SETTINGS = {
    "label_column",
    "patient_column",
    "patient_pattern",
    "missing_labels",
    "site_column",
    "split_column",
    "keep_frozen",
}


class Reported(TypedDict):
    report: str


class ReportStage(Stage[Reported]):
    folders = {"report": Folder("reports", keep="always")}

    def run(self, run: Run) -> TaskResult:
        results = evaluate.STAGE.output(run)
        findings = _findings(run, results)

        def write(folder: Path) -> None:
            from cdnet.report.page import render

            features = features_of(run)
            extras = Extras(
                previews=list(_previews(features, findings.slides)),
                heat_maps=dict(_heat_maps(results["model"], features, findings)),
                seconds=run.seconds(),
                made_by={"Run": run.plan.run_id, "cdnet": version("cdnet")},
            )
            (folder / FILE).write_text(render(findings, extras), encoding="utf-8")

        output, computed = run.store.ensure("report", digest(VERSION, findings), write)
        return TaskResult(work=tally_one(computed), results=Reported(report=output.uri(FILE)))


STAGE = ReportStage()


def _findings(run: Run, results: Evaluated) -> Findings:
    plan = run.plan
    features = features_of(run)
    model = results["model"]
    card = ModelCard.at(model)
    lineage = Lineage.at(model)
    found = Assessment.at(results["assessment"])
    settings: dict[str, Any] = {
        "cohort": plan.settings.cohort.model_dump(include=_SHEET_SETTINGS),
        "split": str(plan.scheme),
        "mil": card.mil.model_dump(),
    }
    origin = {"Project": str(plan.project), "Target": str(card.target), "Model": model.removeprefix(f"{plan.store}/")}
    slides: Rows = []
    health: Rows = []
    dependence = None
    encoder = f"{card.origin}. These features were imported, and not computed in this run."
    if card.encoder and card.tiling and features.encoder:
        slides = list(slide_rows(features).values())
        health = _rows(join(features.encoder.uri, HEALTH_FILE))
        parts = card.encoder_parts(model)
        encoder = f"{' joined with '.join(part['name'] for part in parts)}."
        settings |= {"tiling": card.tiling.model_dump(), "pretrain": parts[0].get("recipe") or {}}
        origin["Encoder checksum"] = card.encoder
        dependence = measure_dependence(run, features.encoder)
        if has_detail_input(features.encoder):
            encoder += f" {cautions.about_detail(dependence)}"
    if lineage.slides:
        origin["Pre-trained on"] = f"{len(lineage.slides):,} slides, {len(lineage.patients):,} patients"
    sites = {slide.slide_id: slide.case.site for slide in plan.slides if slide.case}
    predictions = [row | {"site": sites[row["slide_id"]]} for row in _rows(results["predictions"])]
    scored = {row["slide_id"] for row in predictions if row["split"] == "test"}
    tested = [slide for slide in plan.slides if slide.slide_id in scored]
    lost = sum(row["status"] != "ok" for row in slides)
    return Findings(
        project=str(plan.project),
        split=str(plan.scheme),
        classifier=TITLES[found.classifier],
        assessment=found.model_dump(),
        predictions=predictions,
        flow=_flow(plan, features, slides, predictions),
        validation_loss=[] if found.classifier == "mean_pooling" else card.validation_loss,
        encoder=encoder,
        protocol=list(cautions.protocol(plan, lineage, tested)),
        cautions=[
            *cautions.about_scanners(plan, slides),
            *cautions.cautions(plan, lineage, tested, found, dependence, lost),
        ],
        patient_rule=f"A patient is scored by {card.task.patient_rule}.",
        slides=slides,
        health=health,
        settings=dict(flatten(settings)),
        origin=origin,
    )


def _rows(uri: str) -> Rows:
    path = local_path(uri)
    return tables.read_table(path).to_pylist() if path.is_file() else []


def _flow(plan: Plan, features: Features, slides: Rows, predictions: Rows) -> dict[str, int]:
    """Counts the slides that ended in each way. Every slide that was given is counted once."""
    ends = {slide.slide_id: "unlabelled" for slide in plan.slides} | dict.fromkeys(features.empty, "empty")
    ends |= {row["slide_id"]: "unlabelled" if row["status"] == "ok" else row["status"] for row in slides}
    ends |= {row["slide_id"]: row["split"] for row in predictions}
    return dict(Counter(ends.values()))


def _previews(features: Features, slides: Rows) -> Iterator[tuple[str, bytes]]:
    shown = [row for row in slides if row.get("preview")]
    sample = {
        shown[at]["slide_id"]: str(preview_uri(features, shown[at])) for at in evenly_spaced(len(shown), _PICTURES)
    }
    for slide_id, path in zip(sample, local_paths([*sample.values()]), strict=True):
        if path.is_file():
            yield slide_id, path.read_bytes()


def _heat_maps(model: str, features: Features, findings: Findings) -> Iterator[tuple[str, bytes]]:
    """Draws each map with the classifiers that scored the slide, since those of other folds learnt from it."""
    if features.members:
        maps = Maps(model, features, {row["slide_id"]: row for row in findings.slides})
        folds = np.array(findings.assessment["member_folds"])
        for row in findings.worst_first[:_PICTURES]:
            if picture := maps.thumbnail(row["slide_id"], row["predicted"], members=folds == (row["fold"] or 0)):
                yield row["slide_id"], picture
