"""A slide with its tile index: the work item of every stage that follows tiling."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cdnet.graph.plan import PlannedSlide
from cdnet.store import tables
from cdnet.store.outputs import Output

INDEX = "tiles.parquet"


@dataclass(frozen=True)
class TiledSlide:
    """A slide that ended `ok` or `empty`."""

    slide: PlannedSlide
    facts: dict[str, Any]
    output: Output | None = None
    """The stored index. A dry run stores none."""

    @property
    def slide_id(self) -> str:
        return self.slide.slide_id

    @property
    def n_tiles(self) -> int:
        return self.facts["n_tiles"]

    @property
    def identity(self) -> list[str]:
        """All that decides its tiles' pixels."""
        return [self.slide_id, self.slide.content, self.facts["grid"]]

    def corners(self) -> np.ndarray:
        """Returns the tiles' level-0 corners, (N, 2)."""
        assert self.output
        index = tables.read_table(self.output.path(INDEX))
        return np.stack([index["x"].to_numpy(), index["y"].to_numpy()], 1)

    def kept_patches(self, grid: int) -> np.ndarray:
        """Returns which patches of each tile get a row of features, (N, grid²), in the order of `corners`."""
        if grid == 1:
            return np.ones((self.n_tiles, 1), bool)
        assert self.output
        column = tables.read_table(self.output.path(INDEX))[tables.PATCH_COLUMNS[grid]]
        kept = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        return kept.reshape(-1, grid * grid)

    def n_patches(self, grid: int) -> int:
        return self.n_tiles if grid == 1 else self.facts["n_patches"][str(grid)]
