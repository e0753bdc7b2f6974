"""Gathers what the run found, and writes the HTML report."""

from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from cdnet.artifacts import cautions
from cdnet.artifacts.assessing import strata_of
from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.dependence import Dependence, has_detail_input, measure_dependence
from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.health import health_rows, verdict_on
from cdnet.artifacts.imported_maps import ImportedMaps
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
from cdnet.report.findings import Extras, Findings, Rows, Training
from cdnet.report.views import view_of
from cdnet.stages import evaluate
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.uris import local_path, local_paths

VERSION = 9
FILE = "report.html"
_PICTURES = 8
_SHEET_SETTINGS = {
    "label_column",
    "time_column",
    "event_column",
    "event_values",
    "covariates",
    "subgroups",
    "merge_labels",
    "drop_labels",
    "filters",
    "patient_column",
    "patient_pattern",
    "missing_labels",
    "site_column",
    "split_column",
    "keep_frozen",
}
_FROZEN_OUTCOMES = {"train": "seen", "new": "unlabelled", "test": "test"}
"""What each split of a prediction means for the report."""


class Reported(TypedDict):
    report: str
    warnings: list[str]
    """Those at the top of the report."""


class ReportStage(Stage[Reported]):
    folders = {"report": Folder("reports", keep="always")}

    def run(self, run: Run) -> TaskResult:
        return write_report(run, evaluate.STAGE.output(run))


STAGE = ReportStage()


def write_report(run: Run, results: Mapping[str, Any]) -> TaskResult:
    """`results` is the output of the stage that scored the slides: `evaluate` or, for a frozen model, `predict`."""
    findings = _findings(run, results)
    draws_maps = bool(findings.training) or run.settings.predict.heatmaps
    imported = _imported_maps(run, results["model"], findings) if draws_maps else None

    def write(folder: Path) -> None:
        from cdnet.report.page import render

        features = features_of(run)
        extras = Extras(
            previews=list(_previews(features, findings.slides)),
            heat_maps=dict(_heat_maps(results["model"], features, findings, imported)) if draws_maps else {},
            seconds=run.seconds(),
            made_by={"Run": run.plan.run_id, "cdnet": version("cdnet")},
        )
        (folder / FILE).write_text(render(findings, extras), encoding="utf-8")

    drawn_on = [imported.key(name) for name in imported.slides] if imported else []
    output, computed = run.store.ensure("report", digest(VERSION, findings, draws_maps, *drawn_on), write)
    results = Reported(report=output.uri(FILE), warnings=findings.cautions)
    return TaskResult(work=tally_one(computed), results=results)


def _findings(run: Run, results: Mapping[str, Any]) -> Findings:
    plan = run.plan
    features = features_of(run)
    model = results["model"]
    card = ModelCard.at(model)
    lineage = Lineage.at(model)
    found = Assessment.at(results["assessment"])
    slides = list(slide_rows(features).values())

    rows = _rows(results["predictions"])
    outcomes = {row["slide_id"]: _FROZEN_OUTCOMES[row["split"]] if plan.model else row["split"] for row in rows}
    rows = [row for row in rows if row["split"] == outcomes[row["slide_id"]]]
    cases = {slide.slide_id: slide.case for slide in plan.slides if slide.case}
    strata, stratum_names = strata_of(card.task, [cases[row["slide_id"]].label for row in rows])
    for row, stratum in zip(rows, strata, strict=True):
        row.update(site=cases[row["slide_id"]].site, stratum=stratum)
    tested = [slide for slide in plan.slides if outcomes.get(slide.slide_id) == "test"]
    seen = [name for name, outcome in outcomes.items() if outcome == "seen"]
    patients = _rows(results["patient_predictions"])
    flow = _flow(plan, features, slides, outcomes)
    training, dependence = (None, None) if plan.model else _training(run, card, model)
    return Findings(
        view=view_of(card.task, card.calibration, card.target),
        classifier=TITLES[found.classifier],
        covariates=[covariate.name for covariate in card.covariates],
        assessment=found.model_dump(),
        predictions=rows,
        strata=stratum_names,
        patients=[row for row in patients if row["split"] == "test" and row["label"] is not None],
        flow=flow,
        protocol=list(cautions.protocol(plan, card, lineage, tested)),
        cautions=[
            *cautions.cautions(plan, card, lineage, tested, found, dependence, _lost(flow)),
            *cautions.about_scanners({row["slide_id"]: row["stratum"] for row in rows}, slides),
            *cautions.about_focus(slides, {row["slide_id"] for row in rows}),
            *cautions.about_frozen_model(len(seen), sum(row.get("flagged", False) for row in rows)),
            *cautions.about_exclusions(plan),
            *results.get("unchecked", ()),
        ],
        why_no_colour=cautions.why_no_colour(features, found),
        slides=slides,
        settings=_settings(plan, card, model),
        origin=_origin(plan, card, model, lineage),
        training=training,
        flagged=results.get("flagged", {}),
        seen=seen,
    )


