"""Whether `auto` detects small, faint lesions in generated bags, with the default batches and with batches of 48.

    python -m benchmarks.lesions [SEED...]

Half of 400 bags of 3,000 × 192 have a lesion of 3 to 150 patches. The patches are drawn as in `benchmarks.real_size`,
but a lesion's shift is only half the size of the noise.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import measure
from benchmarks.soma import ENVIRONMENT, write_table
from cdnet.artifacts.assessment import Assessment

SLIDES, PATCHES, WIDTH = 400, 3000, 192
LESION = 3, 150
TISSUES = 8


def write_cohort(folder: Path, seed: int) -> None:
    (folder / "features").mkdir()
    rng = np.random.default_rng(seed)
    tissues, shift = 0.7 * rng.standard_normal((TISSUES, WIDTH)), 0.5 * rng.standard_normal(WIDTH)
    for number in range(SLIDES):
        own_tissues = tissues + 0.3 * rng.standard_normal(WIDTH)
        bag = own_tissues[rng.choice(TISSUES, PATCHES, p=rng.dirichlet(np.full(TISSUES, 2)))]
        bag += rng.standard_normal(bag.shape, np.float32)
        if number % 2:
            size = int(np.exp(rng.uniform(*np.log(LESION))))
            bag[rng.integers(PATCHES - size) + np.arange(size)] += shift
        np.save(folder / "features" / f"S{number}.npy", bag.astype(np.float32))
    rows = [(f"S{number}", f"P{number}", ("normal", "tumour")[number % 2]) for number in range(SLIDES)]
    write_table(folder / "labels.csv", ("slide_id", "patient_id", "label"), rows)


def evaluate(folder: Path, *options: str) -> Assessment:
    inputs = "--features", folder / "features", "--labels", folder / "labels.csv", "--store", folder / "store"
    cost = measure.cdnet("evaluate", *inputs, "--set=mil.classifier=auto", *options, "--json", environment=ENVIRONMENT)
    return Assessment.at(cost.result["assessment"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3], help="The batches were chosen on others.")
    print("| Seed | Default | Batches of 48 | Mean pooling |\n|---|---|---|---|")
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as name:
            write_cohort(folder := Path(name), seed)
            default, large = evaluate(folder), evaluate(folder, "--set=mil.batch_size=48")
        assert default.floor
        scores = default.by_slide["auc"], large.by_slide["auc"], default.floor.metrics["auc"]
        print(f"| {seed} | {' | '.join(map(str, scores))} |", flush=True)


if __name__ == "__main__":
    main()
