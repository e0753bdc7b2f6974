"""Pictures of a slide for display: an overview of the scanned area, and a few tiles in detail."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cdnet.errors import Refusal
from cdnet.geometry import TILE_PX
from cdnet.parallel import thread_pool
from cdnet.slides.overview import LevelNotHeld, Overview
from cdnet.slides.readers.base import Damaged
from cdnet.slides.readers.choose import best_level
from cdnet.slides.slide import Box, Slide
from cdnet.slides.spans import Span, spans_under
from cdnet.slides.tiles import TILE_SHAPE, TileReader

_OVERVIEW_PX = 1280


@dataclass(frozen=True)
class Thumbnails:
    bounds: tuple[int, int, int, int]
    overview: np.ndarray
    squares: dict[int, np.ndarray]
    """The RGB pixels of each requested tile, under the caller's key. Damaged tiles are left out."""


def thumbnail_spans(path: str, corners: dict[int, tuple[int, int]], size: int) -> list[Span]:
    """Returns the bytes of the file that `read_thumbnails` needs."""
    with Slide(path) as slide:
        squares = [Box(x, y, size, size) for x, y in corners.values()]
        overview = spans_under(slide, _overview_step(slide), [Box(0, 0, slide.width, slide.height)])
        return overview + spans_under(slide, size / TILE_PX, squares)


def read_thumbnails(
    path: str,
    corners: dict[int, tuple[int, int]],
    size: int,
    choice: str,
    apply_icc: bool = False,
    is_partial: bool = False,
) -> Thumbnails:
    """Reads the overview, and the tile at each corner. `corners` and `size` are in level-0 pixels.

    With `is_partial`, the file holds only `thumbnail_spans`. It is refused if damage calls for a larger level.
    """
    with Slide(path) as slide, thread_pool(1) as pool:
        step = _overview_step(slide)
        stored = best_level(slide, step).stored
        try:
            overview = Overview(slide, step, choice, pool, stored.width if is_partial and stored else None)
        except LevelNotHeld:
            raise Refusal("its overview is damaged, and the copy lacks the larger levels.") from None
        reader = TileReader(slide, size, choice, apply_icc=apply_icc)
        if reader.to_srgb:
            reader.to_srgb.convert(overview.pixels)
        squares = {}
        for key, (x, y) in corners.items():
            pixels = np.empty(TILE_SHAPE, np.uint8)
            with suppress(Damaged):
                reader.read(x, y, pixels)
                squares[key] = pixels
        return Thumbnails((*slide.bounds,), overview.pixels, squares)


def _overview_step(slide: Slide) -> float:
    return max(1, slide.bounds.width / _OVERVIEW_PX, slide.bounds.height / _OVERVIEW_PX)
