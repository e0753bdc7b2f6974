"""Tiles per second of full-size DINO pre-training, beside the plain model and the usual PIL loader.

    python benchmarks/pretrain.py [PACK...]

Without packs it draws its own tiles. On a GPU the plain step alone is compiled and replayed as a CUDA graph.
"""

import copy
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
import torchvision.transforms.v2 as T
from PIL import Image, ImageFilter
from plain import PlainCDNet
from rates import DEVICE, ON_GPU, best_rates, drawn_tiles, print_hardware, print_table, seconds
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from cdnet.config.pretrain import PretrainSettings
from cdnet.graphs import capture
from cdnet.models.gpu import autocast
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
        views = [v.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2))) if index % 2 else v for v in views]
        context, detail = (torch.stack([T.functional.pil_to_tensor(v.reduce(by)) for v in views]) for by in (4, 1))
        return context, detail


def pil_batches(packs: Packs, tiles: int) -> Iterator[list[Tensor]]:
    return iter(DataLoader(PilViews(packs, tiles), 4, num_workers=WORKERS, pin_memory=ON_GPU))


def plain_step(compiled: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """DINO as it is usually written. Rows 2i and 2i + 1 are the views of tile i."""
    mlp = nn.Sequential(nn.Linear(384, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 256))
    student = nn.ModuleList([PlainCDNet(), mlp, nn.Linear(256, 65536, bias=False)]).to(DEVICE)
    teacher, centre = copy.deepcopy(student).requires_grad_(False), torch.zeros(65536, device=DEVICE)
    optimiser = torch.optim.AdamW(student.parameters(), 1e-5, fused=True, capturable=compiled)
    for modules in (student, teacher) if compiled else ():
        modules[0].compile_blocks()

    def logits(modules: nn.ModuleList, context: Tensor, detail: Tensor) -> Tensor:
        with autocast(DEVICE):
            return F.linear(
                F.normalize(modules[1](modules[0](context, detail))), F.normalize(modules[2].weight)
            ).float()

    def step(context: Tensor, detail: Tensor) -> Tensor:
        t, s = logits(teacher, context, detail), logits(student, context, detail)
        loss = F.cross_entropy(s / 0.1, ((t - centre) / 0.04).softmax(1).unflatten(0, (-1, 2)).flip(1).flatten(0, 1))
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 3.0)
        optimiser.step()
        optimiser.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.004)
            centre.lerp_(t.mean(0), 0.1)
        return loss.detach()

    return step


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
    step, context, detail = plain_step(compiled=ON_GPU), groups[0].image / 255, groups[0].detail / 255
    plain = capture(lambda: step(context, detail), DEVICE) if ON_GPU else lambda: step(context, detail)
    objective = build_objective(plan_schedule(len(packs), SETTINGS), Ranks(DEVICE))
    works = {"Plain step alone": plain, "cdnet's step alone": lambda: objective.step(STEPS - 1, iter([groups]), 1)}
    return best_rates(BATCH, 2, works)


def time_usual_loop(packs: Packs) -> float:
    steps = 8 if ON_GPU else STEPS
    step, batches = plain_step(compiled=False), pil_batches(packs, (steps + 3) * BATCH)

    def one_step() -> None:
        parts = zip(*islice(batches, BATCH // 4), strict=True)
        step(*(torch.cat([part.to(DEVICE) for part in image]).flatten(0, 1) / 255 for image in parts))

    seconds(one_step, 2 if ON_GPU else 1)
    return BATCH / seconds(one_step, steps - 1)


def time_whole_loop(paths: list[Path], folder: Path) -> float:
    """From the run's own health record, less the first quarter of its steps."""
    pretrain(paths, SETTINGS, checkpoints=folder, out=folder, on_progress=lambda progress: None)
    rates = pq.read_table(folder / HEALTH_FILE)["tiles_per_second"].to_numpy()[STEPS // 4 : -1 if ON_GPU else None]
    return 1 / (1 / rates).mean()


def main() -> None:
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(argument) for argument in sys.argv[1:]]
        if not paths:
            paths = [Path(scratch, "pack")]
            with PackWriter(paths[0], "drawn", SETTINGS.pack_quality) as writer:
                writer.add(np.arange(4 * BATCH).reshape(-1, 1).repeat(2, 1), drawn_tiles(4 * BATCH))
        packs = Packs(paths)
        print_table(f"Decoding and two views, {WORKERS} workers", time_views(packs))
        rates = time_steps(packs) | {"PIL loader with the plain model": time_usual_loop(packs)}
        print_table(f"DINO, batch {BATCH}", rates | {"cdnet's whole loop": time_whole_loop(paths, Path(scratch))})


if __name__ == "__main__":
    main()
