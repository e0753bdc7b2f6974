"""A slide as a person is shown it: an overview of the scanned area, and a few squares in detail."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cdnet.parallel import thread_pool
from cdnet.slides.overview import Overview
from cdnet.slides.readers.base import Damaged
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TILE_SHAPE, TileReader

_OVERVIEW_PX = 1280


@dataclass(frozen=True)
class Thumbnails:
    bounds: tuple[int, int, int, int]
    overview: np.ndarray
    squares: dict[int, np.ndarray]
    """RGB at a tile's 896 px. A damaged one is left out."""


def read_thumbnails(path: str, corners: dict[int, tuple[int, int]], size: int, choice: str) -> Thumbnails:
    """`corners` and `size` are in level-0 pixels."""
    with Slide(path) as slide, thread_pool(1) as pool:
        step = max(1, slide.bounds.width / _OVERVIEW_PX, slide.bounds.height / _OVERVIEW_PX)
        overview, reader, squares = Overview(slide, step, choice, pool).pixels, TileReader(slide, size, choice), {}
        for name, (x, y) in corners.items():
            with suppress(Damaged):
                reader.read(x, y, pixels := np.empty(TILE_SHAPE, np.uint8))
                squares[name] = pixels
        return Thumbnails((*slide.bounds,), overview, squares)