def _training(run: Run, card: ModelCard, model: str) -> tuple[Training, Dependence | None]:
    stored = features_of(run).encoder
    health: Rows = []
    dependence = None
    encoder = f"{card.origin}. These features were imported, and not computed in this run."
    if stored:
        health = health_rows(stored.uri)
        encoder = f"{' joined with '.join(part['name'] for part in card.encoder_parts(model))}"
        encoder += f", on {card.describe_patches(model)}."
        dependence = measure_dependence(run, stored)
        if has_detail_input(stored):
            encoder += f" {cautions.about_detail(dependence)}"
        if (verdict := verdict_on(stored.uri)) and not verdict.is_warning:
            encoder += f" {verdict.text}"
    losses = [] if card.mil.classifier == "mean_pooling" else card.validation_loss
    return Training(str(run.plan.scheme), encoder, losses, health), dependence


def _settings(plan: Plan, card: ModelCard, model: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"cohort": plan.settings.cohort.model_dump(mode="json", include=_SHEET_SETTINGS)}
    if plan.scheme:
        settings["split"] = str(plan.scheme)
    settings |= {"task": card.task_settings.model_dump(mode="json"), "mil": card.mil.model_dump()}
    if card.encoder and card.tiling:
        settings |= {"tiling": card.tiling.model_dump(), "pretrain": card.encoder_parts(model)[0].get("recipe") or {}}
    return dict(flatten(settings))


def _origin(plan: Plan, card: ModelCard, model: str, lineage: Lineage) -> dict[str, str]:
    origin = {
        "Project": plan.project,
        "Target": card.target,
        "Model": model.removeprefix(f"{plan.store}/"),
        "Encoder checksum": card.encoder,
    }
    if lineage.slides:
        origin["Pre-trained on"] = f"{len(lineage.slides):,} slides, {len(lineage.patients):,} patients"
    return {name: value for name, value in origin.items() if value}


def _rows(uri: str) -> Rows:
    path = local_path(uri)
    return tables.read_table(path).to_pylist() if path.is_file() else []


def _flow(plan: Plan, features: Features, slides: Rows, scored: Mapping[str, str]) -> dict[str, int]:
    """Counts the slides that ended in each way. Every slide that was given is counted once."""
    ends = {slide.slide_id: "unlabelled" for slide in plan.slides} | dict.fromkeys(features.empty, "empty")
    ends |= {row["slide_id"]: "unlabelled" if row["status"] == "ok" else row["status"] for row in slides}
    # An excluded slide shares its bar with those that have no label.
    ends |= {name: "unlabelled" for name, end in ends.items() if end == "excluded"}
    ends |= scored
    return dict(Counter(ends.values()))


def _lost(flow: Mapping[str, int]) -> int:
    return flow.get("empty", 0) + flow.get("failed", 0)


def _previews(features: Features, slides: Rows) -> Iterator[tuple[str, bytes]]:
    shown = [row for row in slides if row.get("preview")]
    sample = {
        shown[at]["slide_id"]: str(preview_uri(features, shown[at])) for at in evenly_spaced(len(shown), _PICTURES)
    }
    for slide_id, path in zip(sample, local_paths([*sample.values()]), strict=True):
        if path.is_file():
            yield slide_id, path.read_bytes()


def _imported_maps(run: Run, model: str, findings: Findings) -> ImportedMaps | None:
    """Returns the maps of imported features, if their slides were given."""
    features = features_of(run)
    given = [row["slide_id"] for row in findings.worst_first if row["slide_id"] in run.plan.slide_paths]
    return ImportedMaps(run, Maps(model, features, {}), given[:_PICTURES]) if given and not features.members else None


def _heat_maps(
    model: str, features: Features, findings: Findings, imported: ImportedMaps | None
) -> Iterator[tuple[str, bytes]]:
    """Draws each map with the classifiers that scored the slide, since those of other folds learnt from it."""
    maps: Maps | ImportedMaps
    if imported:
        maps = imported
        shown = [row for row in findings.worst_first if row["slide_id"] in imported.slides]
    elif features.members:
        maps = Maps(model, features, {row["slide_id"]: row for row in findings.slides})
        shown = findings.worst_first[:_PICTURES]
    else:
        return
    folds = np.array(findings.assessment["member_folds"])
    for row in shown:
        members = folds == (row["fold"] or 0) if findings.training else slice(None)
        if picture := maps.thumbnail(row["slide_id"], row["predicted"], members):
            yield row["slide_id"], picture
