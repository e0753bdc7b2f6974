"""Which grid an encoder gets. That follows from what its networks expect, and from the settings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from cdnet.config.pretrain import REGIONS
from cdnet.config.tiling import TilingSettings
from cdnet.errors import Refusal
from cdnet.geometry import IMAGE_PX, TILE_MPP, TILE_PX, TileSpec

FINEST_MPP, COARSEST_MPP = 0.25, 4.0
"""The range of scales that an encoder may have, from 40× to 2.5×."""

_PUBLISHED_KINDS = ("timm", "transformers")
# A tile holds as many patches as these three limits allow. They bound the memory that reading takes.
_TILE_UM, _TILE_PX, _GRID = 512, 1024, 8
_LARGEST_FUSED_TILE_PX = 2048


class PatchLayout(NamedTuple):
    """Describes the images that one network sees. The fields are those of `Preprocessing` in encoder.json."""

    mpp: float
    kind: str = "timm"
    input_px: int = IMAGE_PX
    direct: bool = False
    pyramid: bool = False

    @classmethod
    def of(cls, part: dict[str, Any]) -> Self:
        """Reads the layout from one of the `parts` in encoder.json."""
        fields = {name: value for name, value in part["preprocessing"].items() if name in cls._fields}
        return cls(kind=part["architecture"]["kind"], **fields)

    @property
    def regions(self) -> int:
        """The number of vectors that the network gives along the side of one image."""
        return REGIONS.get(self.kind, 1)

    @property
    def is_published(self) -> bool:
        return self.kind in _PUBLISHED_KINDS

    @property
    def read_mpp(self) -> float:
        """The scale at which the slide is read. If that is finer than `mpp`, the pixels are then averaged."""
        return self.mpp if self.direct or self.pyramid else min(self.mpp, TILE_MPP)

    def image_um(self, patch_px: int | None) -> float:
        return (patch_px or self.input_px) * self.mpp

    def read_px(self, patch_px: int | None) -> int:
        """Returns the side at which an image is decoded. A patch that must be shrunk is shrunk while decoding."""
        return round(min(patch_px or self.input_px, self.input_px) * self.mpp / self.read_mpp)

    def span(self, spec: TileSpec, patch_px: int | None) -> int:
        """Returns how many of a grid's patches lie along the side of one image."""
        return round(self.image_um(patch_px) / spec.patch_um)


def tile_spec(networks: Sequence[PatchLayout], tiling: TilingSettings) -> TileSpec:
    """Returns the grid of an encoder that has these networks, with tiles of a size that is quick to read."""
    smallest = smallest_tile(networks, tiling)
    larger = [replace(smallest, grid=grid) for grid in range(smallest.grid, _GRID + 1, smallest.grid)]
    fitting = [spec for spec in larger if spec.um <= _TILE_UM and spec.px <= _TILE_PX]
    spec = max([smallest, *fitting], key=lambda spec: (spec.is_standard, spec.grid))
    if not all(network.is_published for network in networks) and not (spec.is_standard and spec.px == TILE_PX):
        raise Refusal(
            "An encoder that cdnet pre-trains keeps the grid that it is trained on, so the other half of a fusion "
            f"must see {IMAGE_PX} px at 20x, 10x or 5x."
        )
    return spec


def smallest_tile(networks: Sequence[PatchLayout], tiling: TilingSettings) -> TileSpec:
    """Returns the grid whose tile just holds whole images of every network. Its patches are the finest network's."""
    patch_px = tiling.patch_px
    if (tiling.overlap or patch_px not in (None, IMAGE_PX)) and not all(one.is_published for one in networks):
        raise Refusal(
            "tiling.patch_px and tiling.overlap are for published encoders. An encoder that cdnet pre-trains keeps "
            "the grid that it is trained on. Remove those settings, or name a published model with --encoder."
        )
    patch_um = min(network.image_um(patch_px) / network.regions for network in networks)
    spec = TileSpec(patch_um, overlap=tiling.overlap)
    spans = [network.span(spec, patch_px) for network in networks]
    finest = min(networks, key=lambda network: (network.read_mpp, network.pyramid))
    spec = replace(
        spec,
        patch_px=max(math.ceil(one.read_px(patch_px) / span) for one, span in zip(networks, spans, strict=True)),
        grid=math.lcm(*spans),
        level_mpp=finest.read_mpp,
        checks_level=not finest.pyramid,
    )
    sides = [network.image_um(patch_px) for network in networks]
    is_nested = all(math.isclose(side, span * patch_um) for side, span in zip(sides, spans, strict=True))
    if spec.grid > 1 and spec.overlap:
        raise Refusal("tiling.overlap needs both halves of a fusion to see patches of the same size, at one scale.")
    if not is_nested or (spec.grid > 1 and spec.px > _LARGEST_FUSED_TILE_PX):
        raise Refusal(
            f"The halves of this fusion see patches of {' and '.join(f'{side:g}' for side in sides)} µm, which do not "
            "fit one grid. One side must be a small multiple of the other. Choose other scales, or give both "
            "halves one size, as with --set tiling.patch_px=224."
        )
    return spec
