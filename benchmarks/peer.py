"""cdnet beside slide2vec, from slide files to feature files, with the same weights, precision, scale and cores.

    python benchmarks/peer.py PEER_PYTHON SLIDE_OR_FOLDER... [--whole SLIDE_OR_FOLDER...]

PEER_PYTHON is the interpreter of an environment that holds slide2vec and cuCIM. Both sides use a GPU if there is one.

In the first table, both sides embed as many patches, of the same area. The tissue has been found and the model loaded
before the clock starts; starting the workers, reading and writing are timed. (On a GPU, cdnet also starts a process and
loads its model on the clock.) A small slide is repeated, and a large one cut, to the same amount of work. slide2vec's
reader, workers, batches and threads are tuned for each slide, encoder and scale; cdnet runs with its defaults.

The second table, of the slides after --whole, times each as a new process with nothing cached but the downloaded
weights: start-up and each one's own search for tissue are included, so their patches differ. slide2vec gets the
better of two runs, with one process and with one a core to find tissue.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import pyarrow.parquet as pq
import shapely
import torch
from rates import ON_GPU, print_hardware
from scipy.spatial import KDTree

import cdnet
from cdnet.artifacts import tile_index
from cdnet.config.layout import PatchLayout, tile_spec
from cdnet.config.settings import load_settings
from cdnet.config.tiling import TilingSettings
from cdnet.executors.local import LocalExecutor
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import usable_cores
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.slides.discover import find_slides
from cdnet.slides.placement import Placement

Tuning = dict[str, Any]

ENCODERS = {"light": "mobilenetv3_small_100.lamb_in1k", "usual": "vit_small_patch16_224.dino"}
TILES = {("light", "20x"): 96, ("light", "5x"): 288, ("usual", "20x"): 8, ("usual", "5x"): 64}
"""Of 448 µm in a trial: some seconds of work for two cores."""
GRIDS = {"20x": ("20x", 224), "20x-256": ("20x", 256), "5x": ("5x", 224)}
"""Each has a scale, and a patch's side at that scale."""
WHOLE = [("light", "20x"), ("light", "5x"), ("usual", "5x")]
CORES = usable_cores()
CHOICES: dict[str, list[Any]] = {
    # Patches in a batch, and whether neighbours are read as blocks, which batches may split or take whole.
    "batches": [(32, "split"), (32, "whole"), *((size, None) for size in ((64, 256) if ON_GPU else (8, 16)))],
    # cuCIM's number is threads, in as many workers as fill the cores. OpenSlide's is workers.
    "reader": [("cucim", min(4, CORES)), ("cucim", 1), ("openslide", CORES)],
    "model_threads": [CORES] if ON_GPU else [CORES, max(1, CORES // 2)],
}
"""slide2vec's default comes first."""
DEFAULTS = {name: values[0] for name, values in CHOICES.items()}
SAME_PLACE = 0.01
"""Of a patch's side."""


@dataclass(frozen=True)
class Case:
    encoder: str
    scale: str
    patch_px: int

    @property
    def mpp(self) -> float:
        return 10 / int(self.scale.removesuffix("x"))

    @property
    def ours(self) -> str:
        return f"{ENCODERS[self.encoder]}@{self.scale}"

    @property
    def theirs(self) -> dict[str, Any]:
        return {"encoder": ENCODERS[self.encoder], "mpp": self.mpp, "patch_px": self.patch_px}


@dataclass(frozen=True)
class Work:
    """Copies of one slide, and the tiles of each that are to be embedded."""

    name: str
    folder: Path
    store: Path
    slides: list[str]
    tiled: TiledSlide

    def placement(self, case: Case) -> Placement:
        tiling = TilingSettings(patch_px=case.patch_px)
        return self.tiled.placement(tile_spec([PatchLayout(case.mpp, direct=True)], tiling), tiling)


@dataclass(frozen=True)
class Trial:
    rate: float
    """Patches a second."""
    xy: np.ndarray
    features: np.ndarray


class Peer:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log

    def ask(self, task: str, **arguments: Any) -> dict[str, Any]:
        print(json.dumps([task, arguments]), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit(f"slide2vec failed:\n{self._log.read_text()[-4000:]}")
        return json.loads(answer)

    def prepare(self, work: Work, case: Case) -> Callable[[Tuning], Trial]:
        """Gives it the patches. What is returned embeds them."""
        placement, folder = work.placement(case), str(work.folder / "coordinates")
        patches = placement.patch_corners(placement.xy, placement.kept)
        where = {"slides": work.slides, "xy": patches.tolist(), "size": placement.patch_size}
        xy = np.array(self.ask("place", **where, out=folder, **case.theirs, tuning=DEFAULTS)["xy"])

        def embed(tuning: Tuning) -> Trial:
            with tempfile.TemporaryDirectory() as out:
                answer = self.ask("placed", coordinates=folder, out=out, **case.theirs, tuning=tuning)
                assert answer["patches"] == len(patches) * len(work.slides)
                return Trial(answer["patches"] / answer["seconds"], xy, torch.load(answer["first"]).float().numpy())

        return embed


def tune(embed: Callable[[Tuning], Trial]) -> Tuning:
    """One choice at a time, keeping the fastest."""
    best, rate = DEFAULTS, embed(DEFAULTS).rate
    for name, values in CHOICES.items():
        for value in values[1:]:
            if (tried := embed(best | {name: value}).rate) > rate:
                best, rate = best | {name: value}, tried
    return best


@contextmanager
def running_peer(python: str, home: Path) -> Iterator[Peer]:
    command, log = [python, str(Path(__file__).resolve().with_name("peer_slide2vec.py"))], home / "peer.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, cwd=home, stderr=errors, **pipes) as process:
        yield Peer(process, log)


def tiles_of(slides: Sequence[str], store: Path, *settings: str) -> list[TiledSlide]:
    run = prepare(Request("tile", str(store), load_settings(pairs=settings), list(slides)), lambda _: None)
    LocalExecutor(run).execute(["tile"])
    return tile_index.usable(run, run.plan.slides)


@contextmanager
def cut_or_repeat(tiled: TiledSlide, tiles: int, home: Path) -> Iterator[Work]:
    xy, size, source, store = tiled.corners(), tiled.facts["size"], Path(tiled.slide.path), home / "store"
    copies = math.ceil(tiles / len(xy))
    xy = xy[np.argsort((xy - xy.min(0)).max(1), kind="stable")][: math.ceil(tiles / copies)]  # a square, if it can be
    area = shapely.geometry.mapping(shapely.union_all(shapely.box(*xy.T, *(xy + size).T)))
    regions = json.dumps({"type": "Feature", "geometry": area, "properties": {}})
    with tempfile.TemporaryDirectory(dir=home) as folder:
        slides = [shutil.copyfile(source, f"{folder}/copy{number}{source.suffix}") for number in range(copies)]
        for slide in slides:
            Path(slide).with_suffix(".geojson").write_text(regions, encoding="utf-8")
        cut = tiles_of(slides, store, f"cohort.regions={folder}")
        assert {found.n_tiles for found in cut} == {len(xy)}
        yield Work(source.name, Path(folder), store, slides, cut[0])


def embed(work: Work, case: Case) -> Trial:
    shutil.rmtree(work.store / "embed", ignore_errors=True)
    with tempfile.TemporaryFile("w") as log, redirect_stderr(log):
        start = time.perf_counter()
        settings = {"cohort.regions": work.folder, "tiling.patch_px": case.patch_px}
        result = cdnet.embed(work.slides, case.ours, store=work.store, settings=settings)
        seconds = time.perf_counter() - start
    assert result.json["work"]["embed"]["computed"] == len(work.slides) and not result.json["work"]["tile"]["computed"]
    bag = cdnet.read_features(result.feature_set, "copy0")
    return Trial(len(bag.xy) * len(work.slides) / seconds, bag.xy, bag.features)


def agreement(ours: Trial, theirs: Trial, side: float) -> str:
    """The mean cosine of the two features of one patch, and for comparison that of different patches."""
    distance, nearest = KDTree(theirs.xy).query(ours.xy)
    same = distance <= SAME_PLACE * side
    a, b = (found / np.linalg.norm(found, axis=1, keepdims=True) for found in (ours.features, theirs.features[nearest]))
    own, others = (a * b).sum(1)[same].mean(), (a * np.roll(b, len(b) // 2, 0)).sum(1).mean()
    return f"{own:.3f} ({others:.2f})" + ("" if same.all() else f", on {same.mean():.0%}")


def compare(work: Work, case: Case, embed_theirs: Callable[[], Trial], rounds: int) -> None:
    turns = [(embed_theirs(), embed(work, case)) for _ in range(rounds)]
    theirs, ours = (max(trials, key=lambda trial: trial.rate) for trials in zip(*turns, strict=True))
    cells = [case.encoder, f"{case.patch_px} px at {case.scale}", f"{work.name} × {len(work.slides)}"]
    cells += [f"{len(ours.xy) * len(work.slides):,}", f"{theirs.rate:,.1f}", f"{ours.rate:,.1f}"]
    cells += [f"{ours.rate / theirs.rate:.2f}", agreement(ours, theirs, work.placement(case).patch_size)]
    print(f"| {' | '.join(cells)} |", flush=True)


def same_patches(args: argparse.Namespace, peer: Peer, home: Path) -> dict[Case, Tuning]:
    """Prints the table, and returns slide2vec's best settings on the first slide."""
    print(
        "\n| Encoder | Grid | Slides | Patches | slide2vec, a second | cdnet, a second | Ratio | Cosine (of others) |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|")
    paths = [slide.path for source in args.slides for slide in find_slides([source])]
    slides, tunings = [tiled for path in paths for tiled in tiles_of([path], home / "store")], {}
    for case in (Case(encoder, *GRIDS[grid]) for encoder in args.encoders for grid in args.grids):
        tiles = math.ceil(args.amount * TILES[case.encoder, case.scale])
        with cut_or_repeat(slides[0], 1, home) as warm_up:
            peer.prepare(warm_up, case)(DEFAULTS)
            embed(warm_up, case)
        for tiled in slides:
            with cut_or_repeat(tiled, math.ceil(tiles / 2), home) as half:
                tuning = tune(peer.prepare(half, case))
            tunings.setdefault(case, tuning)
            with cut_or_repeat(tiled, tiles, home) as work:
                compare(work, case, partial(peer.prepare(work, case), tuning), args.rounds)
    return tunings


def whole_commands(args: argparse.Namespace, tunings: dict[Case, Tuning], home: Path) -> None:
    print("\n| Encoder | Scale | slide2vec, patches | slide2vec, s | cdnet, patches | cdnet, s | Ratio in seconds |")
    print("|---|---|--:|--:|--:|--:|--:|")
    slides = [slide.path for slide in find_slides(args.whole)]

    def time_peer(case: Case, tilers: int) -> tuple[float, int]:
        start, options = time.perf_counter(), {"tuning": tunings[case], "tilers": tilers, **case.theirs}
        with running_peer(args.python, home) as peer:
            patches = peer.ask("whole", slides=slides, out=tempfile.mkdtemp(dir=home), **options)["patches"]
        return time.perf_counter() - start, patches

    for case in (case for case in tunings if case.patch_px == 224 and (ON_GPU or (case.encoder, case.scale) in WHOLE)):
        slow, theirs = min(time_peer(case, tilers) for tilers in {1, CORES})
        command = [sys.executable, "-m", "cdnet", "embed", "--json", "--encoder", case.ours]
        command += ["--store", tempfile.mkdtemp(dir=home), *(f"--slides={slide}" for slide in slides)]
        start = time.perf_counter()
        output = subprocess.run(command, capture_output=True, check=True).stdout
        fast = time.perf_counter() - start
        ours = sum(pq.read_metadata(file).num_rows for file in json.loads(output)["features"])
        cells = f"{theirs:,} | {slow:.1f} | {ours:,} | {fast:.1f} | {slow / fast:.2f}"
        print(f"| {case.encoder} | {case.scale} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", metavar="PEER_PYTHON", type=os.path.abspath)
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--whole", nargs="+", default=[], help="slides for the second table")
    parser.add_argument("--encoders", nargs="+", default=[*ENCODERS], choices=[*ENCODERS])
    parser.add_argument("--grids", nargs="+", default=[*GRIDS], choices=[*GRIDS])
    parser.add_argument("--amount", type=float, default=100 if ON_GPU else CORES / 2, help="of work in a trial")
    parser.add_argument("--rounds", type=int, default=2, help="in which the sides take turns; each one's best counts")
    args = parser.parse_args()
    for encoder in args.encoders:
        huggingface_hub.hf_hub_download(f"timm/{ENCODERS[encoder]}", "model.safetensors")
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the processes that are timed
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or an environment without bytecode would compile at each start
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        with running_peer(args.python, home := Path(folder)) as peer:
            print(", ".join(f"{name} {version}" for name, version in peer.ask("versions").items()))
            tunings = same_patches(args, peer, home)
        if args.whole:
            whole_commands(args, tunings, home)
    print()
    for case, tuning in tunings.items():
        print(f"{case.ours}, {case.patch_px} px: on the first slide, slide2vec was fastest with {tuning}")


if __name__ == "__main__":
    main()
