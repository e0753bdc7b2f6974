"""The standard tile, which tiling and pre-training use, and `TileSpec`, which describes any grid."""

import math
from dataclasses import dataclass, replace
from typing import Self

TILE_UM = 448.0
"""The side of a standard tile on the glass, in µm."""

TILE_PX = 896
"""The side of a standard tile as it is read, in pixels. This is the 20× detail view."""

TILE_MPP = TILE_UM / TILE_PX

CONTEXT_FACTOR = 4
"""The 5× context view is the mean of blocks of this many detail pixels a side."""

IMAGE_PX = TILE_PX // CONTEXT_FACTOR
"""The side of the image that the networks which cdnet trains see. CD-Net also sees the same tissue at 20×."""

STANDARD_GRIDS = (1, 2, 4)
"""The numbers of patches along a standard tile's side for which tiling records which are kept."""

FURTHEST_PX = 1e9
"""No coordinate that a user draws may reach this."""


@dataclass(frozen=True)
class TileSpec:
    """A grid of square patches. A block of `grid` × `grid` neighbours is a tile, and is decoded once."""

    patch_um: float = TILE_UM
    """The side of a patch on the glass."""
    patch_px: int = TILE_PX
    """The side of a patch in a decoded tile."""
    grid: int = 1
    overlap: float = 0.0
    """The share of a patch's side that it has in common with its neighbour."""
    level_mpp: float = TILE_MPP
    """The scale of the coarsest pyramid level that may be read."""
    checks_level: bool = True
    """Whether a level that is coarser than 20× is read only if it shows what the full scan does."""

    @property
    def offsets(self) -> list[int]:
        """Where each patch starts along one side of a decoded tile."""
        return [round(number * self.patch_px * (1 - self.overlap)) for number in range(self.grid)]

    @property
    def px(self) -> int:
        """The side of a decoded tile."""
        return self.offsets[-1] + self.patch_px

    @property
    def um(self) -> float:
        """The side of a tile on the glass."""
        return self.patch_um * (1 + (self.grid - 1) * (1 - self.overlap))

    @property
    def mpp(self) -> float:
        """The scale of a decoded tile."""
        return self.patch_um / self.patch_px

    @property
    def is_standard(self) -> bool:
        """Whether its tiles are those of the tile index."""
        return not self.overlap and self.grid in STANDARD_GRIDS and math.isclose(self.um, TILE_UM)

    def without_patches(self) -> Self:
        """Returns a spec that is equal for all the grids that can share one read of a slide."""
        return replace(self, patch_um=TILE_UM, patch_px=self.px, grid=1) if self.is_standard else self
