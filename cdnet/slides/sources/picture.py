"""Plain PNG and JPEG pictures, through Pillow. They have one level, and state no scale."""

import threading
from pathlib import Path

import numpy as np
from PIL import JpegImagePlugin, PngImagePlugin

from cdnet.slides.sources import samples
from cdnet.slides.sources.base import Box, Level, SlideSource, cut_short, parsing, refuse_large_piece, stated

_PILLOW_PIXEL_BYTES = 4


class PictureSource(SlideSource):
    name = "pillow"

    def __init__(self, path: str, lazy: bool = False) -> None:
        with Path(path).open("rb") as file:
            is_jpeg = file.read(2) == b"\xff\xd8"
        # `Image.open` has a limit on size of its own, which can only be changed for the whole process.
        kind = JpegImagePlugin.JpegImageFile if is_jpeg else PngImagePlugin.PngImageFile
        with parsing("PNG or JPEG"):
            self._image = kind(path)
        refuse_large_piece("a picture", *self._image.size, _PILLOW_PIXEL_BYTES)
        self._file_size = Path(path).stat().st_size
        self._lock = threading.Lock()
        self.levels = [Level(0, *self._image.size, 1)]
        self.properties = stated("picture", None, None)  # Its dots per inch describe a screen or a printer.

    def decode(self, level: Level, box: Box) -> np.ndarray:
        with self._lock, parsing("PNG or JPEG"):
            try:
                self._image.load()
            except OSError as error:
                if "truncated" in str(error).lower():  # Pillow has no type of error for this.
                    raise cut_short(self._file_size) from error
                raise
        piece = self._image.crop((box.x, box.y, box.x + box.width, box.y + box.height))
        if piece.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it.
            return samples.to_8_bit(np.asarray(piece)[..., None], 65535).repeat(3, axis=2)
        if not piece.has_transparency_data:
            return np.asarray(piece.convert("RGB"))
        pixels = np.asarray(piece.convert("RGBA"))
        return samples.on_white(np.ascontiguousarray(pixels[..., :3]), pixels[..., 3])

    def icc_profile(self) -> bytes | None:
        return self._image.info.get("icc_profile")

    def close(self) -> None:
        self._image.close()


open_source = PictureSource
