"""What each pixel of an overview absorbs, and how much that varies from one pixel to the next."""

from typing import NamedTuple

import numpy as np

from cdnet.slides.filters import Array, Filters

_GRAIN_UM = 28
NEARBY_UM = 56
"""The radius over which a measure is averaged."""


class Density(NamedTuple):
    """Optical densities against the glass, in thousandths. They are int16, so a factor above 9 can overflow."""

    red: Array
    green: Array
    blue: Array
    low: Array
    high: Array
    """`low` and `high` are the least and the greatest of the three channels."""
    grain: Array
    """The height of fine peaks and dips in `green`. Cells make it large; ink and mountant have almost none."""


def measure(overview: np.ndarray, glass: tuple[int, int, int], filters: Filters) -> Density:
    xp = filters.xp
    pixels = xp.asarray(overview)
    tables = [xp.asarray(_table(level)) for level in glass]
    red, green, blue = (table[pixels[..., channel]] for channel, table in enumerate(tables))
    low = xp.minimum(xp.minimum(red, green), blue)
    high = xp.maximum(xp.maximum(red, green), blue)
    # Unlike a gradient, this difference is zero at the edge of a stroke.
    ripple = filters.closing(green, _GRAIN_UM) - filters.opening(green, _GRAIN_UM)
    return Density(red, green, blue, low, high, filters.mean(ripple, NEARBY_UM))


def _table(glass: int) -> np.ndarray:
    """Returns the density of each 8-bit value, for a channel in which the glass has this value."""
    return np.clip(1000 * np.log(glass / np.maximum(np.arange(256), 8)), 0, None).astype(np.int16)
