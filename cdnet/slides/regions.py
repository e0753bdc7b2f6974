"""Turns a file of annotations into pixels: the regions that restrict the tissue, or a mask that replaces it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from shapely.errors import ShapelyError

from cdnet.errors import Refusal
from cdnet.slides.annotations import Annotation
from cdnet.slides.asap import read_asap
from cdnet.slides.geojson import read_geojson
from cdnet.slides.outlines import INK_CLASS
from cdnet.slides.polygons import fill
from cdnet.slides.tissue import Masks

_BAD_DOCUMENT = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, ShapelyError)
"""The errors that a file of the wrong structure raises, in our readers or in shapely's."""


def region_mask(path: str, step: float, height: int, width: int, origin: tuple[int, int] = (0, 0)) -> np.ndarray:
    """Returns which pixels of an overview lie in the regions. If the file only cuts areas out, the rest is kept.

    The overview starts at `origin`, the corner of the scanned area, and each of its pixels is `step` level-0 pixels.
    """
    annotations = _read(path, origin)
    if not annotations:
        raise Refusal(f"the regions in {path} include no annotation with an area.")
    inside = ~_covered([one for one in annotations if one.is_cut_out], step, height, width)
    if wanted := [one for one in annotations if not one.is_cut_out]:
        _refuse_off_slide(path, wanted, width * step, height * step)
        inside &= _covered(wanted, step, height, width)
    return inside


def drawn_masks(path: str, step: float, height: int, width: int, origin: tuple[int, int] = (0, 0)) -> Masks:
    """Returns the tissue and the ink that a file outlines. Tissue that is drawn over detected ink replaces it."""
    annotations = _read(path, origin)
    wanted = [one for one in annotations if not one.is_cut_out]
    inked = [one for one in annotations if one.class_name == INK_CLASS]
    cut_out = [one for one in annotations if one.is_cut_out and one.class_name != INK_CLASS]
    if wanted:
        _refuse_off_slide(path, wanted, width * step, height * step)
    tissue = _covered(wanted, step, height, width) & ~_covered(cut_out, step, height, width)
    return Masks(tissue, _covered(inked, step, height, width) & ~tissue)


def _read(path: str, origin: tuple[int, int]) -> list[Annotation]:
    file = Path(path)
    is_xml = file.suffix.lower() == ".xml"
    try:
        data = file.read_bytes()
        return list(read_asap(data, origin) if is_xml else read_geojson(data))
    except (OSError, *_BAD_DOCUMENT) as error:
        expected = "ASAP XML" if is_xml else "QuPath GeoJSON"
        raise Refusal(f"{path} is not readable {expected}: {error}.") from error


def _refuse_off_slide(path: str, annotations: Sequence[Annotation], width: float, height: float) -> None:
    scanned = shapely.box(0, 0, width, height)
    if not shapely.intersects([one.area for one in annotations], scanned).any():
        raise Refusal(f"the annotations in {path} all lie off the slide. They must be in its full-resolution pixels.")


def _covered(annotations: Sequence[Annotation], step: float, height: int, width: int) -> np.ndarray:
    return fill([one.area for one in annotations], step, height, width)
