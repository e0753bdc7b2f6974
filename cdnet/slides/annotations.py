"""The areas that a user drew on a slide, whichever program saved them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from cdnet.geometry import FURTHEST_PX


class Annotation(NamedTuple):
    area: shapely.Geometry
    """Valid polygons, in level-0 pixels from the corner of the scanned area."""
    class_name: str
    is_cut_out: bool
    """Whether it marks what is to be left out of the other annotations."""


def areas_of(geometry: shapely.Geometry) -> Iterator[shapely.Geometry]:
    """Yields the polygons in a geometry. Hand-drawn outlines often cross themselves, so each is made valid."""
    if geometry.geom_type == "Polygon":
        if not geometry.is_valid:
            geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
        if geometry.area:
            yield geometry
    else:
        for part in getattr(geometry, "geoms", []):
            yield from areas_of(part)


def check_coordinates(xy: np.ndarray) -> None:
    if not (np.abs(xy) < FURTHEST_PX).all():
        raise ValueError("a coordinate is not a number of pixels")
