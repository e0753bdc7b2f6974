"""cuCIM's CPU reader, where it is installed: quicker than OpenSlide on TIFFs that have no reduced-size decoder."""

import os

import numpy as np

from cdnet.slides.readers.base import FullSizeReader, Unsupported
from cdnet.slides.readers.plain import OpenSlideReader
from cdnet.slides.slide import Box, Level, Slide


class CucimReader(FullSizeReader):
    name = "cucim"

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        super().__init__(slide, level, reduction)
        # It places other levels by its own rounded downsample, and paints unscanned areas black.
        if level.index > 0 or level.sparse or not (level.stored and level.stored.is_rgb8):
            raise Unsupported("cuCIM is used for level 0 of RGB TIFFs only")
        if level.stored.tile_width % 16 or level.stored.tile_height % 16:  # It aborts the process on these.
            raise Unsupported("its stored tiles are not multiples of 16 px")
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # Else a cufile.log appears in the working folder.
        try:
            from cucim.clara import CuImage

            self._image = CuImage(slide.path)
        except Exception as error:
            raise Unsupported(f"cuCIM: {error}") from error
        self._plain = OpenSlideReader(slide, level, reduction)

    def _decode(self, box: Box) -> np.ndarray:
        if box.is_inside(self.level.width, self.level.height):
            try:
                return np.asarray(self._image.read_region((box.x, box.y), (box.width, box.height), 0))
            except (RuntimeError, ValueError):
                pass
        return self._plain._decode(box)
