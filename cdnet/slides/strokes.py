"""Corrections that a user draws on a slide's mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cdnet.slides.mask import SlideMask


@dataclass(frozen=True)
class Stroke:
    action: Literal["add", "remove"]
    points: list[tuple[float, float]]
    """A polygon in level-0 pixels, in the frame of the tile tables' `x` and `y`. It may cross itself."""


def apply_strokes(mask: SlideMask, strokes: Sequence[Stroke]) -> SlideMask:
    """Returns the mask with each stroke drawn on it in turn. Added tissue replaces ink.

    The strokes are placed by the mask's `origin`, which `TiledSlide.mask` fills in.
    """
    if not strokes:
        return mask
    import shapely  # Planning imports this module, and should not wait for shapely.

    from cdnet.slides.polygons import fill

    tissue, ink = mask.tissue.copy(), mask.ink.copy()
    for stroke in strokes:
        points = (np.array(stroke.points, float) - mask.origin) / mask.step
        corners = np.array([np.floor(points.min(0)), np.ceil(points.max(0))])
        (left, top), (right, bottom) = corners.clip(0, tissue.shape[::-1]).astype(int)
        box = np.s_[top:bottom, left:right]
        inside = fill([shapely.Polygon(points - (left, top))], 1, bottom - top, right - left)
        tissue[box][inside] = stroke.action == "add"
        ink[box] &= ~tissue[box]
    return replace(mask, tissue=tissue, ink=ink)
