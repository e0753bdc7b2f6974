"""TIFF of any layout, OME-TIFF and QPTIFF, through tifffile: which pages are the slide, and what they state."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tifffile

from cdnet.errors import Refusal
from cdnet.slides.header import aperio_properties
from cdnet.slides.pyramid import UNEXPLAINED_PAGES, listed_level, refuse_several_images, true_levels
from cdnet.slides.sources.base import Level, not_bright_field, parsing, several, stated
from cdnet.slides.sources.blocks import CACHE_BYTES, BlockSource
from cdnet.slides.sources.ome import OmeImage, ome_image
from cdnet.slides.sources.tiff_pages import TiffPages

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # What matters in its log ends in a refusal.

_OTHER_PICTURES = ("label", "macro", "overview", "thumbnail")
_AXES = {"Z": "focal planes (a z-stack)", "T": "time points"}
_RESOLUTION_UNITS = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}
"""The µm in each of TIFF's units."""
_IMAGEJ_UNITS = {"um": 1, "µm": 1, "\\u00B5m": 1, "micron": 1, "microns": 1, "nm": 0.001, "mm": 1000}
_STRIP_CACHE_BYTES = 192 << 20
"""This holds the strips under a chunk of 4 × 4 tiles at 40×."""


class TifffileSource(BlockSource):
    name = "tifffile"

    def __init__(self, path: str) -> None:
        with ExitStack() as opened, parsing("TIFF"):
            file = opened.enter_context(Path(path).open("rb"))
            tiff = tifffile.TiffFile(file, _multifile=False)
            series = _the_slide(tiff)
            first = series.keyframe
            ome = ome_image(tiff.ome_metadata or "", first.imagewidth, first.imagelength) if tiff.is_ome else None
            _refuse_other_dimensions(series, ome)
            order = ome.rgb_order if ome and len(series.pages) == 3 else range(len(series.pages))
            bits = ome.significant_bits if ome else None
            self._pages = [TiffPages(file, [pages[at] for at in order], bits) for pages in _pyramid(tiff, series)]
            self.properties = _properties(tiff, first, ome)
            self._profile = first.iccprofile
            self._opened = opened.pop_all()

        full = self._pages[0]
        full.check_brightness()
        listed = [
            listed_level(index, (full.width, full.height), (pages.width, pages.height), pages.stored)
            for index, pages in enumerate(self._pages)
        ]
        self.levels = true_levels(listed, [pages.tile_size for pages in self._pages])
        super().__init__(CACHE_BYTES if full.stored else _STRIP_CACHE_BYTES)

    def blocks(self, level: Level) -> TiffPages:
        return self._pages[level.index]

    def icc_profile(self) -> bytes | None:
        return self._profile

    def close(self) -> None:
        self._opened.close()


def _the_slide(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    """Returns the largest image that is not a label or the like. Refuses a file that has several scans."""
    if not tiff.series:
        raise Refusal("unreadable: the TIFF holds no picture.")
    named = [one for one in tiff.series if not one.name.lower().startswith(_OTHER_PICTURES)] or tiff.series
    largest, *others = sorted(named, key=lambda one: -math.prod(_size(one)))
    refuse_several_images([_size(largest), *(_size(one) for one in others if not one.keyframe.subfiletype)])
    return largest


def _size(series: tifffile.TiffPageSeries) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _refuse_other_dimensions(series: tifffile.TiffPageSeries, ome: OmeImage | None) -> None:
    """Refuses all but one picture, which may have a page for each of red, green and blue."""
    samples = series.keyframe.samplesperpixel
    for axis, size in zip(series.axes, series.shape, strict=True):
        if size > 1 and axis not in "YXSC":
            raise several(size, _AXES.get(axis, UNEXPLAINED_PAGES))
    if ome and ome.is_fluorescence:
        raise not_bright_field("its OME metadata describes dyes or emitted light")
    n_pages = len(series.pages)
    if n_pages > 1 and (n_pages != 3 or samples != 1 or series.kind == "qpi"):
        raise not_bright_field(f"it has {n_pages * samples} channels that are not red, green and blue")
    if None in list(series.pages) or (ome and series.kind != "ome" and ome.n_planes > n_pages * samples):
        raise Refusal("unreadable: some planes of this OME-TIFF are not in the file. Save the slide as one file.")


def _pyramid(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> list[list[Any]]:
    """Returns the pages of each level, largest first."""
    levels: list[list[Any]] = [list(level.pages) for level in series.levels]
    levels = [pages for pages in levels if len(pages) == len(levels[0]) and None not in pages]
    if series.kind != "ome" and len(levels[0]) == 1:
        # tifffile lists only the levels that shrink by one small factor.
        known = {page.offset for [page] in levels}
        candidates: list[Any] = [*tiff.pages, *(series.keyframe.pages or ())]
        for page in candidates:
            if page.offset not in known and page.keyframe.is_reduced and page.keyframe.is_tiled:
                levels.append([page])
    full, *smaller = levels
    return [full, *sorted(smaller, key=lambda pages: -pages[0].keyframe.imagewidth)]


def _properties(tiff: tifffile.TiffFile, page: tifffile.TiffPage, ome: OmeImage | None) -> dict[str, str]:
    unit: float | None = _RESOLUTION_UNITS.get(page.resolutionunit)
    if tiff.is_imagej:
        unit = _IMAGEJ_UNITS.get((tiff.imagej_metadata or {}).get("unit", ""), unit)
    across, down = (_pixel_size(page.tags.valueof(name), unit) for name in ("XResolution", "YResolution"))
    if not ome:
        return aperio_properties(page.description) or stated("tiff", across, down)
    if ome.across:
        across, down = ome.across, ome.down
    return stated("ome-tiff", across, down, ome.objective_power)


def _pixel_size(resolution: tuple[int, int] | None, unit: float | None) -> float | None:
    if not (resolution and unit and all(resolution)):
        return None
    pixels, units = resolution
    return unit * units / pixels
