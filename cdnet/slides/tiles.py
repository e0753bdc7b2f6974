"""Tiles of one slide, on the CPU."""

from functools import lru_cache

import numpy as np

from cdnet.geometry import TILE_PX
from cdnet.slides.readers.base import Damaged
from cdnet.slides.readers.choose import best_level, open_reader
from cdnet.slides.resample import resample, window
from cdnet.slides.slide import Slide
from cdnet.slides.workers import Slot

TILE_SHAPE = (TILE_PX, TILE_PX, 3)


class TileReader:
    """Turns squares of `size` level-0 pixels into tiles. Safe to use from several threads."""

    def __init__(self, slide: Slide, size: int, choice: str = "auto") -> None:
        step = size / TILE_PX
        self.size = size
        self.reader = open_reader(slide, best_level(slide, step), step, choice)
        self.ratio = step / self.reader.step

    def read(self, x: int, y: int, out: np.ndarray) -> None:
        """Write the tile at this corner into `out`, or raise `Damaged`."""
        box, start = window(x, y, self.size, self.reader.step, self.reader.shift)
        if self.ratio == 1 and (box.width, box.height, *start) == (TILE_PX, TILE_PX, 0, 0):
            self.reader.read(box, out)
        else:
            resample(self.reader.read(box), start, self.ratio, out)


@lru_cache(maxsize=1)
def current_reader(path: str, size: int, choice: str) -> TileReader:
    """For a worker process, which lives for one stream and keeps one slide open at a time."""
    return TileReader(Slide(path), size, choice)


def read_into_slot(path: str, size: int, choice: str, xy: np.ndarray, slot: Slot) -> tuple[np.ndarray, str]:
    """In a worker: pack the sound tiles at the start of the slot. Returns which were sound, and the reader's name."""
    tiles, out = current_reader(path, size, choice), slot.array().reshape(-1, *TILE_SHAPE)
    sound = np.zeros(len(xy), bool)
    for row, (x, y) in enumerate(xy.tolist()):
        try:
            tiles.read(x, y, out[sound.sum()])
            sound[row] = True
        except Damaged:
            continue
    return sound, tiles.reader.name
