"""Scales and reference masks of ink and of tissue, for overview pictures that come with neither.

They are model-labelled: a language model chose the rules and corrections here, and looked at every result.
They share no code with the detector, and must not be changed to suit it.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
from PIL import Image
from skimage import morphology

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in the picture's pixels."""

_TYPICAL_UM = 28
"""The size of a pixel in most pictures. A scan that fills a slide is about 22 mm high, and its thumbnail 768 px."""
_SMALL_SCANS_UM = {1: 20, 7: 10, 34: 14, 52: 16, 60: 20}
"""The size of a pixel in the others, by their position in the table, as judged from the width of their pen strokes."""
_NO_INK: dict[int, list[Box]] = {
    9: [(230, 170, 290, 230)],
    10: [(745, 160, 800, 195)],
    15: [(50, 535, 100, 600)],
    25: [(820, 140, 880, 190)],
    32: [(450, 265, 490, 305)],
    34: [(405, 460, 470, 520)],
    36: [(600, 355, 650, 395)],
    41: [(735, 325, 792, 370)],
}
"""Folds and pigment that the rules for ink would take."""
_PURPLE_PENS = {15: 42, 23: 36, 24: 42, 26: 38, 35: 48, 37: 48, 39: 42, 42: 50, 50: 45, 51: 38, 52: 62, 59: 42, 60: 55}
"""Where a pen is too thin for the usual rules: the lightness below which all that joins a stroke is ink."""
_MARGIN_PX = 4
"""The width of the band around ink in which a pixel counts as neither ink nor clean tissue."""


@dataclass(frozen=True)
class Labelled:
    name: str
    um_per_px: float
    pixels: np.ndarray
    ink: np.ndarray
    """Pen marks, and the edge of the coverslip."""
    tissue: np.ndarray
    """Clean tissue only."""


def pen_pictures(data: Path, half: str) -> Iterator[Labelled]:
    """Yields one half of the pictures. In order of name, the even ones are `development` and the odd `held-out`."""
    table = pq.read_table(data / "pen_marks/msk_thumbnails.parquet").sort_by("name")
    rows = list(enumerate(table.to_pylist()))
    for number, row in rows[half == "held-out" :: 2]:
        pixels = _open(io.BytesIO(row["jpeg"]))
        ink = _pen(pixels, _PURPLE_PENS.get(number, 0)) & ~_boxes(pixels, _NO_INK.get(number, []))
        um_per_px = _SMALL_SCANS_UM.get(number, _TYPICAL_UM)
        yield Labelled(f"pen-{number:02}", um_per_px, pixels, ink, _clean(_pink(pixels), ink))


def field_pictures(data: Path) -> Iterator[Labelled]:
    pixels = _open(data / "field/pen-red.png")
    ink = _open(data / "field/pen-red-mask.png")[..., 0] > 127  # HistoQC's authors drew this one.
    streaks_on_glass = [(70, 250, 125, 660), (115, 150, 150, 290), (150, 50, 190, 110), (490, 85, 660, 135)]
    streaks_on_glass += [(745, 380, 850, 660)]
    ink |= _pen(pixels) | (_lab(pixels)[1] > 10) & _boxes(pixels, streaks_on_glass)
    yield Labelled("red pen", 22, pixels, ink, _clean(_pink(pixels), ink))

    pixels = _open(data / "field/pen-green-and-coverslip-edge.png")
    edge = np.zeros(pixels.shape[:2], np.uint8)
    cv2.fillPoly(edge, [np.array([(0, 0), (760, 0), (760, 30), (470, 45), (360, 115), (260, 130), (0, 80)])], 1)
    ink = (_pen(pixels) & ~_boxes(pixels, [(0, 560, 640, 853), (790, 0, 1000, 200)])) | (edge > 0)
    yield Labelled("coverslip edge", 28, pixels, ink, _clean(_pink(pixels), ink))

    pixels = _open(data / "field/pen-three-colours.png")
    lightness, red_green, yellow_blue = _lab(pixels)
    ink = _pen(pixels) | _solid((red_green > 30) & (yellow_blue > -2)) | _solid(lightness < 44)
    ink = morphology.closing(ink, morphology.disk(2))
    yield Labelled("three pens", 40, pixels, ink, _clean(_pink(pixels), ink))

    for name, file, um_per_px in (("CD20", "ihc-cd20", 28), ("HER2", "ihc-her2", 20), ("Giemsa", "giemsa", 10)):
        pixels = _open(data / f"field/{file}-overview.png")
        pixels[:55, :240] = 255  # These are screenshots, with a viewer's buttons and map.
        if name != "Giemsa":
            pixels[:165, 785:] = 255
        tissue = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) < (200 if name == "Giemsa" else 228)
        yield Labelled(name, um_per_px, pixels, np.zeros_like(tissue), tissue)


def _open(file: Path | io.BytesIO) -> np.ndarray:
    return np.array(Image.open(file).convert("RGB"))


def _lab(pixels: np.ndarray) -> np.ndarray:
    """Returns CIELAB's three planes, after a median filter."""
    smooth = cv2.medianBlur(pixels, 3).astype(np.float32) / 255
    return cv2.cvtColor(smooth, cv2.COLOR_RGB2Lab).transpose(2, 0, 1)


def _pen(pixels: np.ndarray, darker_than: int = 0) -> np.ndarray:
    """Returns the marks whose colour is certainly ink, with the paler strokes that join them."""
    lightness, red_green, yellow_blue = _lab(pixels)
    chroma = np.hypot(red_green, yellow_blue)
    hue = np.degrees(np.arctan2(yellow_blue, red_green)) % 360
    blue = (hue > 220) & (hue < 295) & (chroma > 14)
    deep_blue = (hue > 220) & (hue < 312) & (chroma > 45)
    green = red_green < -6
    black = (lightness < 25) & (chroma < 25)
    thin_black = (lightness < 38) & (chroma < 25) | (lightness < 62) & (chroma < 14) | (lightness < darker_than)
    sure = _solid(blue | deep_blue | green | black)
    marks = morphology.closing(sure | morphology.opening(thin_black, np.ones((2, 2))), morphology.disk(2))
    return morphology.reconstruction(sure & marks, marks) > 0


def _solid(mask: np.ndarray) -> np.ndarray:
    return morphology.remove_small_objects(morphology.opening(mask, np.ones((2, 2))), max_size=25)


def _pink(pixels: np.ndarray) -> np.ndarray:
    """Returns what haematoxylin and eosin have stained. Air spaces and the inside of fat cells are left out."""
    lightness, red_green, _ = _lab(pixels)
    return morphology.remove_small_objects((red_green > 5) & (lightness < 90), max_size=50)


def _clean(tissue: np.ndarray, ink: np.ndarray) -> np.ndarray:
    return tissue & ~morphology.dilation(ink, morphology.disk(_MARGIN_PX))


def _boxes(pixels: np.ndarray, boxes: list[Box]) -> np.ndarray:
    inside = np.zeros(pixels.shape[:2], bool)
    for left, top, right, bottom in boxes:
        inside[top:bottom, left:right] = True
    return inside
