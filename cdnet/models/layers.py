"""The transformer block that the context and detail streams share, and the embedding of pixels as tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.models import cpu

TOKEN_PX = 16
"""The side of the square of pixels that becomes one token: a ViT's patch size."""


def linear(x: Tensor, layer: nn.Linear, gelu: bool = False) -> Tensor:
    """Applies the layer, and then exact GELU if asked. A layer with hooks or of a subclass is always called itself."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    if cpu.is_fast(x) and type(layer) is nn.Linear and not has_hooks:
        return cpu.linear(x, layer.weight, layer.bias, gelu)
    return F.gelu(layer(x)) if gelu else layer(x)


def add_branch(x: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    """Adds a residual branch with drop path. `keep` (B,) is 0 or 1/(1 - rate) for each sample."""
    return x + (branch if keep is None else branch * keep[:, None, None])


def keep_of_layer(keep: Tensor | None, layer: int) -> Tensor | None:
    """Copies one layer's drop path factors (2, B), so that a compiled block sees no view with a changing offset."""
    return None if keep is None else keep[layer].clone()


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)


class Block(nn.Module):
    """A pre-norm transformer block: x ← x + MSA(LN(x)), then x ← x + MLP(LN(x))."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(dim, eps=1e-6)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.fc1 = nn.Linear(dim, 4 * dim)
        self.fc2 = nn.Linear(4 * dim, dim)

    def split_heads(self, qkv: Tensor) -> Tensor:
        """Turns (B, N, 3·dim) into (3, B, heads, N, dim / heads): the queries, keys and values."""
        return qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, keep: Tensor | None = None, first_only: bool = False) -> Tensor:
        """`x` is (B, N, dim) and `keep` (2, B). With `first_only`, only token 0 is computed: (B, 1, dim)."""
        keep_attention, keep_mlp = (None, None) if keep is None else keep
        q, k, v = self.split_heads(linear(self.norm1(x), self.qkv))
        if first_only:
            x = x[:, :1]
            q = q[:, :, :1]
        if x.is_cuda and q.shape[-1] < 16:  # A GPU's fused attention is slow on the detail blocks' narrow heads.
            mixed = attention_weights(q, k) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        mixed = mixed.transpose(1, 2).flatten(2)
        x = add_branch(x, linear(mixed, self.proj), keep_attention)
        hidden = linear(self.norm2(x), self.fc1, gelu=True)
        return add_branch(x, linear(hidden, self.fc2), keep_mlp)


def cut_squares(image: Tensor, px: int) -> Tensor:
    """Views an image (B, 3, H, W) as its squares, (B, rows, columns, 3, px, px)."""
    return image.unflatten(2, (-1, px)).unflatten(4, (-1, px)).permute(0, 2, 4, 1, 3, 5)


def embed_tokens(image: Tensor, filters: Tensor, bias: Tensor | None, gain: Tensor, shift: Tensor) -> Tensor:
    """Returns the convolution of `image · gain + shift`, as (B, rows, columns, dim).

    The scaling is folded into the filters and the bias, which saves a pass over the pixels.
    """
    assert bias is not None
    weight = filters * gain
    bias = bias + (filters * shift).sum((1, 2, 3))
    if image.is_cpu and not torch.compiler.is_compiling():
        # Converting several tiles to floats at once would allocate fresh pages, which cost more than the convolution.
        one_by_one = image.dtype == torch.uint8 and not torch.is_grad_enabled()
        parts = image.split(1) if one_by_one else [image]
        tokens = [F.conv2d(part.to(weight.dtype), weight, bias, TOKEN_PX) for part in parts]
        return torch.cat(tokens).permute(0, 2, 3, 1)
    # cuDNN is slow at three input channels, so a GPU gets a matrix product.
    pixels = cut_squares(image, TOKEN_PX).flatten(3)
    return F.linear(pixels.to(weight.dtype), weight.flatten(1), bias)


def resize_positions(positions: Tensor, rows: int, columns: int) -> Tensor:
    """Resamples position vectors (1, 1 + n, dim) to another grid, bicubically. The class token's is unchanged."""
    side = round((positions.shape[1] - 1) ** 0.5)
    if (rows, columns) == (side, side):
        return positions
    grid = positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=(rows, columns), mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).mT], 1)


def initialise(module: nn.Module) -> None:
    """Initialises linear layers as DINO does, from N(0, 0.02²) with zero biases. Convolutions keep their defaults."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
