"""Chooses the library for a TIFF: OpenSlide for scanners' files and ordinary ones, and tifffile for the rest."""

from pathlib import Path

import openslide

from cdnet.slides.directories import Malformed, directories
from cdnet.slides.sources.base import SlideSource
from cdnet.slides.sources.openslide import OpenSlideSource
from cdnet.slides.tiff import suits_openslide


def open_source(path: str, lazy: bool) -> SlideSource:
    try:
        with Path(path).open("rb") as file:
            is_ordinary = suits_openslide(directories(file))
    except Malformed:
        return OpenSlideSource(path, lazy)  # tifffile would follow a loop of directories for ever.
    if is_ordinary or openslide.OpenSlide.detect_format(path) not in (None, "aperio", "generic-tiff"):
        return OpenSlideSource(path, lazy)

    from cdnet.slides.sources.tifffile import TifffileSource  # Every worker would otherwise wait for tifffile to load.

    return TifffileSource(path)
