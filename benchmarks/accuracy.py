"""Repeats the figures on real features in docs/figures.md, by running `cdnet evaluate`.

python -m benchmarks.accuracy DATA [tcga] [shuffled] [musk1] [musk2] [elephant] [--set KEY=VALUE]...

DATA holds tcga_lung_features/{features.parquet,labels.csv}, GDC's table of site codes as
tcga/tcga-institution-sites.csv, and mil/{musk1,musk2,elephant}.parquet.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from cdnet.artifacts.assessment import Assessment

SETS = ("tcga", "shuffled", "musk1", "musk2", "elephant")
ONE_HOSPITAL = ("Fox Chase", "Ontario Institute for Cancer Research")
"""In the lung cohort, GDC's table has several names that begin with each of these."""


def inputs(name: str, data: Path) -> tuple[Path, list[dict[str, str]], list[str]]:
    """Returns the features, the sheet's rows and the settings."""
    if name not in ("tcga", "shuffled"):
        features = data / "mil" / f"{name}.parquet"
        labels = {row["bag"]: row["label"] for row in pq.read_table(features, columns=["bag", "label"]).to_pylist()}
        return features, [{"slide": bag, "label": label} for bag, label in labels.items()], ["split.outer_folds=10"]
    folder = data / "tcga_lung_features"
    settings = ["split.outer_folds=5"]
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    if name == "shuffled":
        labels = {row["patient"]: row["label"] for row in rows}
        shuffled = dict(zip(labels, np.random.default_rng(0).permutation([*labels.values()]), strict=True))
        rows = [row | {"label": shuffled[row["patient"]]} for row in rows]
        settings.append("mil.site_folds=0")
    return folder / "features.parquet", rows, settings


def write_site_table(data: Path, folder: Path) -> Path:
    """Writes GDC's table with a single name for each hospital in `ONE_HOSPITAL`."""
    text = (data / "tcga" / "tcga-institution-sites.csv").read_text()
    for name in ONE_HOSPITAL:
        text = re.sub(f";{name}[^;]*;", f";{name};", text)
    path = folder / "sites.csv"
    path.write_text(text)
    return path


def measure(name: str, data: Path, asked: list[str], folder: Path) -> None:
    features, rows, settings = inputs(name, data)
    with (folder / "labels.csv").open("w", newline="") as file:
        sheet = csv.DictWriter(file, rows[0])
        sheet.writeheader()
        sheet.writerows(rows)
    command = [sys.executable, "-m", "cdnet", "evaluate", "--json", f"--features={features}"]
    command += [f"--labels={file.name}", f"--store={folder / 'store'}", *(f"--set={pair}" for pair in settings + asked)]
    if name == "tcga":
        command.append(f"--labels={write_site_table(data, folder)}")
    before = os.times()
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    _, _, user, system, wall = np.subtract(os.times(), before)

    found = Assessment.at(result["assessment"])
    table = {"By slide": found.by_slide, "By patient": found.by_patient}
    comparisons = {
        "Mean pooling": found.floor,
        "Site alone": found.site_alone,
        "Sites held out": found.site_held_out,
        "Mean pooling, sites held out": found.site_held_out_floor,
    }
    for title, comparison in comparisons.items():
        if comparison:
            table[title] = comparison.metrics
            table[f"Model minus {title.lower()}"] = comparison.lead
    print(f"\n{name}: {found.members} × {found.classifier}, {user + system:.0f} s of CPU time in {wall:.0f} s")
    print(f"Calibration error {found.by_slide['calibration_error']}, attention spread {found.attention_spread:.2f}")
    print("\n| | AUC | Accuracy |\n|---|---|---|")
    for title, figures in table.items():
        if figures:
            print(f"| {title} | {figures['auc']} | {figures['accuracy']} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", help=f"any of {', '.join(SETS)}; all if none is named")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for name in arguments.sets or SETS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, arguments.data, arguments.set, Path(folder))


if __name__ == "__main__":
    main()
