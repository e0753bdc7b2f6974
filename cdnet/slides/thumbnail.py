"""Pictures of a slide for display: an overview of the scanned area, and a few tiles in detail."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cdnet.parallel import thread_pool
from cdnet.slides.overview import Overview
from cdnet.slides.readers.base import Damaged
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TILE_SHAPE, TileReader

_OVERVIEW_PX = 2048
"""The width of a journal's page, 17 cm, at 300 dots per inch."""


@dataclass(frozen=True)
class Thumbnails:
    bounds: tuple[int, int, int, int]
    overview: np.ndarray
    squares: dict[int, np.ndarray]
    """The RGB pixels of each requested tile, under the caller's key. Damaged tiles are left out."""


def read_thumbnails(
    path: str, corners: dict[int, tuple[int, int]], size: int, choice: str, apply_icc: bool = False
) -> Thumbnails:
    """Reads the overview, and the tile at each corner. `corners` and `size` are in level-0 pixels."""
    with Slide(path) as slide, thread_pool(1) as pool:
        step = max(1, slide.bounds.width / _OVERVIEW_PX, slide.bounds.height / _OVERVIEW_PX)
        overview = Overview(slide, step, choice, pool)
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
