"""A dry run's estimate against the real run, in CPU time on one core. It fails if they differ more than twofold.

python -m benchmarks.estimates --encoder ENCODER [--encoder ENCODER...] [--labels SHEET] [--set KEY=VALUE...] SLIDE...
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import measure

_ONE_CORE = os.environ | {"CDNET_CORES": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def compare(arguments: list[str]) -> float:
    """Prints the rest of a row, and returns the estimate divided by the real time. Each run has an empty store."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*arguments, "--store", f"{folder}/store", "--json"]
        dry = measure.cdnet(*arguments, "--dry-run", environment=_ONE_CORE)
        real = measure.cdnet(*arguments, environment=_ONE_CORE)
        stored = sum(file.stat().st_size for file in Path(folder).glob("store/embed/**/*.parquet"))
    estimate = dry.result["dry_run"]
    seconds = estimate["hours"] * 3600
    ratio = seconds / real.cpu_seconds
    times = f"{dry.cpu_seconds:.1f} | {seconds:.0f} | {real.cpu_seconds:.0f} | {ratio:.2f}"
    megabytes = f"{estimate['stages']['embed']['disk_gb'] * 1e3:.1f} | {stored / 1e6:.1f}"
    print(f"{estimate['n_tiles']:,} | {times} | {megabytes} |", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--encoder", action="append", required=True)
    parser.add_argument("--labels", help="With labels, the command is `run`. Without, it is `embed`.")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    arguments = ["run", "--labels", options.labels] if options.labels else ["embed"]
    arguments += [f"--slides={slide}" for slide in options.slides] + [f"--set={pair}" for pair in options.set]
    print("| Encoder | Tiles | Dry run, s | Estimate, s | Real, s | Ratio | Estimate, MB | Real, MB |")
    ratios = []
    for encoder in options.encoder:
        print(f"| {encoder} | ", end="")
        ratios.append(compare([*arguments, "--encoder", encoder]))
    sys.exit(not all(0.5 <= ratio <= 2 for ratio in ratios))


if __name__ == "__main__":
    main()
