"""Reads a slide's size and scale, for placing patches that another tool has cut from it."""

from typing import NamedTuple

from cdnet.errors import Refusal
from cdnet.slides.scale import find_scale
from cdnet.slides.slide import Slide


class Extent(NamedTuple):
    width: int
    height: int
    mpp: float | None
    """None if the slide's scale is unknown. Coordinates and sizes in pixels need none."""


def read_extent(path: str, sheet_mpp: float | None, fallback_mpp: float | None) -> Extent:
    with Slide(path) as slide:
        mpp: float | None
        try:
            mpp = find_scale(slide.properties, sheet_mpp, fallback_mpp).mpp
        except Refusal:
            mpp = sheet_mpp
        return Extent(slide.width, slide.height, mpp)
