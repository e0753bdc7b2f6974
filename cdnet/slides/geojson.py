"""Reads the annotations in QuPath's GeoJSON."""

import json
from collections.abc import Iterator
from typing import Any

import shapely
from shapely.geometry import shape

from cdnet.slides.annotations import Annotation, areas_of, check_coordinates


def read_geojson(data: bytes) -> Iterator[Annotation]:
    """QuPath counts from the corner of the scanned area. The name of a class that it ignores ends in `*`."""
    document = json.loads(data)
    items = document if isinstance(document, list) else document.get("features", [document])
    for item in items:
        feature = item if item["type"] == "Feature" else {"geometry": item}
        properties = feature.get("properties") or {}
        kind = properties.get("objectType", properties.get("object_type", "annotation"))
        if kind == "annotation" and feature["geometry"]:
            geometry = shape(feature["geometry"])
            check_coordinates(shapely.get_coordinates(geometry))
            name = _class_name(properties)
            for area in areas_of(geometry):
                yield Annotation(area, name, is_cut_out=name.endswith("*"))


def _class_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification") or ""
    if isinstance(classification, str):
        return classification
    return classification.get("name") or ": ".join(classification.get("names", []))
