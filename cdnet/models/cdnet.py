"""CD-Net (Kapse, Das and Prasanna, arXiv:2203.15078): a ViT at 5× whose cells are fed by small transformers at 20×."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from cdnet.geometry import CONTEXT_FACTOR
from cdnet.models import gpu
from cdnet.models.detail import DETAIL_HEADS, DETAIL_WIDTH, SUB_TOKENS, detail_stream
from cdnet.models.layers import TOKEN_PX, Block, embed_tokens, initialise
from cdnet.models.network import UNIT_MEAN, UNIT_STD, Colour, shrink
from cdnet.models.vit import Fusion, ViT

CELL_PX = TOKEN_PX * CONTEXT_FACTOR
"""The side, in 20× pixels, of a cell: the square of tissue under one context token."""


class CDNet(ViT):
    """Takes 20× tiles (B, 3, 64g, 64g), with g = 14 in the paper, and returns the class token (B, width)."""

    uses_detail = True

    def __init__(
        self,
        width: int,
        heads: int,
        depth: int,
        mean: Colour = UNIT_MEAN,
        std: Colour = UNIT_STD,
        num_classes: int = 0,
    ) -> None:
        super().__init__(width, heads, depth, mean, std)
        self.detail_embed = nn.Conv2d(3, DETAIL_WIDTH, TOKEN_PX, TOKEN_PX)
        self.detail_pos = nn.Parameter(torch.randn(1, SUB_TOKENS, DETAIL_WIDTH) * 0.02)
        self.detail = nn.ModuleList(Block(DETAIL_WIDTH, DETAIL_HEADS) for _ in range(depth))
        self.fuse = nn.ModuleList(nn.Linear(SUB_TOKENS * DETAIL_WIDTH, width) for _ in range(depth))
        initialise(self.detail)
        initialise(self.fuse)
        self.num_features = self.head_hidden_size = self.feature_width
        self.reset_classifier(num_classes)

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        if detail is None or detail.shape[2:] != tuple(CONTEXT_FACTOR * side for side in image.shape[2:]):
            raise ValueError(f"CD-Net needs a detail image {CONTEXT_FACTOR} times the size of its context image.")
        return self.context_stream(image, self.fusions(detail), keep)[:, 0]

    def fusions(self, detail: Tensor) -> Iterator[Fusion]:
        """Yields each layer's fusion layer with the detail tokens that it reads, computing them as they are needed."""
        layers = detail_stream(_detail_tokens(detail, self), cast(list[Block], list(self.detail)))
        return zip(cast(list[nn.Linear], self.fuse), layers, strict=True)

    def detail_filters(self) -> Tensor:
        return self.detail_embed.weight

    # The rest is timm's interface.

    def forward_features(self, tiles: Tensor) -> Tensor:
        is_rgb_batch = tiles.ndim == 4 and tiles.shape[1] == 3
        if not is_rgb_batch or tiles.shape[2] % CELL_PX or tiles.shape[3] % CELL_PX:
            raise ValueError(
                f"CD-Net takes (B, 3, H, W) with H and W multiples of {CELL_PX}, such as 896, not {tuple(tiles.shape)}."
            )
        return self.features(shrink(tiles, CONTEXT_FACTOR), tiles).squeeze(1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return features if pre_logits else self.head(features)

    def forward(self, tiles: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(tiles))

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head: nn.Module = nn.Linear(self.num_features, num_classes).to(self.cls) if num_classes else nn.Identity()


@gpu.compiled_when_fast
def _detail_tokens(detail: Tensor, net: CDNet) -> Tensor:
    """Computes D of equation 1: (B·n, 16, 24), with the cells and each cell's tokens in row-major order."""
    tokens = embed_tokens(detail, net.detail_filters(), net.detail_embed.bias, *net.scaling(detail))
    cells = tokens.unflatten(1, (-1, CONTEXT_FACTOR)).unflatten(3, (-1, CONTEXT_FACTOR)).transpose(2, 3)
    cells = cells.reshape(-1, SUB_TOKENS, DETAIL_WIDTH)
    return (cells + net.detail_pos).to(tokens.dtype)
