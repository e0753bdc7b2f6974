"""Which bytes of a TIFF slide a read will touch, so that a partial copy of the file can fetch only those."""

import math
from collections.abc import Iterable, Sequence
from itertools import product

from cdnet.slides.readers.choose import best_level
from cdnet.slides.slide import Box, Level, Slide

Span = tuple[int, int]
"""The start and the length of a part of a file."""

_MARGIN_PX = 8
"""A reader rounds a box outwards by at most this many of the level's pixels."""


def spans_under(slide: Slide, step: float, boxes: Iterable[Box]) -> list[Span]:
    """Returns all that is read to decode these level-0 boxes, with pixels that are `step` level-0 pixels wide."""
    level = best_level(slide, step)
    stored = level.stored
    if not stored:
        return [(0, 2**62)]  # Only the format's own library knows where the tiles are.

    # A decoder is first tried on a few stored tiles. In a smaller level, OpenSlide also reads their neighbours.
    reach = 1 if level.index else 0
    cells = set()
    for row, column in stored.samples():
        cells |= _cells(level, _area_of(level, row, column), reach)
    for box in boxes:
        cells |= _cells(level, box, _MARGIN_PX)
    spans = _spans(level, cells)

    # To tell glass that was not scanned from damage, smaller levels are read where a stored tile has no bytes.
    gaps = [_area_of(level, *cell) for cell in cells if level.sparse and not stored.lengths[cell]]
    for smaller, gap in product(slide.levels[slide.levels.index(level) + 1 :], gaps):
        spans += _spans(smaller, _cells(smaller, gap, _MARGIN_PX))
    return spans


def square_spans(path: str, corners: Iterable[Sequence[int]], size: int, step: float) -> list[Span]:
    """Opens a slide, and returns `spans_under` the squares of `size` level-0 pixels at these corners."""
    with Slide(path) as slide:
        return spans_under(slide, step, [Box(x, y, size, size) for x, y in corners])


def _area_of(level: Level, row: int, column: int) -> Box:
    """Returns the level-0 box of a stored tile."""
    assert level.stored
    width, height = level.stored.tile_width, level.stored.tile_height
    return Box(*(round(value * level.downsample) for value in (column * width, row * height, width, height)))


def _cells(level: Level, box: Box, margin: int) -> set[tuple[int, int]]:
    """Returns the row and column of each stored tile within `margin` of the level's pixels from a level-0 box."""
    x, y, width, height = (math.ceil(value / level.downsample) for value in box)
    wider = Box(x - margin, y - margin, width + 2 * margin, height + 2 * margin)
    inside = wider.overlap(Box(0, 0, level.width, level.height))
    return set(product(*level.stored.touched(*inside))) if inside and level.stored else set()


def _spans(level: Level, cells: Iterable[tuple[int, int]]) -> list[Span]:
    stored = level.stored
    return [(stored.offsets.item(cell), stored.lengths.item(cell)) for cell in cells] if stored else []
