"""Cuts chosen patches out of decoded tiles, on the tiles' device."""

import numpy as np
import torch
from torch import Tensor

from cdnet.geometry import TileSpec


def cut(tiles: Tensor, spec: TileSpec, places: np.ndarray, span: int = 1) -> Tensor:
    """Returns squares of `span` patches a side, (M, 3, side, side), channels last in memory.

    `tiles` is (B, 3, px, px). Each row of `places`, (M, 3), has the tile, the row and the column of a square's first
    patch, in ascending order, as `np.argwhere` gives them.
    """
    side = span * spec.patch_px
    if side == spec.px and len(places) == len(tiles):
        return tiles
    offsets = np.array(spec.offsets)
    corners = np.stack([places[:, 0], *offsets[places[:, 1:].T]])
    # This view holds the square at every pixel, without copying any.
    rows = tiles.permute(0, 2, 3, 1).flatten(2)
    squares = rows.unfold(1, side, 1).unfold(2, 3 * side, 3)
    if tiles.is_cpu and len(places):  # The CPU indexes byte by byte, but copies a slice row by row.
        chosen = torch.stack([squares[*corner] for corner in corners.T.tolist()])
    else:
        chosen = squares[*torch.from_numpy(corners).to(tiles.device)]
    return chosen.unflatten(2, (side, 3)).permute(0, 3, 1, 2)


def patch_views(tiles: Tensor, spec: TileSpec) -> Tensor:
    """Returns every patch of the tiles, (B, grid, grid, 3, side, side), without copying a pixel.

    A view needs even steps, so an overlapping patch may be a few pixels off its place.
    """
    side = spec.patch_px
    step = spec.offsets[-1] // (spec.grid - 1) if spec.grid > 1 else side
    return tiles.unfold(2, side, step).unfold(3, side, step)[:, :, : spec.grid, : spec.grid].movedim(1, 3)
