"""The networks that timm supplies: TNT and SimCLR's ResNet."""

from typing import Any, cast

import timm
import torch
import torch.nn.functional as F
from timm.models import resnet, tnt
from torch import Tensor, nn

from cdnet.models.gpu import compiled_when_fast
from cdnet.models.layers import PATCH_PX, add_branch, resize_positions
from cdnet.models.network import Colour, Network


class TNT(Network):
    """timm's TNT. Its layers are called from here so that it takes any image size, and drop path from outside."""

    def __init__(self, width: int, heads: int, depth: int, mean: Colour, std: Colour) -> None:
        super().__init__(mean, std)
        self.width, self.depth = width, depth
        self.model = tnt.TNT(embed_dim=width, inner_dim=24, depth=depth, num_heads_outer=heads, num_classes=0)

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        model = self.model
        batch, _, height, width = image.shape
        cells = self.standardise(image).unflatten(2, (-1, PATCH_PX)).unflatten(4, (-1, PATCH_PX))
        cells = cells.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)  # (B·n, 3, 16, 16)
        inner = (model.pixel_embed.proj(cells) + model.pixel_pos).flatten(2).mT.contiguous()  # (B·n, 16, 24)
        outer = model.norm2_proj(model.proj(model.norm1_proj(inner.view(batch, len(inner) // batch, -1))))
        outer = torch.cat([model.cls_token.expand(batch, -1, -1), outer], 1)
        outer = outer + resize_positions(model.patch_pos, height // PATCH_PX, width // PATCH_PX)
        for layer, block in enumerate(model.blocks):
            inner, outer = _tnt_layer(inner, outer, block, None if keep is None else keep[layer].clone())
        return model.norm(outer[:, 0])


@compiled_when_fast
def _tnt_layer(inner: Tensor, outer: Tensor, block: Any, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    keep_attention, keep_mlp = (None, None) if keep is None else keep
    inner = inner + block.attn_in(block.norm_in(inner))
    inner = inner + block.mlp_in(block.norm_mlp_in(inner))
    cells = block.norm2_proj(block.proj(block.norm1_proj(inner.reshape(len(outer), outer.shape[1] - 1, -1))))
    outer = outer + F.pad(cells, (0, 0, 1, 0))
    outer = add_branch(outer, block.attn_out(block.norm_out(outer)), keep_attention)
    return inner, add_branch(outer, block.mlp(block.norm_mlp(outer)), keep_mlp)


def timm_arguments(stored: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments from their JSON form, in which Virchow's and UNI2's MLP is named."""
    if stored.get("mlp_layer") == "SwiGLUPacked":
        return stored | {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    return stored


def instance_norm_resnet(width: int, depth: int) -> nn.Module:
    """ResNet-18 (width 512, depth 2) as DSMIL trains it: instance norm without affine terms."""
    channels = (width // 8, width // 4, width // 2, width)
    return resnet.ResNet(
        cast(Any, resnet.BasicBlock),
        (depth,) * 4,
        num_classes=0,
        channels=channels,
        norm_layer=_InstanceNorm,
        zero_init_last=False,
    )


class _InstanceNorm(nn.GroupNorm):
    def __init__(self, channels: int, **_: Any) -> None:
        super().__init__(channels, channels, affine=False)
