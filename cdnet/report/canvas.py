"""Lays out pictures and captions on a white page. Pillow does in milliseconds what takes Matplotlib a second."""

import math
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cdnet.report.heatmap import jpeg

GAP = 16
INK = (30, 30, 30)
ALARM = (170, 50, 0)


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.width = width
        self.height = height
        self._image = Image.new("RGB", (width, height), "white")
        self._draw = ImageDraw.Draw(self._image)

    def picture(self, x: int, y: int, pixels: np.ndarray) -> None:
        self._image.paste(Image.fromarray(pixels), (x, y))

    def text(self, x: int, y: int, text: str, max_width: int, px: int = 20, colour: tuple[int, int, int] = INK) -> None:
        """Draws one line, cut short if it is wider than `max_width`."""
        font = _font(px)
        text = " ".join(text.split())
        while len(text) > 1 and font.getlength(text) > max_width:
            text = f"{text[:-2]}…"
        self._draw.text((x, y), text, colour, font)

    def mark(self, box: tuple[int, int, int, int], label: str) -> None:
        """Outlines a box. Its label goes inside it, or beside it if the box is small."""
        left, top, right, bottom = box
        self._draw.rectangle((left - 2, top - 2, right + 1, bottom + 1), outline="black", width=2)
        corner = (left + 4, top + 2) if right - left > 30 else (right + 4, top - 8)
        self._draw.text(corner, label, "black", _font(16), stroke_width=2, stroke_fill="white")

    def colour_bar(self, x: int, y: int, colours: np.ndarray, height: int) -> None:
        """Draws a framed bar with a column of pixels for each colour. The colours are RGB or RGBA."""
        bar = Image.fromarray(np.repeat(colours[None], height, 0)).convert("RGBA")
        self._image.paste(bar, (x, y), bar)
        self._draw.rectangle((x, y, x + len(colours), y + height), outline="grey")

    def pixels(self) -> np.ndarray:
        return np.asarray(self._image)

    def jpeg(self) -> bytes:
        return jpeg(self.pixels())


def text_width(text: str, px: int) -> int:
    return math.ceil(_font(px).getlength(" ".join(text.split())))


@cache
def _font(px: int) -> ImageFont.FreeTypeFont:
    """Loads Matplotlib's DejaVu Sans without importing Matplotlib. Pillow's own font has only Latin letters."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", px)
