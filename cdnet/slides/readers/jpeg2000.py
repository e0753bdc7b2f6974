"""Stored JPEG 2000 tiles, decoded without their finest resolutions."""

import io
from collections.abc import Sequence
from contextlib import suppress

import cv2
import imagecodecs
import numpy as np
from PIL import Image

from cdnet.slides.readers.base import Damaged, Unsupported
from cdnet.slides.readers.codestream import Codestream, Irregular, MainHeader, main_header
from cdnet.slides.tiff import JPEG2000_YCBCR, StoredTiles

_CENTRED = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
FROM_YCBCR = np.column_stack([_CENTRED, _CENTRED @ [0, -128, -128]])
"""The matrix that turns (Y, Cb, Cr, 1) into RGB."""
_DECODER_ERRORS = (RuntimeError, ValueError, OSError, SyntaxError, cv2.error)
"""The errors that imagecodecs, Pillow and OpenCV raise for corrupt data."""


class Jpeg2000:
    name = "jpeg2000"

    def __init__(self, stored: StoredTiles, reduction: int, samples: Sequence[bytes]) -> None:
        self._size = stored.tile_width, stored.tile_height
        self.sample_header = _first_intact_header(samples)
        self._halvings = min(reduction.bit_length() - 1, self.sample_header.halvings, 4)
        self.reduction = 1 << self._halvings
        # The wavelet's samples sit on the first pixel of each block, not in its middle.
        self.shift = (1 - 1 / self.reduction) / 2
        # Both decoders convert the colours themselves when the chroma is subsampled.
        self._is_ycbcr = stored.compression == JPEG2000_YCBCR and not self.sample_header.is_subsampled

    def is_as_declared(self, data: bytes) -> bool:
        """Returns whether the tile's own header agrees with the TIFF's size, and with the other tiles' colours."""
        header = main_header(data)
        return (header.width, header.height, header.components) == (*self._size, self.sample_header.components)

    def decode(self, data: bytes) -> np.ndarray:
        if not self.is_as_declared(data):  # Decoders allocate whatever the header asks for.
            raise Damaged("it has the wrong size or colours")
        try:
            reduced = Codestream.parse(data).reduced(self._halvings).to_bytes()
        except Irregular:
            reduced = None
        try:
            pixels = imagecodecs.jpeg2k_decode(reduced) if reduced else self._decode_any_layout(data)
            return cv2.transform(pixels, FROM_YCBCR) if self._is_ycbcr else pixels
        except _DECODER_ERRORS as error:
            raise Damaged(str(error)) from error

    def _decode_any_layout(self, data: bytes) -> np.ndarray:
        """Decodes with Pillow, which can reduce any layout but has a slower build of OpenJPEG."""
        with Image.open(io.BytesIO(data), formats=["JPEG2000"]) as image:
            image.reduce = self._halvings  # type: ignore[method-assign, assignment]
            image.load()
            return np.asarray(image)


def _first_intact_header(samples: Sequence[bytes]) -> MainHeader:
    for data in samples:
        with suppress(Damaged):
            return main_header(data)
    raise Unsupported("none of the sampled JPEG 2000 tiles is intact")
