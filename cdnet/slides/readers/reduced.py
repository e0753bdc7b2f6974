"""The fast CPU reader: stored tiles are decoded at reduced size and laid side by side."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from cdnet.slides import tiff
from cdnet.slides.readers.base import WHITE, Damaged, Reader, Unsupported
from cdnet.slides.readers.exchange import Exchange
from cdnet.slides.readers.jpeg import Jpeg
from cdnet.slides.readers.jpeg2000 import Jpeg2000
from cdnet.slides.slide import Box, Level, Slide

COMPRESSIONS = (tiff.JPEG, tiff.JPEG2000_YCBCR, tiff.JPEG2000_RGB)
_SEAM_BYTES = 32 << 20
"""Holds a whole row of stored tiles of a slide 150,000 px wide."""


@dataclass
class _Seam:
    unused: int
    pixels: np.ndarray | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while it is being decoded."""


class ReducedReader(Reader):
    """A stored tile is kept while other boxes want some of it, so it is decoded once."""

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        stored = level.stored
        if not stored or not stored.is_rgb8 or stored.tile_width % 16 or stored.tile_height % 16:
            raise Unsupported("not a tiled RGB TIFF")
        if stored.compression not in COMPRESSIONS:
            raise Unsupported(f"no reduced-size decoder for compression {stored.compression}")
        self.codec: Jpeg | Jpeg2000
        if stored.compression == tiff.JPEG:
            self.codec = Jpeg(stored, reduction)
        else:
            self.codec = Jpeg2000(stored, reduction, [slide.stored_bytes(stored, *at) for at in stored.samples()])
        super().__init__(slide, level, self.codec.reduction)
        self.name, self.shift, self.stored = self.codec.name, self.codec.shift, stored
        self._shape = stored.tile_height // self.reduction, stored.tile_width // self.reduction, 3
        self._seams: OrderedDict[tuple[int, int], _Seam] = OrderedDict()
        self._lock = threading.Lock()
        self._area = self._shape[0] * self._shape[1]
        self._wanted = np.broadcast_to(self._area, stored.lengths.shape)
        self._exchange: Exchange | None = None

    def expect(self, boxes: Iterable[Box], exchange: Exchange | None = None) -> None:
        height, width, _ = self._shape
        self._wanted, self._exchange = np.zeros(self.stored.lengths.shape, np.int64), exchange
        self._seams.clear()
        for box in filter(None, map(self._inside, boxes)):
            rows, columns = _spans(box.y, box.height, height), _spans(box.x, box.width, width)
            areas = np.multiply.outer([span[2] for span in rows], [span[2] for span in columns])
            self._wanted[rows[0][0] : rows[-1][0] + 1, columns[0][0] : columns[-1][0] + 1] += areas

    def cuts(self, box: Box) -> range:
        height = self._shape[0]
        return range(height - box.y % height, box.height, height)

    def _fill(self, box: Box, out: np.ndarray) -> None:
        height, width, _ = self._shape
        awaited, columns = [], _spans(box.x, box.width, width)
        for row, down, rows_used, from_rows in _spans(box.y, box.height, height):
            band = out[down]
            for column, across, columns_used, from_columns in columns:
                if (used := rows_used * columns_used) >= self._wanted.item(row, column):
                    band[:, across] = self._obtain(row, column)[from_rows, from_columns]
                elif (seam := self._on_seam(row, column, used)).pixels is None:
                    awaited.append((band[:, across], row, column, seam, (from_rows, from_columns)))
                else:
                    band[:, across] = seam.pixels[from_rows, from_columns]
        for part, row, column, seam, crop in awaited:  # Last, since another thread is decoding them.
            with seam.lock:
                part[:] = (self._decode(row, column) if seam.pixels is None else seam.pixels)[crop]

    def _on_seam(self, row: int, column: int, used: int) -> _Seam:
        """Decodes a shared stored tile unless another box has begun to. It is dropped after its last use."""
        with self._lock:
            known = self._seams.pop((row, column), None)
            seam = known or _Seam(self._wanted.item(row, column))
            seam.unused -= used
            if seam.unused > 0:
                self._seams[row, column] = seam
                if len(self._seams) * self._area * 3 > _SEAM_BYTES:
                    self._seams.popitem(last=False)
            if known:
                return seam
            seam.lock.acquire()
        try:
            seam.pixels = self._obtain(row, column)
        finally:
            seam.lock.release()
        return seam

    def _obtain(self, row: int, column: int) -> np.ndarray:
        if not self._exchange or (wanted := self._wanted.item(row, column)) >= self._area:
            return self._decode(row, column)
        if (pixels := self._exchange.get(row, column, self._shape)) is None:
            pixels = self._decode(row, column)
            self._exchange.put(row, column, pixels)
        self._exchange.use(row, column, wanted)
        return pixels

    def _decode(self, row: int, column: int) -> np.ndarray:
        # Outside the `try`: a failing disk is a fault of this attempt, not lasting damage to the slide.
        data = self.slide.stored_bytes(self.stored, row, column)
        try:
            if not data:
                if self.slide.is_unscanned(self.level, row, column):
                    return np.full(self._shape, WHITE, np.uint8)
                raise ValueError("it has no bytes")
            pixels = self.codec.decode(data)
            if pixels.shape != self._shape or pixels.dtype != np.uint8:
                raise ValueError("it has the wrong size")
        except (ValueError, RuntimeError, OSError, SyntaxError) as error:
            raise Damaged(f"stored tile in row {row}, column {column}: {error}") from error
        return pixels


def _spans(start: int, length: int, side: int) -> list[tuple[int, slice, int, slice]]:
    """For each stored tile along one axis of a box: its index, and their overlap in the box, in all and in the tile."""
    spans = []
    for index in range(start // side, -(-(start + length) // side)):
        corner = index * side - start
        first, last = max(corner, 0), min(corner + side, length)
        spans.append((index, slice(first, last), last - first, slice(first - corner, last - corner)))
    return spans
