"""OpenSlide: reads every format, and is the twin that the faster readers are compared with."""

import errno
import threading
from itertools import product

import cv2
import numpy as np
import openslide
from PIL import Image

from cdnet.slides.readers.base import Damaged, FullSizeReader
from cdnet.slides.slide import Box, Level, Slide


class OpenSlideReader(FullSizeReader):
    name = "openslide"

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        super().__init__(slide, level, reduction)
        self._lock = threading.Lock()

    def _decode(self, box: Box) -> np.ndarray:
        handle = self.slide.handle
        try:
            return self._read(handle, box)
        except openslide.OpenSlideError:
            pass
        # One failed read leaves a handle in error for good, and for every thread, so the fault may not be this box's.
        with self._lock:
            fresh = openslide.OpenSlide(self.slide.path)
            try:
                return self._read(fresh, box)
            except openslide.OpenSlideError as error:
                fresh = openslide.OpenSlide(self.slide.path)
                self._raise_if_the_disk_fails(box, error)
                raise Damaged(str(error)) from error
            finally:
                self.slide.handle = fresh

    def _raise_if_the_disk_fails(self, box: Box, error: Exception) -> None:
        """Damage is stored with a slide's features, and a disk's fault may pass."""
        if "I/O error" in str(error):
            raise OSError(errno.EIO, str(error)) from error
        if stored := self.level.stored:  # libtiff hides the cause
            rows, columns = stored.touched(*box)
            for place in product(range(rows.start, rows.stop), range(columns.start, columns.stop)):
                self.slide.stored_bytes(stored, *place)

    def _read(self, handle: openslide.OpenSlide, box: Box) -> np.ndarray:
        # OpenSlide divides the corner by its own downsample, not by the whole number that the level stands for.
        downsample = handle.level_downsamples[self.level.index]
        corner = round(box.x * downsample), round(box.y * downsample)
        region = handle.read_region(corner, self.level.index, (box.width, box.height))
        pixels = np.asarray(region)
        if pixels[..., 3].min() < 255:
            pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
