"""Where a grid's tiles and patches lie on one slide. All lengths are level-0 pixels."""

from dataclasses import dataclass

import numpy as np

from cdnet.geometry import TILE_UM, TileSpec
from cdnet.slides.mask import SlideMask

MAX_PLACES = 16_000_000
"""The most patches that a grid may have in a slide's scanned area, counting those on glass."""


class TooManyPatches(Exception):
    """The message is the reason why the slide fails."""


@dataclass(frozen=True)
class Placement:
    xy: np.ndarray
    """(N, 2): the corners of the tiles that have a kept patch, row by row."""
    size: int
    """The side of a tile."""
    offsets: np.ndarray
    """(grid,): where each patch starts along a tile's side."""
    patch_size: int
    kept: np.ndarray
    """(N, grid, grid): which patches are tissue."""

    def patch_corners(self, tile_xy: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Returns the corners, (M, 2), of the patches that are true in `chosen`, (B, grid, grid), of B tiles."""
        tile, row, column = np.nonzero(chosen)
        return tile_xy[tile] + np.stack([self.offsets[column], self.offsets[row]], axis=1)

    def parts(self) -> np.ndarray:
        """Returns the left, top, right and bottom of the box around each tile's kept patches, (N, 4), in the tile."""
        columns, rows = self.kept.any(axis=1), self.kept.any(axis=2)
        starts = [self.offsets[has_patch.argmax(axis=1)] for has_patch in (columns, rows)]
        lasts = [self.offsets[::-1][np.flip(has_patch, axis=1).argmax(axis=1)] for has_patch in (columns, rows)]
        return np.stack([*starts, *(last + self.patch_size for last in lasts)], axis=1)


def standard_placement(xy: np.ndarray, size: int, kept: np.ndarray) -> Placement:
    """Returns the placement that a tile index records."""
    grid = kept.shape[1]
    return Placement(xy, size, np.arange(grid) * size // grid, size // grid, kept)


def place(
    spec: TileSpec, mask: SlideMask, mpp: float, bounds: tuple[int, int, int, int], min_tissue: float, max_ink: float
) -> Placement:
    """Lays a grid on a slide, from the corner of its scanned area. Patches are a whole number of pixels apart."""
    left, top, width, height = bounds
    patch_size, stride = _size_and_stride(spec, mpp)
    # The last patch has its centre in the scanned area.
    ys, xs = (np.arange(0, side - patch_size / 2 + 0.5, stride) for side in (height, width))
    if len(xs) * len(ys) > MAX_PLACES:
        raise TooManyPatches(
            f"too large: the grid has {len(xs) * len(ys):,} places on it, above the limit of {MAX_PLACES:,}. "
            "Use larger patches or less overlap."
        )

    def shares(pixels: np.ndarray) -> np.ndarray:
        side = patch_size / mask.step
        return _means(_means(pixels, ys / mask.step, side).T, xs / mask.step, side).T

    kept = (shares(mask.tissue) >= min_tissue) & (shares(mask.ink) <= max_ink)
    grid = spec.grid
    kept = np.pad(kept, [(0, -length % grid) for length in kept.shape])
    by_tile = kept.reshape(kept.shape[0] // grid, grid, kept.shape[1] // grid, grid).swapaxes(1, 2)
    has_patches = by_tile.any(axis=(2, 3))
    xy = np.argwhere(has_patches)[:, ::-1].astype(np.int64) * grid * stride + (left, top)
    offsets = np.arange(grid) * stride
    return Placement(xy, int(offsets[-1]) + patch_size, offsets, patch_size, by_tile[has_patches])


def placement_of(corners: np.ndarray, spec: TileSpec, mpp: float, origin: tuple[int, int]) -> Placement:
    """Returns the placement that keeps just these patches of a grid. `origin` is the corner of the scanned area."""
    grid = spec.grid
    patch_size, stride = _size_and_stride(spec, mpp)
    tile_stride = round(TILE_UM / mpp) if spec.is_standard else grid * stride
    cells, within = np.divmod(corners - origin, tile_stride)
    cells, tiles = np.unique(cells[:, ::-1], axis=0, return_inverse=True)
    xy = cells[:, ::-1] * tile_stride + origin
    kept = np.zeros((len(xy), grid, grid), bool)
    if spec.is_standard:
        placement = standard_placement(xy, tile_stride, kept)
    else:
        placement = Placement(xy, (grid - 1) * stride + patch_size, np.arange(grid) * stride, patch_size, kept)
    columns, rows = placement.offsets.searchsorted(within.T)
    kept[tiles, rows, columns] = True
    return placement


def _size_and_stride(spec: TileSpec, mpp: float) -> tuple[int, int]:
    size = round(spec.patch_um / mpp)
    return size, max(1, round(size * (1 - spec.overlap)))


def _means(values: np.ndarray, starts: np.ndarray, length: float) -> np.ndarray:
    """Returns the mean of the rows in each interval, which may begin and end inside a row. Beyond the end are zeros."""
    sums = np.zeros((len(values) + 1, values.shape[1]))
    np.cumsum(values, axis=0, out=sums[1:])

    def sum_before(positions: np.ndarray) -> np.ndarray:
        positions = np.minimum(positions, len(values))
        rows = np.minimum(positions.astype(int), len(values) - 1)
        return sums[rows] + (positions - rows)[:, None] * values[rows]

    # Rounding makes a patch that is all tissue exactly 1, and one with no ink exactly 0.
    return ((sum_before(starts + length) - sum_before(starts)) / length).round(6)
