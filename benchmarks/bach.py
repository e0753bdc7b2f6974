"""Compares encoders on real morphology: BACH's 400 breast photographs in four classes.

    python -m benchmarks.bach COHORT FOLDER [--test] [--rows NAME ...]

COHORT holds `slides/`, with a slide of one tile for each photograph, and `labels.csv`, with the columns `slide_id`,
`patient_id`, `label` and `split`. Everything is kept in FOLDER, so a second run resumes.

Without `--test`, only the training images are read. That table is the one to choose from.
With `--test`, the test images are scored. Nothing may be chosen from that table.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cdnet import api
from cdnet.artifacts import scoring
from cdnet.artifacts.model import ModelCard
from cdnet.config.settings import load_settings
from cdnet.executors.local import LocalExecutor
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.folder import save_encoder
from cdnet.models.warm_start import start_from
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.statistics.estimate import Estimate
from cdnet.statistics.sample import Sample
from cdnet.store import tables
from cdnet.store.uris import local_path

VIT = "vit_small_patch16_224.dino"
BLOCKS = 5
"""Each class's training images are divided into this many blocks of consecutive names."""

PUBLISHED = (
    f"{VIT}@5x",
    f"{VIT}@10x",
    f"{VIT}@20x",
    "vit_base_patch16_224.dino@5x",
    "facebook/dinov2-small@5x",
    "convnext_tiny.fb_in22k@5x",
    "resnet18@5x",
    "mobilenetv3_small_100.lamb_in1k@5x",
    "mobilenetv3_small_100.lamb_in1k@20x",
)

_WARM = {"pretrain.size": "small", "pretrain.warm_start": VIT, "pretrain.max_steps": 100, "pretrain.batch_size": 8}
PRETRAINED: dict[str, dict[str, Any]] = {
    "tiny": {},
    "warm-started cdnet": _WARM | {"pretrain.encoder": "cdnet"},
    "warm-started cdnet-regions": _WARM | {"pretrain.encoder": "cdnet-regions"},
}
"""Each row's changes to the `tiny` preset."""

UNTRAINED = {
    "untrained cdnet": ("cdnet", None),
    "untrained cdnet-regions": ("cdnet-regions", None),
    "warm-started cdnet-regions, step 0": ("cdnet-regions", VIT),
}
"""Each row's network, and the published ViT that it starts from."""

Sheet = list[dict[str, str]]


def in_blocks(training: Sheet) -> Sheet:
    """Returns the rows with a block as their patient. Most images' patients are unknown, but neighbours share one."""
    by_class = defaultdict(list)
    for row in sorted(training, key=lambda row: row["slide_id"]):
        by_class[row["label"]].append(row)
    block_of: dict[str, str] = {}  # The images of a known patient stay in one block.
    blocked = []
    for label, rows in by_class.items():
        for number, row in enumerate(rows):
            block = block_of.setdefault(row["patient_id"], f"{label}-{number * BLOCKS // len(rows)}")
            blocked.append({"slide_id": row["slide_id"], "patient_id": block, "label": label})
    return blocked


class Benchmark:
    def __init__(self, cohort: Path, folder: Path, on_test: bool) -> None:
        self.folder = folder.resolve()
        self.store = str(self.folder / "store")
        self.folder.mkdir(parents=True, exist_ok=True)
        with (cohort / "labels.csv").open() as file:
            training = [row for row in csv.DictReader(file) if row["split"] == "train"]
        self.training_slides = [str(cohort / "slides" / f"{row['slide_id']}.tif") for row in training]
        if on_test:
            self.slides = [str(cohort / "slides")]
            self.labels = cohort / "labels.csv"
            self.split = []
        else:
            self.slides = self.training_slides
            self.labels = self.folder / "blocks.csv"
            self.split = [f"split.outer_folds={BLOCKS}", f"mil.folds={BLOCKS - 1}"]
            with self.labels.open("w", newline="") as file:
                writer = csv.DictWriter(file, ["slide_id", "patient_id", "label"])
                writer.writeheader()
                writer.writerows(in_blocks(training))

    def encoder(self, row: str) -> str:
        """Returns what `--encoder` takes. Pre-training sees every training image, without its label."""
        if row in PRETRAINED:
            return api.pretrain(self.training_slides, store=self.store, preset="tiny", settings=PRETRAINED[row]).encoder
        if row not in UNTRAINED:
            return row
        name, vit = UNTRAINED[row]
        part = describe_trained(load_settings(pairs=[f"pretrain.encoder={name}"]).pretrain)
        torch.manual_seed(0)
        network = part.build()
        if vit:
            start_from(network, vit)
        save_encoder(Encoder([part], [network]), self.folder / row)
        return str(self.folder / row)

    def evaluate(self, row: str, classifier: str) -> dict[str, Any]:
        """Embeds and evaluates. It makes no report, which would hold pictures that BACH's licence keeps private."""
        features = api.embed(self.slides, self.encoder(row), store=self.store).feature_set
        settings = load_settings(pairs=[*self.split, f"mil.classifier={classifier}"])
        project = "blocks" if self.split else "test"
        request = Request("evaluate", self.store, settings, labels=str(self.labels), features=features, project=project)
        run = prepare(request, lambda _: None)
        LocalExecutor(run).execute(["evaluate"])
        return run.result()


def _tested(result: dict[str, Any], slide_ids: Sequence[str]) -> Sample:
    predictions = tables.read_table(local_path(result["predictions"]))
    sample = scoring.tested(scoring.rows_for(predictions, slide_ids), ModelCard.at(result["model"]).task)
    assert sample
    return sample


def _slide_ids(result: dict[str, Any]) -> set[str]:
    return set(tables.read_table(local_path(result["predictions"]))["slide_id"].to_pylist())


def print_table(results: dict[str, dict[str, Any]]) -> None:
    first = next(iter(results.values()))
    print("| Encoder | AUC | Minus the first row | Minus colour alone | Mean pooling | Colour alone |")
    print("|---|---|---|---|--:|--:|")
    for row, result in results.items():
        shared = sorted(_slide_ids(result) & _slide_ids(first))
        difference = "" if result is first else _tested(result, shared).minus(_tested(first, shared), "auc")
        auc = Estimate(**result["metrics"]["auc"])
        gain = Estimate(**result["gain_over_colour"]["auc"])
        floor, colour = (result[name]["auc"]["value"] for name in ("floor", "colour_alone"))
        print(f"| {row} | {auc} | {difference} | {gain} | {floor:.3f} | {colour:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--rows", nargs="+", default=[*PUBLISHED, *PRETRAINED, *UNTRAINED])
    parser.add_argument("--classifier", default="auto")
    options = parser.parse_args()
    benchmark = Benchmark(options.cohort, options.folder, options.test)
    print_table({row: benchmark.evaluate(row, options.classifier) for row in options.rows})


if __name__ == "__main__":
    main()
