"""Writes a slide's mask as outlines that QuPath imports, and recognises a file that nobody has edited since."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from cdnet.slides.mask import INK_COLOUR, TISSUE_COLOUR

TISSUE_CLASS, INK_CLASS = "Tissue", "Detected ink*"
_COLOURS = {TISSUE_CLASS: TISSUE_COLOUR, INK_CLASS: INK_COLOUR}
"""QuPath cannot parse a class that has no colour."""


def as_geojson(tissue: np.ndarray, ink: np.ndarray, step: float, is_detected: bool) -> bytes:
    """Returns an annotation for each piece of tissue or ink. A pixel of the masks is `step` level-0 pixels.

    If the detector alone made the masks, the file carries a checksum, by which `is_unedited` knows it.
    """
    features = [*_features(tissue, step, TISSUE_CLASS), *_features(ink, step, INK_CLASS)]
    lines = ",\n".join(json.dumps(feature, separators=(",", ":")) for feature in features)
    body = f'"features":[\n{lines}\n]}}\n'.encode()
    first_line = _line_with_checksum(body) if is_detected else b'{"type":"FeatureCollection",'
    return first_line + b"\n" + body


def is_unedited(data: bytes) -> bool:
    """Returns whether a file is the detector's outlines, as cdnet wrote them."""
    first_line, _, body = data.partition(b"\n")
    return first_line == _line_with_checksum(body)


def _line_with_checksum(body: bytes) -> bytes:
    return f'{{"type":"FeatureCollection","cdnet_checksum":"{hashlib.sha256(body).hexdigest()}",'.encode()


def _features(mask: np.ndarray, step: float, class_name: str) -> Iterator[dict[str, Any]]:
    from cdnet.slides.polygons import trace  # Planning imports this module, and should not wait for shapely.

    classification = {"name": class_name, "color": _COLOURS[class_name]}
    for piece in trace(mask):
        rings = [np.rint(np.array(ring.coords) * step).astype(int) for ring in (piece.exterior, *piece.interiors)]
        yield {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring.tolist() for ring in rings]},
            "properties": {"objectType": "annotation", "classification": classification, "isLocked": False},
        }
