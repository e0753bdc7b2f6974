"""Paints a value for each patch over a picture of the slide's scanned area."""

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from cdnet.report.scales import Scale
from cdnet.report.tile_map import Bounds

_SMALLEST_AVERAGED_PX = 2
_GLASS_FROM = 225
"""A pixel is blank glass if all its channels reach this value."""


def boxes(picture: np.ndarray, bounds: Bounds, xy: np.ndarray, size: int) -> np.ndarray:
    """Returns (N, 4): each patch's left, top, right and bottom in the picture. Each covers at least one pixel."""
    sides = np.array(picture.shape[1::-1])
    start, end = (np.rint((corner - bounds[:2]) * sides / bounds[2:]).astype(int) for corner in (xy, xy + size))
    start = start.clip(0, sides - 1)
    return np.hstack([start, end.clip(start + 1, sides)])


def overlay(
    picture: np.ndarray, bounds: Bounds, xy: np.ndarray, size: int, values: np.ndarray, scale: Scale
) -> np.ndarray:
    """Paints the values over the picture, which shows through.

    Where patches overlap, their values are averaged.
    """
    corners = boxes(picture, bounds, xy, size)
    is_tiny = size * max(picture.shape[:2]) < _SMALLEST_AVERAGED_PX * max(bounds[2:])
    painted = (_highest if is_tiny else _mean)(corners, values, picture.shape[:2])
    paint = Image.fromarray(scale(painted))
    blended = Image.fromarray(picture)
    blended.paste(paint, mask=paint)
    return np.asarray(blended)


def _mean(corners: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns each pixel's mean over the boxes that cover it, or NaN where none does."""
    totals = np.zeros(shape, np.float32)
    counts = np.zeros(shape, np.float32)
    for (left, top, right, bottom), value in zip(corners.tolist(), values.tolist(), strict=True):
        totals[top:bottom, left:right] += value
        counts[top:bottom, left:right] += 1
    return np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)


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


def without_grid(preview: np.ndarray) -> np.ndarray:
    """Turns the green lines of a stored preview grey, so that they are not mistaken for attention."""
    red, green, blue = np.moveaxis(preview, 2, 0)
    is_green = green > np.maximum(red, blue)
    return np.where(is_green[..., None], green[..., None], preview)


def fit(picture: np.ndarray, longest_px: int) -> np.ndarray:
    """Resizes the picture so that its longer side is `longest_px`."""
    zoom = longest_px / max(picture.shape[:2])
    size = [max(1, round(side * zoom)) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)


def jpeg(picture: np.ndarray, quality: int = 88) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=quality, colorsubsampling="420")
