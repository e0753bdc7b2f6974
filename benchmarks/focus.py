"""How much blur the measure of focus catches, how much sharp tissue it loses, and what it costs.

    python -m benchmarks.focus SLIDE[=MPP] ...
    python -m benchmarks.focus SLIDE ... --cost ENCODER

Each slide must be sharp. Its tiles are blurred, compressed and rescaled here, and its tissue patches are judged.
"""

import argparse
import io
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import imagecodecs
import numpy as np
import torch
from PIL import Image

from benchmarks.embedding import embed_anew, tiled_run
from cdnet.artifacts.embedder import Embedder
from cdnet.config.settings import load_settings
from cdnet.config.tiling import MIN_FOCUS, ReadingSettings, TilingSettings
from cdnet.geometry import TILE_MPP, TILE_PX
from cdnet.slides.direct import read_tiles
from cdnet.slides.focus import measure_focus
from cdnet.slides.jobs import IndexJob
from cdnet.slides.resample import resample
from cdnet.slides.tiling import index_slides

_NOISE = np.random.default_rng(0).normal(0, 3, (TILE_PX, TILE_PX, 3)).astype(np.float32)


def blurred(tile: np.ndarray, sigma_px: float = 4) -> np.ndarray:
    return cv2.GaussianBlur(tile, (0, 0), sigma_px)


def jpeg(tile: np.ndarray, quality: int = 70) -> np.ndarray:
    return imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(tile, level=quality))


def jpeg2000(tile: np.ndarray, ratio: int = 80) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(tile).save(file, "JPEG2000", quality_layers=[ratio], irreversible=True, mct=1)
    return np.array(Image.open(file))


def noisy(tile: np.ndarray) -> np.ndarray:
    return cv2.add(tile, _NOISE[: len(tile), : len(tile)], dtype=cv2.CV_8U)


def pale(tile: np.ndarray) -> np.ndarray:
    """Returns the tile with 30% of its contrast."""
    return cv2.convertScaleAbs(tile, alpha=0.3, beta=0.7 * 245)


def as_dab(tile: np.ndarray) -> np.ndarray:
    """Returns the tile in the brown of immunohistochemistry."""
    density = -np.log((np.arange(256)[:, None] + 1) / 256) * (0.27, 0.57, 0.78)
    return (255 * np.exp(-density)).astype(np.uint8)[tile[..., 1]]


def rescaled(tile: np.ndarray, side: int) -> np.ndarray:
    return resample(tile, (0, 0), len(tile) / side, np.empty((side, side, 3), np.uint8))


