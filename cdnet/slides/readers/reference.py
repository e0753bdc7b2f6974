"""The reference reader, OpenSlide. It reads every format, and the faster readers are compared with it."""

import threading
from contextlib import suppress
from itertools import product

import cv2
import numpy as np
import openslide
from PIL import Image

from cdnet.errors import Refusal
from cdnet.slides.readers.base import Damaged, FullSizeReader
from cdnet.slides.slide import Box, Level, Slide, open_handle

_DISK_FAULT = "I/O error"
"""OpenSlide has one exception type and no error codes, so only these words in its message mark a failed read."""


class OpenSlideReader(FullSizeReader):
    name = "openslide"

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        super().__init__(slide, level, reduction)
        self._lock = threading.Lock()

    def _decode(self, box: Box) -> np.ndarray:
        with suppress(openslide.OpenSlideError):
            return self._read(self.slide.handle, box)
        # After one failed read, a handle fails every call from every thread. So another box may have been at fault.
        with self._lock:
            fresh = open_handle(self.slide.path)
            try:
                return self._read(fresh, box)
            except openslide.OpenSlideError as error:
                fresh = open_handle(self.slide.path)
                self._refuse_disk_fault(box, error)
                raise Damaged(str(error)) from error
            finally:
                self.slide.handle = fresh

    def _refuse_disk_fault(self, box: Box, error: Exception) -> None:
        """Fails the slide if the disk is at fault. That may pass, whereas damage is stored with the features."""
        if _DISK_FAULT in str(error):
            raise Refusal(f"unreadable: {error}.") from error
        stored = self.level.stored
        if stored:  # libtiff hides the cause, so read the same bytes to see whether the disk fails.
            for row, column in product(*stored.touched(*box)):
                self.slide.stored_bytes(stored, row, column)

    def _read(self, handle: openslide.OpenSlide, box: Box) -> np.ndarray:
        # OpenSlide divides the corner by its own downsample, not by the whole number that the level stands for.
        downsample = handle.level_downsamples[self.level.index]
        corner = round(box.x * downsample), round(box.y * downsample)
        region = handle.read_region(corner, self.level.index, (box.width, box.height))
        pixels = np.asarray(region)
        if pixels[..., 3].min() < 255:
            pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
