"""Reads the tiles of one slide on the CPU."""

import math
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
from cdnet.slides.slide import Box, Slide
from cdnet.slides.workers import Slot

TILE_SHAPE = (TILE_PX, TILE_PX, 3)
_MARGIN_PX = 12
"""Resampling, and the measure of focus, look at most this far beyond a patch."""

Part = list[int] | None
"""One row of `ReadJob.parts`, or None for the whole tile."""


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

    def expect(self, xy: np.ndarray, shared: SharedTileCache | None = None, parts: np.ndarray | None = None) -> None:
        """Declares which tiles will be read, so that the reader caches only the stored tiles that they share."""
        boxes = (
            self._needed(window(x, y, self.size, self.reader.step)[0], part)
            for (x, y), part in zip(xy.tolist(), _listed(parts, len(xy)), strict=True)
        )
        self.reader.expect(boxes, shared)

    def read(self, x: int, y: int, out: np.ndarray, part: Part = None) -> None:
        """Writes the tile at this corner into `out`, or raises `Damaged`. Outside `part`, it may write anything."""
        [read_whole] = self.strips(x, y, out, split=False, part=part)
        read_whole()

    def _needed(self, box: Box, part: Part) -> Box:
        """Returns what must be decoded of a tile's box, so that this part of the tile is right."""
        if part is None:
            return box
        margin = math.ceil(_MARGIN_PX * max(1, self.ratio))
        left, top, right, bottom = (round(edge / self.reader.step) for edge in part)
        around = Box(box.x + left - margin, box.y + top - margin, right - left + 2 * margin, bottom - top + 2 * margin)
        return box.overlap(around) or box

    def strips(
        self, x: int, y: int, out: np.ndarray, split: bool = True, part: Part = None
    ) -> list[Callable[[], None]]:
        """Returns the work of `read` as functions for several threads. The last one to end resamples the tile."""
        box, start = window(x, y, self.size, self.reader.step, self.reader.shift)
        is_exact = self.ratio == 1 and start == (0, 0) and box.width == box.height == self._px
        pixels = out if is_exact else np.empty((box.height, box.width, 3), np.uint8)
        needed = self._needed(box, part)
        decoded = pixels[needed.within(box)]
        cuts = self.reader.cuts(needed) if split else ()
        finished = count()  # Taking its next number is atomic.

        def read_strip(top: int, bottom: int) -> None:
            self.reader.read(needed._replace(y=needed.y + top, height=bottom - top), decoded[top:bottom])
            is_last = next(finished) == len(cuts)
            if is_last and not is_exact:
                resample(pixels, start, self.ratio, out)
            if is_last and self.to_srgb:
                self.to_srgb.convert(out)

        return [partial(read_strip, top, bottom) for top, bottom in pairwise([0, *cuts, needed.height])]


def _listed(parts: np.ndarray | None, count: int) -> list[Part]:
    return [None] * count if parts is None else parts.tolist()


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
    cache_number: int,
    source: TileSource,
    choice: str,
    xy: np.ndarray,
    parts: np.ndarray | None,
    slot: Slot,
    shared_cache: Slot,
) -> tuple[np.ndarray, str]:
    """Runs in a worker, and writes the intact tiles one after another into the slot.

    Returns which tiles were intact, and the reader's name.
    """
    tiles = current_reader(source, choice)
    tiles.expect(xy, SharedTileCache(shared_cache.array(), cache_number), parts)
    out = as_tiles(slot.array(), len(xy), source.px)
    intact = np.zeros(len(xy), bool)
    for row, ((x, y), part) in enumerate(zip(xy.tolist(), _listed(parts, len(xy)), strict=True)):
        with suppress(Damaged):
            tiles.read(x, y, out[intact.sum()], part)
            intact[row] = True
    return intact, tiles.reader.name
