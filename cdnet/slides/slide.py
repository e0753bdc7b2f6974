"""An open slide: its levels, its scanned area and its metadata."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import openslide

from cdnet.errors import Refusal
from cdnet.slides.header import SlideHeader, aperio_header, openslide_header
from cdnet.slides.pyramid import refuse_several_images, true_downsample, whole_downsample
from cdnet.slides.tiff import StoredTiles, full_resolution_pages, stored_levels, unreadable

MAX_SIDE = 500_000
_MOST_STORED_TILE_PIXELS = 8192**2
_TINTED = 25
"""A pixel whose channels differ by more than this is stained, and not glass."""
_SIMPLE_TIFF_VENDORS = ("aperio", "generic-tiff", "philips")
"""The formats whose levels are simple grids of tiles, with no overlaps or offsets to apply."""
_SIZE_RATIO_VENDORS = ("aperio", "generic-tiff", "dicom")
"""The formats for which OpenSlide takes each level's downsample from its size alone."""


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def times(self, factor: int) -> "Box":
        return Box(*(value * factor for value in self))

    def is_inside(self, width: int, height: int) -> bool:
        return min(self.x, self.y) >= 0 and self.x + self.width <= width and self.y + self.height <= height


@dataclass(frozen=True, eq=False)
class Level:
    index: int
    """OpenSlide's number for the level. `Slide.levels` may skip some numbers."""
    width: int
    height: int
    downsample: float
    """The width of one of this level's pixels, in level-0 pixels."""
    stored: StoredTiles | None
    """The level's compressed tiles, or None if only OpenSlide can find them."""
    sparse: bool
    """Whether stored tiles of no bytes may be areas that were not scanned, rather than damage."""


