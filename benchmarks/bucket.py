"""Requests, bytes and time of a run on a bucket, first and repeated, against the tests' emulator.

    python -m benchmarks.bucket [--slides 1000] [--latency-ms 30]     a drawn cohort of one-tile slides
    python -m benchmarks.bucket --tile SLIDE...                       the bytes that tiling fetches of each

The emulator shares this machine's cores with the run, so the counts say more than the times.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.buckets import Service
from tests.slides.drawing import glass, paint, write_slide

QUICK = "pretrain.max_steps=2", "mil.epochs=1", "mil.seeds=1", "predict.heatmaps=false"


def cdnet(service: Service, *arguments: str) -> float:
    service.requests.clear()
    start, environment = time.perf_counter(), os.environ | {"STORAGE_EMULATOR_HOST": service.url}
    subprocess.run([sys.executable, "-m", "cdnet", *arguments], env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def cohort(service: Service, root: str, slides: int, latency: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(write_slide(Path(folder, "a.svs"), paint(glass(896), 50, 50, 700, 700))).read_bytes()
    for number in range(slides):
        service.put(f"{root}/slides/{number}.svs", data + str(number).encode())
    rows = "".join(f"{number},P{number},{'ab'[number % 2]}\n" for number in range(slides))
    sheet = service.put(f"{root}/labels.csv", f"slide_id,patient_id,label\n{rows}".encode())
    service.latency = latency
    for name in ("first", "repeated"):
        given = "--slides", f"{root}/slides", "--labels", sheet, "--store", f"{root}/store", "--preset", "tiny"
        seconds = cdnet(service, "run", *given, *(f"--set={pair}" for pair in QUICK))
        kinds = Counter(request.kind for request in service.requests)
        fetched = service.downloaded(f"{root}/slides/")
        print(f"{name}: {seconds:.0f} s, {kinds.total():,} requests {dict(kinds)}, {fetched:,} bytes of slides")


def tiling(service: Service, root: str, paths: list[Path]) -> None:
    for path in paths:
        uri = service.upload(path, f"{root}/slides/{path.name}")
        cdnet(service, "tile", "--slides", uri, "--store", f"{root}/store")
        size, fetched, requests = path.stat().st_size, service.downloaded(uri), [r.uri for r in service.requests]
        print(f"{path.name}: {fetched:,} of {size:,} bytes ({fetched / size:.1%}), {requests.count(uri)} requests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--tile", type=Path, nargs="+")
    args, service = parser.parse_args(), Service()
    if args.tile:
        tiling(service, service.bucket(), args.tile)
    else:
        cohort(service, service.bucket(), args.slides, args.latency_ms / 1000)


if __name__ == "__main__":
    main()
