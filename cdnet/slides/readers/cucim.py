"""cuCIM's CPU reader, which is optional. It is quicker than OpenSlide on TIFFs that are not JPEG or JPEG 2000."""

import os

import numpy as np

from cdnet import compute
from cdnet.slides.readers.base import FullSizeReader, NotApplicable, Unsupported
from cdnet.slides.readers.reference import SourceReader
from cdnet.slides.slide import Box, Level, Slide


class CucimReader(FullSizeReader):
    name = "cucim"

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        super().__init__(slide, level, reduction)
        if slide.source.name != "openslide":
            raise NotApplicable("cuCIM is used only for TIFFs that OpenSlide reads too")
        # cuCIM places other levels by its own rounded downsample, and paints unscanned areas black.
        if level.index > 0 or level.sparse or not (level.stored and level.stored.is_rgb8):
            raise NotApplicable("cuCIM is used for level 0 of RGB TIFFs only")
        if level.stored.tile_width % 16 or level.stored.tile_height % 16:  # cuCIM aborts the process on these.
            raise NotApplicable("its stored tiles are not multiples of 16 px")
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # Else a cufile.log appears in the working folder.
        try:
            from cucim.clara import CuImage

            self._image = CuImage(slide.path)
        except ModuleNotFoundError as error:
            raise NotApplicable(f"cuCIM is not installed ({error})") from error
        except Exception as error:  # Only cuCIM's code ran, and its errors have no common type.
            raise Unsupported(f"cuCIM failed to start or to open the file ({error})") from error
        self._reference = SourceReader(slide, level, reduction)

    def _decode(self, box: Box) -> np.ndarray:
        if not box.is_inside(self.level.width, self.level.height):
            return self._reference._decode(box)
        try:
            return np.asarray(self._image.read_region((box.x, box.y), (box.width, box.height), 0))
        except (RuntimeError, ValueError):
            pixels = self._reference._decode(box)  # This raises `Damaged` if the file is at fault.
            compute.fall_back("OpenSlide reads some tiles, because cuCIM failed on them.")
            return pixels
