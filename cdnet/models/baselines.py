"""The networks that timm supplies: TNT and SimCLR's ResNet."""

from typing import Any, cast

import timm
import torch
import torch.nn.functional as F
from timm.models import resnet, tnt
from torch import Tensor, nn

from cdnet.models.gpu import compiled_when_fast
from cdnet.models.layers import TOKEN_PX, add_branch, cut_squares, keep_of_layer, resize_positions
from cdnet.models.network import Colour, EncoderNetwork


class TNT(EncoderNetwork):
    """Wraps timm's TNT. Its layers are called from here, so that it takes any image size and given drop paths."""

    def __init__(self, width: int, heads: int, depth: int, mean: Colour, std: Colour) -> None:
        super().__init__(width, depth, mean, std)
        self.model = tnt.TNT(embed_dim=width, inner_dim=24, depth=depth, num_heads_outer=heads, num_classes=0)

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        model = self.model
        cells = cut_squares(self.standardise(image), TOKEN_PX)
        batch, rows, columns = cells.shape[:3]
        inner = model.pixel_embed.proj(cells.flatten(0, 2)) + model.pixel_pos
        inner = inner.flatten(2).mT.contiguous()  # (B·n, 16, 24)
        outer = _project(model, inner.view(batch, rows * columns, -1))
        outer = torch.cat([model.cls_token.expand(batch, -1, -1), outer], 1)
        outer = outer + resize_positions(model.patch_pos, rows, columns)
        for layer, block in enumerate(model.blocks):
            inner, outer = _tnt_layer(inner, outer, block, keep_of_layer(keep, layer))
        return model.norm(outer[:, 0])


def _project(layers: Any, cells: Tensor) -> Tensor:
    """Turns each cell's inner tokens, laid end to end, into one vector of the outer width."""
    return layers.norm2_proj(layers.proj(layers.norm1_proj(cells)))


@compiled_when_fast
def _tnt_layer(inner: Tensor, outer: Tensor, block: Any, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    keep_attention, keep_mlp = (None, None) if keep is None else keep
    inner = inner + block.attn_in(block.norm_in(inner))
    inner = inner + block.mlp_in(block.norm_mlp_in(inner))
    cells = _project(block, inner.reshape(len(outer), outer.shape[1] - 1, -1))
    outer = outer + F.pad(cells, (0, 0, 1, 0))
    outer = add_branch(outer, block.attn_out(block.norm_out(outer)), keep_attention)
    outer = add_branch(outer, block.mlp(block.norm_mlp(outer)), keep_mlp)
    return inner, outer


def timm_arguments(stored: dict[str, Any]) -> dict[str, Any]:
    """Turns stored JSON into constructor arguments. JSON holds only the name of Virchow's and UNI2's MLP class."""
    if stored.get("mlp_layer") == "SwiGLUPacked":
        return stored | {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    return stored


def instance_norm_resnet(width: int, depth: int) -> nn.Module:
    """Builds a ResNet as DSMIL trains it, with instance norm and no affine terms. ResNet-18 is width 512, depth 2."""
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
