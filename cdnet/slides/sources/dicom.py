"""DICOM series. pydicom reads those that OpenSlide refuses, such as the ones in YBR_FULL."""

from contextlib import suppress

from cdnet.errors import Refusal
from cdnet.slides.sources.base import SlideSource
from cdnet.slides.sources.openslide import OpenSlideSource


def open_source(path: str, lazy: bool) -> SlideSource:
    with suppress(Refusal):
        return OpenSlideSource(path, lazy)

    from cdnet.slides.sources.pydicom import PydicomSource  # pydicom is slow to import.

    return PydicomSource(path)
