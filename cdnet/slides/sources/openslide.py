"""The scanners' formats, and ordinary tiled TIFF, through OpenSlide."""

import threading
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from cdnet.errors import Refusal
from cdnet.slides.header import SlideHeader, aperio_header, openslide_header
from cdnet.slides.pyramid import refuse_several_images, true_levels, whole_downsample
from cdnet.slides.sources.base import MAX_SIDE, Box, Damaged, Level, SlideSource, cut_short, refuse_cut_short
from cdnet.slides.tiff import StoredTiles, full_resolution_pages, is_cut_short, stored_levels, unreadable

_SIMPLE_TIFF_VENDORS = ("aperio", "generic-tiff", "philips")
"""The formats whose levels are simple grids of tiles, with no overlaps or offsets to apply."""
_SIZE_RATIO_VENDORS = ("aperio", "generic-tiff", "dicom")
"""The formats for which OpenSlide takes each level's downsample from its size alone."""
_DISK_FAULT = "I/O error"
"""OpenSlide has one exception type and no error codes, so only these words in its message mark a failed read."""


class OpenSlideSource(SlideSource):
    """With `lazy`, OpenSlide opens an ordinary Aperio file only when it is needed, so unread parts go unchecked."""

    name = "openslide"

    def __init__(self, path: str, lazy: bool = False) -> None:
        self._path = path
        self._lock = threading.Lock()
        pages = stored_levels(path) if lazy else []
        header = aperio_header(pages) or openslide_header(self.handle)
        self.properties = header.properties
        self._vendor = header.properties["openslide.vendor"]
        if self._vendor == "generic-tiff":
            refuse_several_images(full_resolution_pages(path))
        if self._vendor not in _SIMPLE_TIFF_VENDORS:
            pages = []
        elif not pages:
            pages = stored_levels(path)
        for page in pages:
            refuse_cut_short(page.offsets, page.lengths, Path(path).stat().st_size)
        self.levels = listed = self._listed_levels(header, pages)
        if self._vendor in _SIZE_RATIO_VENDORS:
            self.levels = true_levels(listed, list(map(self._tile_size, listed)))
        self.has_corrected_levels = self.levels != listed

    @cached_property
    def handle(self) -> openslide.OpenSlide:
        return _open_handle(self._path)

    def decode(self, level: Level, box: Box) -> np.ndarray:
        with suppress(openslide.OpenSlideError):
            return _read(self.handle, level, box)
        # After one failed read, a handle fails every call from every thread. So another box may have been at fault.
        with self._lock:
            fresh = _open_handle(self._path)
            try:
                return _read(fresh, level, box)
            except openslide.OpenSlideError as error:
                fresh = _open_handle(self._path)
                self._refuse_disk_fault(level, box, error)
                raise Damaged(str(error)) from error
            finally:
                self.handle = fresh

    def icc_profile(self) -> bytes | None:
        # Every region carries the profile's bytes. `color_profile` would parse them, and fail on a damaged one.
        return self.handle.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")

    def close(self) -> None:
        if "handle" in vars(self):
            self.handle.close()

    def _refuse_disk_fault(self, level: Level, box: Box, error: Exception) -> None:
        """Fails the slide if the disk is at fault. That may pass, whereas damage is stored with the features."""
        if _DISK_FAULT in str(error):
            raise Refusal(f"unreadable: {error}.") from error
        if level.stored:  # libtiff hides the cause, so read the same bytes to see whether the disk fails.
            with Path(self._path).open("rb") as file:
                for row, column in product(*level.stored.touched(*box)):
                    level.stored.read(file, row, column)

    def _listed_levels(self, header: SlideHeader, pages: list[StoredTiles]) -> list[Level]:
        """Returns the levels that OpenSlide lists, each with its stored tiles if a page matches it."""
        levels = []
        for index, (width, height) in enumerate(header.dimensions):
            downsample = header.downsamples[index]
            if not (width > 0 and height > 0 and 1 <= downsample <= MAX_SIDE):
                raise Refusal(f"unreadable: level {index} has an impossible size, {width:,} by {height:,} px.")
            downsample = whole_downsample(header.dimensions[0], (width, height), downsample) or downsample
            stored = pages[index] if len(pages) == len(header.dimensions) else None
            if stored and (stored.width < width or stored.height < height):
                stored = None
            levels.append(Level(index, width, height, downsample, stored, self._is_sparse(stored)))
        return levels

    def _is_sparse(self, stored: StoredTiles | None) -> bool:
        if not stored or self._vendor == "aperio":
            return False
        return self._vendor == "philips" or stored.has_many_gaps

    def _tile_size(self, level: Level) -> tuple[int, int]:
        if level.stored:
            return level.stored.tile_width, level.stored.tile_height
        prefix = f"openslide.level[{level.index}].tile"
        return int(self.properties.get(f"{prefix}-width", 1)), int(self.properties.get(f"{prefix}-height", 1))


open_source = OpenSlideSource


def _read(handle: openslide.OpenSlide, level: Level, box: Box) -> np.ndarray:
    # OpenSlide divides the corner by its own downsample, not by the whole number that the level stands for.
    downsample = handle.level_downsamples[level.index]
    corner = round(box.x * downsample), round(box.y * downsample)
    region = handle.read_region(corner, level.index, (box.width, box.height))
    pixels = np.asarray(region)
    if pixels[..., 3].min() < 255:
        pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)


def _open_handle(path: str) -> openslide.OpenSlide:
    try:
        Path(path).open("rb").close()  # OpenSlide would not say why it cannot open the file.
        return openslide.OpenSlide(path)
    except OSError as error:
        raise unreadable(error) from error
    except openslide.OpenSlideError as error:
        if is_cut_short(path):
            raise cut_short(Path(path).stat().st_size) from error
        if not isinstance(error, openslide.OpenSlideUnsupportedFormatError):
            raise Refusal(f"unreadable: OpenSlide reports '{error}'.") from error
        if Path(path).suffix.lower() == ".mrxs":
            raise Refusal("unreadable: a MIRAX slide needs its data folder, with Slidedat.ini, beside it.") from error
        raise Refusal("unreadable: not a whole-slide image in the format that its extension stands for.") from error
