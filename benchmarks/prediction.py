"""Seconds from typing `cdnet predict` to its exit, for one slide and an empty store, start-up and heat maps included.

    python benchmarks/prediction.py SLIDE...

The models have untrained encoders, which take as long as trained ones. Each figure is the best of three.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rates import print_hardware

import cdnet
from cdnet.config.pretrain import PretrainSettings, Size
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.operations.demo import draw_cohort


def make_model(size: Size, home: Path) -> str:
    part = describe_trained(PretrainSettings(size=size))
    cdnet.save_encoder(Encoder([part], [part.build()]), home / size)
    features = cdnet.embed(home / "slides", home / size, store=home / "store").feature_set
    return cdnet.evaluate(features, home / "labels.csv", store=home / "store", settings={"mil.epochs": 1}).model


def timed(model: str, slide: str, store: str) -> tuple[float, int]:
    """The seconds, and the number of tiles."""
    command = [
        sys.executable,
        "-m",
        "cdnet",
        "predict",
        "--model",
        model,
        "--slides",
        slide,
        "--store",
        store,
        "--json",
    ]
    start = time.perf_counter()
    done = subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start, json.loads(done.stdout)["slide_counts"]["tiles"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", nargs="+")
    slides = parser.parse_args().slides
    print_hardware()
    with tempfile.TemporaryDirectory() as home:
        draw_cohort(Path(home), patients=8)
        for size in ("tiny", "small"):
            model = make_model(size, Path(home))
            for slide in slides:
                stores = [tempfile.mkdtemp(dir=home) for _ in range(3)]
                (first, tiles), (again, _) = (min(timed(model, slide, s) for s in stores) for _ in range(2))
                print(f"{size:<6} {Path(slide).name:<32} {tiles:>5} tiles {first:6.1f} s, again {again:4.1f} s")


if __name__ == "__main__":
    main()
