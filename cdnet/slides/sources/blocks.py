"""A source whose levels are grids of blocks, each of which is decoded whole."""

import os
import threading
from abc import abstractmethod
from collections import OrderedDict
from contextlib import nullcontext
from itertools import product
from typing import IO, Protocol

import numpy as np

from cdnet.slides.sources.base import Box, Damaged, Level, SlideSource
from cdnet.slides.tiff import ceil_div, unreadable

CACHE_BYTES = 32 << 20
_LARGE_BLOCK_PIXELS = 4096**2
"""Threads decode larger blocks in turn, so that memory never holds several copies of one."""


class Blocks(Protocol):
    """The blocks of one level."""

    block_width: int
    block_height: int

    def decode(self, row: int, column: int) -> np.ndarray:
        """Returns a block's 8-bit RGB pixels, or raises `Damaged`. The level's edge may cut a block short."""


class BlockSource(SlideSource):
    """Keeps the blocks that were decoded last, since neighbouring boxes share some."""

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        self._cache: OrderedDict[tuple[int, int, int], np.ndarray] = OrderedDict()
        self._free_bytes = cache_bytes
        self._cache_lock = threading.Lock()
        self._large_block_lock = threading.Lock()

    @abstractmethod
    def blocks(self, level: Level) -> Blocks: ...

    def decode(self, level: Level, box: Box) -> np.ndarray:
        blocks = self.blocks(level)
        width, height = blocks.block_width, blocks.block_height
        rows = range(box.y // height, ceil_div(box.y + box.height, height))
        columns = range(box.x // width, ceil_div(box.x + box.width, width))
        pixels = np.empty((box.height, box.width, 3), np.uint8)
        for row, column in product(rows, columns):
            place = Box(column * width, row * height, width, height)
            shared = place.overlap(box)
            assert shared
            with self._large_block_lock if width * height > _LARGE_BLOCK_PIXELS else nullcontext():
                pixels[shared.within(box)] = self._block(level, row, column)[shared.within(place)]
        return pixels

    def _block(self, level: Level, row: int, column: int) -> np.ndarray:
        key = level.index, row, column
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        try:
            pixels = self.blocks(level).decode(row, column)
        except Damaged as error:
            raise Damaged(f"stored tile in row {row}, column {column}: {error}") from error
        with self._cache_lock:
            if self._cache.setdefault(key, pixels) is pixels:
                self._free_bytes -= pixels.nbytes
            while self._free_bytes < 0 and len(self._cache) > 1:
                self._free_bytes += self._cache.popitem(last=False)[1].nbytes
        return pixels


def read_bytes(file: IO[bytes], offset: int, length: int) -> bytes:
    """Returns bytes of a file without moving its position, or raises `Damaged` if they lie past its end."""
    try:
        if offset < 0 or length < 0 or offset + length > os.fstat(file.fileno()).st_size:
            raise Damaged("it lies past the end of the file")
        return os.pread(file.fileno(), length, offset)
    except OSError as error:
        raise unreadable(error) from error
