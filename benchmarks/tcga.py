"""The tasks on HIPT's features of TCGA that docs/figures.md reports, as cohorts for `cdnet.mil.evaluation`."""

import csv
import gzip
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from cdnet.cohort.outcomes import survival_label
from cdnet.cohort.splits import Case, Scheme, assign
from cdnet.config.settings import Settings, load_settings
from cdnet.mil import covariates
from cdnet.mil.bags import index_bags
from cdnet.mil.parquet_bags import parquet_parts
from cdnet.mil.training_bags import TrainingBags
from cdnet.statistics.sample import Sample
from cdnet.tasks import TASKS, task_for
from cdnet.tasks.predictions import Predictions

Row = dict[str, str]
FIVE_FOLDS = Scheme("patient", None, 5, 0)


def _msi(row: Row) -> str:
    return row["msi"].replace("MSI-L", "MSS")


LABELS: dict[str, tuple[str, str, Callable[[Row], str]]] = {
    "lung-subtype": ("lung", "classification", lambda row: row["label"]),
    "breast-subtype": ("brca", "classification", lambda row: row["label"]),
    "colorectal-msi": ("crc", "classification", _msi),
    "breast-purity": ("brca", "regression", lambda row: row["purity"]),
    "kidney-subtype": ("kidney", "classification", lambda row: row["label"]),
    "stomach-msi": ("stad", "classification", _msi),
}
"""Each task's cohort, its kind, and how to read its label."""
SURVIVAL = {"brca": "brca", "coadread": "crc", "luad": "lung", "kirc": "kidney", "kirp": "kidney", "stad": "stad"}
"""The cohort that holds the features of each of HIPT's survival tasks."""
FINAL_ONLY = ("kidney", "stad")
"""No default or setting may be chosen on these cohorts."""


@dataclass(frozen=True)
class Cohort:
    """Labelled slides in five outer folds. In survival, a patient's slides form one bag."""

    file: Path
    bags: TrainingBags
    cases: list[Case]
    clinical: list[Row]
    settings: Settings

    def evaluate(self, with_covariates: bool = False) -> dict[str, Predictions]:
        """Returns each method's test predictions."""
        from cdnet.mil.evaluation import evaluate

        encoded = None
        if with_covariates:
            values = [{name: row[name] or None for name in ("age", "stage")} for row in self.clinical]
            known = covariates.covariates_of(("age", "stage"), values)
            encoded = np.array([covariates.encode(known, each, "") for each in values])
        done = evaluate(self.bags, self.cases, FIVE_FOLDS, task_for(self.cases, self.settings), encoded)
        return {name: method.test for name, method in done.model.methods.items()}

    def sample(self, predictions: Predictions, fold: str | None = None) -> Sample:
        """Returns the sample of one outer fold, or of all of them together."""
        rows = [index for index, case in enumerate(self.cases) if fold in (None, case.side)]
        task = task_for(self.cases, self.settings)
        columns = task.columns([self.cases[row].label for row in rows], predictions[rows])
        return task.sample(pa.table(columns | {"patient_id": [self.cases[row].patient for row in rows]}))

    def shuffled(self) -> "Cohort":
        labels = np.random.default_rng(0).permutation([case.label for case in self.cases]).tolist()
        return replace(self, cases=[replace(case, label=label) for case, label in zip(self.cases, labels, strict=True)])


def labelled_cohort(data: Path, name: str, pairs: list[str]) -> Cohort:
    """The folds are those of `split.outer_folds=5`."""
    cohort, kind, label_of = LABELS[name]
    rows = [row for row in _rows(data, cohort) if label_of(row)]
    cases = [Case(row["slide"], row["patient"], label_of(row)) for row in rows]
    settings = load_settings(pairs=[f"task.kind={kind}", *pairs])
    folds = assign(TASKS[settings.task.kind].stratified(cases), FIVE_FOLDS, {})
    cases = [replace(case, side=folds[case.slide_id]) for case in cases]
    return Cohort(_file(data, cohort), _bags(data, cohort, rows), cases, rows, settings)


def survival_cohort(data: Path, name: str, pairs: list[str]) -> Cohort:
    """Overall survival, on HIPT's folds. Patients with no time after 0 are left out."""
    with gzip.open(data / "tcga_features/hipt_splits.csv.gz", "rt") as file:
        listed = [row for row in csv.DictReader(file) if row["task"] == f"survival_{name}" and row["split"] == "val"]
    folds = {row["id"]: f"fold{row['fold']}" for row in listed}
    rows = [row for row in _rows(data, SURVIVAL[name]) if row["patient"] in folds and float(row["os_days"] or 0) > 0]
    patients = {row["patient"]: row for row in rows}
    slides_per_bag = [sum(row["patient"] == patient for row in rows) for patient in patients]
    bags = _bags(data, SURVIVAL[name], rows, slides_per_bag)
    cases = []
    for patient, row in patients.items():
        label = survival_label(float(row["os_days"]), row["os_event"] == "1")
        cases.append(Case(patient, patient, label, side=folds[patient]))
    columns = ["task.kind=survival", "cohort.time_column=os_days", "cohort.event_column=os_event"]
    return Cohort(
        _file(data, SURVIVAL[name]), bags, cases, list(patients.values()), load_settings(pairs=columns + pairs)
    )


def _rows(data: Path, cohort: str) -> list[Row]:
    with (data / "tcga_features/labels.csv").open() as file:
        return sorted((row for row in csv.DictReader(file) if row["cohort"] == cohort), key=lambda row: row["slide"])


def _file(data: Path, cohort: str) -> Path:
    return data / ("tcga_lung_features/features.parquet" if cohort == "lung" else f"tcga_features/{cohort}.parquet")


def _bags(data: Path, cohort: str, rows: list[Row], slides_per_bag: list[int] | None = None) -> TrainingBags:
    found = index_bags([str(_file(data, cohort))], lambda name: parquet_parts(Path(name)))
    return TrainingBags(
        {row["slide"]: found[row["slide"]] for row in rows}, Path(tempfile.gettempdir()), slides_per_bag
    )
