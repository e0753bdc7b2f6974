"""Which patches of a slide's standard tiles are tissue.

A tile is what is read. An encoder cuts it into `grid` × `grid` patches, and each patch gives one row of features.
A patch is kept by the same rules as a tile.
"""

import numpy as np

from cdnet.geometry import STANDARD_GRIDS

GRIDS = STANDARD_GRIDS[1:]
"""The patches along a tile's side that an encoder may have, besides 1. With 1, the patch is the tile."""


def patch_corners(tile_xy: np.ndarray, tile_size: int, grid: int) -> np.ndarray:
    """Returns the top-left corner of each patch of N tiles, in row-major order, with shape (N, grid², 2)."""
    down, across = np.divmod(np.arange(grid * grid), grid)
    offsets = np.stack([across, down], axis=1) * tile_size // grid
    return tile_xy[:, None] + offsets


def patch_shares(tile_masks: np.ndarray, grid: int) -> np.ndarray:
    """Returns the share of each patch that is true in the tiles' (N, px, px) masks, with shape (N, grid²)."""
    n_tiles, px, _ = tile_masks.shape
    if px < grid:  # The mask of a huge slide is coarser than a patch.
        tile_masks = tile_masks.repeat(grid // px, axis=1).repeat(grid // px, axis=2)
        px = grid
    by_patch = tile_masks.reshape(n_tiles, grid, px // grid, grid, px // grid)
    return by_patch.mean(axis=(2, 4), dtype=np.float32).reshape(n_tiles, grid * grid)


def is_on_slide(tile_xy: np.ndarray, tile_size: int, grid: int, bounds: tuple[int, int, int, int]) -> np.ndarray:
    """Returns whether each patch's centre lies in the scanned area, with shape (N, grid²)."""
    x, y, width, height = bounds
    centres = patch_corners(tile_xy, tile_size, grid) + tile_size / grid / 2
    return (centres <= (x + width, y + height)).all(axis=2)
