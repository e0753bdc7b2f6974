"""Pictures with captions, set out on a white sheet. Pillow does in milliseconds what takes Matplotlib a second."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cdnet.report.heatmap import Scale, jpeg

GAP = 16
INK, ALARM = (30, 30, 30), (170, 50, 0)


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self._image = Image.new("RGB", (width, height), "white")
        self._draw = ImageDraw.Draw(self._image)

    def picture(self, x: int, y: int, pixels: np.ndarray) -> None:
        self._image.paste(Image.fromarray(pixels), (x, y))

    def text(self, x: int, y: int, text: str, room: int, px: int = 20, colour: tuple[int, int, int] = INK) -> None:
        """One line, cut short if it is wider than `room`."""
        font, text = _font(px), " ".join(text.split())
        while len(text) > 1 and font.getlength(text) > room:
            text = f"{text[:-2]}…"
        self._draw.text((x, y), text, colour, font)

    def mark(self, box: tuple[int, int, int, int], label: str) -> None:
        """Outlines a place in a picture, however small it is."""
        left, top, right, bottom = box
        self._draw.rectangle((left - 2, top - 2, right + 1, bottom + 1), outline="black", width=2)
        corner = (left + 4, top + 2) if right - left > 30 else (right + 4, top - 8)
        self._draw.text(corner, label, "black", _font(16), stroke_width=2, stroke_fill="white")

    def legend(self, x: int, y: int, scale: Scale, top: str) -> None:
        """A bar of 256 px with its two ends named."""
        self.text(x, y, bottom := f"{round(scale.bottom, 2):g}", 50, 16)
        x += round(_font(16).getlength(bottom)) + 8
        self.picture(x, y + 2, np.repeat(scale.colours[None], 14, 0))
        self.text(x + 264, y, top, self.width - x - 264, 16)

    def jpeg(self) -> bytes:
        return jpeg(np.asarray(self._image))


@cache
def _font(px: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's DejaVu, found without importing it. Pillow's own font has only Latin letters."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", px)
