"""Time and memory of tiling each slide, and with --read the memory of streaming all its tiles.

    python benchmarks/tiling.py SLIDE_OR_FOLDER... [--read]

Each figure comes from a fresh process, and includes starting the workers. Memory is the sum of the peaks of that
process and its workers (Linux only), so what they share is counted more than once.
"""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.slides.discover import find_slides
from cdnet.slides.jobs import IndexJob, ReadJob, SlideEnd, TileIndex
from cdnet.slides.stream import stream_tiles
from cdnet.slides.tiling import index_slides


def peak_megabytes() -> float:
    pids = ["self"]
    for thread in Path("/proc/self/task").iterdir():
        pids += (thread / "children").read_text().split()
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", statuses))) / 1024


def tile(path: str) -> tuple[float, float, TileIndex]:
    start = time.perf_counter()
    indexes = index_slides([IndexJob(path)], TilingSettings(), ReadingSettings())
    _, index = next(indexes)
    return time.perf_counter() - start, peak_megabytes(), index


def read(job: ReadJob) -> float:
    items = stream_tiles([job], ReadingSettings(), 32)
    next(item for item in items if isinstance(item, SlideEnd))
    return peak_megabytes()


def in_new_process(function: Callable[[Any], Any], argument: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--read", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="the quickest is reported")
    args = parser.parse_args()
    columns = ["Slide", "Pixels", "Tiles", "Tiling, s", "Tiling, MB"]
    if args.read:
        columns.append("Reading, MB")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    paths = [slide.path for source in args.slides for slide in find_slides([source])]
    for path in paths:
        runs = [in_new_process(tile, path) for _ in range(args.rounds)]
        seconds, megabytes, index = min(runs, key=lambda run: run[0])
        tiles = f"{len(index.xy):,}" if index.status == "ok" else index.status
        cells = [Path(path).name, f"{index.width:,} × {index.height:,}", tiles, f"{seconds:.2f}", f"{megabytes:.0f}"]
        if args.read:
            cells.append(f"{in_new_process(read, ReadJob(path, index.xy, index.size)):.0f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
