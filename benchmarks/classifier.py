"""Times DSMIL classifiers stepped together beside the same classifiers trained one after another.

python -m benchmarks.classifier
python -m benchmarks.classifier --memory    # peak memory for 10,000 bags of 1,000 tiles; spools 15 GB
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.rates import DEVICE, ON_GPU, print_hardware, seconds
from cdnet.cohort.splits import Case, Scheme
from cdnet.config.evaluation import MilSettings
from cdnet.mil.bags import BagInfo, Bags
from cdnet.mil.evaluation import evaluate
from cdnet.mil.fitting import Member, fit
from tests.mil.plain import PlainDsmil, train_alone

FOLDS = 5


def random_bags(sizes: list[int], width: int, folder: str) -> Bags:
    def read(name: str) -> Iterator[tuple[str, np.ndarray]]:
        yield name, np.random.default_rng(int(name)).random((sizes[int(name)], width), np.float32) - 0.5

    return Bags({str(at): BagInfo(str(at), size, "", read) for at, size in enumerate(sizes)}, Path(folder))


def compare(bags: Bags, models: int, epochs: int) -> tuple[float, float]:
    """Updates a second, set-up and validation included, alone and together: the best of three turns each."""
    settings, numbers = MilSettings(epochs=epochs, decay_attention=True), np.arange(len(bags))
    targets = np.eye(2, dtype=np.float32)[numbers % 2]
    members = [Member(numbers % FOLDS != k % FOLDS, numbers % FOLDS == k % FOLDS, k) for k in range(models)]
    tensors, on_device = [torch.from_numpy(bags[at]).to(DEVICE) for at in numbers], torch.tensor(targets, device=DEVICE)

    def alone() -> None:
        train_alone(PlainDsmil(bags.width, 2).to(DEVICE), tensors, on_device, members[0].trains, settings)

    turns = [(seconds(alone, FOLDS), seconds(lambda: fit(bags, targets, members, settings))) for _ in range(3)]
    updates, (one, together) = epochs * members[0].trains.sum(), np.min(turns, 0)
    return updates / one, models * updates / together


def speed() -> None:
    print("\n| Bags | Classifiers | One after another | Together | Ratio |\n|---|--:|--:|--:|--:|")
    for size, width, slides, epochs in ((43, 192, 100, 4), (864, 384, 30, 2)):
        sizes = np.linspace(1, 2 * size - 1, 200 if ON_GPU else slides).round().astype(int).tolist()
        with tempfile.TemporaryDirectory() as folder:
            bags = random_bags(sizes, width, folder)
            for models in (5, 25):
                alone, together = compare(bags, models, 20 if ON_GPU else epochs)
                print(f"| {size} × {width} | {models} | {alone:,.0f} | {together:,.0f} | {together / alone:.1f} |")


def memory(slides: int, tiles: int, width: int) -> None:
    """One epoch of the whole protocol; further epochs allocate nothing more."""
    cases = [Case(str(n), str(n), "ab"[n % 2], side="train" if n % 5 else "test") for n in range(slides)]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        bags = random_bags([tiles] * slides, width, folder)
        evaluate(bags, cases, Scheme("patient", 0.2, None, 0), MilSettings(epochs=1), lambda done, total: None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{slides:,} bags of {tiles:,} × {width}, {slides * tiles * width * 4 / 1e9:.1f} GB of features: ", end="")
    print(f"peak memory {peak / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--memory", action="store_true")
    print_hardware()
    memory(10_000, 1000, 384) if parser.parse_args().memory else speed()
