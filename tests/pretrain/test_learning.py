"""DINO learns on real tissue: held-out pictures, seen through colour changes, against the untrained network."""

from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

from cdnet.models.folder import load_encoder
from cdnet.pretrain import jpeg
from cdnet.pretrain.loader import Loader
from cdnet.pretrain.loop import build_objective
from cdnet.pretrain.packs import Packs
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import plan_schedule
from cdnet.pretrain.verdict import judge
from tests.models.helpers import tiny
from tests.pretrain.helpers import decoding_once, run, write_pack

CPU, HELD_OUT = torch.device("cpu"), 370


def recipe(**changes):
    return tiny(encoder="cdnet", view_px=48, colour_strength=0.5, max_steps=1200, **changes)


@pytest.fixture(scope="module")
def lung(shared, tmp_path_factory):
    """A pack to train on, and four draws of two views of each held-out picture, with the labels.

    One picture stands for each group of near-copies. It is mirrored to fill a tile, so no label reaches training.
    """
    rows = pq.read_table(shared / "data/lung_tiles/lc25000_lung.parquet").to_pylist()
    rows = list({(row["label"], row["group"]): row for row in rows}.values())
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    folder, packs = tmp_path_factory.mktemp("lung"), []
    for name, part in {"train": rows[HELD_OUT:], "held-out": rows[:HELD_OUT]}.items():
        tiles = (np.pad(jpeg.decode(row["jpeg"]), ((0, 672), (0, 672), (0, 0)), "symmetric") for row in part)
        packs.append(write_pack(folder / name, (torch.from_numpy(tile).permute(2, 0, 1) for tile in tiles)))
    everything = recipe(batch_size=HELD_OUT, epochs=4, seed=99)
    draws = list(samples(HELD_OUT, plan_schedule(HELD_OUT, everything), 0, 0))
    for draw in draws:  # the two views show different places, so shared pixels do not help
        boxes = draw.choices[0]["box"]
        boxes[1] = np.roll(boxes[1], 1, axis=0)
    labels = torch.from_numpy(np.unique([row["label"] for row in rows[:HELD_OUT]], return_inverse=True)[1])
    with closing(Loader(Packs(packs[1:]), iter(draws), everything, CPU, threads=1)) as loader:
        return packs[:1], [(views, labels[draw.tiles]) for (views,), draw in zip(loader, draws, strict=True)]


@torch.no_grad()
def scores(network, views, labels):
    """Accuracy of the 15 nearest other pictures' vote, and how often a view's partner is nearer than another view."""
    features = network.encode(*views)
    first, second = F.normalize(features - features.mean(0)).chunk(2)
    similarity = first @ second.T
    matching = (similarity.diag()[:, None] > similarity).float().mean().item()
    similarity.fill_diagonal_(-2)
    votes = labels[torch.cat([similarity, similarity.T]).topk(15).indices].mode(1).values
    return (votes == labels.repeat(2)).float().mean().item(), matching


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_dino_beats_the_untrained_network(seed, lung, tmp_path):
    packs, held_out = lung
    settings = recipe(seed=seed)
    with decoding_once():
        run(packs, settings, tmp_path)
    start = build_objective(plan_schedule(len(Packs(packs)), settings), Ranks(CPU)).trained_network
    trained = load_encoder(tmp_path / "out").networks[0]
    before, after = (np.mean([scores(network, *draw) for draw in held_out], 0) for network in (start, trained))
    print(f"neighbours {before[0]:.3f} -> {after[0]:.3f}, matching {before[1]:.3f} -> {after[1]:.3f}")
    verdict = judge(pq.read_table(tmp_path / "out/health.parquet").to_pylist(), settings)
    print(verdict.text)
    assert verdict.outcome == "learnt"
    assert after[1] > before[1] + 0.06
    assert after[0] > before[0] + 0.04
