"""ViT/16: the paper's single-scale baseline, and the context stream of CD-Net."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.geometry import IMAGE_PX
from cdnet.models.gpu import compiled_when_fast
from cdnet.models.layers import TOKEN_PX, Block, embed_tokens, initialise, keep_of_layer, linear, resize_positions
from cdnet.models.network import UNIT_MEAN, UNIT_STD, Colour, EncoderNetwork

Fusion = tuple[nn.Linear, Tensor]
"""The fully connected layer that feeds one context block, and the detail tokens (B·n, 16, 24) that it reads."""


class ViT(EncoderNetwork):
    CONTEXT_WEIGHTS = ("context", "cls", "norm")
    """The prefixes of the names of the context stream's weights."""

    def __init__(self, width: int, heads: int, depth: int, mean: Colour = UNIT_MEAN, std: Colour = UNIT_STD) -> None:
        super().__init__(width, depth, mean, std)
        self.context_embed = nn.Conv2d(3, width, TOKEN_PX, TOKEN_PX)
        self.cls = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.context_pos = nn.Parameter(torch.randn(1, 1 + (IMAGE_PX // TOKEN_PX) ** 2, width) * 0.02)
        self.context = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        initialise(self)

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        return self.context_stream(image, [None] * self.depth, keep)[:, 0]

    def context_stream(
        self, image: Tensor, fusions: Iterable[Fusion | None], keep: Tensor | None, cells: bool = False
    ) -> Tensor:
        """Returns the class token (B, 1, width), followed by the cells' tokens if `cells` is true."""
        positions = resize_positions(self.context_pos, image.shape[2] // TOKEN_PX, image.shape[3] // TOKEN_PX)
        tokens = _context_tokens(image, self) + positions  # (B, 1 + n, width)
        for layer, (block, fusion) in enumerate(zip(self.context, fusions, strict=True)):
            first_only = layer == self.depth - 1 and not cells
            tokens = _context_layer(tokens, block, fusion, keep_of_layer(keep, layer), first_only)
        return self.norm(tokens)


@compiled_when_fast
def _context_tokens(image: Tensor, vit: ViT) -> Tensor:
    """Computes C of equation 1, without its position vectors."""
    cells = embed_tokens(image, vit.context_embed.weight, vit.context_embed.bias, *vit.scaling(image))
    cells = cells.flatten(1, 2).to(vit.cls.dtype)
    return torch.cat([vit.cls.expand(len(image), -1, -1), cells], 1)


@compiled_when_fast
def _context_layer(
    tokens: Tensor, block: nn.Module, fusion: Fusion | None, keep: Tensor | None, first_only: bool
) -> Tensor:
    """Computes equations 3 and 4: adds the detail to each cell's token, then runs the block."""
    if fusion is not None:
        fc, detail = fusion
        cells = detail.reshape(len(tokens), tokens.shape[1] - 1, fc.in_features)
        tokens = tokens + F.pad(linear(cells, fc), (0, 0, 1, 0))  # the class token gets nothing
    return block(tokens, keep, first_only)
