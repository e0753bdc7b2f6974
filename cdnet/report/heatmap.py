"""Values of tiles, painted over a picture of the slide's scanned area."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import simplejpeg

from cdnet.report.tile_map import Bounds

_OPACITY = 0.7
_STEPS = np.arange(256, dtype=np.uint8)
VIRIDIS = cv2.applyColorMap(_STEPS, cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]


@dataclass(frozen=True)
class Scale:
    """Colours for the values from `bottom` to `top`."""

    colours: np.ndarray
    """(256, 3)."""
    top: float
    bottom: float = 0

    @classmethod
    def of_attention(cls, attention: np.ndarray) -> Self:
        """Never stretched to less than twice an even share, so that flat attention looks flat."""
        return cls(VIRIDIS, max(2, attention.max()))

    @classmethod
    def of_probability(cls) -> Self:
        ends = np.array([(33, 102, 172), (247, 247, 247), (178, 24, 43)])
        return cls(np.stack([np.interp(_STEPS, (0, 127.5, 255), end) for end in ends.T], 1).astype(np.uint8), 1)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.colours[np.rint(255 * np.interp(values, (self.bottom, self.top), (0, 1))).astype(int)]


def boxes(picture: np.ndarray, bounds: Bounds, xy: np.ndarray, size: int) -> np.ndarray:
    """(N, 4): the tiles' left, top, right and bottom in the picture. Each covers at least a pixel of it."""
    sides = np.array(picture.shape[1::-1])
    start, end = (np.rint((corner - bounds[:2]) * sides / bounds[2:]).astype(int) for corner in (xy, xy + size))
    start = start.clip(0, sides - 1)
    return np.hstack([start, end.clip(start + 1, sides)])


def overlay(
    picture: np.ndarray, bounds: Bounds, xy: np.ndarray, size: int, values: np.ndarray, scale: Scale
) -> np.ndarray:
    """RGB of the picture's size. The slide turns grey, or its stain would pass for the scale's colours."""
    grey = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    paint, order = grey.copy(), np.argsort(values)  # where tiles share a pixel, the highest shows
    for (left, top, right, bottom), colour in zip(
        boxes(picture, bounds, xy[order], size).tolist(), scale(values[order]), strict=True
    ):
        paint[top:bottom, left:right] = colour
    return cv2.addWeighted(paint, _OPACITY, grey, 1 - _OPACITY, 0)


def thumbnail(
    preview: bytes, bounds: Bounds, xy: np.ndarray, size: int, attention: np.ndarray, longest_px: int = 320
) -> bytes:
    """A small JPEG of attention, on any scale, over a slide's stored preview."""
    attention, picture = attention / attention.mean(), fit(simplejpeg.decode_jpeg(preview), longest_px)
    return jpeg(overlay(picture, bounds, xy, size, attention, Scale.of_attention(attention)), 75)


def fit(picture: np.ndarray, longest_px: int) -> np.ndarray:
    zoom = longest_px / max(picture.shape[:2])
    size = [max(1, round(side * zoom)) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)


def jpeg(picture: np.ndarray, quality: int = 88) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=quality, colorsubsampling="420")
