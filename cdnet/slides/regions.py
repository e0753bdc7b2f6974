"""Regions of interest from QuPath's GeoJSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape

from cdnet.errors import Refusal

_FURTHEST_PX = 1e9
_BAD_DOCUMENT = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, ShapelyError)
"""The errors that JSON of the wrong structure raises, in this module or in shapely's parser."""


def region_mask(path: str, step: float, height: int, width: int) -> np.ndarray:
    """Returns which pixels of an overview lie in the regions. QuPath and the overview have the same origin.

    Annotations of an ignored class, whose name ends in `*`, are cut out. If there are no others, the rest is kept.
    """
    wanted: list[shapely.Geometry] = []
    ignored: list[shapely.Geometry] = []
    try:
        for class_name, geometry in _annotations(json.loads(Path(path).read_bytes())):
            areas = ignored if class_name.endswith("*") else wanted
            areas.extend(_areas(geometry))
    except (OSError, *_BAD_DOCUMENT) as error:
        raise Refusal(f"the regions in {path} are not readable QuPath GeoJSON: {error}.") from error
    if not wanted and not ignored:
        raise Refusal(f"the regions in {path} include no annotation with an area.")
    scanned = shapely.box(0, 0, width * step, height * step)
    if wanted and not shapely.intersects(wanted, scanned).any():
        raise Refusal(f"the regions in {path} all lie off the slide. They must be in its full-resolution pixels.")
    region = shapely.difference(shapely.union_all(wanted or [scanned]), shapely.union_all(ignored))
    x = (np.arange(width) + 0.5) * step
    y = (np.arange(height) + 0.5) * step
    return shapely.contains_xy(region, x[None, :], y[:, None])


def _annotations(document: Any) -> Iterator[tuple[str, shapely.Geometry]]:
    """Yields the class name and the geometry of each annotation."""
    items = document if isinstance(document, list) else document.get("features", [document])
    for item in items:
        feature = item if item["type"] == "Feature" else {"geometry": item}
        properties = feature.get("properties") or {}
        kind = properties.get("objectType", properties.get("object_type", "annotation"))
        if kind == "annotation" and feature["geometry"]:
            geometry = shape(feature["geometry"])
            if not (np.abs(shapely.get_coordinates(geometry)) < _FURTHEST_PX).all():
                raise ValueError("a coordinate is not a number of pixels")
            yield _class_name(properties), geometry


def _class_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification") or ""
    if isinstance(classification, str):
        return classification
    return classification.get("name") or ": ".join(classification.get("names", []))


def _areas(geometry: shapely.Geometry) -> Iterator[shapely.Geometry]:
    """Yields the polygons in a geometry. Hand-drawn outlines often cross themselves, so each is made valid."""
    if geometry.geom_type == "Polygon":
        valid = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
        if valid.area:
            yield valid
    else:
        for part in getattr(geometry, "geoms", []):
            yield from _areas(part)
