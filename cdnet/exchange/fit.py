"""Checks that imported coordinates belong to the slide that they are to be drawn on."""

import numpy as np

from cdnet.errors import Refusal
from cdnet.exchange.slide import PatchGrid
from cdnet.slides.extent import Extent

_NOMINAL_SCALE_FACTOR = 1.4
"""A slide's true scale lies within this factor of its nominal one."""
_ADVICE = "Check that this is the slide that the features were made from."


def check_fit(grid: PatchGrid, slide: Extent, patch_um: float | None) -> None:
    """Refuses a grid that cannot have been cut from this slide. The grid must have coordinates and a size."""
    assert grid.xy is not None and grid.size
    dimensions = slide.width, slide.height
    actual = f"{slide.width:,} by {slide.height:,} px"
    if grid.slide_size not in (None, dimensions):
        stated = "{:,} by {:,} px".format(*grid.slide_size or ())
        raise Refusal(f"its features are of a slide of {stated}, and this one is {actual}. {_ADVICE}")
    outside = _outside(grid.xy, grid.size, dimensions)
    if outside.any():
        x, y = grid.xy[outside.argmax()]
        hint = (
            "" if _outside(grid.xy[:, ::-1], grid.size, dimensions).any() else " They would fit with x and y swapped."
        )
        raise Refusal(
            f"{outside.sum():,} of its {len(outside):,} patches lie outside the slide, which is {actual}, such as that "
            f"at ({x:.0f}, {y:.0f}).{hint} {_ADVICE} Coordinates must be level-0 pixels."
        )
    if patch_um and slide.mpp:
        side_um = grid.size * slide.mpp
        if not 1 / _NOMINAL_SCALE_FACTOR < side_um / patch_um < _NOMINAL_SCALE_FACTOR:
            raise Refusal(
                f"its patches of {grid.size} px are {side_um:.0f} µm wide on this slide, and not {patch_um:.4g} µm. "
                f"{_ADVICE}"
            )


def _outside(xy: np.ndarray, size: int, dimensions: tuple[int, int]) -> np.ndarray:
    """Returns which patches have no pixel on the slide. Those at its edge may hang over."""
    return np.logical_or.reduce((xy <= -size) | (xy >= dimensions), axis=1)
