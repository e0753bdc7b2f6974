"""The tables of predictions and their metrics, which evaluation and prediction share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from cdnet.cohort.text import normalize_name
from cdnet.graph.plan import PlannedSlide
from cdnet.statistics.classification import ScoredSample
from cdnet.statistics.estimate import Estimate
from cdnet.store import tables

PREDICTIONS = "predictions.parquet"
PATIENTS = "patients.parquet"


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
        "predicted": [classes[index] for index in probabilities.argmax(1)],
        **dict(zip(_columns(classes), probabilities.T, strict=True)),
        "fold": [int(case.side[4:]) if case and case.side.startswith("fold") else None for case in cases],
        "attention_spread": attention_spread,
    }
    return pa.table(columns, schema=tables.predictions(classes))


def patient_table(slides: pa.Table, classes: Sequence[str], clear: int | None) -> pa.Table:
    """Returns a row for each patient in each split. A slide with no patient counts as a patient of its own.

    In a detection task, `clear` is the class of a slide with no lesion.
    """
    clear_label = None if clear is None else classes[clear]
    members = defaultdict(list)
    for row in slides.to_pylist():
        members[row["patient_id"] or row["slide_id"], row["split"]].append(row)
    patients = []
    for (patient, split), rows in sorted(members.items()):
        probabilities = _patient_probabilities(_probabilities(rows, classes), clear)
        patients.append(
            {
                "patient_id": patient,
                "split": split,
                "label": _patient_label({row["label"] for row in rows}, clear_label),
                "predicted": classes[int(probabilities.argmax())],
                **dict(zip(_columns(classes), probabilities, strict=True)),
                "n_slides": len(rows),
            }
        )
    return pa.Table.from_pylist(patients, tables.patients(classes))


def _patient_probabilities(by_slide: np.ndarray, clear: int | None) -> np.ndarray:
    """Averages a patient's slides, except in detection: a lesion may be on one slide, so the most suspicious counts."""
    if clear is None:
        return by_slide.mean(0)
    return min(by_slide, key=lambda slide: (slide.argmax() == clear, slide[clear]))


def _patient_label(labels: set[str | None], clear: str | None) -> str | None:
    """Returns the slides' common label, or None if they conflict. A slide with a lesion overrides those without."""
    if clear is not None and len(labels) > 1:
        labels = labels - {clear}
    return next(iter(labels)) if len(labels) == 1 else None


def tested(table: pa.Table, classes: Sequence[str]) -> ScoredSample | None:
    """Returns the labelled `test` rows of a table of slides or of patients, if there are any."""
    rows = [row for row in table.to_pylist() if row["split"] == "test" and row["label"]]
    if not rows:
        return None
    labels = np.array([classes.index(row["label"]) for row in rows])
    return ScoredSample(labels, _probabilities(rows, classes), [row["patient_id"] for row in rows])


def probabilities_of(row: dict[str, Any]) -> list[float]:
    """Returns a row's probabilities, sorted by normalised class name so that any two models agree on the order."""
    columns = [column for column in row if column.startswith("p_")]
    return [row[column] for column in sorted(columns, key=lambda column: normalize_name(column[2:]))]


def scores(table: pa.Table, classes: Sequence[str], positive: int | None) -> dict[str, Any]:
    """Returns a result's `metrics` and `recall` for the `test` rows, or nothing if there are no such rows."""
    sample = tested(table, classes)
    if not sample:
        return {}
    recall = {name: sample.recall(index) for index, name in enumerate(classes)}
    return {"metrics": as_result(sample.metrics(positive)), "recall": as_result(recall)}


def as_result(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in estimates.items()}


def _columns(classes: Sequence[str]) -> list[str]:
    return [f"p_{name}" for name in classes]


def _probabilities(rows: Sequence[dict[str, Any]], classes: Sequence[str]) -> np.ndarray:
    return np.column_stack([[row[column] for row in rows] for column in _columns(classes)])
