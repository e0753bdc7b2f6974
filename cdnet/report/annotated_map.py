"""Draws a heat map as a figure: the painted slide, and under it a colour bar and a scale bar."""

import math

import numpy as np

from cdnet.report.canvas import Canvas, text_width
from cdnet.report.heatmap import fit, jpeg, overlay
from cdnet.report.scales import Scale, attention_scale
from cdnet.report.tile_map import Bounds, PatchMap

_THUMBNAIL_PX = 560
_THUMBNAIL_FONT_PX = 20
# The legend is laid out in multiples of the font's size.
_LEGEND_HEIGHT = 4.6
_LEAST_WIDTH = 26
_MARGIN = 0.5
_COLOUR_BAR_WIDTH = 16
_LONGEST_SCALE_BAR = 8


def annotated_map(
    picture: np.ndarray, bounds: Bounds, patches: PatchMap, values: np.ndarray, scale: Scale, font_px: int
) -> np.ndarray:
    """Returns RGB pixels. The picture keeps its size and its place at the top left."""
    height, width = picture.shape[:2]
    canvas = Canvas(max(width, _LEAST_WIDTH * font_px), height + legend_height(font_px))
    canvas.picture(0, 0, overlay(picture, bounds, patches.xy, patches.size, values, scale))

    margin = round(_MARGIN * font_px)
    title_y, bar_y, labels_y = (height + round(lines * font_px) for lines in (0.4, 1.9, 2.9))
    canvas.text(margin, title_y, scale.title, canvas.width - 2 * margin, font_px)
    bar_px = _COLOUR_BAR_WIDTH * font_px
    canvas.colour_bar(margin, bar_y, scale.bar(bar_px), round(0.8 * font_px))
    for label, is_right in zip(scale.ends, (False, True), strict=True):
        label_px = min(text_width(label, font_px), bar_px // 2 - margin)
        canvas.text(margin + is_right * (bar_px - label_px), labels_y, label, label_px, font_px)

    if patches.mpp:
        um_per_px = patches.mpp * bounds[2] / width
        length_um = round_length(_LONGEST_SCALE_BAR * font_px * um_per_px)
        length_px = round(length_um / um_per_px)
        right = canvas.width - margin
        canvas.picture(right - length_px, bar_y + margin, np.zeros((round(0.3 * font_px), length_px, 3), np.uint8))
        label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
        label_px = text_width(label, font_px)
        canvas.text(right - (max(length_px, label_px) + label_px) // 2, labels_y, label, label_px, font_px)
    return canvas.pixels()


def legend_height(font_px: int) -> int:
    return round(_LEGEND_HEIGHT * font_px)


def round_length(most: float) -> float:
    """Returns the greatest length up to `most` that is 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(most))
    return max((step * power for step in (2, 5) if step * power <= most), default=power)


def thumbnail(picture: np.ndarray, bounds: Bounds, patches: PatchMap) -> bytes:
    """Returns a small JPEG of the attention, for the report."""
    small = fit(picture, _THUMBNAIL_PX)
    scale = attention_scale(patches)
    return jpeg(annotated_map(small, bounds, patches, patches.attention, scale, _THUMBNAIL_FONT_PX), 75)
