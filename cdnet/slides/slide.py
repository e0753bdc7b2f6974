"""An open slide: its levels, its scanned area and its metadata."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import openslide

from cdnet.errors import Refusal
from cdnet.slides.header import Header, by_openslide, of_plain_aperio
from cdnet.slides.tiff import StoredTiles, stored_levels

MAX_SIDE = 500_000
_MOST_STORED_TILE_PIXELS = 8192**2
_TINTED = 25
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff", "philips")
"""Those whose levels are plain grids of tiles, with no overlaps or offsets to apply."""


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def times(self, factor: int) -> "Box":
        return Box(*(value * factor for value in self))

    def is_inside(self, width: int, height: int) -> bool:
        return min(self.x, self.y) >= 0 and self.x + self.width <= width and self.y + self.height <= height


@dataclass(frozen=True)
class Level:
    index: int
    width: int
    height: int
    downsample: float
    """Level-0 pixels to one of this level's."""
    stored: StoredTiles | None
    sparse: bool
    """Whether stored tiles of no bytes may be areas that were not scanned, rather than damage."""


class Slide:
    """Raises `Refusal` for a file that is no readable slide.

    With `lazy`, OpenSlide opens a plain Aperio file only if it is needed, so it does not vet the parts that go unread.
    """

    def __init__(self, path: str, lazy: bool = False) -> None:
        self.path = path
        pages = stored_levels(path) if lazy else []
        header = of_plain_aperio(pages) or by_openslide(self.handle)
        self.properties, self.vendor = header.properties, header.properties["openslide.vendor"]
        self.width, self.height = header.dimensions[0]
        if max(self.width, self.height) > MAX_SIDE:
            raise Refusal(f"too large: {self.width:,} by {self.height:,} px is above the limit of {MAX_SIDE:,} a side.")
        whole = {"x": 0, "y": 0, "width": self.width, "height": self.height}
        self.bounds = Box(*(int(self.properties.get(f"openslide.bounds-{k}") or v) for k, v in whole.items()))
        self.levels = self._levels(header, (pages or stored_levels(path)) if self.vendor in _PLAIN_TIFF_VENDORS else [])
        self._file = Path(path).open("rb", buffering=0)  # noqa: SIM115

    @cached_property
    def handle(self) -> openslide.OpenSlide:
        return _open(self.path)

    def stored_bytes(self, stored: StoredTiles, row: int, column: int) -> bytes:
        """One stored tile, still compressed. Safe from several threads."""
        # A corrupt table may claim gigabytes; no codec needs twice the raw size.
        length = min(stored.lengths.item(row, column), 6 * stored.tile_width * stored.tile_height + 65536)
        return os.pread(self._file.fileno(), length, stored.offsets.item(row, column))

    def is_unscanned(self, level: Level, row: int, column: int) -> bool:
        """Whether a stored tile of no bytes was left out as blank. If a smaller level has tissue there, it was lost."""
        stored, smaller = level.stored, self.levels[min(level.index + 2, len(self.levels) - 1)]
        if stored and stored.lengths[row, column]:  # It lies past the end of the file.
            return False
        if not (stored and level.sparse) or smaller is level:
            return level.sparse
        width, height = stored.tile_width * level.downsample, stored.tile_height * level.downsample
        corner = round((column + 0.25) * width), round((row + 0.25) * height)
        middle = max(1, int(width / 2 / smaller.downsample)), max(1, int(height / 2 / smaller.downsample))
        try:
            pixels = np.asarray(self.handle.read_region(corner, smaller.index, middle))
        except openslide.OpenSlideError:
            self.handle = _open(self.path)  # One failed read leaves a handle in error for good.
            return False
        return bool(np.mean(np.ptp(pixels[..., :3], axis=2) > _TINTED) < 0.25)

    def close(self) -> None:
        if "handle" in vars(self):
            self.handle.close()
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _levels(self, header: Header, pages: list[StoredTiles]) -> list[Level]:
        file_size = Path(self.path).stat().st_size
        if any(np.count_nonzero(p.offsets + p.lengths > file_size) > 0.05 * p.lengths.size for p in pages):
            raise Refusal(f"unreadable: the file is cut short, at {file_size:,} bytes. Copy it again.")
        if (most := max((page.tile_width * page.tile_height for page in pages), default=0)) > _MOST_STORED_TILE_PIXELS:
            raise Refusal(
                f"too large: {most:,} px in a stored tile is above the limit of {_MOST_STORED_TILE_PIXELS:,}."
            )
        levels = []
        for index, (width, height) in enumerate(header.dimensions):
            downsample = header.downsamples[index]
            if not (width > 0 and height > 0 and 1 <= downsample <= MAX_SIDE):
                raise Refusal(f"unreadable: level {index} has an impossible size, {width:,} by {height:,} px.")
            # Scanners shrink by a whole factor and drop the odd pixels, so a ratio of 4.003 is really 4.
            whole = round(downsample)
            if abs(self.width / whole - width) < 1 and abs(self.height / whole - height) < 1:
                downsample = whole
            stored = pages[index] if len(pages) == len(header.dimensions) else None
            if stored and (stored.width < width or stored.height < height):
                stored = None
            sparse = stored is not None and (
                self.vendor == "philips" or (self.vendor != "aperio" and bool(np.mean(stored.lengths == 0) > 0.05))
            )
            levels.append(Level(index, width, height, downsample, stored, sparse))
        return levels


def _open(path: str) -> openslide.OpenSlide:
    try:
        with Path(path).open("rb") as file:
            if not file.read(1):
                raise Refusal("unreadable: the file is empty.")
        return openslide.OpenSlide(path)
    except OSError as error:
        raise Refusal(f"unreadable: {error.strerror}.") from error
    except openslide.OpenSlideUnsupportedFormatError as error:
        if Path(path).suffix.lower() == ".mrxs":
            raise Refusal("unreadable: a MIRAX slide needs its data folder, with Slidedat.ini, beside it.") from error
        raise Refusal("unreadable: not a whole-slide image in a known format, or cut short.") from error
    except openslide.OpenSlideError as error:
        cause = "the file is cut short. Copy it again" if "Short read" in str(error) else error
        raise Refusal(f"unreadable: {cause}.") from error
