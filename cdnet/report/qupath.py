"""A slide's scored tiles as GeoJSON that QuPath opens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from cdnet.report.colours import DISTINCT
from cdnet.report.tile_map import Bounds, TileMap

# QuPath cannot parse a class that has no colour. Black would not show.
_COLOURS = [tuple(bytes.fromhex(colour[1:])) for colour in DISTINCT[:-1]]


def write_geojson(tiles: TileMap, bounds: Bounds, path: Path) -> None:
    """QuPath crops a slide to its scanned area, so coordinates count from that area's corner."""
    xy = tiles.xy - bounds[:2]
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for at, feature in enumerate(_features(tiles, xy)):
            file.write(f"{',' if at else ''}\n{json.dumps(feature, separators=(',', ':'), allow_nan=False)}")
        file.write("\n]}\n")


def _features(tiles: TileMap, xy: np.ndarray) -> Iterator[dict[str, Any]]:
    attention, size = tiles.attention[tiles.shown()], tiles.size
    if not tiles.is_flat:
        corners = xy[attention >= (1 + attention.max()) / 2]
        # Grown by a pixel and shrunk again, since rounding leaves such gaps between the parts of a tile.
        grown = shapely.union_all(shapely.box(*(corners - 1).T, *(corners + size + 1).T))
        region = shapely.geometry.mapping(grown.buffer(-1, join_style="mitre"))
        yield _feature(region, objectType="annotation", name=f"Most attention: {tiles.shown()}", color=(255, 200, 0))

    classes = [{"name": name, "color": _COLOURS[at % len(_COLOURS)]} for at, name in enumerate(tiles.probability)]
    likeliest, columns = np.argmax([*tiles.probability.values()], 0), tiles.columns()
    for row, (x, y) in enumerate(xy.tolist()):
        ring = [(x, y), (x + size, y), (x + size, y + size), (x, y + size), (x, y)]
        yield _feature(
            {"type": "Polygon", "coordinates": [ring]},
            objectType="tile",
            classification=classes[likeliest[row]],
            measurements={name: round(values.item(row), 5) for name, values in columns.items()},
        )


def _feature(geometry: dict[str, Any], **properties: Any) -> dict[str, Any]:
    return {"type": "Feature", "geometry": geometry, "properties": properties}
