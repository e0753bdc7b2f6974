"""The tables of predictions and their metrics, which evaluation and prediction share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cdnet.graph.plan import PlannedSlide
from cdnet.statistics.estimate import Estimate
from cdnet.statistics.sample import Sample
from cdnet.store import tables
from cdnet.tasks.base import Task
from cdnet.tasks.predictions import Predictions

PREDICTIONS = "predictions.parquet"
PATIENTS = "patients.parquet"


def slide_table(
    task: Task,
    slides: Sequence[PlannedSlide],
    splits: Sequence[str],
    predictions: Predictions,
    attention_spread: np.ndarray,
) -> pa.Table:
    cases = [slide.case for slide in slides]
    folds = [int(case.side[4:]) if case and case.side.startswith("fold") else None for case in cases]
    columns = {
        "slide_id": pa.array([slide.slide_id for slide in slides], pa.string()),
        "patient_id": pa.array(map(patient_of, slides), pa.string()),
        "split": pa.array(splits, pa.string()),
        **task.columns([case.label if case else None for case in cases], predictions),
        "fold": pa.array(folds, pa.int32()),
        "attention_spread": pa.array(attention_spread, pa.float64()),
    }
    return tables.versioned("predictions", columns)


def patient_table(
    task: Task, slides: Sequence[PlannedSlide], splits: Sequence[str], predictions: Predictions
) -> pa.Table:
    """Returns a row for each patient in each split. A slide with no patient counts as a patient of its own."""
    members = defaultdict(list)
    for index, (slide, split) in enumerate(zip(slides, splits, strict=True)):
        members[patient_of(slide) or slide.slide_id, split].append(index)
    groups = sorted(members)
    by_patient = predictions.blank(len(groups))
    labels = []
    for number, group in enumerate(groups):
        by_patient[[number]] = task.for_patient(predictions[members[group]])
        cases = [slides[index].case for index in members[group]]
        labels.append(task.patient_label([case.label if case else None for case in cases]))
    columns = {
        "patient_id": pa.array([patient for patient, _ in groups], pa.string()),
        "split": pa.array([split for _, split in groups], pa.string()),
        **task.columns(labels, by_patient),
        "n_slides": pa.array([len(members[group]) for group in groups], pa.int32()),
    }
    return tables.versioned("patients", columns)


def patient_of(slide: PlannedSlide) -> str | None:
    return slide.case.patient if slide.case else slide.patient


def tested(table: pa.Table, task: Task) -> Sample | None:
    """Returns the labelled `test` rows of a table of slides or of patients, if there are any."""
    rows = table.filter((pc.field("split") == "test") & pc.field("label").is_valid())
    return task.sample(rows) if len(rows) else None


def rows_for(table: pa.Table, slide_ids: Sequence[str]) -> pa.Table:
    """Returns the rows of these slides, in this order."""
    return table.take(pc.index_in(pa.array(slide_ids, pa.string()), table["slide_id"]))


def as_result(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in estimates.items()}
