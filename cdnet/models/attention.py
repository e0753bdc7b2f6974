"""Where in a tile the class token looks: the maps of the paper's Figures 2 and 3."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdnet.errors import Refusal
from cdnet.models.encoder import Encoder
from cdnet.models.layers import PATCH_PX
from cdnet.models.network import INSTANCE_PX
from cdnet.models.vit import ViT

_CELLS = INSTANCE_PX // PATCH_PX


def has_attention(encoder: Encoder) -> bool:
    return len(encoder.networks) == 1 and isinstance(encoder.networks[0], ViT)


@torch.no_grad()
def class_attention(encoder: Encoder, tiles: Tensor) -> np.ndarray:
    """(B, heads, 14, 14) for tiles (B, 3, 896, 896): the class token's attention to each cell in the last block.

    What is missing from a sum of 1 is its attention to itself. At 20× the sixteen instances' maps are laid side by
    side, as (B, heads, 56, 56).
    """
    if not has_attention(encoder):
        raise Refusal(f"Attention maps are drawn for CD-Net and the ViTs that cdnet trains, not for {encoder.name}.")
    network: Any = encoder.networks[0]
    block, found = network.context[-1], list[Tensor]()
    with block.qkv.register_forward_hook(lambda _layer, _inputs, output: found.append(output)):
        for tile in tiles.split(1):
            encoder(tile.to(block.qkv.weight.device))
    q, k, _ = torch.cat(found).unflatten(-1, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
    attention = (q[:, :, :1] @ k.mT * q.shape[-1] ** -0.5).softmax(-1)[:, :, 0, 1:]
    grid = encoder.grid // network.regions
    maps = attention.reshape(len(tiles), grid, grid, block.heads, _CELLS, _CELLS).permute(0, 3, 1, 4, 2, 5)
    return maps.reshape(len(tiles), block.heads, grid * _CELLS, grid * _CELLS).cpu().numpy()
