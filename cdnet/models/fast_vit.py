"""Speeds up timm's vision transformers on the CPU, with packed weights and a last block that skips unread tokens."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from cdnet.models import cpu
from cdnet.models.packed import POINTWISE, PackedConvolution
from cdnet.models.rewriting import try_rewrite

_MAX_PACKED_WEIGHTS = 400_000_000
"""Packing takes one or two more copies of the weights, so a model larger than a ViT-L goes without them."""


def speed_up_vit(model: nn.Module, side: int) -> nn.Module:
    """Returns a faster copy of a vision transformer for inference. Any other model is returned as it is."""
    if type(model) is not VisionTransformer:
        return model
    packs = cpu.HAS_ONEDNN and sum(weight.numel() for weight in model.parameters()) <= _MAX_PACKED_WEIGHTS

    def rewrite(original: nn.Module) -> nn.Module:
        return _rewrite(original, packs)

    # All blocks are built alike, so the last two prove the rewrite in a fraction of the time.
    shallow = _copy_layers(model)
    shallow.blocks = shallow.blocks[-2:]
    return rewrite(model) if try_rewrite(rewrite, shallow, side, "its blocks cannot be rewritten") else model


def _copy_layers(model: nn.Module) -> Any:
    """Returns a copy that shares the model's weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _rewrite(original: nn.Module, packs: bool) -> nn.Module:
    model = _copy_layers(original)
    whole_blocks = list(model.blocks)
    if model.global_pool == "token" and _ClassTokenBlock.can_replace(whole_blocks[-1]):
        model.blocks[-1] = _ClassTokenBlock(whole_blocks.pop())
    if packs:
        for block in whole_blocks:
            _pack_linear_layers(block)
        if type(model.patch_embed) is PatchEmbed:
            model.patch_embed.add_module("proj", _PatchProjection(model.patch_embed.proj))
    return model


def _pack_linear_layers(block: nn.Module) -> None:
    for parent in list(block.modules()):
        if type(parent) is Mlp and type(parent.act) is nn.GELU and parent.act.approximate == "none":
            parent.add_module("fc1", _PackedLinear(parent.fc1.weight, parent.fc1.bias, "gelu"))
            parent.add_module("act", nn.Identity())
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                parent.add_module(name, _PackedLinear(layer.weight, layer.bias))


class _PackedLinear(nn.Module):
    """A linear layer as a 1 × 1 convolution over one row of tokens, for which oneDNN has its fastest kernels."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        super().__init__()
        self._convolution = PackedConvolution(weight[:, :, None, None], bias, POINTWISE, activation)

    def forward(self, x: Tensor) -> Tensor:
        row = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        return self._convolution(row).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class _PatchProjection(nn.Module):
    """The convolution that turns squares of pixels into tokens, as a linear layer, which takes half the time."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self._height, self._width = layer.kernel_size
        self._linear = _PackedLinear(layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias)

    def forward(self, image: Tensor) -> Tensor:
        squares = image.unfold(2, self._height, self._height).unfold(3, self._width, self._width)
        return self._linear(squares.permute(0, 2, 3, 4, 5, 1).flatten(3)).permute(0, 3, 1, 2)


class _ClassTokenBlock(nn.Module):
    """The last block of a model that is read at its class token. It computes only that token, (B, 1, dim)."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block: Any = block

    @staticmethod
    def can_replace(block: nn.Module) -> bool:
        if type(block) is not Block or type(block.attn) is not Attention:
            return False
        extras = block.attn.q_norm, block.attn.k_norm, block.attn.norm, getattr(block.attn, "gate", None)
        return all(extra is None or type(extra) is nn.Identity for extra in extras)

    def forward(self, x: Tensor) -> Tensor:
        block = self.block
        x = x[:, :1] + block.ls1(self._attend(block.norm1(x)))
        return x + block.ls2(block.mlp(block.norm2(x)))

    def _attend(self, tokens: Tensor) -> Tensor:
        """Computes no token's key or value: with one query, it is cheaper to project the query and the weighted mean.

        The keys' bias adds the same to each score, so the softmax cancels it.
        """
        attention = self.block.attn
        heads = attention.num_heads
        to_query, to_key, to_value = attention.qkv.weight.chunk(3)
        query_bias, _, value_bias = (None,) * 3 if attention.qkv.bias is None else attention.qkv.bias.chunk(3)
        query = F.linear(tokens[:, 0], to_query, query_bias).unflatten(1, (heads, -1)) * attention.scale
        projected = torch.einsum("bhd,hdc->bhc", query, to_key.unflatten(0, (heads, -1)))
        means = (projected @ tokens.mT).softmax(-1) @ tokens
        mixed = torch.einsum("bhc,hdc->bhd", means, to_value.unflatten(0, (heads, -1))).flatten(1)
        return attention.proj(mixed if value_bias is None else mixed + value_bias)[:, None]
