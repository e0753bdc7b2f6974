"""Tissue and pen ink in an overview. The same code runs on NumPy with scikit-image and on CuPy with cuCIM.

It uses whole numbers only, so the two give the same masks.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

_LEAST_STAIN = 35
"""Spread of optical density between the channels, in thousandths. Grey shadows and dust have none."""
_SPECK_MM2 = 0.004
_INK_WIDTH_UM = 40
"""Anything thinner is pigment, nuclei or the dye on a surgical margin."""


class Masks(NamedTuple):
    tissue: np.ndarray
    ink: np.ndarray
    """Pen strokes and black margins."""


class Backend(NamedTuple):
    xp: ModuleType
    morphology: ModuleType


def on_cpu() -> Backend:
    from skimage import morphology

    return Backend(np, morphology)


def find_tissue(
    overview: np.ndarray, glass: tuple[int, int, int], um_per_px: float, coloured_ink: bool, backend: Backend
) -> Masks:
    xp, morphology = backend
    pixels = xp.asarray(overview)
    red, green, blue = (xp.asarray(_density(level))[pixels[..., channel]] for channel, level in enumerate(glass))
    low, high = xp.minimum(xp.minimum(red, green), blue), xp.maximum(xp.maximum(red, green), blue)
    stained = (high - low > _LEAST_STAIN) & (high > _LEAST_STAIN)

    # Black absorbs every channel much alike, whereas even the darkest haematoxylin lets blue through.
    ink = (low > 2000) | ((low > 1000) & (high - low < high // 3))
    if coloured_ink:
        ink |= _is_blue_or_green(red, green, blue)
    if ink.any():
        side = max(1, round(_INK_WIDTH_UM / um_per_px)) | 1
        ink = morphology.opening(ink, xp.ones((side, side), bool))
        stained &= ~morphology.dilation(ink, xp.ones((side + 2, side + 2), bool))  # Its pale fringe is no tissue.

    tissue = morphology.closing(stained, xp.ones((3, 3), bool))
    tissue = morphology.remove_small_objects(tissue, max_size=int(_SPECK_MM2 * 1e6 / um_per_px**2)) & ~ink
    return Masks(*(mask if isinstance(mask, np.ndarray) else mask.get() for mask in (tissue, ink)))


def _is_blue_or_green(red: Any, green: Any, blue: Any) -> Any:
    """Haematoxylin and eosin absorb more green than red, even under a blue cast. Inks do not, or are far bluer."""
    green_ink = (red > 250) & (green < red // 4 * 3) & (green < blue)
    blue_ink = (red > 600) & (green < red // 6 * 5)
    deep_blue_ink = (red > 1000) & (green < red + red // 30) & (blue < red // 2)
    pure_blue_ink = (red > 1300) & (blue < red // 5)
    return green_ink | blue_ink | deep_blue_ink | pure_blue_ink


def _density(glass: int) -> np.ndarray:
    """Optical density against the glass for each 8-bit value, in thousandths."""
    return np.clip(1000 * np.log(glass / np.maximum(np.arange(256), 8)), 0, None).astype(np.int16)
