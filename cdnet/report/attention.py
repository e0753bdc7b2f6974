"""Draws the paper's Figure 2: a row for each tile, with the class token's attention in each encoder."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from cdnet.report.canvas import GAP, Canvas, text_width
from cdnet.report.heatmap import fit

_PANEL_PX = 448
_LINE_PX = 28
_VIRIDIS = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]


def figure(
    tiles: np.ndarray, maps: Mapping[str, np.ndarray], captions: Sequence[str] = (), heads: bool = False
) -> bytes:
    """Returns a JPEG. `tiles` is uint8 (B, 896, 896, 3), and each of `maps` is (B, heads, n, n).

    The maps in a row share one colour scale, so they can be compared.
    """
    titles, panels = ["Tile"], []
    for title, attention in maps.items():
        titles.append(title)
        panels.append(attention.mean(1))
        if heads:
            for head in range(attention.shape[1]):
                titles.append(f"{title}, head {head + 1}")
                panels.append(attention[:, head])
    column_px = _PANEL_PX + GAP
    row_px = _PANEL_PX + _LINE_PX + GAP
    canvas = Canvas(GAP + len(titles) * column_px, GAP + _LINE_PX + len(tiles) * row_px)
    for column, title in enumerate(titles):
        canvas.text(GAP + column * column_px, GAP - 4, title, _PANEL_PX)
    for row, tile in enumerate(tiles):
        y = GAP + _LINE_PX + row * row_px
        relative = [panel[row] / panel[row].mean() for panel in panels]
        limits = min(map(np.min, relative)), max(map(np.max, relative))
        canvas.picture(GAP, y, fit(np.ascontiguousarray(tile), _PANEL_PX))
        if captions:
            canvas.text(GAP, y + _PANEL_PX + 6, captions[row], _PANEL_PX, 16)
        for column, values in enumerate(relative, 1):
            colours = _VIRIDIS[np.rint(np.interp(values, limits, (0, 255))).astype(int)]
            cells = cv2.resize(colours, (_PANEL_PX, _PANEL_PX), interpolation=cv2.INTER_NEAREST_EXACT)
            canvas.picture(GAP + column * column_px, y, cells)
        _legend(canvas, GAP + column_px, y + _PANEL_PX + 6, *limits)
    return canvas.jpeg()


def _legend(canvas: Canvas, x: int, y: int, lowest: float, highest: float) -> None:
    label = f"{round(lowest, 2):g}"
    canvas.text(x, y, label, _PANEL_PX, 16)
    x += text_width(label, 16) + 8
    canvas.colour_bar(x, y + 2, _VIRIDIS, 14)
    x += len(_VIRIDIS) + 8
    canvas.text(x, y, f"{highest:.2f} × mean attention", canvas.width - x, 16)
