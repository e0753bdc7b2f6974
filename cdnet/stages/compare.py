"""Sets a study's rows side by side, with their paired differences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

from cdnet.artifacts import scoring
from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.cautions import FEW_PATIENTS, about_edits, about_exclusions, about_pretraining
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.model import ModelCard
from cdnet.config.study import TABLES
from cdnet.graph.children import evaluation_runs
from cdnet.graph.plan import Plan, StudyDesign, StudyRow
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.report import study as page
from cdnet.report.sheets import write_csv
from cdnet.stages import fuse
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.statistics.sample import Sample
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.uris import local_path
from cdnet.tasks import TASKS
from cdnet.wording import count, examples

VERSION = 4
TEXT, SHEET = "study.md", "study.csv"
_KEPT = (
    "test_edits",
    "target",
    "task",
    "metrics",
    "validation_metrics",
    "patient_metrics",
    "positive_class",
    "recall",
    "floor",
    "colour_alone",
    "gain_over_colour",
    "clinical_alone",
    "site_held_out",
    "predictions",
    "model",
    "report",
    "feature_set",
)


class Compared(TypedDict):
    rows: list[dict[str, Any]]
    chosen: str | None
    """The name of the row with the best validation score."""
    notes: list[str]
    task: str
    positive_class: str | None
    table: str
    table_csv: str


class CompareStage(Stage[Compared]):
    folders = {"study": Folder("studies' tables", keep="always")}

    def run(self, run: Run) -> TaskResult:
        design = run.plan.study
        assert design
        kind = run.settings.task.kind
        headline = TASKS[kind].HEADLINE
        results = [child.result() | {"feature_set": child.plan.features} for child in evaluation_runs(run)]
        reference = _sample(results[0])
        rows: list[dict[str, Any]] = []
        for planned, result in zip(design.crossed, results, strict=True):
            row = _describe(run, design, planned) | {key: result[key] for key in _KEPT if key in result}
            row["difference"] = _difference(_sample(result), reference, headline) if rows else None
            rows.append(row)
        chosen = _best_on_validation(rows, headline[0])
        notes = list(_about_colour(rows, headline[0]))
        notes += _about_the_choice(run.plan, design, chosen)
        notes += _notes(run.plan, design, results)
        found = {
            "rows": rows,
            "chosen": chosen,
            "notes": notes,
            "task": kind,
            "positive_class": results[0]["positive_class"],
        }

        def write(folder: Path) -> None:
            (folder / TEXT).write_text(page.as_markdown(rows, notes), encoding="utf-8")
            write_csv(page.as_table(rows, chosen), folder / SHEET)

        output, _ = run.store.ensure("study", digest(VERSION, found), write)
        return TaskResult(results=found | {"table": output.uri(TEXT), "table_csv": output.uri(SHEET)})


STAGE = CompareStage()


def _describe(run: Run, design: StudyDesign, row: StudyRow) -> dict[str, Any]:
    """Returns what a row is made of, and what the paper gives for its encoder."""
    described: dict[str, Any] = {"name": row.name, "encoder_name": None, "encoder": None, "paper": None}
    described["settings"] = {}
    if row.variant:
        described["settings"] = {key: getattr(row.variant.mil, key.removeprefix("mil.")) for key in row.variant.values}
    if row.encoder is not None:
        described["encoder_name"] = name = design.names[row.encoder]
        described["encoder"] = fuse.STAGE.output(run)["encoders"][row.encoder]["uri"]
        if design.table and name in TABLES[design.table].rows:
            described["paper"] = TABLES[design.table].rows[name]._asdict()
    return described


def _difference(sample: Sample, reference: Sample, metrics: Sequence[str]) -> dict[str, Any]:
    return {metric: asdict(sample.minus(reference, metric)) for metric in metrics}


def _best_on_validation(rows: Sequence[dict[str, Any]], metric: str) -> str | None:
    """Returns the name of the first row that no other beats. The test scores play no part.

    Only the rows with the most training patients compete, since the others are validated on a subset of those.
    """
    fractions = [row["settings"].get("mil.train_fraction", 1) for row in rows]
    competing = [row for row, fraction in zip(rows, fractions, strict=True) if fraction == max(fractions)]
    scores = {row["name"]: row["validation_metrics"][metric]["value"] for row in competing}
    return max((name for name in scores if scores[name] is not None), key=scores.__getitem__, default=None)


def _about_colour(rows: Sequence[dict[str, Any]], metric: str) -> Iterator[str]:
    gains = {row["name"]: Estimate(**row["gain_over_colour"][metric]) for row in rows if "gain_over_colour" in row}
    if names := [name for name, gain in gains.items() if not gain.is_above(0)]:
        yield (
            f"Not significantly better than colour alone: {examples(names, 10)}. Such a model may read nothing but "
            "stain or scanner, or there may be too few test patients to tell."
        )


def _about_the_choice(plan: Plan, design: StudyDesign, chosen: str | None) -> Iterator[str]:
    if len(design.crossed) < 2:
        return
    title = TITLES[TASKS[plan.settings.task.kind].HEADLINE[0]]
    choice = f"By its validation {title}, the row to choose is {chosen}."
    yield (
        f"{choice if chosen else f'No row is chosen, since none has a validation {title}.'} "
        "Choosing by the test column would bias it: the winner's test score would be too high."
    )
    yield "Validation scores are optimistic, since the same slides also tune each model. Report the test score."
    if plan.scheme and plan.scheme.outer_folds:
        yield (
            "With outer folds, the validation patients of one fold are the test patients of another, so the chosen "
            "row's test score is somewhat optimistic too. One held-out test set keeps the choice and the test apart."
        )
    if len({variant.mil.train_fraction for variant in design.variants}) > 1:
        yield (
            "Only the rows with the highest mil.train_fraction can be chosen. The others are validated on fewer "
            "patients, so their validation scores are not comparable."
        )


def _sample(result: dict[str, Any]) -> Sample:
    sample = scoring.tested(tables.read_table(local_path(result["predictions"])), ModelCard.at(result["model"]).task)
    assert sample
    return sample


def _notes(plan: Plan, design: StudyDesign, results: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yields what a reader must know before trusting the table."""
    assert plan.scheme
    for row, result in zip(design.crossed, results, strict=True):
        if "test_edits" in result:
            texts = about_edits(ModelCard.at(result["model"]).task, Assessment.at(result["assessment"]))
            yield from (f"{row.name}: {text}" for text in texts)
    yield from plan.warnings
    yield from about_exclusions(plan)
    predictions = tables.read_table(local_path(results[0]["predictions"])).to_pylist()
    tested = {row["slide_id"]: row["patient_id"] for row in predictions if row["split"] == "test"}
    patients = len(set(tested.values()))
    yield (
        f"Every row is tested on the same {count(len(tested), 'slide')} of {count(patients, 'patient')}, split "
        f"{plan.scheme}. Brackets show 95% confidence intervals, with patients as the unit. They do not cover the "
        "variation from retraining, and are not adjusted for the number of comparisons."
    )
    if patients < FEW_PATIENTS:
        yield "There are few test patients, so rely on the confidence intervals and not on the point estimates."
    if lost := sum(bool(slide.case) and not slide.excluded for slide in plan.slides) - len(predictions):
        yield f"{count(lost, 'labelled slide')} ended empty or failed, and so no row includes them."
    if site := results[0].get("site_alone"):
        metric = TASKS[plan.settings.task.kind].HEADLINE[0]
        yield f"Predicting the label from the site alone gives a test {TITLES[metric]} of {Estimate(**site[metric])}."
    rows_of, slides = defaultdict(list), [slide for slide in plan.slides if slide.slide_id in tested]
    for row, result in zip(design.crossed, results, strict=True):
        for text in about_pretraining(Lineage.at(result["model"]), slides):
            rows_of[text].append(row.name)
    for text, names in rows_of.items():
        yield text if len(names) == len(results) else f"{examples(names, 10)}: {text}"
    if design.table:
        yield (
            f"The paper's figures are from Table {design.table} of arXiv:2203.15078, on {TABLES[design.table].cohort}. "
            "They were not measured here."
        )
