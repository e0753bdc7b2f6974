"""The transformer block that the context and detail streams share, and the embedding of patches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.models import cpu

PATCH_PX = 16


def linear(x: Tensor, layer: nn.Linear, gelu: bool = False) -> Tensor:
    """`layer(x)`, then exact GELU if asked."""
    is_bare = type(layer) is nn.Linear and not layer._forward_hooks and not layer._forward_pre_hooks
    if cpu.is_fast(x) and is_bare:
        return cpu.linear(x, layer.weight, layer.bias, gelu)
    return F.gelu(layer(x)) if gelu else layer(x)


def add_branch(x: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    """A residual connection with drop path: `keep` (B,) is 0 or 1/(1 - rate) for each sample."""
    return x + (branch if keep is None else branch * keep[:, None, None])


class Block(nn.Module):
    """x ← x + MSA(LN(x)); x ← x + MLP(LN(x))."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(dim, eps=1e-6), nn.LayerNorm(dim, eps=1e-6)
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.fc1, self.fc2 = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor, keep: Tensor | None = None, first_only: bool = False) -> Tensor:
        """`x` is (B, N, dim) and `keep` (2, B). With `first_only`, only token 0 is computed: (B, 1, dim)."""
        keep_attention, keep_mlp = (None, None) if keep is None else keep
        qkv = linear(self.norm1(x), self.qkv)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (B, heads, N, dim / heads)
        if first_only:
            x, q = x[:, :1], q[:, :, :1]
        if x.is_cuda and q.shape[-1] < 16:  # a GPU's fused attention is slow on the detail blocks' narrow heads
            mixed = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        mixed = mixed.transpose(1, 2).flatten(2)
        x = add_branch(x, linear(mixed, self.proj), keep_attention)
        return add_branch(x, linear(linear(self.norm2(x), self.fc1, gelu=True), self.fc2), keep_mlp)


def embed_patches(image: Tensor, filters: Tensor, bias: Tensor | None, gain: Tensor, shift: Tensor) -> Tensor:
    """The convolution of `image · gain + shift`, (B, rows, columns, dim), without touching each pixel to scale it."""
    assert bias is not None
    weight, bias = filters * gain, bias + (filters * shift).sum((1, 2, 3))
    if image.is_cpu and not torch.compiler.is_compiling():
        # The floats of several tiles would be fresh pages each time, which cost more than the convolution.
        parts = image.split(1) if image.dtype == torch.uint8 and not torch.is_grad_enabled() else [image]
        cells = [F.conv2d(part.to(weight.dtype), weight, bias, PATCH_PX) for part in parts]
        return torch.cat(cells).permute(0, 2, 3, 1)
    # A matrix product: cuDNN is slow at three input channels.
    patches = image.unflatten(2, (-1, PATCH_PX)).unflatten(4, (-1, PATCH_PX)).permute(0, 2, 4, 1, 3, 5)
    return F.linear(patches.flatten(3).to(weight.dtype), weight.flatten(1), bias)


def resize_positions(positions: Tensor, rows: int, columns: int) -> Tensor:
    """Position vectors (1, 1 + n, dim) for another grid: bicubic, with the class token's left alone."""
    side = round((positions.shape[1] - 1) ** 0.5)
    if (rows, columns) == (side, side):
        return positions
    grid = positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=(rows, columns), mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).mT], 1)


def initialise(module: nn.Module) -> None:
    """As DINO does: linear layers from N(0, 0.02²) with zero biases, convolutions at PyTorch's default."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
