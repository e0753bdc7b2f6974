"""A slide's properties and the sizes of its levels, as OpenSlide reports them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import openslide

from cdnet.slides.sources.base import stated
from cdnet.slides.tiff import StoredTiles


class SlideHeader(NamedTuple):
    properties: dict[str, str]
    dimensions: Sequence[tuple[int, int]]
    downsamples: Sequence[float]


def openslide_header(handle: openslide.OpenSlide) -> SlideHeader:
    properties = {name: handle.properties[name] for name in handle.properties if name.startswith("openslide.")}
    return SlideHeader(properties, handle.level_dimensions, handle.level_downsamples)


def aperio_header(pages: Sequence[StoredTiles]) -> SlideHeader | None:
    """Returns what OpenSlide would report for an ordinary Aperio file, or None for any other file.

    This is quicker than OpenSlide, which hashes a whole level when it opens a slide.
    """
    properties = aperio_properties(pages[0].description) if pages else None
    if not properties:
        return None
    full = pages[0]
    dimensions = [(page.width, page.height) for page in pages]
    downsamples = [(full.width / width + full.height / height) / 2 for width, height in dimensions]
    return SlideHeader(properties, dimensions, downsamples)


def aperio_properties(description: str) -> dict[str, str] | None:
    """Returns the scale in an ordinary description by Aperio's software, or None for any other description."""
    mpp = _aperio_value(description, "MPP")
    power = _aperio_value(description, "AppMag")
    is_ordinary = re.fullmatch(r"[0-9]{1,3}\.[0-9]+", mpp) and re.fullmatch("[0-9]{1,3}", power)
    if not (description.startswith("Aperio") and is_ordinary):
        return None
    return stated("aperio", float(mpp), float(mpp), float(power))


def _aperio_value(description: str, name: str) -> str:
    """Returns the value in `|name = value`. It is empty unless the description has exactly one such field."""
    fields = [field.partition("=") for field in description.split("|")[1:]]
    values = [value.strip() for key, _, value in fields if key.strip() == name]
    return values[0] if len(values) == 1 else ""