class Slide:
    """An open slide file. Opening raises `Refusal` if the file is not a readable slide.

    With `lazy`, OpenSlide opens an ordinary Aperio file only when it is needed, so unread parts go unchecked.
    """

    def __init__(self, path: str, lazy: bool = False) -> None:
        self.path = path
        pages = stored_levels(path) if lazy else []
        header = aperio_header(pages) or openslide_header(self.handle)
        self.properties = header.properties
        self.vendor = header.properties["openslide.vendor"]
        self.width, self.height = header.dimensions[0]
        if max(self.width, self.height) > MAX_SIDE:
            raise Refusal(f"too large: {self.width:,} by {self.height:,} px is above the limit of {MAX_SIDE:,} a side.")
        self.bounds = self._scanned_area()
        if self.vendor == "generic-tiff":
            refuse_several_images(full_resolution_pages(path))
        if self.vendor not in _SIMPLE_TIFF_VENDORS:
            pages = []
        elif not pages:
            pages = stored_levels(path)
        try:
            _check_pages(pages, Path(path).stat().st_size)
            listed = self._listed_levels(header, pages)
            self._file = Path(path).open("rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise unreadable(error) from error
        self.levels = self._corrected(listed) if self.vendor in _SIZE_RATIO_VENDORS else listed
        self.has_corrected_levels = self.levels != listed

    @cached_property
    def handle(self) -> openslide.OpenSlide:
        return open_handle(self.path)

    def stored_bytes(self, stored: StoredTiles, row: int, column: int) -> bytes:
        """Returns one stored tile, still compressed. Several threads may call this at once."""
        # A corrupt table may claim gigabytes, but no codec needs twice the raw size.
        length = min(stored.lengths.item(row, column), 6 * stored.tile_width * stored.tile_height + 65536)
        try:
            return os.pread(self._file.fileno(), length, stored.offsets.item(row, column))
        except OSError as error:
            raise unreadable(error) from error

    def is_unscanned(self, level: Level, row: int, column: int) -> bool:
        """Returns whether a stored tile of no bytes is blank glass that the scanner skipped, rather than damage.

        It is damage if a smaller level shows tissue in its place.
        """
        stored = level.stored
        if not (stored and level.sparse) or stored.lengths[row, column]:  # With a length, it lies past the file's end.
            return False
        smaller = self.levels[min(self.levels.index(level) + 2, len(self.levels) - 1)]
        if smaller is level:
            return True
        # Read the middle half of the stored tile. OpenSlide divides the corner by its own idea of the downsample.
        width = stored.tile_width * level.downsample
        height = stored.tile_height * level.downsample
        stretch = self.handle.level_downsamples[smaller.index] / smaller.downsample
        corner = round((column + 0.25) * width * stretch), round((row + 0.25) * height * stretch)
        size = max(1, int(width / 2 / smaller.downsample)), max(1, int(height / 2 / smaller.downsample))
        try:
            pixels = np.asarray(self.handle.read_region(corner, smaller.index, size))
        except openslide.OpenSlideError:
            self.handle = open_handle(self.path)  # After one failed read, a handle fails every call.
            return False
        is_stained = np.ptp(pixels[..., :3], axis=2) > _TINTED
        return bool(is_stained.mean() < 0.25)

    def close(self) -> None:
        if "handle" in vars(self):
            self.handle.close()
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _scanned_area(self) -> Box:
        whole = Box(0, 0, self.width, self.height)._asdict()
        bounds = Box(*(int(self.properties.get(f"openslide.bounds-{name}") or whole[name]) for name in whole))
        if not (0 < bounds.width <= MAX_SIDE and 0 < bounds.height <= MAX_SIDE):
            raise Refusal(f"unreadable: its scanned area has an impossible size, {bounds.width} by {bounds.height} px.")
        return bounds

    def _listed_levels(self, header: SlideHeader, pages: list[StoredTiles]) -> list[Level]:
        """Returns the levels that OpenSlide lists, each with its stored tiles if a page matches it."""
        levels = []
        for index, (width, height) in enumerate(header.dimensions):
            downsample = header.downsamples[index]
            if not (width > 0 and height > 0 and 1 <= downsample <= MAX_SIDE):
                raise Refusal(f"unreadable: level {index} has an impossible size, {width:,} by {height:,} px.")
            downsample = whole_downsample((self.width, self.height), (width, height), downsample) or downsample
            stored = pages[index] if len(pages) == len(header.dimensions) else None
            if stored and (stored.width < width or stored.height < height):
                stored = None
            levels.append(Level(index, width, height, downsample, stored, self._is_sparse(stored)))
        return levels

    def _is_sparse(self, stored: StoredTiles | None) -> bool:
        if not stored or self.vendor == "aperio":
            return False
        return self.vendor == "philips" or bool(np.mean(stored.lengths == 0) > 0.05)

    def _corrected(self, listed: list[Level]) -> list[Level]:
        """Returns the levels that are smaller copies of the first, each with its true downsample."""
        levels = listed[:1]
        for level in listed[1:]:
            size = level.width, level.height
            downsample = true_downsample((self.width, self.height), size, self._tile_size(level), level.downsample)
            # A second level of one size is another focal plane.
            if downsample and downsample > levels[-1].downsample:
                levels.append(level if downsample == level.downsample else replace(level, downsample=downsample))
        return levels

    def _tile_size(self, level: Level) -> tuple[int, int]:
        if level.stored:
            return level.stored.tile_width, level.stored.tile_height
        prefix = f"openslide.level[{level.index}].tile"
        return int(self.properties.get(f"{prefix}-width", 1)), int(self.properties.get(f"{prefix}-height", 1))


def _check_pages(pages: list[StoredTiles], file_size: int) -> None:
    for page in pages:
        past_the_end = np.count_nonzero(page.offsets + page.lengths > file_size)
        if past_the_end > 0.05 * page.lengths.size:
            raise Refusal(f"unreadable: the file is cut short, at {file_size:,} bytes. Copy it again.")
        pixels = page.tile_width * page.tile_height
        if pixels > _MOST_STORED_TILE_PIXELS:
            raise Refusal(
                f"too large: {pixels:,} px in a stored tile is above the limit of {_MOST_STORED_TILE_PIXELS:,}. "
                "Convert the slide to a TIFF with smaller tiles."
            )


def open_handle(path: str) -> openslide.OpenSlide:
    """Opens a file with OpenSlide, or raises `Refusal`."""
    try:
        with Path(path).open("rb") as file:
            if not file.read(1):
                raise Refusal("unreadable: the file is empty.")
        return openslide.OpenSlide(path)
    except OSError as error:
        raise unreadable(error) from error
    except openslide.OpenSlideUnsupportedFormatError as error:
        if Path(path).suffix.lower() == ".mrxs":
            raise Refusal("unreadable: a MIRAX slide needs its data folder, with Slidedat.ini, beside it.") from error
        raise Refusal("unreadable: not a whole-slide image in a known format, or cut short.") from error
    except openslide.OpenSlideError as error:
        raise Refusal(f"unreadable: OpenSlide reports '{error}'. If the file was cut short, copy it again.") from error
