"""The predictions table and its metrics, which evaluation and prediction share."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.mil.bags import Bags
from cdnet.mil.statistics import Sample
from cdnet.stages.feature_set import Features
from cdnet.stages.run import Run, Slide
from cdnet.store import tables

if TYPE_CHECKING:
    from cdnet.mil.evaluation import Verdicts

PREDICTIONS = "predictions.parquet"


def open_bags(run: Run, features: Features, slides: Sequence[Slide]) -> Bags:
    wanted = {slide.slide_id: features.bags[slide.slide_id] for slide in slides}
    for file in {bag.file for bag in wanted.values()}:
        tables.table_facts(file)
    return Bags(wanted, run.store.objects.workspace("scratch"))


def write_predictions(
    folder: Path, slides: Sequence[Slide], splits: Sequence[str], classes: Sequence[str], verdicts: "Verdicts"
) -> dict[str, Any] | None:
    """Returns the metrics over the slides whose split is `test`, if there are any."""
    cases = [slide.case for slide in slides]
    columns = {
        "slide_id": [slide.slide_id for slide in slides],
        "patient_id": [slide.case.patient if slide.case else slide.patient for slide in slides],
        "split": splits,
        "label": [case and case.label for case in cases],
        "predicted": [classes[at] for at in verdicts.predicted],
        **{f"p_{name}": verdicts.probabilities[:, at] for at, name in enumerate(classes)},
        "fold": [int(case.side[4:]) if case and case.side.startswith("fold") else None for case in cases],
        "attention_spread": verdicts.attention_spread,
    }
    pq.write_table(pa.table(columns, schema=tables.predictions(classes)), folder / PREDICTIONS)

    tested = {at: case for at, case in enumerate(cases) if case and splits[at] == "test"}
    if not tested:
        return None
    rows, labels = list(tested), np.array([classes.index(case.label) for case in tested.values()])
    patients = [case.patient for case in tested.values()]
    estimates = Sample(labels, verdicts.probabilities[rows], patients).headline()
    return {name: asdict(estimate) for name, estimate in estimates.items()}
