"""Where in a tile the class token looks: the maps of the paper's StepMetrics 2 and 3."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from cdnet.errors import Refusal
from cdnet.geometry import IMAGE_PX
from cdnet.models.encoder import Encoder
from cdnet.models.layers import TOKEN_PX, Block, attention_weights
from cdnet.models.vit import ViT

_CELLS = IMAGE_PX // TOKEN_PX


@torch.no_grad()
def class_attention(encoder: Encoder, tiles: Tensor) -> np.ndarray:
    """Returns the class token's attention to each cell in the last block: (B, 3, 896, 896) → (B, heads, 14, 14).

    A map sums to less than 1, because the token also attends to itself. At 20× the maps of a tile's sixteen patches
    are laid side by side, as (B, heads, 56, 56).
    """
    network, *others = encoder.networks
    if others or not isinstance(network, ViT):
        raise Refusal(f"Attention maps are drawn for CD-Net and the ViTs that cdnet trains, not for {encoder.name}.")
    block = cast(Block, network.context[-1])
    projections: list[Tensor] = []
    with block.qkv.register_forward_hook(lambda _layer, _inputs, output: projections.append(output)):
        for tile in tiles.split(1):
            encoder(tile.to(network.device))
    q, k, _ = block.split_heads(torch.cat(projections))
    attention = attention_weights(q[:, :, :1], k)[:, :, 0, 1:]
    grid = encoder.grid // network.regions
    maps = attention.reshape(len(tiles), grid, grid, block.heads, _CELLS, _CELLS)
    maps = maps.permute(0, 3, 1, 4, 2, 5)  # (B, heads, grid, 14, grid, 14)
    return maps.flatten(4).flatten(2, 3).cpu().numpy()
