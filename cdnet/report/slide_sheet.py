"""Draws the pictures of one scored slide: its two heat maps, its top patches, and a summary of them all."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cdnet.report.canvas import ALARM, GAP, Canvas
from cdnet.report.heatmap import ColourScale, boxes, fit, jpeg, overlay
from cdnet.report.tile_map import SUMMARY, Bounds, PatchMap

_PANEL_PX = 640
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
    attention_scale = ColourScale.of_attention(attention)
    score_scale = ColourScale.of_scores(*scores.limits)
    yield "attention.jpg", jpeg(overlay(overview, bounds, patches.xy, patches.size, attention, attention_scale))
    yield "scores.jpg", jpeg(overlay(overview, bounds, patches.xy, patches.size, scores.values, score_scale))
    for rank, (row, pixels) in enumerate(top.items(), 1):
        yield "top{}-x{}-y{}.jpg".format(rank, *patches.xy[row]), jpeg(pixels)

    # The summary has the text at the top, then three panels side by side, then the top patches.
    small = fit(overview, _PANEL_PX)
    panels_y = 2 * GAP + (len(lines) + 1) * _LINE_PX
    patches_y = panels_y + len(small) + _LINE_PX + GAP
    row_px = _PATCH_PX + _LINE_PX + GAP
    canvas = Canvas(_WIDTH_PX, patches_y + math.ceil(len(top) / _PATCHES_PER_ROW) * row_px + _LINE_PX)
    canvas.text(GAP, GAP - 4, lines[0], _TEXT_PX, 26)
    for number, line in enumerate(lines[1:], 1):
        canvas.text(GAP, GAP + number * _LINE_PX, line, _TEXT_PX, colour=ALARM)

    canvas.text(GAP, panels_y - _LINE_PX, "Slide, with its top patches outlined" if top else "Slide", _PANEL_PX)
    canvas.picture(GAP, panels_y, small)
    outlines = boxes(small, bounds, patches.xy[list(top)], patches.size) + 2 * [GAP, panels_y]
    for rank, box in enumerate(outlines, 1):
        canvas.mark(tuple(box), str(rank))

    def heat_map(column: int, title: str, values: np.ndarray, scale: ColourScale, ends: tuple[str, str]) -> None:
        x = GAP + column * (_PANEL_PX + GAP)
        canvas.text(x, panels_y - _LINE_PX, title, _PANEL_PX)
        canvas.picture(x, panels_y, overlay(small, bounds, patches.xy, patches.size, values, scale))
        canvas.legend(x, panels_y + len(small) + 6, scale, bottom=ends[0], top=ends[1])

    title = f"Attention for {scores.shown_class}" if scores.shown_class else "Attention"
    if patches.is_flat:
        title += " (nearly uniform)"
    heat_map(1, title, attention, attention_scale, ("0", f"{attention_scale.top:,.1f} × mean attention"))
    heat_map(2, f"{scores.title} from each patch alone", scores.values, score_scale, scores.ends)

    for index, (row, pixels) in enumerate(top.items()):
        x = GAP + index % _PATCHES_PER_ROW * (_PATCH_PX + GAP)
        y = patches_y + index // _PATCHES_PER_ROW * row_px
        canvas.picture(x, y, fit(pixels, _PATCH_PX))
        caption = f"{index + 1}: attention {attention[row]:,.1f}, {scores.describe(scores.values.item(row))}"
        canvas.text(x, y + _PATCH_PX + 4, caption, _PATCH_PX, 16)
    canvas.text(GAP, canvas.height - _LINE_PX, "For research, not diagnosis.", _TEXT_PX, 16)
    yield SUMMARY, canvas.jpeg()
