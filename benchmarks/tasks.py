"""Scores the recommended recipe on TCGA: subtypes, MSI, purity and survival, each beside mean pooling.

    python -m benchmarks.tasks DATA [TASK]... [--set KEY=VALUE]...
    python -m benchmarks.tasks DATA --final     # also kidney and stomach, on which nothing may be chosen

DATA holds tcga_features/ and tcga_lung_features/.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import tcga
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.tasks import TASKS

_Z = 1.959964


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean of independent estimates. Each one's standard error is read from the width of its interval."""
    values, lows, highs = np.array([(each.value, each.low, each.high) for each in estimates]).T
    margin = _Z * np.linalg.norm((highs - lows) / (2 * _Z)) / len(values)
    return Estimate(values.mean(), values.mean() - margin, values.mean() + margin)


def labelled(data: Path, names: Sequence[str], pairs: list[str]) -> None:
    print(
        "\n| Task | Slides | Metric | Model | Mean pooling | Difference | CPU seconds |\n|---|--:|---|---|---|---|--:|"
    )
    leads = []
    for name in names:
        cohort = tcga.labelled_cohort(data, name, pairs)
        started = time.process_time()
        methods = cohort.evaluate()
        seconds = time.process_time() - started
        metric = TASKS[cohort.settings.task.kind].HEADLINE[0]
        model, floor = (cohort.sample(methods[method]) for method in ("model", "floor"))
        leads.append(model.minus(floor, metric))
        scores = [sample.metrics([metric])[metric] for sample in (model, floor)]
        _row(name, len(cohort.cases), TITLES[metric], *scores, leads[-1], f"{seconds:.0f}")
    _row("Mean", "", "", "", "", mean_of(leads), "")


def survival(data: Path, names: Sequence[str], pairs: list[str], shuffle: bool) -> None:
    """A cohort's C-index is the mean over its five folds, as in HIPT's tables."""
    print("\n| Cohort | Patients | Features | Mean pooling | Age and stage | Both | Gain over age and stage |")
    print("|---|--:|--:|--:|--:|--:|---|")
    table = []
    for name in names:
        cohort = tcga.survival_cohort(data, name, pairs)
        cohort = cohort.shuffled() if shuffle else cohort
        methods = cohort.evaluate(with_covariates=True)
        by_fold = []
        for fold in tcga.FIVE_FOLDS.tested:
            samples = [
                cohort.sample(methods[key], fold) for key in ("features_alone", "floor", "clinical_alone", "model")
            ]
            by_fold.append([*(each.metrics()["c_index"] for each in samples), samples[3].minus(samples[2], "c_index")])
        table.append([mean_of(column) for column in zip(*by_fold, strict=True)])
        _row(name, len(cohort.cases), *(f"{each.value:.3f}" for each in table[-1][:-1]), table[-1][-1])
    _row("Mean", "", *(mean_of(column) for column in zip(*table, strict=True)))


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    cohorts = {name: cohort for name, (cohort, *_) in tcga.LABELS.items()} | tcga.SURVIVAL
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(cohorts)}")
    parser.add_argument("--final", action="store_true")
    parser.add_argument("--shuffle", action="store_true", help="Shuffle the survival outcomes among the patients.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    names = [name for name in options.tasks or cohorts if options.final or cohorts[name] not in tcga.FINAL_ONLY]
    pairs = ["mil.classifier=auto", *options.set]
    if chosen := [name for name in names if name in tcga.LABELS]:
        labelled(options.data, chosen, pairs)
    if chosen := [name for name in names if name in tcga.SURVIVAL]:
        survival(options.data, chosen, pairs, options.shuffle)


if __name__ == "__main__":
    main()
