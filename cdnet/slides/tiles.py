"""Reads the tiles of one slide on the CPU."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count, pairwise

import numpy as np

from cdnet.geometry import TILE_PX
from cdnet.slides.colour import ToSrgb
from cdnet.slides.jobs import LevelRule, TileSource
from cdnet.slides.levels import open_checked_reader
from cdnet.slides.readers.base import Damaged
from cdnet.slides.readers.shared_cache import SharedTileCache
from cdnet.slides.resample import resample, window
from cdnet.slides.slide import Slide
from cdnet.slides.workers import Slot

TILE_SHAPE = (TILE_PX, TILE_PX, 3)


class TileReader:
    """Turns squares of `size` level-0 pixels into tiles of `px`. Several threads may use it at once."""

    def __init__(
        self,
        slide: Slide,
        size: int,
        choice: str = "auto",
        px: int = TILE_PX,
        levels: LevelRule | None = None,
        apply_icc: bool = False,
    ) -> None:
        step = size / px
        self.size = size
        self._px = px
        self.reader = open_checked_reader(slide, levels or LevelRule(step, step), choice)
        self.ratio = step / self.reader.step
        self.to_srgb = ToSrgb.of(slide) if apply_icc else None

    def expect(self, xy: np.ndarray, shared: SharedTileCache | None = None) -> None:
        """Declares which tiles will be read, so that the reader caches only the stored tiles that they share."""
        boxes = (window(x, y, self.size, self.reader.step)[0] for x, y in xy.tolist())
        self.reader.expect(boxes, shared)

    def read(self, x: int, y: int, out: np.ndarray) -> None:
        """Writes the tile at this corner into `out`, or raises `Damaged`."""
        [read_whole] = self.strips(x, y, out, split=False)
        read_whole()

    def strips(self, x: int, y: int, out: np.ndarray, split: bool = True) -> list[Callable[[], None]]:
        """Returns the work of `read` as functions for several threads. The last one to end resamples the tile."""
        box, start = window(x, y, self.size, self.reader.step, self.reader.shift)
        is_exact = self.ratio == 1 and start == (0, 0) and box.width == box.height == self._px
        pixels = out if is_exact else np.empty((box.height, box.width, 3), np.uint8)
        cuts = self.reader.cuts(box) if split else ()
        finished = count()  # Taking its next number is atomic.

        def read_strip(top: int, bottom: int) -> None:
            self.reader.read(box._replace(y=box.y + top, height=bottom - top), pixels[top:bottom])
            is_last = next(finished) == len(cuts)
            if is_last and not is_exact:
                resample(pixels, start, self.ratio, out)
            if is_last and self.to_srgb:
                self.to_srgb.convert(out)

        return [partial(read_strip, top, bottom) for top, bottom in pairwise([0, *cuts, box.height])]


@lru_cache(maxsize=1)
def current_reader(source: TileSource, choice: str = "auto") -> TileReader:
    """Returns a slide's reader in a worker process, which keeps one slide open at a time."""
    return TileReader(Slide(source.path, lazy=True), source.size, choice, source.px, source.levels, source.apply_icc)


def close_reader() -> None:
    current_reader.cache_clear()


def as_tiles(memory: np.ndarray, count: int, px: int) -> np.ndarray:
    """Returns the start of some bytes as `count` tiles."""
    return memory[: count * px * px * 3].reshape(count, px, px, 3)


def read_into_slot(
    cache_number: int, source: TileSource, choice: str, xy: np.ndarray, slot: Slot, shared_cache: Slot
) -> tuple[np.ndarray, str]:
    """Runs in a worker, and writes the intact tiles one after another into the slot.

    Returns which tiles were intact, and the reader's name.
    """
    tiles = current_reader(source, choice)
    tiles.expect(xy, SharedTileCache(shared_cache.array(), cache_number))
    out = as_tiles(slot.array(), len(xy), source.px)
    intact = np.zeros(len(xy), bool)
    for row, (x, y) in enumerate(xy.tolist()):
        with suppress(Damaged):
            tiles.read(x, y, out[intact.sum()])
            intact[row] = True
    return intact, tiles.reader.name
