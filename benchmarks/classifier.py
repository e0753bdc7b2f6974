"""Times DSMIL classifiers stepped together beside the same classifiers trained one after another.

python -m benchmarks.classifier
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from cdnet.config.evaluation import MilSettings
from cdnet.mil.bags import Bags, parquet_parts, survey_bags
from cdnet.mil.fitting import fit
from tests.mil.plain import PlainDsmil, train_alone

SLIDES, FOLDS = 100, 5
SETTINGS = MilSettings(epochs=2, decay_attention=True)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_bags(mean_size: int, width: int, folder: Path) -> Bags:
    rng = np.random.default_rng(0)
    slides = np.repeat(np.arange(SLIDES), rng.integers(1, 2 * mean_size, SLIDES))
    features = pa.FixedSizeListArray.from_arrays(rng.standard_normal(len(slides) * width, np.float32), width)
    pq.write_table(pa.table({"slide_id": slides, "features": features}), folder / "bags.parquet")
    return Bags(survey_bags([str(folder / "bags.parquet")], lambda file: parquet_parts(Path(file))), folder)


def compare(bags: Bags, models: int) -> tuple[float, float]:
    """Updates a second, validation included, alone and together: the best of three turns each."""
    targets = np.eye(2, dtype=np.float32)[np.arange(SLIDES) % 2]
    validates = np.arange(SLIDES) % FOLDS == np.arange(models)[:, None] % FOLDS
    tensors = [torch.from_numpy(bags[at]).to(DEVICE) for at in range(SLIDES)]

    def alone() -> None:
        for held in validates:
            plain = PlainDsmil(bags.width, 2).to(DEVICE)
            float(train_alone(plain, tensors, torch.from_numpy(targets).to(DEVICE), ~held, SETTINGS)[-1])

    def together() -> None:
        fit(bags, targets, ~validates, validates, SETTINGS, lambda _: None)

    best = {alone: np.inf, together: np.inf}
    for turn in 3 * [*best]:
        start = time.perf_counter()
        turn()
        best[turn] = min(best[turn], time.perf_counter() - start)
    updates = SETTINGS.epochs * (~validates).sum()
    return updates / best[alone], updates / best[together]


def main() -> None:
    print(f"Updates a second on {DEVICE}, {torch.get_num_threads()} threads\n")
    print("| Bags | Classifiers | One after another | Together | Ratio |\n|---|---|---|---|---|")
    for size, width in ((43, 192), (864, 384)):
        with tempfile.TemporaryDirectory() as folder:
            bags = random_bags(size, width, Path(folder))
            for models in (5, 25):
                alone, together = compare(bags, models)
                print(f"| {size} × {width} | {models} | {alone:,.0f} | {together:,.0f} | {together / alone:.1f} |")


if __name__ == "__main__":
    main()
