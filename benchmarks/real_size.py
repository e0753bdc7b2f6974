"""`cdnet evaluate` on bags of a real size, 15,000 × 1,536, with a class that only 0.5% of a slide's patches carry.

    python -m benchmarks.real_size [--slides 100] [--seed 1] [--soma SOMA/bin/python] [--set KEY=VALUE]...

It needs 140 MB of disk for each slide. Every command runs on one thread.
A real cohort trains on sub-bags of 256 patches, so `--set mil.sub_bag=256` gives its cost for each slide.
A patch is the sum of one of eight kinds of tissue, its slide's own offset, and noise.
In one class, a compact lesion of 75 patches is also shifted in one direction. Ten sites have no effect.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import measure
from benchmarks.soma import ENVIRONMENT, write_table
from cdnet.artifacts.assessment import Assessment

ROWS, COLUMNS, WIDTH = 120, 125, 1536
LESION = 5, 15
TISSUES = 8
SITES = 10
REAL_COHORT = 1000
SOMA_EPOCHS = 11, 50
"""soma's preset stops ten epochs after its best one, or else after 50."""


def bags(slides: int, strength: float, seed: int) -> Iterator[np.ndarray]:
    """Yields the slides' bags. Every second one has a lesion, whose shift is `strength` times the size of the noise."""
    rng = np.random.default_rng(seed)
    tissues = 0.7 * rng.standard_normal((TISSUES, WIDTH), np.float32)
    shift = strength * rng.standard_normal(WIDTH, np.float32)
    generator = torch.Generator().manual_seed(seed)
    grid = np.empty((ROWS, COLUMNS, WIDTH), np.float32)
    for number in range(slides):
        torch.from_numpy(grid).normal_(generator=generator)
        own_tissues = tissues + 0.3 * rng.standard_normal(WIDTH, np.float32)
        shares = rng.dirichlet(np.full(TISSUES, 2))
        for row in grid:
            row += own_tissues[rng.choice(TISSUES, COLUMNS, p=shares)]
        if number % 2:
            top, left = rng.integers(np.subtract((ROWS, COLUMNS), LESION))
            grid[top : top + LESION[0], left : left + LESION[1]] += shift
        yield grid.reshape(-1, WIDTH)


def write_cohort(folder: Path, slides: int, strength: float, seed: int) -> None:
    (folder / "features").mkdir(parents=True)
    for number, bag in enumerate(bags(slides, strength, seed)):
        np.save(folder / "features" / f"S{number}.npy", bag)
    rows = [(f"S{number}", f"P{number}", f"H{number // 2 % SITES}", "AB"[number % 2]) for number in range(slides)]
    write_table(folder / "labels.csv", ("slide_id", "patient_id", "site", "label"), rows)


class Disk:
    """Follows a command's use of the disk. Its scratch file has no name, so that is found among its open files."""

    def __init__(self) -> None:
        self.scratch = self.read = 0

    def watch(self, command: psutil.Process) -> None:
        with suppress(OSError):
            files = [path.stat() for path in Path(f"/proc/{command.pid}/fd").iterdir()]
            self.scratch = max(self.scratch, sum(file.st_size for file in files if not file.st_nlink))
        self.read = command.io_counters().read_chars


def run_cdnet(folder: Path, slides: int, pairs: list[str]) -> float:
    """Prints the command's costs and scores, and returns its CPU seconds."""
    disk = Disk()
    with tempfile.TemporaryDirectory(dir=folder) as store:
        inputs = ("--features", folder / "features", "--labels", folder / "labels.csv", "--store", store)
        command = ("-m", "cdnet", "evaluate", *inputs, *(f"--set={pair}" for pair in pairs), "--json")
        cost = measure.python(*command, environment=ENVIRONMENT, watch=disk.watch)
        found = Assessment.at(cost.result["assessment"])
    hours = cost.cpu_seconds / 3600 * REAL_COHORT / slides
    print(f"cdnet: {cost.cpu_seconds:.0f} CPU seconds, or {hours:.2f} core-hours for {REAL_COHORT:,} slides")
    print(f"Peak memory {cost.megabytes / 1e3:.2f} GB, scratch {disk.scratch / 1e9:.2f} GB")
    print(f"It read {disk.read / 1e9:.1f} GB, besides mapping the feature files twice")
    print(f"AUC on the test slides {found.by_slide['auc']}, and on the validation slides {found.validation['auc']}")
    for title, other in {"Mean pooling": found.floor, "Sites held out": found.site_held_out}.items():
        if other:
            print(f"{title}: {other.metrics['auc']}", flush=True)
    return cost.cpu_seconds


def compare_with_soma(folder: Path, slides: int, python: str, our_seconds: float) -> None:
    """Times soma for two epochs, and extrapolates. It trains on as many slides as each of our members."""
    rows = [(f"S{number}", f"P{number}", "unused.svs", number % 2) for number in range(slides)]
    write_table(folder / "dataset.csv", ("sample_id", "patient_id", "image_path", "label"), rows)
    names = ["test"] * round(0.2 * slides) + ["tune"] * round(0.16 * slides) + ["train"] * slides
    write_table(folder / "splits.csv", ("sample_id", "split"), [(f"S{n}", names[n]) for n in range(slides)])
    command = ("-P", Path(__file__).with_name("peer_soma.py"), folder, "classification")
    total = measure.python(*command, 2, environment=ENVIRONMENT, interpreter=python).cpu_seconds
    steps = json.loads((folder / "result.json").read_text())["cpu_seconds_at_steps"]
    epoch = steps[-1] - steps[len(steps) // 2 - 1]  # This is one validation and one pass of training.
    print(f"soma: {total:.0f} CPU seconds with two epochs, and {epoch:.1f} for each further one")
    for epochs in SOMA_EPOCHS:
        seconds = total + (epochs - 2) * epoch
        print(f"With {epochs} epochs it would take {seconds:.0f}, which is {seconds / our_seconds:.1f} times as long")


def print_speed() -> None:
    """A core's speed depends on the load of its neighbours, so each result comes with it."""
    torch.set_num_threads(1)
    left, right = torch.ones(2048, WIDTH), torch.ones(WIDTH, 64)
    start = time.process_time()
    for _ in range(50):
        left @ right
    operations = 50 * 2 * left.numel() * right.shape[1]
    print(f"This core multiplies matrices at {operations / (time.process_time() - start) / 1e9:.0f} GFLOPS", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--slides", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1, help="The recipe was tuned on other random numbers.")
    parser.add_argument("--strength", type=float, default=2)
    parser.add_argument("--soma", help="The Python of an environment that has soma.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="A folder to leave the cohort in, or that already has it.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / f"{options.slides}-{options.strength:g}-{options.seed}"
        if not (folder / "labels.csv").exists():
            write_cohort(folder, options.slides, options.strength, options.seed)
        print_speed()
        seconds = run_cdnet(folder, options.slides, ["mil.classifier=auto", *options.set])
        print_speed()
        if options.soma:
            compare_with_soma(folder, options.slides, options.soma, seconds)
            print_speed()


if __name__ == "__main__":
    main()
