"""Sets a study's rows side by side, with their paired differences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

from cdnet.artifacts import scoring
from cdnet.artifacts.cautions import FEW_PATIENTS, about_pretraining
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.model import ModelCard
from cdnet.config.study import TABLES
from cdnet.graph.children import evaluation_runs
from cdnet.graph.plan import Plan, StudyDesign
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.report import study as page
from cdnet.report.sheets import write_csv
from cdnet.stages import fuse
from cdnet.statistics.estimate import Estimate
from cdnet.statistics.sample import Sample
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.uris import local_path
from cdnet.wording import count, examples

VERSION = 2
TEXT, SHEET = "study.md", "study.csv"
_KEPT = (
    "target",
    "metrics",
    "patient_metrics",
    "positive_class",
    "recall",
    "floor",
    "site_held_out",
    "predictions",
    "model",
    "report",
)


class Compared(TypedDict):
    rows: list[dict[str, Any]]
    notes: list[str]
    positive_class: str | None
    table: str
    table_csv: str


class CompareStage(Stage[Compared]):
    folders = {"study": Folder("studies' tables", keep="always")}

    def run(self, run: Run) -> TaskResult:
        design = run.plan.study
        assert design
        children = evaluation_runs(run)
        results = [child.result() for child in children]
        encoders = fuse.STAGE.output(run)["encoders"]
        published = TABLES[design.table].rows if design.table else {}
        reference = _sample(results[0])
        rows: list[dict[str, Any]] = []
        for name, child, result, encoder in zip(design.names, children, results, encoders, strict=True):
            row: dict[str, Any] = {"name": name} | {key: result[key] for key in _KEPT if key in result}
            row["difference"] = _difference(_sample(result), reference) if rows else None
            row["paper"] = published[name]._asdict() if name in published else None
            rows.append(row | {"encoder": encoder["uri"], "feature_set": child.plan.features})
        notes = list(_notes(run.plan, design, results))
        found = {"rows": rows, "notes": notes, "positive_class": results[0]["positive_class"]}

        def write(folder: Path) -> None:
            (folder / TEXT).write_text(page.as_markdown(rows, notes), encoding="utf-8")
            write_csv(page.as_table(rows), folder / SHEET)

        output, _ = run.store.ensure("study", digest(VERSION, found), write)
        return TaskResult(results=found | {"table": output.uri(TEXT), "table_csv": output.uri(SHEET)})


STAGE = CompareStage()


def _difference(sample: Sample, reference: Sample) -> dict[str, Any]:
    return {metric: asdict(sample.minus(reference, metric)) for metric in ("auc", "accuracy")}


def _sample(result: dict[str, Any]) -> Sample:
    sample = scoring.tested(tables.read_table(local_path(result["predictions"])), ModelCard.at(result["model"]).task)
    assert sample
    return sample


def _notes(plan: Plan, design: StudyDesign, results: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yields what a reader must know before trusting the table."""
    assert plan.scheme
    yield from plan.warnings
    predictions = tables.read_table(local_path(results[0]["predictions"])).to_pylist()
    tested = {row["slide_id"]: row["patient_id"] for row in predictions if row["split"] == "test"}
    patients = len(set(tested.values()))
    yield (
        f"Every row is tested on the same {count(len(tested), 'slide')} of {count(patients, 'patient')}, split "
        f"{plan.scheme}. Brackets show 95% confidence intervals, from resampling patients. They do not cover the "
        "variation from retraining, and are not adjusted for the number of comparisons."
    )
    if patients < FEW_PATIENTS:
        yield "There are few test patients, so rely on the confidence intervals and not on the point estimates."
    if lost := sum(bool(slide.case) for slide in plan.slides) - len(predictions):
        yield f"{count(lost, 'labelled slide')} ended empty or failed, and so no row includes them."
    if site := results[0].get("site_alone"):
        yield f"Predicting the label from the site alone gives a test AUC of {Estimate(**site['auc'])}."
    rows_of, slides = defaultdict(list), [slide for slide in plan.slides if slide.slide_id in tested]
    for name, result in zip(design.names, results, strict=True):
        for text in about_pretraining(Lineage.at(result["model"]), slides):
            rows_of[text].append(name)
    yield from (f"{examples(names, 10)}: {text}" for text, names in rows_of.items())
    if design.table:
        yield (
            f"The paper's figures are from Table {design.table} of arXiv:2203.15078, on {TABLES[design.table].cohort}. "
            "They were not measured here."
        )
