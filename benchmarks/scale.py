"""How the cost of `cdnet run` grows with the cohort: the first run, a cached one, and one with a slide added.

    python -m benchmarks.scale [--slides 1000 10000] [--bucket [--latency-ms 30]] [--keep FOLDER]

Slides have one tile and the schedules are short, so what is measured is the cost of each slide, not of its pixels.
With --bucket, slides and store lie in the tests' emulator. It shares this machine's cores with the run, so its counts
of requests say more than its times.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import measure
from benchmarks.cohorts import write_cohort
from tests.buckets import Service

SHORT = "pretrain.encoder=cdnet", "pretrain.max_steps=4", "mil.epochs=2"


def runs(home: Path, slides: int, service: Service | None) -> Iterator[tuple[str, dict[str, float]]]:
    write_cohort(home, slides + 1)
    *files, last = sorted((home / "slides").iterdir())
    last = last.rename(home / last.name)
    root, environment = str(home), dict(os.environ)
    if service:
        root, environment["STORAGE_EMULATOR_HOST"] = service.bucket(), service.url
        for path in (*files, home / "labels.csv"):
            service.upload(path, f"{root}/{path.relative_to(home)}")
    given = ["--slides", f"{root}/slides", "--labels", f"{root}/labels.csv", "--store", f"{root}/store"]
    options = ["--preset=tiny", "--json", *(f"--set={pair}" for pair in SHORT)]

    def run(*more: object) -> tuple[dict[str, float], dict]:
        asked = len(service.requests) if service else 0
        cost = measure.cdnet("run", *given, *options, *more, environment=environment)
        figures = {"Seconds": cost.seconds, "CPU s": cost.cpu_seconds, "MB": cost.megabytes}
        figures["Open files"] = cost.open_files
        return figures | ({"Requests": len(service.requests) - asked} if service else {}), cost.result

    figures, first = run()
    yield "first", figures
    figures, again = run()
    assert not any(work["computed"] for work in again["work"].values()), again["work"]
    yield "cached", figures
    yield "cached, --dry-run", run("--dry-run")[0]
    yield "one more slide, same encoder", run("--slides", last, "--encoder", first["encoder"])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slides", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--bucket", action="store_true")
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the cohorts and stores")
    args = parser.parse_args()
    service = Service() if args.bucket else None
    if service:
        service.latency = args.latency_ms / 1000
    smallest: dict[str, dict[str, float]] = {}
    for slides in args.slides:
        with tempfile.TemporaryDirectory() as folder:
            for name, figures in runs((args.keep or Path(folder)) / str(slides), slides, service):
                base = smallest.setdefault(name, figures)
                cells = (f"{what} {value:,.1f} (×{value / base[what]:.1f})" for what, value in figures.items())
                print(f"{slides:>7,} slides, {name + ':':<30} {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
