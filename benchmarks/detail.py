"""Which encoders see a class that shows only in context, only in detail, or only in a small focus.

    python -m benchmarks.detail SLIDE FOLDER [--cohorts a b] [--seeds 0 1 2]

SLIDE is any H&E slide at about 20×. Everything is kept in FOLDER, so a second run resumes, and runs of different
cohorts can share the folder.
"""

import argparse
import csv
import functools
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.detail_tasks import COHORTS, TASKS, TRAINING_SLIDES, draw_slides
from cdnet.config.pretrain import PretrainSettings
from cdnet.config.settings import Settings, load_settings
from cdnet.errors import Refusal
from cdnet.executors import local
from cdnet.executors.local import LocalExecutor
from cdnet.geometry import CONTEXT_FACTOR, IMAGE_PX, TILE_MPP, TILE_PX
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.folder import save_encoder
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.pretrain import jpeg

TRAINED = ("cdnet-regions", "cdnet", "vit@5x", "vit@20x")
UNTRAINED = ("cdnet-regions", "cdnet")
STEPS = 400
"""CD-Net's. Every encoder gets the arithmetic of that many."""

_SHARED = ("pretrain.epochs=1000", "pretrain.colour_strength=1", "mil.folds=3", "mil.epochs=30")
_MARGIN_PX, _GLASS = TILE_PX, (243, 242, 243)

Scores = dict[str, dict[str, np.ndarray]]
"""By row and task: the label and the probability of class 1, (2, test slides)."""


def settings_for(seed: int, encoder: str = "cdnet", *pairs: str) -> Settings:
    own = f"pretrain.encoder={encoder}", f"pretrain.seed={seed}", f"mil.seed={seed}"
    return load_settings("tiny", pairs=[*_SHARED, *own, *pairs])


def multiplications(settings: PretrainSettings, stored: bool) -> int:
    """For a tile's stored features, or else for one view in training."""
    px = IMAGE_PX if stored else settings.view_px
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network = describe_trained(settings).build()
        images = torch.zeros(1, 3, px, px), torch.zeros(1, 3, CONTEXT_FACTOR * px, CONTEXT_FACTOR * px)
        (network.features if stored else network.encode)(*images)
    return counter.get_total_flops() // 2 * (settings.grid**2 if stored else 1)


@functools.cache
def steps_of(encoder: str) -> int:
    own, cdnet = (multiplications(settings_for(0, name).pretrain, stored=False) for name in (encoder, "cdnet"))
    return round(STEPS * cdnet / own)


def cohort_folder(name: str, source: Path, root: Path) -> Path:
    folder = root.resolve() / name
    if not (folder / f"{TASKS[-1]}.csv").exists():
        write_cohort(name, source, folder)
    return folder


def write_cohort(name: str, source: Path, folder: Path) -> None:
    """The slides, their colour statistics as features, and last a sheet for each task."""
    (folder / "slides").mkdir(parents=True, exist_ok=True)
    slides, ids, colours = {}, [], []
    for number, (labels, tissue) in enumerate(draw_slides(COHORTS[name], source)):
        slide_id = f"{name}{number:03}"
        slides[slide_id] = labels, "train" if number < TRAINING_SLIDES else "test"
        _write_slide(folder / "slides" / f"{slide_id}.svs", tissue)
        colours += (found := colour_statistics(tissue))
        ids += [slide_id] * len(found)
    pq.write_table(pa.table({"slide_id": ids, "features": colours}), folder / "colours.parquet")
    for task in TASKS:
        with (folder / f"{task}.csv").open("w", newline="") as sheet:
            rows = [(slide_id, slide_id, split, labels[task]) for slide_id, (labels, split) in slides.items()]
            csv.writer(sheet).writerows([("slide_id", "patient_id", "split", "label"), *rows])


def _write_slide(path: Path, tissue: np.ndarray) -> None:
    level = cv2.copyMakeBorder(tissue, 0, _MARGIN_PX, 0, 0, cv2.BORDER_CONSTANT, value=_GLASS)
    header = f"Aperio Image Library v12\r\n|AppMag = 20|MPP = {TILE_MPP}"
    options: dict[str, Any] = {"compression": "jpeg", "compressionargs": {"level": 95}, "maxworkers": 1}
    tifffile.imwrite(path, level, tile=(IMAGE_PX, IMAGE_PX), description=header, metadata=None, **options)


