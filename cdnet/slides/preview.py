"""The picture by which a person checks a slide's tiling."""

import cv2
import numpy as np
import simplejpeg

_LONGEST_PX = 1024
_KEPT, _INKED = (0, 150, 60), (235, 120, 0)


def draw_preview(
    overview: np.ndarray, tile_px: float = 0, kept: np.ndarray | None = None, inked: np.ndarray | None = None
) -> bytes:
    """A JPEG. `kept` and `inked` mark cells of the tile grid: green squares, and orange crosses for those left out."""
    zoom = min(1, _LONGEST_PX / max(overview.shape))
    size = [max(1, round(side * zoom)) for side in overview.shape[1::-1]]
    picture = cv2.resize(overview, size, interpolation=cv2.INTER_AREA)
    for corner in _corners(kept):
        start, end = np.rint(tile_px * zoom * np.array([corner, corner + 1])).astype(int).tolist()
        cv2.rectangle(picture, start, end, _KEPT)
    for corner in _corners(inked):
        centre = np.rint(tile_px * zoom * (corner + 0.5)).astype(int).tolist()
        cv2.drawMarker(picture, centre, _INKED, cv2.MARKER_TILTED_CROSS, max(2, round(tile_px * zoom / 2)))
    return simplejpeg.encode_jpeg(picture, quality=80)


def _corners(cells: np.ndarray | None) -> np.ndarray:
    return np.empty((0, 2)) if cells is None else np.argwhere(cells)[:, ::-1]
