"""Turns a reader's pixels into a tile's, by a sub-pixel shift and then a change of scale."""

import math
from functools import lru_cache

import cv2
import numpy as np

from cdnet.slides.slide import Box

_ALIASES_ABOVE = 1.1
"""Shrinking by a larger ratio needs a low-pass filter first."""
_NEGLIGIBLE_DRIFT_PX = 0.05


def window(x: int, y: int, size: int, step: float, shift: float = 0) -> tuple[Box, tuple[float, float]]:
    """Returns the box of a reader's pixels under a level-0 square, and where in that box the square starts.

    There is no margin, so a tile depends on no stored tile that it does not touch.
    """
    left, width, across = _interval(x, size, step, shift)
    top, height, down = _interval(y, size, step, shift)
    return Box(left, top, width, height), (across, down)


def _interval(corner: int, size: int, step: float, shift: float) -> tuple[int, int, float]:
    """Returns one axis of `window`: the first pixel, the length, and the start to the nearest 1/32 of a pixel."""
    first = math.floor(corner / step)
    length = math.ceil((corner + size) / step) - first
    return first, length, round(32 * (corner / step - first + shift)) / 32


def resample(pixels: np.ndarray, start: tuple[float, float], ratio: float, out: np.ndarray) -> np.ndarray:
    """Fills `out` with pixels that are `ratio` times as wide as the given ones, from the corner `start`."""
    result = _resample(pixels, start, (ratio, ratio), out)
    if result is not out:  # OpenCV writes there itself if the size is exactly right.
        out[:] = result[: out.shape[0], : out.shape[1]]
    return out


def resampling_matrix(length: int, start: float, ratio: float, side: int) -> np.ndarray:
    """Returns what `resample` does to one axis as a (side, length) matrix, since a GPU multiplies matrices quickly."""
    return _resample(np.eye(length, dtype=np.float32), (0, start), (1, ratio))[:side, :length]


def _resample(
    pixels: np.ndarray, start: tuple[float, float], ratio: tuple[float, float], out: np.ndarray | None = None
) -> np.ndarray:
    # Cubic throughout: a linear filter would blur some scanners' slides and not others, which a model can learn.
    if any(start) or max(ratio) > _ALIASES_ABOVE:
        across, x = _kernel(start[0], ratio[0])
        down, y = _kernel(start[1], ratio[1])
        pixels = cv2.sepFilter2D(pixels, -1, across, down, anchor=(x, y), borderType=cv2.BORDER_REPLICATE)
    if ratio == (1, 1):
        return pixels
    if round(len(pixels) / ratio[1]) == len(pixels):
        # OpenCV merely copies when the rounded size is unchanged, so add rows until it is not.
        drift = abs(1 / ratio[1] - 1)
        rows = math.ceil(0.51 / drift) - len(pixels) if drift * len(pixels) > _NEGLIGIBLE_DRIFT_PX else 0
        pixels = cv2.copyMakeBorder(pixels, 0, max(16, rows), 0, 16, cv2.BORDER_REPLICATE)
    return cv2.resize(pixels, None, out, fx=1 / ratio[0], fy=1 / ratio[1], interpolation=cv2.INTER_CUBIC)


@lru_cache(maxsize=256)
def _kernel(start: float, ratio: float) -> tuple[np.ndarray, int]:
    """Returns a Catmull-Rom kernel, centred on `start` and widened to stop aliasing, and the index of its tap at 0."""
    width = ratio if ratio > _ALIASES_ABOVE else 1
    if (start, width) == (0, 1):
        return np.ones(1, np.float32), 0
    first = min(0, math.floor(start - 2 * width) + 1)
    t = np.abs(np.arange(first, math.ceil(start + 2 * width)) - start) / width
    inner = 1.5 * t**3 - 2.5 * t**2 + 1
    outer = -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2
    weights = np.select([t < 1, t < 2], [inner, outer])
    return (weights / weights.sum()).astype(np.float32), -first
