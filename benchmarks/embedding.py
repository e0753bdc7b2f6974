"""Slide file to feature file with the full-size CD-Net, beside the usual loop, on the same tiles and hardware.

    python benchmarks/embedding.py SLIDE_OR_FOLDER...

The usual loop is a DataLoader with a worker on each core that reads with OpenSlide and resizes with Pillow, and the
plain model. Both sides have their model loaded and the slide tiled before the clock starts, and start their workers
on it.
"""

import argparse
import shutil
import tempfile
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import openslide
import torch
from PIL import Image
from plain import PlainCDNet
from rates import DEVICE, ON_GPU, best_rates, print_hardware
from torch.utils.data import DataLoader, Dataset

from cdnet.config.settings import load_settings
from cdnet.geometry import TILE_PX
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.folder import save_encoder
from cdnet.models.gpu import autocast
from cdnet.parallel import usable_cores
from cdnet.slides.discover import find_slides
from cdnet.stages.embedding.embed import embed
from cdnet.stages.planning.prepare import Request, prepare
from cdnet.stages.pretraining.pretrain import pretrain
from cdnet.stages.runs.run import Run
from cdnet.stages.tiling import tile


class Tiles(Dataset):
    def __init__(self, tiled: tile.Tiled) -> None:
        self.path, self.size, self.corners = tiled.slide.path, tiled.facts["size"], tiled.corners().tolist()

    @cached_property
    def slide(self) -> openslide.OpenSlide:
        return openslide.OpenSlide(self.path)

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, at: int) -> torch.Tensor:
        region = self.slide.read_region(self.corners[at], 0, (self.size, self.size)).convert("RGB")
        return torch.from_numpy(np.array(region.resize((TILE_PX, TILE_PX), Image.Resampling.BILINEAR)))


@torch.no_grad()
def usual(plain: PlainCDNet, tiled: tile.Tiled, out: Path) -> None:
    loader = DataLoader(Tiles(tiled), 8 if ON_GPU else 4, num_workers=usable_cores(), pin_memory=ON_GPU)
    with autocast(DEVICE):
        features = [plain.from_tiles(batch.to(DEVICE, non_blocking=True).permute(0, 3, 1, 2)) for batch in loader]
    np.save(out, torch.cat(features).float().cpu())


def ours(run: Run) -> None:
    shutil.rmtree(Path(run.plan.store, "embed"), ignore_errors=True)
    embed(run)
    assert not run.failures("embed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--rounds", type=int, default=1, help="after one that warms up")
    args = parser.parse_args()
    print_hardware()
    settings, plain = load_settings(), PlainCDNet().to(DEVICE).eval()
    part = describe_trained(settings.pretrain)
    print("\n| Slide | Tiles | Usual loop, tiles/s | cdnet, tiles/s | Ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        save_encoder(Encoder([part], [part.build()]), encoder := Path(folder, "encoder"))
        for slide in (slide for source in args.slides for slide in find_slides([source])):
            request = Request("embed", f"{folder}/store", settings, [slide.path], encoders=[str(encoder)])
            run = prepare(request, lambda _: None)
            tile.tile(run)
            pretrain(run)
            for tiled in tile.usable(run, run.plan.slides):
                works = {"usual": partial(usual, plain, tiled, Path(folder, "usual.npy")), "ours": partial(ours, run)}
                slow, fast = best_rates(tiled.n_tiles, args.rounds, works).values()
                cells = f"{tiled.n_tiles:,} | {slow:,.1f} | {fast:,.1f} | {fast / slow:.2f}"
                print(f"| {Path(slide.path).name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
