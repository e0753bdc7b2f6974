"""A transformer over a slide's patches, followed by attention pooling. It does not use the patches' positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.mil.networks.base import Dropout, MilNetwork, Scores, over_patches

WIDTH = 64
HEADS = 4
BLOCKS = 2
MAX_GROUP = 512
"""A patch attends to at most this many others, so the cost grows in proportion to the size of the slide."""


class Transformer(MilNetwork):
    NAME = "transformer"
    READERS = ("embedding",)
    ATTENTION = ("attention",)
    ACTIVATIONS = 512

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs)
        self.embedding = nn.Linear(width, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.Linear(WIDTH, 1)
        self.dropout = Dropout(0.25)
        self.bag = nn.Linear(WIDTH, outputs)

    def forward(self, features: Tensor, mask: Tensor) -> Scores:
        bags, patches = mask.shape
        groups = math.ceil(patches / MAX_GROUP)
        tokens = _interleaved(self.embedding(features), groups)
        is_patch = _interleaved(mask[..., None], groups)[..., 0]
        for block in self.blocks:
            tokens = block(tokens, is_patch)
        tokens = self.norm(tokens).unflatten(0, (bags, groups)).transpose(1, 2).flatten(1, 2)[:, :patches]
        attention = over_patches(self.attention(tokens).mT, mask)  # (B, 1, N)
        return Scores(self.bag(self.dropout((attention @ tokens)[:, 0])), attention)


class Block(nn.Module):
    """Self-attention and an MLP, each after a layer norm. Torch's own block has kernels that `vmap` cannot batch."""

    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = self.to_heads(tokens).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        similarity = queries * (WIDTH // HEADS) ** -0.5 @ keys.mT  # (B, heads, N, N)
        # A finite value keeps the softmax defined in a group that is all padding.
        similarity = similarity.masked_fill(~mask[:, None, None], torch.finfo(similarity.dtype).min)
        tokens = tokens + self.from_heads((similarity.softmax(3) @ values).transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


def _interleaved(rows: Tensor, groups: int) -> Tensor:
    """Deals each bag's rows, (B, N, W), into groups that all span the slide, and returns (B × groups, n, W)."""
    padded = F.pad(rows, (0, 0, 0, -rows.shape[1] % groups))
    return padded.unflatten(1, (-1, groups)).transpose(1, 2).flatten(0, 1)
