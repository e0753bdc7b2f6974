"""One interface for every tile encoder."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from cdnet.config.encoders import FrozenSpec
from cdnet.config.layout import PatchLayout, smallest_tile, tile_spec
from cdnet.config.tiling import TilingSettings
from cdnet.geometry import TILE_PX, TileSpec
from cdnet.models.description import Description, EncoderPart
from cdnet.models.folding import fold_batch_norms
from cdnet.models.inference import Inference, tile_features
from cdnet.models.network import UNIT_MEAN, UNIT_STD, EncoderNetwork
from cdnet.models.wrapped import WrappedNetwork

TIMM_INPUT = {"input_size": (3, TILE_PX, TILE_PX), "mean": UNIT_MEAN, "std": UNIT_STD, "crop_pct": 1.0}
"""The input that timm's transforms should produce. Each network applies its own scaling after them."""


class Encoder(nn.Module):
    """One network, or the late fusion of several.

    If its patches divide the standard tile, it takes such tiles, of 896 px at 0.5 µm per pixel.
    Otherwise it takes single patches, of its own size and scale.
    """

    def __init__(self, parts: Sequence[EncoderPart], networks: Sequence[EncoderNetwork]) -> None:
        super().__init__()
        self.description = Description(parts=list(parts))
        self.networks = cast(Sequence[EncoderNetwork], nn.ModuleList(networks))
        self.layouts = [PatchLayout.of(part.model_dump()) for part in parts]
        self._inferences: dict[tuple[int, int], Inference] = {}
        self.name = "+".join(part.name for part in parts)
        self.width = sum(network.feature_width for network in networks)
        self.n_weights = sum(weight.numel() for weight in self.parameters())
        self.eval()

    @cached_property
    def spec(self) -> TileSpec:
        """The tiles that it takes."""
        spec = tile_spec(self.layouts, TilingSettings())
        return spec if spec.is_standard else smallest_tile(self.layouts, TilingSettings())

    @property
    def grid(self) -> int:
        """The patches along a tile's side."""
        return self.spec.grid

    @cached_property
    def _grids(self) -> list[int]:
        """For each network, the images that it sees along a tile's side."""
        return [self.grid // layout.span(self.spec, None) for layout in self.layouts]

    def forward(self, tiles: Tensor) -> Tensor:
        """Embeds tiles (B, 3, 896, 896) of uint8, or of floats in [0, 1].

        Returns (B, width) if a tile is one patch, and otherwise (B, grid², width).
        """
        self._check_shape(tiles)
        parts = zip(self.networks, self._grids, self.layouts, strict=True)
        features = join_patches([tile_features(one, grid, layout.input_px, tiles) for one, grid, layout in parts])
        return features[:, 0] if self.grid == 1 else features

    @torch.inference_mode()
    def embed(self, tiles: Tensor) -> Tensor:
        """Embeds uint8 tiles (B, 3, 896, 896), from any device, on the fastest path and with no gradients.

        Returns float32 (B, grid², width) on the encoder's device, with the patches in row-major order.
        """
        self._check_shape(tiles)
        if tiles.dtype != torch.uint8:
            raise ValueError(f"embed takes uint8 tiles, not {tiles.dtype}. Call the encoder itself on floats.")
        if self.training:
            self.eval()
        if len(tiles) == 0:
            return torch.empty((0, self.grid**2, self.width), device=self.networks[0].device)
        return join_patches([self._inference(number, grid).embed(tiles) for number, grid in enumerate(self._grids)])

    @torch.inference_mode()
    def embed_images(self, images: Tensor) -> Tensor:
        """Does what `embed` does for an encoder of one network, on uint8 squares that are each one of its images."""
        return self._inference(0, 1).embed(images)

    def _check_shape(self, tiles: Tensor) -> None:
        sides = [self.spec.px]
        if self.spec.is_standard:  # The same tissue may come at a finer scale.
            sides += [px for px in (TILE_PX // 2, TILE_PX) if px > self.spec.px]
        if tiles.shape[1:] not in [(3, px, px) for px in sides]:
            px = sides[-1]
            raise ValueError(f"This encoder takes tiles of shape (B, 3, {px}, {px}), not {tuple(tiles.shape)}.")

    def _inference(self, number: int, grid: int) -> Inference:
        network = self.networks[number]
        known = self._inferences.get((number, grid))
        if known is None or known.network is not network:
            self._inferences[number, grid] = Inference(self.description.parts[number], network, grid)
        return self._inferences[number, grid]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Frees the CUDA graphs of the old weights. PyTorch calls this for every move to another device or type."""
        self._inferences = {}
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the CUDA graphs, because a copy must record graphs of its own weights."""
        return super().__getstate__() | {"_inferences": {}}


def join_patches(features: Sequence[Tensor]) -> Tensor:
    """Concatenates several (B, side², width) along the width. A coarse patch's vector repeats for each finer patch."""
    sides = [math.isqrt(part.shape[1]) for part in features]
    joined = []
    for part, side in zip(features, sides, strict=True):
        repeats = max(sides) // side
        grid = part.unflatten(1, (side, 1, side, 1))
        joined.append(grid.expand(-1, -1, repeats, -1, repeats, -1).flatten(1, 4))
    return torch.cat(joined, -1)


def freeze_for_cpu(encoder: Encoder) -> Encoder:
    """Speeds up the encoder's published networks, in place. It then cannot be moved, trained or saved."""
    for part, network in zip(encoder.description.parts, encoder.networks, strict=True):
        if isinstance(network, WrappedNetwork):
            from cdnet.models.fast_vit import speed_up_vit  # It imports timm, which is slow and imports this module.

            side = part.preprocessing.input_px
            network.model = fold_batch_norms(speed_up_vit(network.model, side), side)
    return encoder


def frozen_encoder(spec: FrozenSpec) -> Encoder:
    """Fetches a published model, with its own preprocessing."""
    from cdnet.models import published

    part, network = published.fetch(spec)
    return Encoder([part], [network])


def fuse(a: Encoder, b: Encoder) -> Encoder:
    """Returns the late fusion of two encoders: each patch of the finer one gets `a`'s vector followed by `b`'s."""
    return Encoder([*a.description.parts, *b.description.parts], [*a.networks, *b.networks])
