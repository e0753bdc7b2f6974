"""The interface of every slide format: a pyramid of RGB pictures with a scale."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.tiff import StoredTiles, unreadable

WHITE = 255
MAX_SIDE = 500_000
MOST_BYTES_AT_ONCE = 500_000_000
"""The largest picture, strip or other piece that may have to be decoded whole."""
CONVERT = "Convert the slide to a tiled, pyramidal TIFF."


class Damaged(Exception):
    """A stored tile under the requested box cannot be decoded. The rest of the slide may be intact."""


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def times(self, factor: int) -> "Box":
        return Box(*(value * factor for value in self))

    def is_inside(self, width: int, height: int) -> bool:
        return min(self.x, self.y) >= 0 and self.x + self.width <= width and self.y + self.height <= height

    def overlap(self, other: "Box") -> "Box | None":
        left, top = max(self.x, other.x), max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        bottom = min(self.y + self.height, other.y + other.height)
        return Box(left, top, right - left, bottom - top) if right > left and bottom > top else None

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """Returns the rows and the columns that this box takes up in an array of the pixels of `outer`."""
        left, top = self.x - outer.x, self.y - outer.y
        return slice(top, top + self.height), slice(left, left + self.width)


@dataclass(frozen=True, eq=False)
class Level:
    index: int
    """The source's number for the level. Its `levels` may skip some numbers."""
    width: int
    height: int
    downsample: float
    """The width of one of this level's pixels, in level-0 pixels."""
    stored: StoredTiles | None = None
    """The level's compressed tiles, or None if only the source can find them."""
    sparse: bool = False
    """Whether stored tiles of no bytes may be areas that were not scanned, rather than damage."""


class SlideSource(ABC):
    """An open slide of one format. Opening raises `Refusal`. Several threads may read at once."""

    name: str
    """The library that decodes the pixels."""
    levels: list[Level]
    """The pyramid, from the full resolution down."""
    properties: dict[str, str]
    """The vendor, the scale and the scanned area, under OpenSlide's names. See `stated`."""
    has_corrected_levels = False
    """Whether `levels` differs from what the library lists."""

    def read(self, level: Level, box: Box) -> np.ndarray:
        """Returns the RGB pixels of a box, which is given in the level's pixels. Outside the level they are white."""
        inside = box.overlap(Box(0, 0, level.width, level.height))
        if inside == box:
            return self.decode(level, box)
        pixels = np.full((box.height, box.width, 3), WHITE, np.uint8)
        if inside:
            pixels[inside.within(box)] = self.decode(level, inside)
        return pixels

    @abstractmethod
    def decode(self, level: Level, box: Box) -> np.ndarray:
        """Returns the 8-bit RGB pixels of a box that lies inside the level, or raises `Damaged`."""

    def icc_profile(self) -> bytes | None:
        return None

    @abstractmethod
    def close(self) -> None: ...


def stated(vendor: str, across: float | None, down: float | None, power: float | None = None) -> dict[str, str]:
    """Returns the properties of a slide that states these µm per pixel, and this objective power."""
    values = {"vendor": vendor, "mpp-x": across, "mpp-y": down, "objective-power": power}
    return {f"openslide.{name}": str(value) for name, value in values.items() if value is not None}


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Refuses the slide if a library fails on its header. Parsers raise many types of error for a damaged file."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(error) from error
        raise Refusal(f"unreadable: it is not a sound {kind} file ({error}).") from error


def cut_short(file_size: int) -> Refusal:
    return Refusal(f"unreadable: the file is cut short, at {file_size:,} bytes. Copy it again.")


def refuse_cut_short(offsets: np.ndarray, lengths: np.ndarray, file_size: int) -> None:
    """Refuses a file that lacks many of its stored tiles. A few count as damage."""
    if np.count_nonzero(offsets + lengths > file_size) > 0.05 * lengths.size:
        raise cut_short(file_size)


def refuse_large_piece(piece: str, width: int, height: int, pixel_bytes: int) -> None:
    size = width * height * max(3, pixel_bytes)
    if size > MOST_BYTES_AT_ONCE:
        raise Refusal(
            f"too large: {piece} of {width:,} by {height:,} px has to be decoded whole, and its {size / 1e6:,.0f} MB "
            f"are above the limit of {MOST_BYTES_AT_ONCE / 1e6:,.0f} MB. {CONVERT}"
        )


def several(number: int, things: str) -> Refusal:
    return Refusal(
        f"several images: the file has {number:,} {things}. Save each one that is wanted as an RGB file of its own."
    )


def not_bright_field(evidence: str) -> Refusal:
    return Refusal(f"not a bright-field slide: {evidence}, as in fluorescence.")
