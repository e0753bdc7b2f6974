"""The layers that lie over a slide. Each draws any square of itself as RGBA pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from cdnet.report.tile_map import Bounds
from cdnet.slides.mask import INK_COLOUR, TISSUE_COLOUR
from cdnet.viewer.squares import SQUARE_PX, Square

Colour = tuple[int, int, int]
TISSUE, INK, BLUR = TISSUE_COLOUR, INK_COLOUR, (0, 90, 200)

_OUTLINE_PX = 2
_FILL_ALPHA = 16


class Layer(Protocol):
    def draw(self, square: Square) -> np.ndarray: ...


@dataclass(frozen=True)
class MaskLayer:
    """An area, drawn as an outline around a faint tint."""

    mask: np.ndarray
    step: float
    """The side of one of the mask's pixels, in level-0 pixels."""
    bounds: Bounds
    colour: Colour

    def draw(self, square: Square) -> np.ndarray:
        area = square.sample(self.mask, self.bounds, self.step, outside=0, margin=_OUTLINE_PX)
        return outlined(area, self.colour)[_OUTLINE_PX:-_OUTLINE_PX, _OUTLINE_PX:-_OUTLINE_PX]


def outlined(area: np.ndarray, colour: Colour, outline_px: int = _OUTLINE_PX) -> np.ndarray:
    """Returns RGBA pixels for a boolean picture. The outline lies inside the area."""
    area = area.astype(np.uint8)
    inner = cv2.erode(area, np.ones((2 * outline_px + 1,) * 2, np.uint8))
    palette = np.array([(*colour, alpha) for alpha in (0, 255, _FILL_ALPHA)], np.uint8)
    return palette.take(area + inner, axis=0)


@dataclass(frozen=True)
class PatchLayer:
    """A value for each patch. Where patches overlap, or share a pixel, it shows their mean."""

    xy: np.ndarray
    """(N, 2): the patches' corners, in level-0 pixels."""
    size: int
    values: np.ndarray
    colours: Callable[[np.ndarray], np.ndarray]
    """Turns values into RGBA."""

    def draw(self, square: Square) -> np.ndarray:
        corners = (self.xy - (square.x, square.y)) / square.step
        starts = np.floor(corners + 0.5).astype(int)
        ends = np.maximum(starts + 1, np.floor(corners + self.size / square.step + 0.5).astype(int))
        is_inside = ((ends > 0) & (starts < SQUARE_PX)).all(axis=1)
        if not is_inside.any():
            return np.zeros((SQUARE_PX, SQUARE_PX, 4), np.uint8)

        # The patches' edges cut the square into cells of one colour each, and there are far fewer cells than pixels.
        edges = np.stack([starts[is_inside], ends[is_inside]]).clip(0, SQUARE_PX)
        column_widths, columns = _cells(edges[..., 0])
        row_heights, rows = _cells(edges[..., 1])
        shape = len(row_heights), len(column_widths)
        counts = _sum_of_boxes(rows, columns, np.ones(is_inside.sum()), shape).round()
        sums = _sum_of_boxes(rows, columns, self.values[is_inside], shape)
        cells = np.zeros((*shape, 4), np.uint8)
        is_covered = counts > 0
        cells[is_covered] = self.colours(sums[is_covered] / counts[is_covered])
        return cells.repeat(column_widths, axis=1).repeat(row_heights, axis=0)


def _cells(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cuts one axis of a square at these edges. Returns the cells' lengths, and the cell that each edge starts."""
    cuts = np.union1d(edges, [0, SQUARE_PX])
    return np.diff(cuts), cuts.searchsorted(edges)


def _sum_of_boxes(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Adds each value to the cells of its box. `rows` and `columns` are (2, N): each box's start and end."""
    (top, bottom), (left, right) = rows, columns
    changes = np.zeros((shape[0] + 1, shape[1] + 1))
    for corner, sign in (((top, left), 1), ((top, right), -1), ((bottom, left), -1), ((bottom, right), 1)):
        np.add.at(changes, corner, sign * values.astype(float))
    return changes.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]


def plain(colour: Colour) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a scale that gives every value this colour."""
    return lambda values: np.full((len(values), 4), (*colour, 255), np.uint8)
