"""Finds tissue and pen ink in an overview. The same code runs on NumPy with scikit-image and on CuPy with cuCIM.

It uses only integers, so the two give the same masks.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from cdnet.slides.density import NEARBY_UM, Density, measure
from cdnet.slides.filters import Array, Filters
from cdnet.slides.ink import find_ink

_LEAST_TINT, _STRONG_TINT = 35, 70
"""Tint is the spread of optical density between the channels, in thousandths. Grey shadows and dust have none."""
_COUNTERSTAIN_TINT, _COUNTERSTAIN_DENSITY = 8, 60
"""The least tint and density that a pale counterstain has."""
_LEAST_GRAIN, _CLEAR_GRAIN = 15, 45
_SCRATCH_RADIUS_UM = 70
_SPECK_MM2 = 0.004
_FRINGE_UM = 42
"""The pale fringe of a stroke is not tissue."""


class Masks(NamedTuple):
    tissue: np.ndarray
    ink: np.ndarray
    """Pen strokes and black margins."""


class ArrayBackend(NamedTuple):
    xp: ModuleType
    morphology: ModuleType


def cpu_backend() -> ArrayBackend:
    from skimage import morphology

    return ArrayBackend(np, morphology)


def find_tissue(
    overview: np.ndarray, glass: tuple[int, int, int], um_per_px: float, coloured_ink: bool, backend: ArrayBackend
) -> Masks:
    xp, morphology = backend
    filters = Filters(xp, um_per_px)
    density = measure(overview, glass, filters)
    stained = _stained(density, filters)
    ink = find_ink(density, stained, coloured_ink, filters)
    if ink.any():
        stained &= ~filters.dilation(ink, _FRINGE_UM)

    tissue = morphology.closing(stained, xp.ones((3, 3), bool))
    speck_pixels = int(_SPECK_MM2 * 1e6 / um_per_px**2)
    tissue = morphology.remove_small_objects(tissue, max_size=speck_pixels) & ~ink
    if xp is np:
        return Masks(tissue, ink)
    return Masks(tissue.get(), ink.get())


def _stained(density: Density, filters: Filters) -> Array:
    """Mountant and the air under a coverslip have a faint cast, so a faint tint needs grain or the hue of eosin."""
    red, green, _, low, high, grain = density
    tint = high - low
    strong = (tint > _STRONG_TINT) & (4 * tint > high)
    # Trapped air shows pink and green fringes, which cancel in a mean.
    pink = (green == high) & (filters.mean(green - 2 * red, NEARBY_UM) > 0)
    faint = (tint > _LEAST_TINT) & (pink | (grain > _CLEAR_GRAIN))
    stained = strong | faint

    # What is almost grey beside plenty of eosin is dirt. Without eosin, it is a counterstain.
    grey = _pale_counterstain(density, filters) & ~stained
    eosin = strong & (green == high) & (4 * red < 3 * green)
    if filters.area_mm2(grey) > filters.area_mm2(eosin):
        stained |= grey
    return stained


def _pale_counterstain(density: Density, filters: Filters) -> Array:
    """Pale haematoxylin is almost grey. Its grain tells it from a shadow, and its width from a scratch."""
    _, green, _, low, high, grain = density
    visible = (green > _COUNTERSTAIN_DENSITY) & (high - low > _COUNTERSTAIN_TINT)
    grainy = visible & (grain > _LEAST_GRAIN) & (grain > green // 10)
    solid = filters.closing(grainy, filters.um_per_px)
    return grainy & filters.opening(solid, _SCRATCH_RADIUS_UM)
