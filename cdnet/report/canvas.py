"""Lays out pictures and captions on a white page. Pillow does in milliseconds what takes Matplotlib a second."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cdnet.report.heatmap import ColourScale, jpeg

GAP = 16
INK = (30, 30, 30)
ALARM = (170, 50, 0)
_MAX_LABEL_PX = 180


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

    def legend(self, x: int, y: int, scale: ColourScale, top: str, bottom: str = "") -> None:
        """Draws a colour bar of 256 px with a label at each end."""
        bottom = bottom or f"{round(scale.bottom, 2):g}"
        self.text(x, y, bottom, _MAX_LABEL_PX, 16)
        x += min(round(_font(16).getlength(bottom)), _MAX_LABEL_PX) + 8
        self.picture(x, y + 2, np.repeat(scale.colours[None], 14, 0))
        self.text(x + 264, y, top, self.width - x - 264, 16)

    def jpeg(self) -> bytes:
        return jpeg(np.asarray(self._image))


@cache
def _font(px: int) -> ImageFont.FreeTypeFont:
    """Loads Matplotlib's DejaVu Sans without importing Matplotlib. Pillow's own font has only Latin letters."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", px)
