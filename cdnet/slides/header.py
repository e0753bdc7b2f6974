"""What a slide file says of itself: its properties and the sizes of its levels, in OpenSlide's terms."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import openslide

from cdnet.slides.tiff import StoredTiles


class Header(NamedTuple):
    properties: dict[str, str]
    dimensions: Sequence[tuple[int, int]]
    downsamples: Sequence[float]


def by_openslide(handle: openslide.OpenSlide) -> Header:
    properties = {name: handle.properties[name] for name in handle.properties if name.startswith("openslide.")}
    return Header(properties, handle.level_dimensions, handle.level_downsamples)


def of_plain_aperio(pages: Sequence[StoredTiles]) -> Header | None:
    """What OpenSlide would say, which spares hashing a whole level as it does. None unless there is no doubt."""
    if not pages or not pages[0].description.startswith("Aperio"):
        return None
    pairs = [[part.strip() for part in field.split("=", 1)] for field in pages[0].description.split("|")[1:]]
    mpp, power = ([pair[-1] for pair in pairs if pair[0] == name] for name in ("MPP", "AppMag"))
    if not (re.fullmatch(r"[0-9]{1,3}\.[0-9]+", "|".join(mpp)) and re.fullmatch("[0-9]{1,3}", "|".join(power))):
        return None
    properties = {"vendor": "aperio", "mpp-x": mpp[0], "mpp-y": mpp[0], "objective-power": power[0]}
    return Header(
        {f"openslide.{name}": value for name, value in properties.items()},
        [(page.width, page.height) for page in pages],
        [(pages[0].width / page.width + pages[0].height / page.height) / 2 for page in pages],
    )
