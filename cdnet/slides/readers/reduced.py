"""The fast CPU reader: stored tiles are decoded at reduced size and laid side by side."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from cdnet.slides import tiff
from cdnet.slides.readers.base import WHITE, Damaged, Reader, Unsupported
from cdnet.slides.readers.jpeg import Jpeg
from cdnet.slides.readers.jpeg2000 import Jpeg2000
from cdnet.slides.slide import Box, Level, Slide

_SEAM_BYTES = 32 << 20
"""Holds a whole row of stored tiles of a slide 150,000 px wide."""


@dataclass
class _Seam:
    unused: int
    pixels: np.ndarray | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while it is being decoded."""


class ReducedReader(Reader):
    """A stored tile that a box covers only in part is kept for the neighbouring boxes, so it is decoded once."""

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        stored = level.stored
        if not stored or not stored.is_rgb8 or stored.tile_width % 16 or stored.tile_height % 16:
            raise Unsupported("not a tiled RGB TIFF")
        self.codec: Jpeg | Jpeg2000
        if stored.compression == tiff.JPEG:
            self.codec = Jpeg(stored, reduction)
        elif stored.compression in (tiff.JPEG2000_YCBCR, tiff.JPEG2000_RGB):
            self.codec = Jpeg2000(stored, reduction, [slide.stored_bytes(stored, *at) for at in stored.samples()])
        else:
            raise Unsupported(f"no reduced-size decoder for compression {stored.compression}")
        super().__init__(slide, level, self.codec.reduction)
        self.name, self.shift, self.stored = self.codec.name, self.codec.shift, stored
        self._shape = stored.tile_height // self.reduction, stored.tile_width // self.reduction, 3
        self._seams: OrderedDict[tuple[int, int], _Seam] = OrderedDict()
        self._lock = threading.Lock()

    def _fill(self, box: Box, out: np.ndarray) -> None:
        height, width, _ = self._shape
        awaited = []
        for row in range(box.y // height, -(-(box.y + box.height) // height)):
            y = row * height - box.y
            top, bottom = max(y, 0), min(y + height, box.height)
            for column in range(box.x // width, -(-(box.x + box.width) // width)):
                x = column * width - box.x
                left, right = max(x, 0), min(x + width, box.width)
                part, used = out[top:bottom, left:right], (bottom - top) * (right - left)
                if used == height * width:
                    part[:] = self._decode(row, column)
                    continue
                seam, crop = self._on_seam(row, column, used), np.s_[top - y : bottom - y, left - x : right - x]
                if seam.pixels is None:
                    awaited.append((part, row, column, seam, crop))
                else:
                    part[:] = seam.pixels[crop]
        for part, row, column, seam, crop in awaited:  # Last, since another thread is decoding them.
            with seam.lock:
                part[:] = (self._decode(row, column) if seam.pixels is None else seam.pixels)[crop]

    def _on_seam(self, row: int, column: int, used: int) -> _Seam:
        """Decodes a shared stored tile unless another box has begun to. It is dropped once all its pixels are used."""
        height, width, _ = self._shape
        with self._lock:
            known = self._seams.pop((row, column), None)
            seam = known or _Seam(height * width)
            seam.unused -= used
            if seam.unused > 0:
                self._seams[row, column] = seam
                if len(self._seams) * height * width * 3 > _SEAM_BYTES:
                    self._seams.popitem(last=False)
            if known:
                return seam
            seam.lock.acquire()
        try:
            seam.pixels = self._decode(row, column)
        finally:
            seam.lock.release()
        return seam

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
