"""A slide with its tile index: the work item of every stage that follows tiling."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cdnet.config.tiling import TilingSettings
from cdnet.geometry import TILE_UM, TileSpec
from cdnet.graph.plan import PlannedSlide
from cdnet.slides.mask import SlideMask
from cdnet.slides.placement import Placement, place, standard_placement
from cdnet.store import tables
from cdnet.store.outputs import Output

INDEX, MASK = "tiles.parquet", "mask.png"


@dataclass(frozen=True)
class TiledSlide:
    """A slide that ended `ok` or `empty`."""

    slide: PlannedSlide
    facts: dict[str, Any]
    output: Output | None = None
    """The stored index. A dry run stores none."""
    apply_icc: bool = False
    """The setting `tiling.apply_icc`."""

    @property
    def slide_id(self) -> str:
        return self.slide.slide_id

    @property
    def n_tiles(self) -> int:
        return self.facts["n_tiles"]

    @property
    def identity(self) -> list[str]:
        """All that decides its tiles' pixels."""
        return [self.slide_id, self.slide.content, self.facts["grid"], *(["sRGB"] if self.apply_icc else [])]

    def corners(self) -> np.ndarray:
        """Returns the tiles' level-0 corners, (N, 2)."""
        assert self.output
        index = tables.read_table(self.output.path(INDEX))
        return np.stack([index["x"].to_numpy(), index["y"].to_numpy()], 1)

    def mask(self) -> SlideMask:
        assert self.output
        left, top, _, _ = self.facts["bounds"]
        return SlideMask.load(self.output.path(MASK), (left, top))

    def placement(self, spec: TileSpec, tiling: TilingSettings) -> Placement:
        """Returns where a grid's tiles and kept patches lie. It may raise `TooManyPatches`."""
        if spec.is_standard:
            return standard_placement(self.corners(), self.facts["size"], self._kept_patches(spec.grid))
        return place(spec, self.mask(), self.facts["mpp"], self.facts["bounds"], tiling.min_tissue, tiling.max_ink)

    def n_patches(self, spec: TileSpec) -> int:
        """Counts the patches of tissue from the manifest alone. For a grid that is not standard, it is an estimate."""
        if spec.is_standard:
            return self.n_tiles if spec.grid == 1 else self.facts["n_patches"][str(spec.grid)]
        area = self.facts["n_patches"]["4"] * (TILE_UM / 4) ** 2
        return math.ceil(area / (spec.patch_um * (1 - spec.overlap)) ** 2)

    def _kept_patches(self, grid: int) -> np.ndarray:
        if grid == 1:
            return np.ones((self.n_tiles, 1, 1), bool)
        assert self.output
        column = tables.read_table(self.output.path(INDEX))[tables.PATCH_COLUMNS[grid]]
        kept = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        return kept.reshape(-1, grid, grid)
