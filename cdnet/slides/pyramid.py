"""Which of the levels that a file lists show the slide, and by how much each is really shrunk.

Most formats leave a level's downsample to be taken from its size. That is wrong for a level that is padded to whole
stored tiles, and for a label or another focal plane that is listed as a level.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from cdnet.slides.sources.base import Level, several
from cdnet.slides.tiff import StoredTiles

Size = tuple[int, int]
"""Width and height, in pixels."""

_POWERS_OF_TWO = [2**power for power in range(20)]
UNEXPLAINED_PAGES = "full-resolution pages, which may be scenes, focal planes or channels"
_FEWEST_STORED_TILES = 4
"""A padded level with fewer along its longer side has a size that several downsamples would give."""
_LARGEST_LABEL = 0.1
"""The share of the slide's pixels that a label can have. A larger image in the same file is another scan."""


def whole_downsample(full: Size, level: Size, reported: float) -> int | None:
    """Returns the integer downsample that gives a level's size, if there is one.

    Scanners shrink by an integer and drop the pixels that are left over, so a ratio of 4.003 is really 4.
    """
    whole = round(reported)
    fits = all(abs(side / whole - shrunk) < 1 for side, shrunk in zip(full, level, strict=True))
    return whole if fits else None


def true_downsample(full: Size, level: Size, stored_tile: Size, reported: float) -> float | None:
    """Returns a level's downsample, or None if its size does not settle that. A finer level is then read instead."""
    whole = whole_downsample(full, level, reported)
    if whole in _POWERS_OF_TWO:
        return whole
    if level == _padded(level, stored_tile):
        if max(level[0] // stored_tile[0], level[1] // stored_tile[1]) < _FEWEST_STORED_TILES:
            return None
        for factor in _POWERS_OF_TWO:
            if level == _padded((full[0] // factor, full[1] // factor), stored_tile):
                return factor
        return whole
    if _has_same_shape(full, level):
        return whole or reported
    return None


def listed_level(index: int, full: Size, size: Size, stored: StoredTiles | None = None) -> Level:
    """Returns a level with the downsample that its size suggests, for `true_levels` to check."""
    downsample = max(1, (full[0] / size[0] + full[1] / size[1]) / 2)
    return Level(index, *size, downsample, stored, sparse=bool(stored and stored.has_many_gaps))


def true_levels(listed: Sequence[Level], stored_tiles: Sequence[Size]) -> list[Level]:
    """Returns the levels that are smaller copies of the first, each with its true downsample."""
    levels = [listed[0]]
    full = listed[0].width, listed[0].height
    for level, stored_tile in zip(listed[1:], stored_tiles[1:], strict=True):
        downsample = true_downsample(full, (level.width, level.height), stored_tile, level.downsample)
        # A second level of one size is another focal plane.
        if downsample and downsample > levels[-1].downsample:
            levels.append(level if downsample == level.downsample else replace(level, downsample=downsample))
    return levels


def refuse_several_images(sizes: Sequence[Size]) -> None:
    """Refuses a TIFF whose full-resolution pages, of these sizes, hold several scans."""
    if not sizes:
        return
    first, *others = sizes
    large = [size for size in others if math.prod(size) >= _LARGEST_LABEL * math.prod(first)]
    # Some writers do not mark the levels of a pyramid.
    scans = [size for size in large if size[0] > 0.75 * first[0] or not _has_same_shape(first, size)]
    if scans:
        raise several(len(scans) + 1, UNEXPLAINED_PAGES)


def _padded(size: Size, stored_tile: Size) -> Size:
    width, height = (math.ceil(side / tile) * tile for side, tile in zip(size, stored_tile, strict=True))
    return width, height


def _has_same_shape(full: Size, level: Size) -> bool:
    """Returns whether one downsample gives both sides of the level, to within two pixels each."""
    return abs(full[0] * level[1] - full[1] * level[0]) <= 2 * sum(full)
