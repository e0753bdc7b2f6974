"""`cdnet evaluate` with the recommended recipe against soma's ABMIL preset, on the same features and folds.

    python -m venv SOMA && SOMA/bin/pip install soma-pathology==2.2.0
    python -m benchmarks.soma DATA SOMA/bin/python [TASK]...

Both are timed as whole commands, on one thread. soma validates on the first of cdnet's validation folds.
A score is the mean over the five outer folds, as soma reports it.
"""

import argparse
import csv
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import measure, tcga
from benchmarks.tasks import mean_of
from cdnet.mil.folds import outer_folds
from cdnet.tasks import task_for
from cdnet.tasks.predictions import Predictions

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}


def run_cdnet(cohort: tcga.Cohort, folder: Path) -> tuple[Predictions, float]:
    """Returns the test predictions and the CPU seconds."""
    task = task_for(cohort.cases, cohort.settings)
    rows = [(case.slide_id, case.patient, case.label) for case in cohort.cases]
    write_table(folder / "labels.csv", ("slide_id", "patient_id", "label"), rows)
    # The sheet names no sites, but TCGA's barcodes do.
    pairs = [f"task.kind={task.settings.kind}", "split.outer_folds=5", "mil.classifier=auto", "mil.site_folds=0"]
    inputs = ("--features", cohort.file, "--labels", folder / "labels.csv", "--store", folder / "store")
    cost = measure.cdnet("evaluate", *inputs, *(f"--set={pair}" for pair in pairs), "--json", environment=ENVIRONMENT)
    found = {row["slide_id"]: row for row in pq.read_table(cost.result["predictions"]).to_pylist()}
    assert all(f"fold{found[case.slide_id]['fold']}" == case.side for case in cohort.cases)
    return _predictions(cohort, found, [f"p_{name}" for name in task.classes] or ["predicted"]), cost.cpu_seconds


def run_soma(cohort: tcga.Cohort, folder: Path, python: str) -> tuple[Predictions, float]:
    task = task_for(cohort.cases, cohort.settings)
    cases = cohort.cases
    np.savez(folder / "bags.npz", **{case.slide_id: cohort.bags[index] for index, case in enumerate(cases)})
    truth = task.truth([case.label for case in cases])
    rows = [(case.slide_id, case.patient, "unused.svs", value) for case, value in zip(cases, truth, strict=True)]
    write_table(
        folder / "dataset.csv", ("sample_id", "patient_id", "image_path", "label" if task.classes else "value"), rows
    )
    splits = []
    for number, fold in enumerate(outer_folds(cases, tcga.FIVE_FOLDS, task)):
        names = np.select([fold.test, fold.validations[0]], ["test", "tune"], "train")
        splits += [(case.slide_id, name, number) for case, name in zip(cases, names, strict=True)]
    write_table(folder / "splits.csv", ("sample_id", "split", "fold"), splits)

    script = Path(__file__).with_name("peer_soma.py")
    # -P keeps this file from being imported in place of soma.
    cost = measure.python("-P", script, folder, task.settings.kind, environment=ENVIRONMENT, interpreter=python)
    files = Path(json.loads((folder / "result.json").read_text())["run_dir"]).glob("*/predictions_test.parquet")
    found = {row["sample_id"]: row for file in files for row in pq.read_table(file).to_pylist()}
    columns = [name for name in found[cases[0].slide_id] if name.startswith("prob_" if task.classes else "predict")]
    return _predictions(cohort, found, columns), cost.cpu_seconds


def _predictions(cohort: tcga.Cohort, rows: dict[str, dict], columns: Sequence[str]) -> Predictions:
    return Predictions.of(np.array([[rows[case.slide_id][name] for name in columns] for case in cohort.cases]))


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("python", help="The Python of an environment that has soma.")
    usual = [name for name, (cohort, *_) in tcga.LABELS.items() if cohort not in tcga.FINAL_ONLY]
    parser.add_argument("tasks", nargs="*", default=usual)
    options = parser.parse_args()
    print("| Task | cdnet | soma | Difference | cdnet's CPU seconds | soma's | Ratio |\n|---|--:|--:|---|--:|--:|--:|")
    for name in options.tasks:
        cohort = tcga.labelled_cohort(options.data, name, [])
        metric = task_for(cohort.cases, cohort.settings).metric
        with tempfile.TemporaryDirectory() as folder:
            ours, our_seconds = run_cdnet(cohort, Path(folder))
            theirs, their_seconds = run_soma(cohort, Path(folder), options.python)
        by_fold = []
        for fold in tcga.FIVE_FOLDS.tested:
            a, b = (cohort.sample(predictions, fold) for predictions in (ours, theirs))
            by_fold.append([a.metrics([metric])[metric], b.metrics([metric])[metric], a.minus(b, metric)])
        a_mean, b_mean, lead = map(mean_of, zip(*by_fold, strict=True))
        times = f"{our_seconds:.0f} | {their_seconds:.0f} | {their_seconds / our_seconds:.1f}"
        print(f"| {name} | {a_mean.value:.3f} | {b_mean.value:.3f} | {lead} | {times} |", flush=True)


if __name__ == "__main__":
    main()