def colour_statistics(tissue: np.ndarray) -> list[np.ndarray]:
    """For each 224 px square, the mean and deviation of red, green and blue in its tile and in itself."""

    def of(top: int, left: int, px: int) -> np.ndarray:
        top, left = top // px * px, left // px * px
        return np.concatenate(cv2.meanStdDev(tissue[top : top + px, left : left + px])).ravel()

    corners = IMAGE_PX * np.array(list(np.ndindex(*np.array(tissue.shape[:2]) // IMAGE_PX)))
    return [np.concatenate([of(*corner, TILE_PX), of(*corner, IMAGE_PX)]) for corner in corners]


def execute(request: Request) -> dict[str, Any]:
    run = prepare(request, lambda _: None)
    if request.goal == "evaluate":
        LocalExecutor(run).execute(["evaluate"])  # without its report
    else:
        local.execute(run)
    return run.result()


def pretrained(folder: Path, settings: Settings) -> str:
    sheet = str(folder / f"{TASKS[0]}.csv")  # only its split is read
    return execute(Request("pretrain", str(folder / "store"), settings, [str(folder / "slides")], sheet))["encoder"]


def at_equal_cost(folder: Path, name: str, seed: int) -> str:
    """A run that collapses gives no encoder, and is tried again with another seed, as a user would."""
    for attempt in range(seed, 500, 100):
        try:
            return pretrained(folder, settings_for(attempt, name, f"pretrain.max_steps={steps_of(name)}"))
        except Refusal as refusal:
            print(f"{name}, seed {attempt}: {refusal}", file=sys.stderr, flush=True)
    sys.exit(f"{name} cannot be pre-trained.")


def untrained(folder: Path, name: str, seed: int) -> str:
    torch.manual_seed(seed)
    part, place = describe_trained(settings_for(seed, name).pretrain), folder / f"untrained-{name}-{seed}"
    save_encoder(Encoder([part], [part.build()]), place)
    return str(place)


def embedded(folder: Path, encoders: dict[str, str]) -> dict[str, str]:
    slides, names = [str(folder / "slides")], list(encoders.values())
    sets = execute(Request("embed", str(folder / "store"), settings_for(0), slides, encoders=names))["feature_sets"]
    return dict(zip(encoders, sets, strict=True))


def scored(folder: Path, features: str, task: str, seed: int) -> np.ndarray:
    sheet = str(folder / f"{task}.csv")
    request = Request("evaluate", str(folder / "store"), settings_for(seed), labels=sheet, features=features)
    rows = pq.read_table(execute(request)["predictions"]).sort_by("slide_id").to_pylist()
    return np.array([(int(row["label"]), row["p_1"]) for row in rows if row["split"] == "test"]).T


def score_encoders(folder: Path, seed: int) -> Scores:
    encoders = {name: at_equal_cost(folder, name, seed) for name in TRAINED}
    encoders["late fusion"] = f"{encoders['vit@5x']}+{encoders['vit@20x']}"
    encoders |= {f"untrained {name}": untrained(folder, name, seed) for name in UNTRAINED}
    features = embedded(folder, encoders) | {"colour statistics": str(folder / "colours.parquet")}
    return {row: {task: scored(folder, uri, task, seed) for task in TASKS} for row, uri in features.items()}


def wins(runs: list[np.ndarray]) -> np.ndarray:
    """(seeds, slides of class 1, slides of class 0): whether the first is scored higher. Its mean is the AUC."""
    labels, scores = runs[0][0], np.array([run[1] for run in runs])
    return (1 + np.sign(scores[:, labels == 1, None] - scores[:, None, labels == 0])) / 2


def summary(pairs: np.ndarray, form: str = ".2f") -> str:
    """The mean, with a 95% interval from resampling seeds and test slides together."""
    rng = np.random.default_rng(0)
    drawn = [pairs[np.ix_(*(rng.integers(n, size=n) for n in pairs.shape))].mean() for _ in range(2000)]
    low, high = np.quantile(drawn, [0.025, 0.975])
    return f"{pairs.mean():{form}} ({low:{form}} to {high:{form}})"


def print_table(name: str, runs: list[Scores]) -> None:
    table = {row: [wins([run[row][task] for run in runs]) for task in TASKS] for row in runs[0]}
    print(f"\n| Cohort {name} | {' | '.join(TASKS)} |\n|---|---|---|---|")
    for row, cells in table.items():
        print(f"| {row} | {' | '.join(map(summary, cells))} |")
    rivals = zip(table["cdnet-regions"], table["vit@5x"], table["vit@20x"], strict=True)
    gaps = (summary(ours - max(vits, key=np.mean), "+.3f") for ours, *vits in rivals)
    print(f"| cdnet-regions less the better ViT | {' | '.join(gaps)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohorts", nargs="+", choices=COHORTS, default=["a", "b"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.cohorts:
        folder = cohort_folder(name, options.slide, options.folder)
        # Decoding the same few tiles at every step would be most of a tiny network's time.
        with mock.patch("cdnet.pretrain.loader.decode", functools.cache(jpeg.decode)):
            print_table(name, [score_encoders(folder, seed) for seed in options.seeds])
    print("\n| Encoder | Steps | Multiplications a tile, tiny | small |\n|---|--:|--:|--:|")
    for name in TRAINED:
        sizes = (settings_for(0, name, f"pretrain.size={size}").pretrain for size in ("tiny", "small"))
        print(f"| {name} | {steps_of(name)} | {' | '.join(f'{multiplications(s, True):,}' for s in sizes)} |")


if __name__ == "__main__":
    main()
