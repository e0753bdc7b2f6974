"""Draws the picture with which a user checks a slide's tiling."""

import cv2
import numpy as np
import simplejpeg

from cdnet.slides.mask import INK_COLOUR, TISSUE_COLOUR

_LONGEST_PX = 1024


def draw_preview(
    overview: np.ndarray, tile_px: float = 0, kept: np.ndarray | None = None, inked: np.ndarray | None = None
) -> bytes:
    """Returns a JPEG with a green square on each `kept` cell of the tile grid, and a cross on each `inked` one."""
    zoom = min(1, _LONGEST_PX / max(overview.shape))
    size = [max(1, round(side * zoom)) for side in overview.shape[1::-1]]
    picture = cv2.resize(overview, size, interpolation=cv2.INTER_AREA)
    cell_px = tile_px * zoom
    for corner in _corners(kept):
        start, end = np.rint(cell_px * np.array([corner, corner + 1])).astype(int).tolist()
        cv2.rectangle(picture, start, end, TISSUE_COLOUR)
    for corner in _corners(inked):
        centre = np.rint(cell_px * (corner + 0.5)).astype(int).tolist()
        cv2.drawMarker(picture, centre, INK_COLOUR, cv2.MARKER_TILTED_CROSS, max(2, round(cell_px / 2)))
    return simplejpeg.encode_jpeg(picture, quality=80)


def _corners(cells: np.ndarray | None) -> np.ndarray:
    return np.empty((0, 2)) if cells is None else np.argwhere(cells)[:, ::-1]
