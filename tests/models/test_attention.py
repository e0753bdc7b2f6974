"""The class token's attention, against the values that the last block really mixes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.models.attention import class_attention
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder

TILES = torch.randint(256, (2, 3, 896, 896), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def sharp(name):
    part = describe_trained(PretrainSettings(encoder=name, size="tiny"))
    encoder = Encoder([part], [part.build()])
    for key, weight in encoder.state_dict().items():
        weight *= 8 if key.endswith("qkv.weight") else 1
    return encoder


@pytest.mark.parametrize("name", ["cdnet", "vit@5x", "vit@20x"])
def test_the_maps_are_the_last_blocks_weights_in_the_tiles_layout(name, monkeypatch):
    encoder, attend, weights = sharp(name), F.scaled_dot_product_attention, []
    maps = class_attention(encoder, TILES)

    def spy(q, k, v):
        if q.shape[2] == 1:
            weights.append(attend(q, k, torch.eye(197).expand(*k.shape[:2], -1, -1))[:, :, 0, 1:])
        return attend(q, k, v)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    with torch.no_grad():
        encoder(TILES[1:])
    assert maps.shape == (2, 3, 14 * encoder.grid, 14 * encoder.grid)
    assert maps.std() > 0.1 * maps.mean()
    for at, patch in enumerate(weights[0]):
        top, left = (14 * step for step in divmod(at, encoder.grid))
        np.testing.assert_allclose(maps[1, :, top : top + 14, left : left + 14], patch.view(3, 14, 14), atol=1e-6)


def test_a_network_without_a_class_token_is_refused():
    with pytest.raises(Refusal, match="not for simclr@5x"):
        class_attention(sharp("simclr@5x"), TILES)
