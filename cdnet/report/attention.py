"""The paper's Figure 2: tiles, and beside each the class token's attention in each encoder."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from cdnet.report.canvas import GAP, Canvas
from cdnet.report.heatmap import VIRIDIS, Scale, fit

_PANEL_PX, _LINE_PX = 448, 28


def figure(
    tiles: np.ndarray, maps: Mapping[str, np.ndarray], captions: Sequence[str] = (), heads: bool = False
) -> bytes:
    """A JPEG. `tiles` is uint8 (B, 896, 896, 3), and each of `maps` is (B, heads, n, n).

    The maps of a row share one scale, so that one is not made to look denser than another.
    """
    panels = []
    for title, own in maps.items():
        panels.append((title, own.mean(1)))
        panels += [(f"{title}, head {at + 1}", own[:, at]) for at in range(own.shape[1] * heads)]
    column_px, row_px = _PANEL_PX + GAP, _PANEL_PX + _LINE_PX + GAP
    canvas = Canvas(GAP + (1 + len(panels)) * column_px, GAP + _LINE_PX + len(tiles) * row_px)
    for at, title in enumerate(["Tile", *(title for title, _ in panels)]):
        canvas.text(GAP + at * column_px, GAP - 4, title, _PANEL_PX)
    for row, tile in enumerate(tiles):
        y, shares = GAP + _LINE_PX + row * row_px, [own[row] / own[row].mean() for _, own in panels]
        scale = Scale(VIRIDIS, max(map(np.max, shares)), min(map(np.min, shares)))
        canvas.picture(GAP, y, fit(np.ascontiguousarray(tile), _PANEL_PX))
        canvas.text(GAP, y + _PANEL_PX + 6, captions[row] if captions else "", _PANEL_PX, 16)
        for at, share in enumerate(shares, 1):
            cells = cv2.resize(scale(share), (_PANEL_PX, _PANEL_PX), interpolation=cv2.INTER_NEAREST_EXACT)
            canvas.picture(GAP + at * column_px, y, cells)
        canvas.legend(GAP + column_px, y + _PANEL_PX + 6, scale, f"{scale.top:.2f} times an even share")
    return canvas.jpeg()
