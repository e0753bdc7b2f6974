"""Reads the annotations in ASAP's XML, the format of CAMELYON16 and CAMELYON17."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np
import shapely

from cdnet.slides.annotations import Annotation, areas_of, check_coordinates

_WITHOUT_AREA = ("Dot", "PointSet", "Measurement")
_NO_GROUP = "None"
_CAMELYON16_EXCLUSIONS = {"_2", "exclusion"}


def read_asap(data: bytes, origin: tuple[int, int]) -> Iterator[Annotation]:
    """ASAP counts from the corner of level 0, so `origin`, the corner of the scanned area, is subtracted.

    A spline's points are joined by straight lines, as they are when ASAP itself makes a mask.
    """
    root = _parse(data)
    if root.tag == "Annotations" and root.find("Annotation/Regions") is not None:
        raise ValueError("it is Aperio ImageScope XML. Convert it to QuPath GeoJSON")
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"its root element is <{root.tag}> and not <ASAP_Annotations>")

    elements = root.findall("Annotations/Annotation")
    parents = {group.get("Name", ""): _group_of(group) for group in root.iterfind("AnnotationGroups/Group")}
    cut_out = _cut_out_groups({*parents, *parents.values(), *map(_group_of, elements)})
    for element in elements:
        if element.get("Type") in _WITHOUT_AREA:
            continue
        corners = _corners(element)
        if len(corners) < 3:
            continue
        group = _group_of(element)
        is_cut_out = not cut_out.isdisjoint(_with_ancestors(group, parents))
        for area in areas_of(shapely.Polygon(corners - origin)):
            yield Annotation(area, group, is_cut_out)


def _parse(data: bytes) -> Element:
    """Only a document type can declare entities. It is refused, so none is ever expanded or fetched."""

    def refuse_document_type(*_: object) -> None:
        raise ValueError("it has a <!DOCTYPE>, which ASAP never writes")

    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = refuse_document_type
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        raise ValueError(error) from error
    return builder.close()


def _group_of(element: Element) -> str:
    return element.get("PartOfGroup", _NO_GROUP)


def _cut_out_groups(groups: set[str]) -> set[str]:
    """CAMELYON17 cuts `normal` out of `metastases`. In any other file, `normal` is a region like the rest."""
    exclusions = set(_CAMELYON16_EXCLUSIONS)
    if "metastases" in map(str.lower, groups):
        exclusions.add("normal")
    return {group for group in groups if group.lower() in exclusions or group.endswith("*")}


def _with_ancestors(group: str, parents: Mapping[str, str]) -> set[str]:
    found = set()
    while group not in found:
        found.add(group)
        group = parents.get(group, _NO_GROUP)
    return found


def _corners(annotation: Element) -> np.ndarray:
    points = annotation.findall("Coordinates/Coordinate")
    points.sort(key=lambda point: int(point.get("Order", "0")))
    corners = np.array([(_number(point, "X"), _number(point, "Y")) for point in points])
    check_coordinates(corners)
    return corners


def _number(point: Element, axis: str) -> float:
    """ASAP writes a decimal comma where that is the computer's custom."""
    text = point.get(axis, "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"a coordinate has {axis}={text[:40]!r}, which is not a number") from None
