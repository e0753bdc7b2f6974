"""One interface for every tile encoder."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from cdnet.config.encoders import FrozenSpec, PatchLayout, grid_mpp
from cdnet.errors import Refusal
from cdnet.geometry import TILE_PX
from cdnet.models.description import Description, Part
from cdnet.models.folding import folded
from cdnet.models.inference import Inference, tile_features
from cdnet.models.network import INSTANCE_PX, UNIT_MEAN, UNIT_STD, Network
from cdnet.models.wrapped import Wrapped

TIMM_INPUT = {"input_size": (3, TILE_PX, TILE_PX), "mean": UNIT_MEAN, "std": UNIT_STD, "crop_pct": 1.0}
"""What timm's transforms should make of a tile. Each network applies its own scaling after them."""


class Encoder(nn.Module):
    """One network, or the late fusion of several, over tiles of 896 px at 0.5 µm per pixel."""

    def __init__(self, parts: Sequence[Part], networks: Sequence[Network]) -> None:
        super().__init__()
        self.description = Description(parts=list(parts))
        self.networks = cast(Sequence[Network], nn.ModuleList(networks))
        self._grids = [_grid(part) for part in parts]
        self._inferences: dict[int, Inference] = {}
        self.name = "+".join(part.name for part in parts)
        self.width = sum(network.feature_width for network in networks)
        self.n_weights = sum(weight.numel() for weight in self.parameters())
        self.grid = max(grid * network.regions for grid, network in zip(self._grids, networks, strict=True))
        """Instances along a tile's side."""
        self.tile_px = max(PatchLayout.of(part.model_dump()).tile_px for part in parts)
        """The side at which the pipeline reads tiles for it. It takes finer ones too."""
        self.eval()

    def forward(self, tiles: Tensor) -> Tensor:
        """Floats in [0, 1] or uint8, (B, 3, 896, 896) → (B, width) if the grid is 1, else (B, grid², width)."""
        self._check_shape(tiles)
        pairs = zip(self.networks, self._grids, strict=True)
        features = join_instances([tile_features(network, grid, tiles) for network, grid in pairs])
        return features[:, 0] if self.grid == 1 else features

    @torch.inference_mode()
    def embed(self, tiles: Tensor) -> Tensor:
        """uint8 (B, 3, 896, 896) on any device → float32 (B, grid², width) on the encoder's, in row-major order."""
        self._check_shape(tiles)
        if tiles.dtype != torch.uint8:
            raise ValueError(f"embed takes uint8 tiles, not {tiles.dtype}. Call the encoder itself on floats.")
        if self.training:
            self.eval()
        if len(tiles) == 0:
            return torch.empty((0, self.grid**2, self.width), device=next(self.parameters()).device)
        return join_instances([self._inference(number).embed(tiles) for number in range(len(self.networks))])

    def _check_shape(self, tiles: Tensor) -> None:
        if tiles.shape[1:] not in [(3, px, px) for px in (INSTANCE_PX, 2 * INSTANCE_PX, TILE_PX) if px >= self.tile_px]:
            raise ValueError(f"An encoder takes tiles of shape (B, 3, {TILE_PX}, {TILE_PX}), not {tuple(tiles.shape)}.")

    def _inference(self, number: int) -> Inference:
        network, known = self.networks[number], self._inferences.get(number)
        if known is None or known.network is not network:
            known = self._inferences[number] = Inference(self.description.parts[number], network, self._grids[number])
        return known

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move to another device or type comes through here. It frees the CUDA graphs of the old weights."""
        self._inferences = {}
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """A copy records CUDA graphs of its own weights."""
        return super().__getstate__() | {"_inferences": {}}


def join_instances(features: Sequence[Tensor]) -> Tensor:
    """Each (B, side², width), side by side. A coarser vector is repeated for each finer instance inside it."""
    sides, joined = [math.isqrt(some.shape[1]) for some in features], []
    for some, side in zip(features, sides, strict=True):
        repeats = max(sides) // side
        joined.append(some.unflatten(1, (side, 1, side, 1)).expand(-1, -1, repeats, -1, repeats, -1).flatten(1, 4))
    return torch.cat(joined, -1)


def _grid(part: Part) -> int:
    for grid in (1, 2, 4):
        if grid_mpp(grid) == part.preprocessing.mpp:
            return grid
    raise Refusal(f"The encoder '{part.name}' wants {part.preprocessing.mpp} µm per pixel, which tiles cannot give.")


def freeze_for_cpu(encoder: Encoder) -> Encoder:
    """Makes its convolutional networks faster, in place. It can then only embed: not be moved, trained or saved."""
    for network in encoder.networks:
        if isinstance(network, Wrapped):
            network.model = folded(network.model)
    return encoder


def frozen_encoder(spec: FrozenSpec) -> Encoder:
    """A published model with its own preprocessing."""
    from cdnet.models import published

    part, network = published.fetch(spec)
    return Encoder([part], [network])


def fuse(a: Encoder, b: Encoder) -> Encoder:
    """Late fusion: an instance of the finer grid is `a`'s feature followed by `b`'s."""
    return Encoder([*a.description.parts, *b.description.parts], [*a.networks, *b.networks])
