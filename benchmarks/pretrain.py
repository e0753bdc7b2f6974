"""Tiles per second of full-size DINO pre-training, beside the reference model and a Pillow loader.

    python -m benchmarks.pretrain [PACK...]

Without packs it draws its own tiles. On a GPU the reference step alone is compiled and replayed as a CUDA graph.
"""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torchvision.transforms.v2 as T
from PIL import Image, ImageFilter
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.rates import DEVICE, ON_GPU, best_rates, drawn_tiles, print_hardware, print_table, seconds
from benchmarks.reference_dino import reference_step, reference_step_alone
from cdnet.config.pretrain import PretrainSettings
from cdnet.parallel import usable_cores
from cdnet.pretrain.job import HEALTH_FILE
from cdnet.pretrain.launch import pretrain
from cdnet.pretrain.loader import Loader
from cdnet.pretrain.loop import build_objective
from cdnet.pretrain.packs import Packs, PackWriter
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import plan_schedule

BATCH, STEPS = (128, 40) if ON_GPU else (4, 4)
WORKERS = min(16, usable_cores())
SETTINGS = PretrainSettings(batch_size=BATCH, max_steps=STEPS, processes=1)


class PilViews(Dataset):
    """The authors' two views, as torchvision and Pillow make them."""

    def __init__(self, packs: Packs, length: int) -> None:
        self.packs, self.length = packs, length
        colour = [T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), T.RandomGrayscale(0.2)]
        self.transform = T.Compose([T.RandomResizedCrop(896), T.RandomHorizontalFlip(), *colour])

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tile = Image.open(io.BytesIO(self.packs.read(index % len(self.packs)))).convert("RGB")
        views = [self.transform(tile) for _ in range(2)]
        if index % 2:
            views = [view.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2))) for view in views]
        context = torch.stack([T.functional.pil_to_tensor(view.reduce(4)) for view in views])
        detail = torch.stack([T.functional.pil_to_tensor(view) for view in views])
        return context, detail


def pil_batches(packs: Packs, tiles: int) -> Iterator[list[Tensor]]:
    return iter(DataLoader(PilViews(packs, tiles), 4, num_workers=WORKERS, pin_memory=ON_GPU))


def our_loader(packs: Packs, steps: int) -> closing[Loader]:
    schedule = plan_schedule(len(packs), SETTINGS.model_copy(update={"max_steps": steps}))
    return closing(Loader(packs, samples(len(packs), schedule, 12, 0), SETTINGS, DEVICE, WORKERS))


def time_views(packs: Packs) -> dict[str, float]:
    steps = 8 if ON_GPU else 8 * WORKERS

    def ours() -> None:
        with our_loader(packs, steps) as loader:
            sum(1 for _ in loader)

    works = {"Pillow and torchvision": lambda: sum(1 for _ in pil_batches(packs, steps * BATCH)), "cdnet": ours}
    ours()  # compiles, on a GPU
    return {name: steps * BATCH / seconds(work) for name, work in works.items()}


def time_steps(packs: Packs) -> dict[str, float]:
    with our_loader(packs, 1) as loader:
        groups = next(loader)
    reference = reference_step_alone(SETTINGS)
    objective = build_objective(plan_schedule(len(packs), SETTINGS), Ranks(DEVICE))
    works = {
        "Reference step alone": reference,
        "cdnet's step alone": lambda: objective.step(STEPS - 1, iter([groups]), 1),
    }
    return best_rates(BATCH, 2, works)


def time_baseline_loop(packs: Packs) -> float:
    steps = 8 if ON_GPU else STEPS
    step = reference_step(SETTINGS, compiled=False)
    batches = pil_batches(packs, (steps + 3) * BATCH)

    def join(parts: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([part.to(DEVICE) for part in parts]).flatten(0, 1) / 255

    def one_step() -> None:
        contexts, details = zip(*islice(batches, BATCH // 4), strict=True)
        step(join(contexts), join(details))

    seconds(one_step, 2 if ON_GPU else 1)
    return BATCH / seconds(one_step, steps - 1)


def time_whole_loop(paths: list[Path], settings: PretrainSettings, folder: Path) -> float:
    """Returns the tiles per second in a run's own health record, without the first quarter of its steps.

    On a GPU the last four are left out too. The loader, which works ahead, is idle by then, so they take less time.
    """
    pretrain(paths, settings, checkpoints=folder, out=folder, on_progress=lambda progress: None)
    rates = pq.read_table(folder / HEALTH_FILE)["tiles_per_second"].to_numpy()
    steady = rates[len(rates) // 4 : -4 if ON_GPU else None]
    return float(1 / (1 / steady).mean())


def write_drawn_pack(path: Path, settings: PretrainSettings) -> Path:
    """Writes a pack of four batches. Drawing takes much memory, so a large one repeats its pictures."""
    count = 4 * settings.batch_size
    tiles = drawn_tiles(min(count, 32))
    with PackWriter(path, "drawn", settings.pack_quality) as writer:
        for first in range(0, count, len(tiles)):
            corners = np.arange(first, first + len(tiles)).reshape(-1, 1).repeat(2, 1)
            writer.add(corners, tiles)
    return path


def main() -> None:
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(argument) for argument in sys.argv[1:]]
        paths = paths or [write_drawn_pack(Path(scratch, "pack"), SETTINGS)]
        packs = Packs(paths)
        print_table(f"Decoding and two views, {WORKERS} workers", time_views(packs))
        rates = time_steps(packs) | {"Pillow loader with the reference model": time_baseline_loop(packs)}
        rates["cdnet's whole loop"] = time_whole_loop(paths, SETTINGS, Path(scratch))
        print_table(f"DINO, batch {BATCH}", rates)


if __name__ == "__main__":
    main()
