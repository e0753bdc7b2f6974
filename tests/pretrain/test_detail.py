"""The tiny preset keeps a difference that only 20× shows."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import scale

from cdnet.models.folder import load_encoder
from cdnet.models.network import shrink
from tests.models.helpers import textured, tiny
from tests.pretrain.helpers import decoding_once, run, write_pack

Y, X = np.indices((896, 896))
DIFFERENCES = {
    "lines across or down": (X // 2 % 2, Y // 2 % 2),
    "fine or coarse chequers": ((X + Y) % 2, (X // 2 + Y // 2) % 2),
    "grain or none": ((X + Y) % 2, np.full_like(X, 0.5, float)),
}


def marked(tiles, patterns):
    """Tiles take the patterns in turn."""
    marks = torch.from_numpy(np.stack(patterns) * 16).to(torch.uint8)
    return tiles // 2 + 64 + marks.repeat(len(tiles) // len(marks), 1, 1)[:, None]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detail")
    tiles = marked(textured(18), [pattern for pair in DIFFERENCES.values() for pattern in pair])
    with decoding_once():
        run([write_pack(folder / "pack", tiles)], tiny(), folder)
    return load_encoder(folder / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENCES)
def test_training_does_not_erase_it(name, encoder):
    tissue = textured(10, seed=1).repeat_interleave(2, 0)
    tiles = marked(tissue, DIFFERENCES[name])
    assert torch.equal(shrink(tiles[0::2], 4), shrink(tiles[1::2], 4))
    features = scale(encoder.embed(tiles).mean(1).double().numpy())
    assert cross_val_score(LogisticRegression(), features, np.arange(20) % 2, scoring="roc_auc").mean() > 0.95
