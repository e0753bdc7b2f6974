"""The tables of predictions and their metrics, which evaluation and prediction share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from cdnet.cohort.text import normalize_name
from cdnet.graph.plan import PlannedSlide
from cdnet.mil.statistics import Estimate, ScoredSample
from cdnet.store import tables

PREDICTIONS, PATIENTS = "predictions.parquet", "patients.parquet"


def slide_table(
    slides: Sequence[PlannedSlide],
    splits: Sequence[str],
    classes: Sequence[str],
    probabilities: np.ndarray,
    attention_spread: np.ndarray,
) -> pa.Table:
    cases = [slide.case for slide in slides]
    columns = {
        "slide_id": [slide.slide_id for slide in slides],
        "patient_id": [slide.case.patient if slide.case else slide.patient for slide in slides],
        "split": splits,
        "label": [case and case.label for case in cases],
        "predicted": [classes[at] for at in probabilities.argmax(1)],
        **{f"p_{name}": probabilities[:, at] for at, name in enumerate(classes)},
        "fold": [int(case.side[4:]) if case and case.side.startswith("fold") else None for case in cases],
        "attention_spread": attention_spread,
    }
    return pa.table(columns, schema=tables.predictions(classes))


def patient_table(slides: pa.Table, classes: Sequence[str], clear: int | None) -> pa.Table:
    """A row for each patient within a split. A slide with no patient stands for one.

    `clear` is the class of a slide in which nothing is found, if the task is to detect something.
    """
    members = defaultdict(list)
    for row in slides.to_pylist():
        members[row["patient_id"] or row["slide_id"], row["split"]].append(row)
    patients = []
    for (patient, split), rows in sorted(members.items()):
        probabilities = _patient_probabilities(np.array([[row[f"p_{c}"] for c in classes] for row in rows]), clear)
        patients.append(
            {
                "patient_id": patient,
                "split": split,
                "label": _patient_label({row["label"] for row in rows}, None if clear is None else classes[clear]),
                "predicted": classes[int(probabilities.argmax())],
                **{f"p_{name}": float(p) for name, p in zip(classes, probabilities, strict=True)},
                "n_slides": len(rows),
            }
        )
    return pa.Table.from_pylist(patients, tables.patients(classes))


def _patient_probabilities(by_slide: np.ndarray, clear: int | None) -> np.ndarray:
    """A subtype shows in all of a patient's slides, so they are averaged. A lesion may show in only one."""
    if clear is None:
        return by_slide.mean(0)
    return min(by_slide, key=lambda slide: (slide.argmax() == clear, slide[clear]))


def _patient_label(labels: set[str | None], clear: str | None) -> str | None:
    """None if the slides differ in label, except that a finding outweighs the slides without one."""
    if clear is not None and len(labels) > 1:
        labels = labels - {clear}
    return next(iter(labels)) if len(labels) == 1 else None


def tested(table: pa.Table, classes: Sequence[str]) -> ScoredSample | None:
    """The labelled `test` rows of a table of slides or of patients, if there are any."""
    if not (rows := [row for row in table.to_pylist() if row["split"] == "test" and row["label"]]):
        return None
    labels = np.array([classes.index(row["label"]) for row in rows])
    probabilities = np.array([[row[f"p_{name}"] for name in classes] for row in rows])
    return ScoredSample(labels, probabilities, [row["patient_id"] for row in rows])


def probabilities_of(row: dict[str, Any]) -> list[float]:
    """In the order of the classes' folded names, which two models share however their sheets spell them."""
    return [
        value
        for _, value in sorted((normalize_name(column[2:]), row[column]) for column in row if column.startswith("p_"))
    ]


def scores(table: pa.Table, classes: Sequence[str], positive: int | None) -> dict[str, Any]:
    """The `metrics` and each class's `recall` on the `test` rows, as a result holds them. Empty if there are none."""
    if not (sample := tested(table, classes)):
        return {}
    recall = {name: sample.recall(at) for at, name in enumerate(classes)}
    return {"metrics": as_result(sample.metrics(positive)), "recall": as_result(recall)}


def as_result(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in estimates.items()}
