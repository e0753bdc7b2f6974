"""Paints a value for each patch over a picture of the slide's scanned area."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import simplejpeg

from cdnet.report.tile_map import Bounds, PatchMap

_OPACITY = 0.7
_THUMBNAIL_PX = 320
_SMALLEST_AVERAGED_PX = 2
_GLASS_FROM = 225
"""A pixel is blank glass if all its channels reach this value."""
_STEPS = np.arange(256, dtype=np.uint8)
VIRIDIS = cv2.applyColorMap(_STEPS, cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]


@dataclass(frozen=True)
class ColourScale:
    """Colours for the values from `bottom` to `top`."""

    colours: np.ndarray
    """(256, 3)."""
    top: float
    bottom: float = 0

    @classmethod
    def of_attention(cls, attention: np.ndarray) -> Self:
        """Returns a scale that reaches at least twice the mean attention, so that flat attention looks flat."""
        return cls(VIRIDIS, max(2, attention.max()))

    @classmethod
    def of_scores(cls, bottom: float, top: float) -> Self:
        blue_white_red = np.array([(33, 102, 172), (247, 247, 247), (178, 24, 43)])
        channels = [np.interp(_STEPS, (0, 127.5, 255), channel) for channel in blue_white_red.T]
        return cls(np.stack(channels, 1).astype(np.uint8), top, bottom)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.colours[np.rint(255 * np.interp(values, (self.bottom, self.top), (0, 1))).astype(int)]


def boxes(picture: np.ndarray, bounds: Bounds, xy: np.ndarray, size: int) -> np.ndarray:
    """Returns (N, 4): each patch's left, top, right and bottom in the picture. Each covers at least one pixel."""
    sides = np.array(picture.shape[1::-1])
    start, end = (np.rint((corner - bounds[:2]) * sides / bounds[2:]).astype(int) for corner in (xy, xy + size))
    start = start.clip(0, sides - 1)
    return np.hstack([start, end.clip(start + 1, sides)])


def overlay(
    picture: np.ndarray, bounds: Bounds, xy: np.ndarray, size: int, values: np.ndarray, scale: ColourScale
) -> np.ndarray:
    """Paints the values on a grey copy of the picture, so that the stain is not mistaken for a value.

    Where patches overlap, their values are averaged.
    """
    grey = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    paint = grey.copy()
    corners = boxes(picture, bounds, xy, size)
    is_tiny = size * max(picture.shape[:2]) < _SMALLEST_AVERAGED_PX * max(bounds[2:])
    painted = (_highest if is_tiny else _mean)(corners, values, picture.shape[:2])
    is_covered = ~np.isnan(painted)
    paint[is_covered] = scale(painted[is_covered])
    return cv2.addWeighted(paint, _OPACITY, grey, 1 - _OPACITY, 0)


def _mean(corners: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns each pixel's mean over the boxes that cover it, or NaN where none does."""
    totals = np.zeros(shape)
    counts = np.zeros(shape, int)
    for (left, top, right, bottom), value in zip(corners.tolist(), values.tolist(), strict=True):
        totals[top:bottom, left:right] += value
        counts[top:bottom, left:right] += 1
    return np.divide(totals, counts, out=np.full(shape, np.nan), where=counts > 0)


def _highest(corners: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Is for patches so small that several share a pixel, where a mean would hide the one that matters."""
    highest = np.full(shape, np.nan)
    order = np.argsort(values)
    for (left, top, right, bottom), value in zip(corners[order].tolist(), values[order].tolist(), strict=True):
        highest[top:bottom, left:right] = value
    return highest


def share_on_glass(picture: np.ndarray, bounds: Bounds, xy: np.ndarray, size: int) -> float:
    """Returns the share of the patches under which the picture shows nothing but blank glass."""
    stained = cv2.integral((picture.min(axis=2) < _GLASS_FROM).astype(np.uint8))
    left, top, right, bottom = boxes(picture, bounds, xy, size).T
    return float(
        np.mean(stained[bottom, right] - stained[top, right] - stained[bottom, left] + stained[top, left] == 0)
    )


def thumbnail(picture: np.ndarray, bounds: Bounds, patches: PatchMap) -> bytes:
    """Returns a small JPEG of the attention, painted over a picture of the slide."""
    attention = patches.attention / patches.attention.mean()
    scale = ColourScale.of_attention(attention)
    return jpeg(overlay(fit(picture, _THUMBNAIL_PX), bounds, patches.xy, patches.size, attention, scale), 75)


def fit(picture: np.ndarray, longest_px: int) -> np.ndarray:
    """Resizes the picture so that its longer side is `longest_px`."""
    zoom = longest_px / max(picture.shape[:2])
    size = [max(1, round(side * zoom)) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)


def jpeg(picture: np.ndarray, quality: int = 88) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=quality, colorsubsampling="420")
