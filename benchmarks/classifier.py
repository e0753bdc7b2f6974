"""Times DSMIL classifiers trained together, against the same classifiers trained one after another.

python -m benchmarks.classifier
python -m benchmarks.classifier --memory    # peak memory for 10,000 bags of 1,000 patches; needs 18 GB of disk
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.rates import DEVICE, ON_GPU, print_hardware, seconds
from cdnet.config.evaluation import MilSettings
from cdnet.mil.bags import BagInfo
from cdnet.mil.training_bags import TrainingBags
from tests.mil.reference import ReferenceDsmil, fit_classes, members_of, train_alone

FOLDS = 5


def random_bags(sizes: list[int], width: int, folder: str) -> TrainingBags:
    def read(name: str) -> Iterator[tuple[str, np.ndarray]]:
        yield name, np.random.default_rng(int(name)).random((sizes[int(name)], width), np.float32) - 0.5

    return TrainingBags({str(at): BagInfo(str(at), size, "", read) for at, size in enumerate(sizes)}, Path(folder))


def spread_sizes(mean: int, bags: int) -> list[int]:
    """Returns bag sizes from one patch to twice the mean."""
    return np.linspace(1, 2 * mean - 1, bags).round().astype(int).tolist()


class Training:
    """Cross-validation on some bags. Rates are updates per second, including set-up and validation."""

    def __init__(self, bags: TrainingBags) -> None:
        numbers = np.arange(len(bags))
        self._bags = bags
        self._folds = numbers % FOLDS
        self._targets = np.eye(2, dtype=np.float32)[numbers % 2]
        self._tensors = [torch.from_numpy(bags[at]).to(DEVICE) for at in numbers]

    def rate_alone(self, epochs: int, repeats: int = 1) -> float:
        """Times the reference loop, with its bags already on the device."""
        trains = self._folds != 0
        targets = torch.tensor(self._targets, device=DEVICE)

        def train() -> None:
            train_alone(
                ReferenceDsmil(self._bags.width, 2).to(DEVICE), self._tensors, targets, trains, _settings(epochs)
            )

        return epochs * int(trains.sum()) / seconds(train, repeats)

    def rate_together(self, models: int, epochs: int) -> float:
        members = members_of(self._folds, models)
        settings = _settings(epochs).model_dump()
        labels = self._targets.argmax(1)
        return (
            epochs * int(members.trains.sum()) / seconds(lambda: fit_classes(self._bags, labels, members, **settings))
        )


def _settings(epochs: int) -> MilSettings:
    return MilSettings(epochs=epochs, decay_attention=True)


def compare(bags: TrainingBags, models: int, epochs: int) -> tuple[float, float]:
    """Returns the updates per second alone and together, each the best of three runs."""
    training = Training(bags)
    turns = [(training.rate_alone(epochs, FOLDS), training.rate_together(models, epochs)) for _ in range(3)]
    alone, together = np.max(turns, 0)
    return alone, together


def speed() -> None:
    print("\n| Bags | Classifiers | One after another | Together | Ratio |\n|---|--:|--:|--:|--:|")
    for size, width, slides, epochs in ((43, 192, 100, 4), (864, 384, 30, 2)):
        sizes = spread_sizes(size, 200 if ON_GPU else slides)
        with tempfile.TemporaryDirectory() as folder:
            bags = random_bags(sizes, width, folder)
            for models in (5, 25):
                alone, together = compare(bags, models, 20 if ON_GPU else epochs)
                print(
                    f"| {size} × {width} | {models} | {alone:,.0f} | {together:,.0f} | {together / alone:.1f} |",
                    flush=True,
                )


def memory(slides: int, patches: int, width: int) -> None:
    """Measures the whole command for one epoch and two folds. More of either would add only weights."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "features")
        folder.mkdir()
        sheet = Path(name, "labels.csv")
        rng = np.random.default_rng(0)
        values = rng.integers(0, 16, patches * width + slides).astype(np.float32)  # few levels, so that files are small
        # Each bag is these values shifted by its number. That reveals its label, so the score means nothing.
        for n in range(slides):
            features = pa.FixedSizeListArray.from_arrays(values[n : n + patches * width], width)
            pq.write_table(pa.table({"slide_id": [f"s{n}"] * patches, "features": features}), folder / f"{n}.parquet")
        sheet.write_text("slide_id,label\n" + "".join(f"s{n},{'ab'[n % 2]}\n" for n in range(slides)))
        command = [sys.executable, "-m", "cdnet", "evaluate", f"--features={folder}", f"--labels={sheet}"]
        subprocess.run([*command, f"--store={name}/store", "--set=mil.epochs=1", "--set=mil.folds=2"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{slides:,} bags of {patches:,} × {width}, {slides * patches * width * 4 / 1e9:.1f} GB of features: ", end=""
    )
    print(f"peak memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    print_hardware()
    if options.memory:
        memory(10_000, 1000, 384)
    else:
        speed()
