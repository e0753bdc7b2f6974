"""Writes a slide's scored patches as GeoJSON for QuPath."""

import json
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from cdnet.report.colours import DISTINCT
from cdnet.report.tile_map import Bounds, PatchMap
from cdnet.slides.spacing import measured_overlap

# QuPath cannot parse a class that has no colour. Black would not show.
_COLOURS = [tuple(bytes.fromhex(colour[1:])) for colour in DISTINCT[:-1]]


def write_geojson(patches: PatchMap, bounds: Bounds, path: Path) -> None:
    """Writes one object on each line. Coordinates count from the corner of the scanned area, as they do in QuPath."""
    xy = patches.xy - bounds[:2]
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for index, feature in enumerate(_features(patches, xy)):
            file.write(",\n" if index else "\n")
            file.write(json.dumps(feature, separators=(",", ":"), allow_nan=False))
        file.write("\n]}\n")


def _features(patches: PatchMap, xy: np.ndarray) -> Iterator[dict[str, Any]]:
    attention = patches.attention
    scores = patches.scores
    size = patches.size
    if not patches.is_flat:
        corners = xy[attention >= (1 + attention.max()) / 2]
        # Rounding leaves one-pixel gaps between patches, so they are grown by a pixel, merged and shrunk again.
        grown = shapely.union_all(shapely.box(*(corners - 1).T, *(corners + size + 1).T))
        region = shapely.geometry.mapping(grown.buffer(-1, join_style="mitre"))
        name = f"Most attention: {scores.shown_class}" if scores.shown_class else "Most attention"
        yield _feature(region, objectType="annotation", name=name, color=(255, 200, 0))

    classes = {name: {"name": name, "color": colour} for name, colour in zip(scores.classes, cycle(_COLOURS))}
    columns = patches.columns()
    # QuPath paints one object over another, so each overlapping patch is drawn as the part nearest to its centre.
    side = round(size * (1 - (measured_overlap(xy, size) or 0)))
    for row, (x, y) in enumerate((xy + (size - side) // 2).tolist()):
        ring = [(x, y), (x + side, y), (x + side, y + side), (x, y + side), (x, y)]
        yield _feature(
            {"type": "Polygon", "coordinates": [ring]},
            objectType="tile",
            **({"classification": classes[scores.class_of_patch[row]]} if classes else {}),
            measurements={name: round(values.item(row), 5) for name, values in columns.items()},
        )


def _feature(geometry: dict[str, Any], **properties: Any) -> dict[str, Any]:
    return {"type": "Feature", "geometry": geometry, "properties": properties}
