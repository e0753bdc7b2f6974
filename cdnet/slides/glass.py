"""Measures the colour of a slide's empty glass, and refuses a slide whose background shows it to be unusable."""

import cv2
import numpy as np

from cdnet.errors import Refusal

_TYPICAL_GLASS = (244, 244, 244)
_WHITE = (255, 255, 255)
_MOST_TINT = 45
_SAMPLES = 100_000


def glass_colour(overview: np.ndarray) -> tuple[int, int, int]:
    """Returns the commonest flat, pale, nearly grey colour. Refuses a slide that is not bright-field in true colour."""
    stride = 1 + overview.size // 3 // _SAMPLES
    local_range = cv2.morphologyEx(overview, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    flat = local_range.reshape(-1, 3)[::stride].max(axis=1) <= 6
    colours = overview.reshape(-1, 3)[::stride].astype(np.int16)
    low, high = colours.min(axis=1), colours.max(axis=1)

    dark = high < 50
    lit = (low > 60) & (high > 130)
    if dark.mean() > 0.5 and lit.sum() <= (~dark).sum() / 2:
        raise Refusal("not a bright-field slide: its background is dark, as in fluorescence.")

    # Pure white is padding, unless there is no other glass.
    padding = flat & (low >= 254)
    tint = high - low
    pinkish = _is_pinkish(colours)
    nearly_grey = tint <= np.where(pinkish, 25, _MOST_TINT)
    glass = flat & (low > 170) & nearly_grey & ~padding
    if (glass | padding).mean() < 0.01:
        _refuse_impossible(colours[flat & ~dark], len(colours))
        return _TYPICAL_GLASS
    if glass.mean() < 0.01:
        return _WHITE
    # Flat, pale tissue may outnumber the glass, so grey or white is preferred to a commoner pink.
    pale_tissue = pinkish & (tint > 12)
    if (glass & ~pale_tissue).mean() > min(0.01, 0.1 * glass.mean()):
        glass &= ~pale_tissue
    elif padding.mean() > 0.01:
        return _WHITE
    red, green, blue = _commonest(colours[glass])[0]
    return red, green, blue


def _is_pinkish(colours: np.ndarray) -> np.ndarray:
    """Both haematoxylin and eosin absorb green most. Aged mountant and lamps tint glass yellow or blue."""
    return colours[..., 1] < np.minimum(colours[..., 0], colours[..., 2])


def _refuse_impossible(flat_colours: np.ndarray, n_samples: int) -> None:
    """Refuses a slide that shows no glass, if it has a large flat area whose colour is not that of a stain."""
    if len(flat_colours) == 0:
        return
    (red, green, blue), count = _commonest(flat_colours)
    tinted = max(red, green, blue) - min(red, green, blue) > _MOST_TINT
    like_a_stain = green + 8 < min(red, blue) < 250
    if count > 0.1 * n_samples and tinted and not like_a_stain:
        raise Refusal(
            f"wrong colours: the glass reads RGB ({red}, {green}, {blue}) and not near white. "
            "The file's colour space is probably mislabelled; convert it again."
        )


def _commonest(colours: np.ndarray) -> tuple[list[int], int]:
    """Returns the commonest colour, and how many of the colours are close to it."""
    bins = (colours // 8).astype(np.int32) @ np.array([1024, 32, 1], np.int32)
    centre = np.median(colours[bins == np.bincount(bins).argmax()], axis=0)
    near = colours[np.abs(colours - centre).max(axis=1) <= 6]
    return np.median(near, axis=0).astype(int).tolist(), len(near)
