"""Finds pen ink in an overview.

Thin ink has the colours of tissue. So each pen is first found where it is unmistakable, and then followed
for a short way through pixels that only might be its ink.

`red`, `green` and `blue` are optical densities here: red ink has a low `red`, since it lets red light through.
"""

from typing import NamedTuple

from cdnet.slides.density import Density
from cdnet.slides.filters import Array, Filters

_THINNEST_RADIUS_UM = 14
"""A mark under about 40 µm wide is pigment, nuclei or the dye on a surgical margin."""
_SMOOTH_BLACK_RADIUS_UM, _SMOOTH_RED_RADIUS_UM = 28, 42
"""Smaller smooth spots occur in tissue by chance."""
_REACH_UM = 300
_LEAST_RED_PEN_MM2 = 0.1
_BLUE_STAIN_SHARE = 0.25
"""If more of the stained area than this is grainy blue, the blue is a stain."""


class _Pen(NamedTuple):
    """The pixels that are certainly one pen's ink, and those that might be."""

    sure: Array
    possible: Array


def find_ink(density: Density, stained: Array, coloured_ink: bool, filters: Filters) -> Array:
    pens = [_black(density, filters)]
    if coloured_ink:
        pens += [_green(density), _blue(density, stained, filters), _red(density, filters)]
    ink = filters.xp.zeros_like(stained)
    for pen in pens:
        seeds = filters.opening(pen.sure, _THINNEST_RADIUS_UM)
        if seeds.any():
            ink |= filters.grow(seeds, pen.possible, _REACH_UM)
    return ink


def _black(density: Density, filters: Filters) -> _Pen:
    """Black absorbs every channel much alike, whereas even the darkest haematoxylin lets blue through."""
    red, green, blue, low, high, grain = density
    brown = (blue > green - green // 12) & (8 * red < 7 * blue)  # DAB is brown.
    greyish = (5 * red > 3 * green) & (3 * blue > 2 * high) & ~brown

    opaque = low > 2000
    thick = (low > 1000) & (3 * low > 2 * high) & ~brown
    thin = greyish & (low > 450) & (grain < green // 12)
    sure = opaque | thick | filters.opening(thin, _SMOOTH_BLACK_RADIUS_UM)

    on_glass = greyish & (low > 400)
    on_tissue = (low > 700) & ~brown
    return _Pen(sure, on_glass | on_tissue)


def _green(density: Density) -> _Pen:
    """Haematoxylin and eosin absorb more green than red, even under a blue cast. Green ink does not."""
    red, green, blue = density.red, density.green, density.blue
    sure = (red > 250) & (4 * green < 3 * red) & (green < blue)
    possible = (red > 100) & (8 * green < 9 * red) & (4 * blue > 3 * green)
    return _Pen(sure, possible)


def _blue(density: Density, stained: Array, filters: Filters) -> _Pen:
    """Where much of a slide is blue and has the grain of tissue, as with Giemsa, only smooth blue is ink."""
    red, green, blue = density.red, density.green, density.blue
    sky_blue = (red > 600) & (6 * green < 5 * red)
    deep_blue = (red > 1000) & (green < red + red // 30) & (2 * blue < red)
    pure_blue = (red > 1300) & (5 * blue < red)
    strong = sky_blue | deep_blue | pure_blue

    grainy = strong & (density.grain > green // 4)
    if filters.area_mm2(grainy) > _BLUE_STAIN_SHARE * filters.area_mm2(stained):
        smooth = strong & (density.grain < green // 10)
        return _Pen(smooth, strong)
    pale = (red > 100) & (red > green) & (3 * blue < 2 * red)
    return _Pen(strong, pale)


def _red(density: Density, filters: Filters) -> _Pen:
    """Blood comes close in colour, so red is ink only on a slide where some of it is pure, dense and smooth."""
    red, green, blue = density.red, density.green, density.blue
    reddish = (green > 100) & (8 * blue > 5 * green) & (3 * red < green)
    pure_and_dense = reddish & (7 * red < green) & (green > 700)
    stroke = filters.opening(pure_and_dense & (density.grain < green // 20), _SMOOTH_RED_RADIUS_UM)
    if filters.area_mm2(stroke) < _LEAST_RED_PEN_MM2:
        return _Pen(filters.xp.zeros_like(stroke), reddish)
    sure = reddish & (5 * red < green) & (3 * blue > 2 * green)
    return _Pen(sure, reddish)
