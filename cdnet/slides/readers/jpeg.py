"""Stored JPEG tiles, decoded straight at a half, a quarter or an eighth of their size."""

import numpy as np
import simplejpeg

from cdnet.slides.readers.base import Damaged
from cdnet.slides.tiff import StoredTiles

_START, _END = b"\xff\xd8", b"\xff\xd9"
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_DECODER_ERRORS = (ValueError, KeyError)


class Jpeg:
    name = "jpeg"
    shift = 0.0

    def __init__(self, stored: StoredTiles, reduction: int) -> None:
        self.reduction = min(reduction, 8)
        self._width = stored.tile_width // self.reduction
        self._height = stored.tile_height // self.reduction
        # Only the TIFF knows that Aperio's tiles hold RGB: without this marker, decoders take them for YCbCr.
        marker = b"" if stored.is_ycbcr else _ADOBE_RGB
        self._colours = "YCbCr" if stored.is_ycbcr else "RGB"
        self._head = _START + marker + stored.jpeg_tables.removeprefix(_START).removesuffix(_END)

    def has_right_colours(self, data: bytes) -> bool:
        """Returns whether libjpeg will use the colour space that the TIFF declares, as it does under OpenSlide."""
        return self._header(data)[2:] == (self._colours,)

    def is_as_declared(self, data: bytes) -> bool:
        """Returns whether the tile's own header agrees with the TIFF's size."""
        return self._header(data)[:2] == (self._height * self.reduction, self._width * self.reduction)

    def decode(self, data: bytes) -> np.ndarray:
        if not data.startswith(_START):
            raise Damaged("no JPEG header")
        # Misaligned on purpose: libjpeg-turbo writes aligned rows past the cache, and they are read again at once.
        buffer = np.empty(4 + 3 * self._width * self._height, np.uint8)[4:]
        jpeg = self._head + data[2:]
        try:
            # `strict` makes corrupt data an error.
            return simplejpeg.decode_jpeg(
                jpeg, min_width=self._width, min_height=self._height, buffer=buffer, strict=True
            )
        except _DECODER_ERRORS as error:
            raise Damaged(str(error)) from error

    def _header(self, data: bytes) -> tuple[int | str, ...]:
        """Returns the tile's height, width and colour space, or nothing if its header is corrupt."""
        try:
            return simplejpeg.decode_jpeg_header(self._head + data[2:])[:3]
        except _DECODER_ERRORS:
            return ()
