"""Draws the pictures of one scored slide: its two heat maps, its top patches, and a summary of them all."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cdnet.report.annotated_map import annotated_map, legend_height
from cdnet.report.canvas import ALARM, GAP, Canvas
from cdnet.report.heatmap import boxes, fit, jpeg
from cdnet.report.scales import attention_scale, score_scale
from cdnet.report.tile_map import SUMMARY, Bounds, PatchMap

_FONTS_PER_MAP = 56
"""A heat map's longer side, in sizes of its font. At the width of a page, the text is then about 9 points."""
_PANEL_PX = 640
_PANEL_FONT_PX = 18
_LINE_PX = 30
_PATCHES_PER_ROW = 6
_WIDTH_PX = 3 * _PANEL_PX + 4 * GAP
_TEXT_PX = _WIDTH_PX - 2 * GAP
_PATCH_PX = (_WIDTH_PX - GAP) // _PATCHES_PER_ROW - GAP


def pictures(
    patches: PatchMap, overview: np.ndarray, bounds: Bounds, top: Mapping[int, np.ndarray], lines: Sequence[str]
) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each JPEG file.

    `top` maps the rows of the top patches to their pixels, best first. `lines` is a title and then any warnings.
    """
    attention = patches.attention
    scores = patches.scores
    layers = {"attention": (attention, attention_scale(patches)), "scores": (scores.values, score_scale(scores))}
    font_px = max(_PANEL_FONT_PX, max(overview.shape) // _FONTS_PER_MAP)
    for name, layer in layers.items():
        yield f"{name}.jpg", jpeg(annotated_map(overview, bounds, patches, *layer, font_px))
    for rank, (row, pixels) in enumerate(top.items(), 1):
        yield "top{}-x{}-y{}.jpg".format(rank, *patches.xy[row]), jpeg(pixels)

    # The summary has the text at the top, then three panels side by side, then the top patches.
    small = fit(overview, _PANEL_PX)
    panels_y = 2 * GAP + len(lines) * _LINE_PX
    patches_y = panels_y + len(small) + legend_height(_PANEL_FONT_PX) + GAP
    row_px = _PATCH_PX + _LINE_PX + GAP
    canvas = Canvas(_WIDTH_PX, patches_y + math.ceil(len(top) / _PATCHES_PER_ROW) * row_px + _LINE_PX)
    canvas.text(GAP, GAP - 4, lines[0], _TEXT_PX, 26)
    for number, line in enumerate(lines[1:], 1):
        canvas.text(GAP, GAP + number * _LINE_PX, line, _TEXT_PX, colour=ALARM)

    title = "Slide, with its top patches outlined" if top else "Slide"
    canvas.text(GAP, panels_y + len(small) + GAP // 2, title, _PANEL_PX, _PANEL_FONT_PX)
    canvas.picture(GAP, panels_y, small)
    outlines = boxes(small, bounds, patches.xy[list(top)], patches.size) + 2 * [GAP, panels_y]
    for rank, box in enumerate(outlines, 1):
        canvas.mark(tuple(box), str(rank))

    for column, layer in enumerate(layers.values(), 1):
        panel = annotated_map(small, bounds, patches, *layer, _PANEL_FONT_PX)
        canvas.picture(GAP + column * (_PANEL_PX + GAP), panels_y, panel)

    for index, (row, pixels) in enumerate(top.items()):
        x = GAP + index % _PATCHES_PER_ROW * (_PATCH_PX + GAP)
        y = patches_y + index // _PATCHES_PER_ROW * row_px
        canvas.picture(x, y, fit(pixels, _PATCH_PX))
        caption = f"{index + 1}: attention {attention[row]:,.1f}, {scores.describe(scores.values.item(row))}"
        canvas.text(x, y + _PATCH_PX + 4, caption, _PATCH_PX, 16)
    canvas.text(GAP, canvas.height - _LINE_PX, "For research, not diagnosis.", _TEXT_PX, 16)
    yield SUMMARY, canvas.jpeg()
