"""Slide file to feature file with the full-size CD-Net, beside the baseline loop, on the same tiles and hardware.

    python -m benchmarks.embedding SLIDE_OR_FOLDER...

The baseline loop is a DataLoader with a worker on each core that reads with OpenSlide and resizes with Pillow, and the
reference model. Both sides have their model loaded and the slide tiled before the clock starts, and start their workers
on it.
"""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.baseline_loop import feature_batches
from benchmarks.encoder import encoder_and_reference
from benchmarks.rates import best_rates, print_hardware
from benchmarks.reference import ReferenceCDNet
from cdnet.artifacts import tile_index
from cdnet.config.settings import Settings, load_settings
from cdnet.executors.local import LocalExecutor
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.models.folder import save_encoder
from cdnet.parallel import usable_cores
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.slides.discover import find_slides
from cdnet.slides.jobs import ReadJob
from cdnet.stages import embed


def baseline(reference: ReferenceCDNet, tiled: TiledSlide, out: Path) -> None:
    job = ReadJob(tiled.slide.path, tiled.corners(), tiled.facts["size"])
    features = list(feature_batches(reference, job, tiled.n_tiles, usable_cores()))
    np.save(out, torch.cat(features).float().cpu())


def tiled_run(slides: Sequence[str], encoder: Path, store: Path, settings: Settings) -> Run:
    """A run of `cdnet embed` that has done every step before embedding."""
    run = prepare(Request("embed", str(store), settings, slides, encoders=[str(encoder)]), lambda _: None)
    LocalExecutor(run).execute(["resolve_encoder", "tile"])
    return run


def embed_anew(run: Run) -> None:
    shutil.rmtree(Path(run.plan.store, "embed"), ignore_errors=True)
    result = embed.STAGE.run(run)
    if failures := run.failures() | result.failures:
        raise RuntimeError(f"Some slides failed: {failures}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--rounds", type=int, default=1, help="after one that warms up")
    args = parser.parse_args()
    print_hardware()
    settings = load_settings()
    network, reference = encoder_and_reference(settings.pretrain)
    print("\n| Slide | Tiles | Baseline loop, tiles/s | cdnet, tiles/s | Ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        save_encoder(network.cpu(), encoder := Path(folder, "encoder"))
        for slide in (slide for source in args.slides for slide in find_slides([source])):
            run = tiled_run([slide.path], encoder, Path(folder, "store"), settings)
            for tiled in tile_index.usable(run, run.plan.slides):
                out = Path(folder, "usual.npy")
                works = {"usual": partial(baseline, reference, tiled, out), "ours": partial(embed_anew, run)}
                slow, fast = best_rates(tiled.n_tiles, args.rounds, works).values()
                cells = f"{tiled.n_tiles:,} | {slow:,.1f} | {fast:,.1f} | {fast / slow:.2f}"
                print(f"| {Path(slide.path).name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
