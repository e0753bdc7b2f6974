"""The reference implementation of CD-Net: the paper's equations 1 to 4 in ordinary PyTorch.

The tests compare cdnet's outputs with it, and the benchmarks its speed. It shares no code with the package, but its
parameters have the same names, so one state dict loads into both.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ReferenceBlock(nn.Module):
    """A pre-norm transformer block. `sdpa` picks PyTorch's fused attention over the written-out one."""

    def __init__(self, dim: int, heads: int, sdpa: bool) -> None:
        super().__init__()
        self.heads = heads
        self.sdpa = sdpa
        self.norm1 = nn.LayerNorm(dim, eps=1e-6)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.fc1 = nn.Linear(dim, 4 * dim)
        self.fc2 = nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.sdpa:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class ReferenceCDNet(nn.Module):
    """Takes context (B, 3, 16g, 16g) and detail (B, 3, 64g, 64g); returns the class token."""

    def __init__(self, dim1: int = 384, heads1: int = 6, depth: int = 12) -> None:
        super().__init__()
        self.context_embed = nn.Conv2d(3, dim1, 16, 16)
        self.detail_embed = nn.Conv2d(3, 24, 16, 16)
        self.cls = nn.Parameter(torch.randn(1, 1, dim1) * 0.02)
        self.context_pos = nn.Parameter(torch.randn(1, 197, dim1) * 0.02)
        self.detail_pos = nn.Parameter(torch.randn(1, 16, 24) * 0.02)
        self.detail = nn.ModuleList(ReferenceBlock(24, 4, False) for _ in range(depth))
        self.fuse = nn.ModuleList(nn.Linear(16 * 24, dim1) for _ in range(depth))
        self.context = nn.ModuleList(ReferenceBlock(dim1, heads1, True) for _ in range(depth))
        self.norm = nn.LayerNorm(dim1, eps=1e-6)

    def positions(self, g: int) -> Tensor:
        if g == 14:
            return self.context_pos
        grid = self.context_pos[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2)
        grid = F.interpolate(grid, size=(g, g), mode="bicubic").flatten(2).mT
        return torch.cat([self.context_pos[:, :1], grid], 1)

    def forward(self, context: Tensor, detail: Tensor) -> Tensor:
        b = len(context)
        g = context.shape[-1] // 16  # cells along a side
        c = self.context_embed(context).flatten(2).mT
        c = torch.cat([self.cls.expand(b, -1, -1), c], 1) + self.positions(g)
        d = self.detail_embed(detail).reshape(b, 24, g, 4, g, 4).permute(0, 2, 4, 3, 5, 1)
        d = d.reshape(b * g * g, 16, 24) + self.detail_pos
        for detail_block, fuse, context_block in zip(self.detail, self.fuse, self.context, strict=True):
            d = detail_block(d)
            c = context_block(c + F.pad(fuse(d.reshape(b, g * g, -1)), (0, 0, 1, 0)))
        return self.norm(c[:, 0])

    def from_tiles(self, tiles: Tensor) -> Tensor:
        """Embeds uint8 tiles at 20×."""
        detail = tiles / 255
        return self(F.avg_pool2d(detail, 4), detail)

    def compile_blocks(self) -> None:
        for block in (*self.detail, *self.context):
            block.compile(dynamic=False)
