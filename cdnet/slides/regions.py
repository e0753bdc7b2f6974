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


def region_mask(path: str, step: float, height: int, width: int) -> np.ndarray:
    """Which pixels of an overview are wanted. QuPath's origin is the corner of the scanned area, as the overview's is.

    Annotations of an ignored class (its name ends in `*`) are cut out; if there are no others, the rest is wanted.
    """
    wanted: list[shapely.Geometry] = []
    ignored: list[shapely.Geometry] = []
    try:
        for feature in _features(json.loads(Path(path).read_bytes())):
            properties = feature.get("properties") or {}
            if properties.get("objectType", properties.get("object_type", "annotation")) == "annotation":
                areas = _areas(_geometry(feature["geometry"])) if feature["geometry"] else []
                (ignored if _class_name(properties).endswith("*") else wanted).extend(areas)
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
        ShapelyError,
    ) as error:
        raise Refusal(f"the regions in {path} are not readable QuPath GeoJSON: {error}.") from error
    if not wanted and not ignored:
        raise Refusal(f"the regions in {path} include no annotation with an area.")
    scanned = shapely.box(0, 0, width * step, height * step)
    if wanted and not shapely.intersects(wanted, scanned).any():
        raise Refusal(f"the regions in {path} all lie off the slide. They must be in its full-resolution pixels.")
    region = shapely.difference(shapely.union_all(wanted or [scanned]), shapely.union_all(ignored))
    x, y = (np.arange(width) + 0.5) * step, (np.arange(height) + 0.5) * step
    return shapely.contains_xy(region, x[None, :], y[:, None])


def _features(document: Any) -> list[dict[str, Any]]:
    items = document if isinstance(document, list) else document.get("features", [document])
    return [item if item["type"] == "Feature" else {"geometry": item} for item in items]


def _class_name(properties: dict[str, Any]) -> str:
    found = properties.get("classification") or ""
    return found if isinstance(found, str) else found.get("name") or ": ".join(found.get("names", []))


def _geometry(described: dict[str, Any]) -> shapely.Geometry:
    if not (np.abs(shapely.get_coordinates(geometry := shape(described))) < _FURTHEST_PX).all():
        raise ValueError("a coordinate is not a number of pixels")
    return geometry


def _areas(geometry: shapely.Geometry) -> Iterator[shapely.Geometry]:
    """Points and lines are skipped. Hand-drawn outlines often cross themselves, so they are mended."""
    if geometry.geom_type == "Polygon":
        if (mended := shapely.make_valid(geometry, method="structure", keep_collapsed=False)).area:
            yield mended
    else:
        for part in getattr(geometry, "geoms", []):
            yield from _areas(part)
