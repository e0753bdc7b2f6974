"""An open slide of any format: its levels, its scanned area and its metadata."""

from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Self

import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.sources import FORMATS
from cdnet.slides.sources.base import MAX_SIDE, Box, Damaged, Level, SlideSource
from cdnet.slides.tiff import StoredTiles, unreadable

_MOST_STORED_TILE_PIXELS = 8192**2
_TINTED = 25
"""A pixel whose channels differ by more than this is stained, and not glass."""


class Slide:
    """An open slide file. Opening raises `Refusal` if the file is not a readable slide.

    With `lazy`, the source may put off the checks that reading a few tiles does not need.
    """

    def __init__(self, path: str, lazy: bool = False) -> None:
        self.path = path
        with ExitStack() as opened:
            try:
                self._file = opened.enter_context(Path(path).open("rb", buffering=0))
                if not self._file.read(1):
                    raise Refusal("unreadable: the file is empty.")
                self.source = _open_source(path, lazy)
            except OSError as error:
                raise unreadable(error) from error
            opened.callback(self.source.close)
            self.properties = self.source.properties
            self.vendor = self.properties["openslide.vendor"]
            self.levels = self.source.levels
            self.has_corrected_levels = self.source.has_corrected_levels
            self.width, self.height = self.levels[0].width, self.levels[0].height
            self._check_sizes()
            self.bounds = self._scanned_area()
            self._opened = opened.pop_all()

    def stored_bytes(self, stored: StoredTiles, row: int, column: int) -> bytes:
        """Returns one stored tile, still compressed. Several threads may call this at once."""
        return stored.read(self._file, row, column)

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
        width = stored.tile_width * level.downsample / smaller.downsample
        height = stored.tile_height * level.downsample / smaller.downsample
        corner = round((column + 0.25) * width), round((row + 0.25) * height)
        middle_half = Box(*corner, max(1, int(width / 2)), max(1, int(height / 2)))
        try:
            pixels = self.source.read(smaller, middle_half)
        except Damaged:
            return False
        is_stained = np.ptp(pixels, axis=2) > _TINTED
        return bool(is_stained.mean() < 0.25)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_sizes(self) -> None:
        if max(self.width, self.height) > MAX_SIDE:
            raise Refusal(f"too large: {self.width:,} by {self.height:,} px is above the limit of {MAX_SIDE:,} a side.")
        for level in self.levels:
            pixels = level.stored.tile_width * level.stored.tile_height if level.stored else 0
            if pixels > _MOST_STORED_TILE_PIXELS:
                raise Refusal(
                    f"too large: {pixels:,} px in a stored tile is above the limit of {_MOST_STORED_TILE_PIXELS:,}. "
                    "Convert the slide to a TIFF with smaller tiles."
                )

    def _scanned_area(self) -> Box:
        whole = Box(0, 0, self.width, self.height)._asdict()
        bounds = Box(*(int(self.properties.get(f"openslide.bounds-{name}") or whole[name]) for name in whole))
        if not (0 < bounds.width <= MAX_SIDE and 0 < bounds.height <= MAX_SIDE):
            raise Refusal(f"unreadable: its scanned area has an impossible size, {bounds.width} by {bounds.height} px.")
        return bounds


def _open_source(path: str, lazy: bool) -> SlideSource:
    extension = Path(path).suffix.lower()
    module = next((name for name, extensions in FORMATS.items() if extension in extensions), "openslide")
    return import_module(f"cdnet.slides.sources.{module}").open_source(path, lazy)
