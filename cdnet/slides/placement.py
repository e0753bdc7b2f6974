"""Where a grid's tiles and patches lie on one slide. All lengths are level-0 pixels."""

from dataclasses import dataclass

import numpy as np

from cdnet.geometry import TILE_MPP, TileSpec
from cdnet.slides.jobs import LevelRule
from cdnet.slides.mask import SlideMask

MAX_PLACES = 16_000_000
"""The most patches that a grid may have in a slide's scanned area, counting those on glass."""
_PROBES = 3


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

    def level_rule(self, spec: TileSpec, mpp: float) -> LevelRule:
        """Returns which levels the tiles may be read from, with a few places at which a level can be checked."""
        step = spec.level_mpp / mpp
        if not spec.checks_level or spec.level_mpp <= TILE_MPP or not len(self.xy):
            return LevelRule(step, step)
        corners = self.patch_corners(self.xy, self.kept)
        chosen = np.unique((np.arange(_PROBES) * 2 + 1) * len(corners) // (2 * _PROBES))
        centres = corners[chosen] + self.patch_size // 2
        return LevelRule(step, TILE_MPP / mpp, tuple((x, y) for x, y in centres.tolist()))


def standard_placement(xy: np.ndarray, size: int, kept: np.ndarray) -> Placement:
    """Returns the placement that a tile index records."""
    grid = kept.shape[1]
    return Placement(xy, size, np.arange(grid) * size // grid, size // grid, kept)


def place(
    spec: TileSpec, mask: SlideMask, mpp: float, bounds: tuple[int, int, int, int], min_tissue: float, max_ink: float
) -> Placement:
    """Lays a grid on a slide, from the corner of its scanned area. Patches are a whole number of pixels apart."""
    left, top, width, height = bounds
    patch_size = round(spec.patch_um / mpp)
    stride = max(1, round(patch_size * (1 - spec.overlap)))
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