def scanned_at_10x(tile: np.ndarray) -> np.ndarray:
    """Returns the tile as a softer lens and coarser pixels would give it, enlarged to 20× again."""
    return rescaled(jpeg(noisy(rescaled(blurred(tile, 1), TILE_PX // 2))), TILE_PX)


TREATMENTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sharp": lambda tile: tile,
    "sharp, JPEG 30": partial(jpeg, quality=30),
    "sharp, JPEG 2000 at 80:1": jpeg2000,
    "sharp, pale": lambda tile: jpeg(pale(tile)),
    "sharp, brown": lambda tile: jpeg(as_dab(tile)),
    "sharp, 10× scan": scanned_at_10x,
    "σ = 2": partial(blurred, sigma_px=2),
    "σ = 3": partial(blurred, sigma_px=3),
    "σ = 4": blurred,
    "σ = 4, JPEG 70": lambda tile: jpeg(blurred(tile)),
    "σ = 4, JPEG 30": lambda tile: jpeg(blurred(tile), 30),
    "σ = 4, noise": lambda tile: noisy(blurred(tile)),
    "σ = 4, noise, JPEG 70": lambda tile: jpeg(noisy(blurred(tile))),
    "σ = 4, 10× scan": lambda tile: scanned_at_10x(blurred(tile)),
    "σ = 8, JPEG 70": lambda tile: jpeg(blurred(tile, 8)),
    "σ = 16, JPEG 70": lambda tile: jpeg(blurred(tile, 16)),
}
GRIDS = {"40×": (224, 8), "20×": (224, 4), "10×": (224, 2), "5×": (224, 1), "tile": (896, 1)}
"""A patch's side in pixels, and the number of patches along a tile's side."""


def tissue_tiles(path: str, mpp: float | None, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields evenly spaced tiles of a slide, each with which of its 4 × 4 patches are tissue."""
    [(_, index)] = index_slides([IndexJob(path, mpp)], TilingSettings(), ReadingSettings())
    for number in np.unique(np.linspace(0, len(index.xy) - 1, most).round().astype(int)):
        [batch] = read_tiles(path, index.xy[[number]], mpp=mpp)
        yield batch[0].permute(1, 2, 0).numpy().copy(), index.patches[4][number].reshape(4, 4)


def cut(tile: np.ndarray, side: int, across: int) -> torch.Tensor:
    pixels = torch.from_numpy(rescaled(tile, side * across))
    return pixels.view(across, side, across, side, 3).transpose(1, 2).reshape(-1, side, side, 3).permute(0, 3, 1, 2)


def focus_of_tissue(tile: np.ndarray, tissue: np.ndarray, grid: str, scan_mpp: float) -> np.ndarray:
    side, across = GRIDS[grid]
    focus = measure_focus(cut(tile, side, across), TILE_MPP * TILE_PX / across / side, scan_mpp).numpy()
    shares = cv2.resize(tissue.astype(np.float32), (across, across), interpolation=cv2.INTER_AREA)
    return focus[shares.ravel() > 0]


def print_shares(tiles: dict[str, list[tuple[np.ndarray, np.ndarray]]], limit: float) -> None:
    """Prints the percentage of each slide's tissue patches that are left out."""
    found = defaultdict(list)
    for name, of_slide in tiles.items():
        for tile, tissue in of_slide:
            for treatment, treat in TREATMENTS.items():
                treated = treat(tile)
                scan_mpp = 1.0 if "10× scan" in treatment else TILE_MPP
                for grid in GRIDS:
                    found[grid, treatment, name].extend(focus_of_tissue(treated, tissue, grid, scan_mpp) < limit)
    for grid in GRIDS:
        print(f"\n{grid:26}", *(f"{name[:12]:>12}" for name in tiles))
        print(f"{'patches':26}", *(f"{len(found[grid, 'sharp', name]):12}" for name in tiles))
        for treatment in TREATMENTS:
            print(f"{treatment:26}", *(f"{100 * np.mean(found[grid, treatment, name]):12.1f}" for name in tiles))


def print_cost(paths: list[str], encoder: str) -> None:
    """Prints the CPU time that measuring takes while the slides are embedded, with its share of the whole."""
    seconds, measure = [], Embedder.focus

    def timed(*arguments: Any) -> np.ndarray:
        start = time.process_time()
        focus = measure(*arguments)
        seconds.append(time.process_time() - start)
        return focus

    with tempfile.TemporaryDirectory() as store, mock.patch.object(Embedder, "focus", timed):
        run = tiled_run(paths, Path(encoder), Path(store), load_settings())
        embed_anew(run)  # This loads the encoder.
        seconds.clear()
        start = sum(os.times()[:4])
        embed_anew(run)
        whole = sum(os.times()[:4]) - start
    print(f"{encoder}: {sum(seconds):.2f} of {whole:.1f} CPU seconds, or {sum(seconds) / whole:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", nargs="+", metavar="SLIDE[=MPP]")
    parser.add_argument("--tiles", type=int, default=100, help="the most tiles to take from each slide")
    parser.add_argument("--min-focus", type=float, default=MIN_FOCUS)
    parser.add_argument("--cost", action="append", metavar="ENCODER", help="time the measure beside this encoder")
    args = parser.parse_args()
    if args.cost:
        for encoder in args.cost:
            print_cost(args.slides, encoder)
        return
    tiles = {}
    for slide in args.slides:
        path, _, mpp = slide.partition("=")
        tiles[Path(path).stem] = list(tissue_tiles(path, float(mpp) if mpp else None, args.tiles))
    print_shares(tiles, args.min_focus)


if __name__ == "__main__":
    main()
