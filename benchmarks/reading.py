"""Tiles per second out of slide files, by each reader, in one run and on the same cores.

    python benchmarks/reading.py SLIDE_OR_FOLDER... [--cores N] [--device cuda]

Every reader opens the slide afresh and delivers its tissue tiles as 896 px RGB, row by row, for about the same time.
The other libraries run in one process per core, started before the clock; cdnet's start-up is on the clock.
"""

import argparse
import math
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.geometry import TILE_PX
from cdnet.parallel import usable_cores
from cdnet.slides.direct import read_tiles
from cdnet.slides.discover import find_slides
from cdnet.slides.jobs import IndexJob, ReadJob, SlideEnd
from cdnet.slides.stream import TileStreamer
from cdnet.slides.tiling import index_slides

BASELINE = "OpenSlide + Pillow"
Corners = list[tuple[int, int]]


def openslide_tile(slide: openslide.OpenSlide, corner: tuple[int, int], size: int) -> np.ndarray:
    region = slide.read_region(corner, 0, (size, size)).convert("RGB")
    return np.array(region.resize((TILE_PX, TILE_PX), Image.Resampling.BILINEAR))


def by_openslide(path: str, size: int, corners: Corners) -> None:
    slide = openslide.OpenSlide(path)
    for corner in corners:
        openslide_tile(slide, corner, size)


def by_cucim(path: str, size: int, corners: Corners) -> None:
    slide = import_module("cucim").CuImage(path)
    for corner in corners:
        resized(np.asarray(slide.read_region(corner, (size, size), 0)))


def by_fastslide(path: str, size: int, corners: Corners) -> None:
    slide = import_module("fastslide").FastSlide.from_file_path(path)
    for corner in corners:
        resized(slide.read_region(corner, 0, (size, size)).numpy())


def resized(pixels: np.ndarray) -> np.ndarray:
    """Uses OpenCV's quickest filter. It aliases unless it halves the size, so this favours the other libraries."""
    return pixels if len(pixels) == TILE_PX else cv2.resize(pixels, (TILE_PX, TILE_PX), interpolation=cv2.INTER_LINEAR)


PEERS = {
    BASELINE: ("openslide", by_openslide),
    "cuCIM": ("cucim", by_cucim),
    "fastslide": ("fastslide", by_fastslide),
}


def peer_pool(cores: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), partial(cv2.setNumThreads, 1))


def by_peer(pool: ProcessPoolExecutor, cores: int, read: Callable[..., None], job: ReadJob, count: int) -> int:
    shares = [list(map(tuple, share.tolist())) for share in np.array_split(job.xy[:count], cores)]
    list(pool.map(partial(read, job.path, job.size), shares))
    return sum(map(len, shares))


def by_read_tiles(job: ReadJob, mpp: float, count: int) -> int:
    return sum(len(batch) for batch in read_tiles(job.path, job.xy[:count], mpp=mpp))


def by_stream(streamer: TileStreamer, job: ReadJob, count: int) -> int:
    """Reads the slide repeatedly, as if it were a cohort. Its path is spelt differently each time, to reopen it."""
    folder, name = os.path.split(job.path)
    names = [f"{folder}/{'./' * (copy % 8)}{name}" for copy in range(math.ceil(count / len(job.xy)))]
    jobs = [ReadJob(path, job.xy[:count], job.size) for path in names]
    tiles = 0
    for item in streamer.stream(jobs):
        if isinstance(item, SlideEnd):
            assert item.error is None, item.error
        else:
            item.pixels[-1, 0, 0, 0].item()  # Waits for a GPU.
            tiles += len(item.rows)
    return tiles


def best_rates(readers: dict[str, Callable[[int], int]], cores: int, seconds: float, rounds: int) -> dict[str, float]:
    """Returns each reader's best rate. They take turns of about `seconds`, so a busy machine slows all alike."""
    best = {}
    for _ in range(rounds + 1):
        for name, read in readers.items():
            count = max(4, round(best[name] * seconds / cores)) * cores if name in best else 2 * cores
            tiles = 0
            start = time.perf_counter()
            while tiles < count:  # A small slide is opened and read again and again.
                tiles += read(count)
            best[name] = max(best.get(name, 0), tiles / (time.perf_counter() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--cores", type=int, help="use only this many")
    parser.add_argument("--device", default="cpu", help="where stream_tiles delivers")
    parser.add_argument("--mpp", type=float, help="for slides whose metadata gives no scale")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each reader, slide and round")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if args.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    cores = usable_cores()
    import_module("torch")  # This is not timed, since a script that wants tensors has already imported it.

    paths = [slide.path for source in args.slides for slide in find_slides([source])]
    indexes = list(index_slides([IndexJob(path) for path in paths], TilingSettings(mpp=args.mpp), ReadingSettings()))
    peers = {name: read for name, (module, read) in PEERS.items() if find_spec(module)}
    ratios = [f"over {name.split()[0]}" for name in peers]
    print(f"Tiles per second on {cores} cores. The ratios are those of `read_tiles`.\n")
    print("| " + " | ".join(["Slide", "µm/px", *peers, "`read_tiles`", *ratios, "`stream_tiles`"]) + " |")
    print("|---" * (2 * len(peers) + 4) + "|")

    with peer_pool(cores) as pool:
        for number, index in indexes:
            whole = index.xy[(index.xy + index.size <= (index.width, index.height)).all(axis=1)]
            if index.mpp is None or len(whole) == 0:
                continue
            job = ReadJob(paths[number], whole, index.size)
            readers = {name: partial(by_peer, pool, cores, read, job) for name, read in peers.items()}
            readers["ours"] = partial(by_read_tiles, job, index.mpp)
            rates = best_rates(readers, cores, args.seconds, args.rounds)
            start = time.perf_counter()
            with closing(TileStreamer(ReadingSettings(), 32, args.device)) as streamer:
                tiles = by_stream(streamer, job, round(rates["ours"] * 6 * args.seconds))
            streamed = tiles / (time.perf_counter() - start)
            cells = [f"{rate:.1f}" for rate in rates.values()]
            cells += [f"{rates['ours'] / rates[name]:.2f}" for name in peers]
            print(f"| {Path(job.path).name} | {index.mpp:.4g} | {' | '.join(cells)} | {streamed:.1f} |", flush=True)


if __name__ == "__main__":
    main()
