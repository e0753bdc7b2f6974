"""The fast CPU reader: stored tiles are decoded at reduced size and laid side by side."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from cdnet.slides import tiff
from cdnet.slides.readers.base import WHITE, Damaged, Reader, Unsupported
from cdnet.slides.readers.jpeg import Jpeg
from cdnet.slides.readers.jpeg2000 import Jpeg2000
from cdnet.slides.readers.shared_cache import SharedTileCache
from cdnet.slides.slide import Box, Level, Slide

COMPRESSIONS = (tiff.JPEG, tiff.JPEG2000_YCBCR, tiff.JPEG2000_RGB)
_CACHE_BYTES = 32 << 20
"""This holds a whole row of stored tiles of a slide 150,000 px wide."""


@dataclass
class _CachedTile:
    """A stored tile that lies under more than one box."""

    unused: int
    """How many of its pixels have yet to be read."""
    pixels: np.ndarray | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    """The thread that decodes the tile holds this meanwhile."""


class ReducedReader(Reader):
    """Reads a level that has one of `COMPRESSIONS`. A stored tile is cached until every box has had its part."""

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        stored = level.stored
        if not stored or not stored.is_rgb8 or stored.tile_width % 16 or stored.tile_height % 16:
            raise Unsupported("the stored tiles are not 8-bit RGB with sides that are multiples of 16 px")
        self.codec: Jpeg | Jpeg2000
        if stored.compression == tiff.JPEG:
            self.codec = Jpeg(stored, reduction)
        else:
            samples = [slide.stored_bytes(stored, *cell) for cell in stored.samples()]
            self.codec = Jpeg2000(stored, reduction, samples)
        super().__init__(slide, level, self.codec.reduction)
        self.name = self.codec.name
        self.shift = self.codec.shift
        self.stored = stored
        self._height = stored.tile_height // self.reduction
        self._width = stored.tile_width // self.reduction
        self._shape = self._height, self._width, 3
        self._area = self._height * self._width
        # For each stored tile, how many of its pixels this process will read.
        self._wanted = np.broadcast_to(self._area, stored.lengths.shape)
        self._cache: OrderedDict[tuple[int, int], _CachedTile] = OrderedDict()
        self._shared: SharedTileCache | None = None
        self._lock = threading.Lock()

    def expect(self, boxes: Iterable[Box], shared: SharedTileCache | None = None) -> None:
        self._wanted = np.zeros(self.stored.lengths.shape, np.int64)
        self._shared = shared
        self._cache.clear()
        for box in filter(None, map(self._inside, boxes)):
            rows, heights, _, _ = zip(*_overlaps(box.y, box.height, self._height), strict=True)
            columns, widths, _, _ = zip(*_overlaps(box.x, box.width, self._width), strict=True)
            self._wanted[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] += np.multiply.outer(heights, widths)

    def cuts(self, box: Box) -> range:
        return range(self._height - box.y % self._height, box.height, self._height)

    def _fill(self, box: Box, out: np.ndarray) -> None:
        columns = _overlaps(box.x, box.width, self._width)
        pending = []
        for row, height, box_rows, tile_rows in _overlaps(box.y, box.height, self._height):
            for column, width, box_columns, tile_columns in columns:
                part = out[box_rows, box_columns]
                crop = tile_rows, tile_columns
                used = height * width
                if used >= self._wanted.item(row, column):
                    part[:] = self._fetch(row, column)[crop]
                    continue
                cached = self._cached(row, column, used)
                if cached.pixels is None:
                    pending.append((part, crop, row, column, cached))
                else:
                    part[:] = cached.pixels[crop]
        # Other threads are decoding these, so they are left until last.
        for part, crop, row, column, cached in pending:
            with cached.lock:
                pixels = self._decode(row, column) if cached.pixels is None else cached.pixels
                part[:] = pixels[crop]

    def _cached(self, row: int, column: int, used: int) -> _CachedTile:
        """Returns a stored tile's entry, and decodes it unless another thread has begun to. Its last use evicts it."""
        with self._lock:
            known = self._cache.pop((row, column), None)
            cached = known or _CachedTile(self._wanted.item(row, column))
            cached.unused -= used
            if cached.unused > 0:
                self._cache[row, column] = cached
                if len(self._cache) * self._area * 3 > _CACHE_BYTES:
                    self._cache.popitem(last=False)
            if known:
                return cached
            cached.lock.acquire()
        try:
            cached.pixels = self._fetch(row, column)
        finally:
            cached.lock.release()
        return cached

    def _fetch(self, row: int, column: int) -> np.ndarray:
        """Returns a stored tile's pixels, through the shared cache if another process may read part of the tile."""
        wanted = self._wanted.item(row, column)
        if not self._shared or wanted >= self._area:
            return self._decode(row, column)
        pixels = self._shared.get(row, column, self._shape)
        if pixels is None:
            pixels = self._decode(row, column)
            self._shared.put(row, column, pixels)
        self._shared.use(row, column, wanted)
        return pixels

    def _decode(self, row: int, column: int) -> np.ndarray:
        data = self.slide.stored_bytes(self.stored, row, column)
        if not data and self.slide.is_unscanned(self.level, row, column):
            return np.full(self._shape, WHITE, np.uint8)
        try:
            if not data:
                raise Damaged("it has no bytes")
            pixels = self.codec.decode(data)
            if pixels.shape != self._shape or pixels.dtype != np.uint8:
                raise Damaged("it has the wrong size")
        except Damaged as error:
            raise Damaged(f"stored tile in row {row}, column {column}: {error}") from error
        return pixels


def _overlaps(start: int, length: int, side: int) -> list[tuple[int, int, slice, slice]]:
    """Returns how a box overlaps each stored tile along one axis.

    Each item has the tile's index, the overlap's length, and the overlap as a slice of the box and of the tile.
    """
    overlaps = []
    for index in range(start // side, tiff.ceil_div(start + length, side)):
        corner = index * side - start
        first = max(corner, 0)
        end = min(corner + side, length)
        overlaps.append((index, end - first, slice(first, end), slice(first - corner, end - corner)))
    return overlaps
