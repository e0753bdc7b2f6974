"""What a short DINO run gains and loses after a warm start, on the detail-only task and on real lung pictures.

    python -m benchmarks.warm_start SLIDE LUNG_PICTURES FOLDER

SLIDE and FOLDER are as for `benchmarks.detail`. LUNG_PICTURES is LC25000 in Parquet: label, group and a 224 px jpeg.
"""

import argparse
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

from benchmarks import detail
from cdnet.artifacts.feature_set import open_features
from cdnet.config.pretrain import PretrainSettings
from cdnet.geometry import TILE_PX
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.folder import load_encoder, save_encoder
from cdnet.pretrain import jpeg
from cdnet.pretrain.loop import build_objective
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import plan_schedule
from cdnet.store.uris import local_path

COHORT = "a"
STEPS = 155
PICTURES = 370
NEIGHBOURS = 15
_RECIPE = ("size=small", "warm_start=vit_small_patch16_224.dino", f"max_steps={STEPS}", "micro_batch_size=16")


def at_step_0(settings: PretrainSettings, folder: Path) -> str:
    network = build_objective(plan_schedule(10**4, settings), Ranks(torch.device("cpu"))).trained_network
    save_encoder(Encoder([describe_trained(settings)], [network]), folder)
    return str(folder)


def class_tokens(feature_set: str, width: int, path: Path) -> str:
    """Writes a file with the class token of each tile alone, which is all that the paper's CD-Net stores."""
    bags = {name: pq.read_table(local_path(bag.file)) for name, bag in open_features(feature_set).bags.items()}
    rows = []
    for name, bag in bags.items():
        tokens = (tuple(row[:width]) for row in bag["features"].to_pylist())
        rows += [(name, list(token)) for token, _ in groupby(tokens)]  # Each patch of a tile repeats its token.
    pq.write_table(pa.table(list(zip(*rows, strict=True)), ["slide_id", "features"]), path)
    return str(path)


def neighbours_are_right(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns, for each picture, whether the vote of its nearest other pictures names its class."""
    rows = F.normalize(torch.from_numpy((features - features.mean(0)) / features.std(0)))
    nearest = (rows @ rows.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices
    return torch.from_numpy(labels)[nearest].mode(1).values.numpy() == labels


def lung_features(encoder: Encoder, jpegs: list[bytes]) -> np.ndarray:
    """Embeds each picture enlarged to a tile, so that the 5× image is what the published ViT would see."""
    pictures = (torch.from_numpy(jpeg.decode(data)).permute(2, 0, 1)[None] for data in jpegs)
    return torch.cat([encoder.embed(F.interpolate(one, TILE_PX, mode="bicubic")).mean(1) for one in pictures]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("slide", "pictures", "folder"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    folder = detail.cohort_folder(COHORT, options.slide, options.folder)
    settings = detail.settings_for(0, "cdnet-regions", *(f"pretrain.{pair}" for pair in _RECIPE))
    encoders = {"step 0": at_step_0(settings.pretrain, folder / "warm-start")}
    encoders[f"step {STEPS}"] = detail.pretrained(folder, settings)

    # One picture stands for each group of near-copies, so that none has a copy of itself as a neighbour.
    rows = list({(row["label"], row["group"]): row for row in pq.read_table(options.pictures).to_pylist()}.values())
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:PICTURES]]
    labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    print("| Features | Detail task, AUC | Lung pictures named right |\n|---|---|---|")
    for name, features in detail.embedded(folder, encoders).items():
        encoder = load_encoder(Path(encoders[name]))
        width = encoder.networks[0].width
        lung = lung_features(encoder, [row["jpeg"] for row in rows])
        tokens = class_tokens(features, width, folder / f"class tokens at {name}.parquet")
        for part, uri, columns in (("all", features, lung), ("class token", tokens, lung[:, :width])):
            auc = detail.summary(detail.wins([detail.scored(folder, uri, "detail", 0)]))
            right = neighbours_are_right(columns, labels).sum()
            print(f"| {name}, {part} | {auc} | {right} of {len(rows)} |", flush=True)


if __name__ == "__main__":
    main()
