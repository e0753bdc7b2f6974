"""One interface for every tile encoder."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from cdnet.config.encoders import FrozenSpec, Layout, grid_mpp
from cdnet.errors import Refusal
from cdnet.geometry import TILE_PX
from cdnet.graphs import FixedBatches
from cdnet.models import gpu
from cdnet.models.description import Description, Part
from cdnet.models.folding import folded
from cdnet.models.network import INSTANCE_PX, UNIT_MEAN, UNIT_STD, Network, shrink
from cdnet.models.wrapped import Wrapped

# Images of 224 px that go through a network at once. On the CPU a few stay in cache, and fewer with their detail.
_CPU_BATCH, _CPU_DETAIL_BATCH, _GPU_BATCH, _GRAPH_BATCHES = 8, 4, 128, (256, 64)

TIMM_INPUT = {"input_size": (3, TILE_PX, TILE_PX), "mean": UNIT_MEAN, "std": UNIT_STD, "crop_pct": 1.0}
"""What timm's transforms should make of a tile. Each network applies its own scaling after them."""


class Encoder(nn.Module):
    """One network, or the late fusion of several, over tiles of 896 px at 0.5 µm per pixel."""

    def __init__(self, parts: Sequence[Part], networks: Sequence[Network]) -> None:
        super().__init__()
        self.description = Description(parts=list(parts))
        self.networks = cast(Sequence[Network], nn.ModuleList(networks))
        self._grids = [_grid(part) for part in parts]
        self._graphs: tuple[int, FixedBatches] | None = None
        self.name = "+".join(part.name for part in parts)
        self.width = sum(network.feature_width for network in networks)
        self.n_weights = sum(weight.numel() for weight in self.parameters())
        self.grid = max(grid * network.regions for grid, network in zip(self._grids, networks, strict=True))
        """Instances along a tile's side."""
        self.tile_px = max(Layout.of(part.model_dump()).tile_px for part in parts)
        """The side at which the pipeline reads tiles for it. It takes finer ones too."""
        self.eval()

    def forward(self, tiles: Tensor) -> Tensor:
        """Floats in [0, 1] or uint8, (B, 3, 896, 896) → (B, width) if the grid is 1, else (B, grid², width)."""
        self._check_shape(tiles)
        features = self._instances(tiles)
        return features[:, 0] if self.grid == 1 else features

    @torch.inference_mode()
    def embed(self, tiles: Tensor) -> Tensor:
        """uint8 (B, 3, 896, 896) on any device → float32 (B, grid², width) on the encoder's, in row-major order."""
        self._check_shape(tiles)
        if tiles.dtype != torch.uint8:
            raise ValueError(f"embed takes uint8 tiles, not {tiles.dtype}. Call the encoder itself on floats.")
        if self.training:
            self.eval()
        weight = next(self.parameters())
        nothing = torch.empty((0, self.grid**2, self.width), device=weight.device)
        with gpu.autocast(weight.device):
            return torch.cat([nothing, *self._embed_in_batches(tiles, weight)]).float() if len(tiles) else nothing

    def _check_shape(self, tiles: Tensor) -> None:
        if tiles.shape[1:] not in [(3, px, px) for px in (INSTANCE_PX, 2 * INSTANCE_PX, TILE_PX) if px >= self.tile_px]:
            raise ValueError(f"An encoder takes tiles of shape (B, 3, {TILE_PX}, {TILE_PX}), not {tuple(tiles.shape)}.")

    def _embed_in_batches(self, tiles: Tensor, weight: Tensor) -> Iterator[Tensor]:
        device, images = weight.device, max(self._grids) ** 2
        # A published model's code may do things that cannot be recorded.
        if gpu.is_fast(weight) and not any(isinstance(network, Wrapped) for network in self.networks):
            if self._graphs is None or self._graphs[0] != weight.data_ptr():  # a graph holds the weights' addresses
                sizes = [max(1, size // images) for size in _GRAPH_BATCHES]
                self._graphs = weight.data_ptr(), FixedBatches(self._instances, sizes, device)
            return self._graphs[1](tiles)
        on_cpu = _CPU_DETAIL_BATCH if any(network.uses_detail for network in self.networks) else _CPU_BATCH
        size = max(1, (on_cpu if device.type == "cpu" else _GPU_BATCH) // images)
        return (self._instances(batch.to(device)) for batch in tiles.split(size))

    def _instances(self, tiles: Tensor) -> Tensor:
        found = []
        for network, grid in zip(self.networks, self._grids, strict=True):
            features = network.features(_cut(tiles, grid), tiles if network.uses_detail else None)
            found.append(features.reshape(len(tiles), (grid * network.regions) ** 2, -1))
        return join_instances(found)


def join_instances(features: Sequence[Tensor]) -> Tensor:
    """Each (B, side², width), side by side. A coarser vector is repeated for each finer instance inside it."""
    sides, joined = [math.isqrt(some.shape[1]) for some in features], []
    for some, side in zip(features, sides, strict=True):
        repeats = max(sides) // side
        joined.append(some.unflatten(1, (side, 1, side, 1)).expand(-1, -1, repeats, -1, repeats, -1).flatten(1, 4))
    return torch.cat(joined, -1)


@gpu.compiled_when_fast
def _cut(tiles: Tensor, grid: int) -> Tensor:
    """(B, 3, side, side) → (B·grid², 3, 224, 224), channels last in memory if the tiles are."""
    image = shrink(tiles, tiles.shape[2] // (grid * INSTANCE_PX))
    image = image.unflatten(2, (grid, INSTANCE_PX)).unflatten(4, (grid, INSTANCE_PX))
    return image.permute(0, 2, 4, 3, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)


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
