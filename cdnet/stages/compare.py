"""A study's last step: its rows side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cdnet.artifacts import scoring
from cdnet.artifacts.cautions import FEW_PATIENTS, about_pretraining
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.model import ModelCard
from cdnet.compute import Compute
from cdnet.config.study import TABLES
from cdnet.graph.results import TaskResult
from cdnet.mil.statistics import Estimate, ScoredSample
from cdnet.planning.study import Study
from cdnet.report import study as page
from cdnet.report.sheets import write_csv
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


def compare(study: Study) -> None:
    design, runs = study.design, study.evaluations()
    results = [run.result() for run in runs]
    samples = [_sample(result) for result in results]
    published = TABLES[design.table].rows if design.table else {}
    rows = [
        {
            "name": name,
            **{key: result[key] for key in _KEPT if key in result},
            "difference": {m: asdict(sample.minus(samples[0], m)) for m in ("auc", "accuracy")} if at else None,
            "paper": published[name]._asdict() if name in published else None,
            "encoder": encoder["uri"],
            "feature_set": run.plan.features,
        }
        for at, (name, result, sample, run, encoder) in enumerate(
            zip(design.names, results, samples, runs, study.embedding().result()["encoders"], strict=True)
        )
    ]
    notes = list(_notes(study, results))
    found = {"rows": rows, "notes": notes, "positive_class": results[0]["positive_class"]}

    def write(folder: Path) -> None:
        (folder / TEXT).write_text(page.as_markdown(rows, notes), encoding="utf-8")
        write_csv(page.as_table(rows), folder / SHEET)

    output, _ = study.run.store.ensure("study", digest(VERSION, found), write)
    study.run.record("report", TaskResult(results=found | {"table": output.uri(TEXT), "table_csv": output.uri(SHEET)}))
    study.run.finish()


def outcome(study: Study) -> dict[str, Any]:
    """The study's results, with the work of all its runs. It may have stopped short."""
    result = study.run.result()
    if not study.run.finished:
        return result
    embedding, work = study.embedding(), defaultdict[str, Counter[str]](Counter)
    for run in (*map(study.training, range(len(study.design.trained))), embedding, *study.evaluations()):
        own = run.result()
        for step, done in own["work"].items():
            work[step].update(done)
        for step, used in own["compute"].items():
            earlier = result["compute"].get(step, {})
            result["compute"][step] = asdict(Compute.union([Compute(**earlier), Compute(**used)]))
    slides = {key: value for key, value in embedding.result().items() if key in ("slides", "slide_counts")}
    return result | slides | {"work": {step: dict(done) for step, done in work.items()} | result["work"]}


def _sample(result: dict[str, Any]) -> ScoredSample:
    sample = scoring.tested(tables.read_table(local_path(result["predictions"])), ModelCard.at(result["model"]).classes)
    assert sample
    return sample


def _notes(study: Study, results: Sequence[dict[str, Any]]) -> Iterator[str]:
    """What a reader must know before trusting the table."""
    plan, design = study.run.plan, study.design
    assert plan.scheme
    yield from plan.warnings
    predictions = tables.read_table(local_path(results[0]["predictions"])).to_pylist()
    tested = {row["slide_id"]: row["patient_id"] for row in predictions if row["split"] == "test"}
    patients = len(set(tested.values()))
    yield (
        f"Every row is tested on the same {count(len(tested), 'slide')} of {count(patients, 'patient')}, split "
        f"{plan.scheme}. Brackets hold 95% intervals by patient. They allow neither for retraining nor for the "
        "number of comparisons."
    )
    if patients < FEW_PATIENTS:
        yield "With so few test patients, read the intervals rather than the values."
    if lost := sum(bool(slide.case) for slide in plan.slides) - len(predictions):
        yield f"{count(lost, 'labelled slide')} ended empty or failed, and had no part in any row."
    if site := results[0].get("site_alone"):
        yield f"Scored by their site alone, the test slides have an AUC of {Estimate(**site['auc'])}."
    rows_of, slides = defaultdict(list), [slide for slide in plan.slides if slide.slide_id in tested]
    for name, result in zip(design.names, results, strict=True):
        for text in about_pretraining(Lineage.at(result["model"]), slides):
            rows_of[text].append(name)
    yield from (f"{examples(names, 100)}: {text}" for text, names in rows_of.items())
    if design.table:
        yield (
            f"The paper's figures are from Table {design.table} of arXiv:2203.15078, on {TABLES[design.table].cohort}. "
            "They were not measured here."
        )
