"""The squares in which a browser asks for a slide and for its layers."""

import math
from dataclasses import dataclass

import numpy as np

from cdnet.report.tile_map import Bounds

SQUARE_PX = 512


def finest_zoom(bounds: Bounds) -> int:
    """Returns the zoom of full resolution. At zoom 0 one square holds the scanned area, and each zoom doubles that."""
    return max(0, math.ceil(math.log2(max(bounds[2:]) / SQUARE_PX)))


@dataclass(frozen=True)
class Square:
    """A square of the slide that is drawn `SQUARE_PX` wide. All lengths are level-0 pixels."""

    x: int
    y: int
    step: int
    """The side of one of its pixels."""

    @classmethod
    def at(cls, bounds: Bounds, zoom: int, column: int, row: int) -> "Square | None":
        """Returns None for a square outside the scanned area, or beyond full resolution."""
        left, top, width, height = bounds
        if zoom > finest_zoom(bounds):
            return None
        step = 2 ** (finest_zoom(bounds) - zoom)
        x, y = column * SQUARE_PX * step, row * SQUARE_PX * step
        return cls(left + x, top + y, step) if x < width and y < height else None

    @property
    def side(self) -> int:
        return SQUARE_PX * self.step

    def sample(self, picture: np.ndarray, bounds: Bounds, step: float, outside: int, margin: int = 0) -> np.ndarray:
        """Returns this square's part of a picture of the scanned area, whose pixels are `step` wide.

        Each pixel takes the value under its centre. The result has `margin` more pixels on every side.
        """
        centres = (np.arange(-margin, SQUARE_PX + margin) + 0.5) * self.step
        columns = np.floor((self.x - bounds[0] + centres) / step).astype(int)
        rows = np.floor((self.y - bounds[1] + centres) / step).astype(int)
        part = picture.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
        part[(rows < 0) | (rows >= picture.shape[0])] = outside
        part[:, (columns < 0) | (columns >= picture.shape[1])] = outside
        return part
