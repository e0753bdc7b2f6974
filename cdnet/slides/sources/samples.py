"""Turns decoded samples of any depth and colour space into 8-bit RGB."""

import cv2
import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.readers.codestream import main_header
from cdnet.slides.readers.jpeg2000 import FROM_YCBCR
from cdnet.slides.sources.base import WHITE


def to_8_bit(samples: np.ndarray, white: float) -> np.ndarray:
    """Scales an array of shape (rows, columns, samples) so that the value `white` becomes 255."""
    if samples.dtype == np.uint8 and white == WHITE:
        return samples
    scaled = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), 64):  # A whole strip could be too large to hold as floats.
        band = np.nan_to_num(samples[top : top + 64] * np.float32(WHITE / white), copy=False)
        scaled[top : top + 64] = np.rint(band.clip(0, WHITE))
    return scaled


def refuse_other_range(brightest: float, white: float) -> None:
    """Refuses deep samples that are far from the range that the file states, since their white would be a guess."""
    if 0 < brightest < white / 4 or brightest > 2 * white:
        raise Refusal(
            f"unclear brightness: its samples reach {brightest:g}, where white would be {white:g}. Either it shows "
            "fluorescence, or the file does not state its true bit depth. Save a bright-field slide as 8-bit RGB."
        )


def on_white(colours: np.ndarray, alpha: np.ndarray, is_premultiplied: bool = False) -> np.ndarray:
    """Returns RGB pixels as they look in front of white."""
    if alpha.min() == WHITE:
        return colours
    opacity = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
    if not is_premultiplied:
        colours = cv2.multiply(colours, opacity, scale=1 / WHITE)
    return cv2.add(colours, WHITE - opacity)


def from_ycbcr(pixels: np.ndarray) -> np.ndarray:
    return cv2.transform(pixels, FROM_YCBCR)


def jpeg2000_stays_ycbcr(data: bytes) -> bool:
    """Returns whether the decoder leaves this YCbCr picture as it is. It converts those that say what they are."""
    if not data.startswith(b"\xff\x4f"):
        return b"colr\x01\0\0\0\0\0\x12" not in data[:256]  # This box of a JP2 file declares YCbCr.
    header = main_header(data)
    has_colour_transform = header.coding_style[4]
    return not (header.is_subsampled or has_colour_transform)
